"""Which route a model takes."""

import inspect
import logging
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn
from transformers import PreTrainedModel

from tailbite.checkpoint.configuration import WRAPPERS
from tailbite.families import (
    deepseek_v3,
    deepseek_v4,
    gemma,
    gemma4,
    glm4_moe,
    gpt_oss,
    laguna,
    llama,
    minimax_m2,
    nemotron_h,
    qwen3_5,
)
from tailbite.families.parts import NotFused, Parts
from tailbite.families.traced.tracer import traced
from tailbite.layers.decoder import Decoder

_MODULES = deepseek_v3, deepseek_v4, gemma, gemma4, glm4_moe, gpt_oss, laguna, llama, minimax_m2, nemotron_h, qwen3_5
FAMILIES: dict[str, Callable[[Parts], Decoder]] = {name: each.build for each in _MODULES for name in each.MODEL_TYPES}
_KNOWN_CODE = ("transformers.", "torch.", "tailbite.")


def decoder_of(model: PreTrainedModel) -> Decoder | None:
    """None for a model that must run through its own code. The logger `tailbite` then says why."""
    try:
        return fused(model)
    except NotFused as reason:
        logging.getLogger("tailbite").info("%s is not fused: %s", type(model).__name__, reason)
        return None


@torch.inference_mode()
def fused(model: PreTrainedModel) -> Decoder:
    """A new Decoder over the model's modules as they are now. Raises NotFused, with the reason."""
    modules = _modules_of(model)
    global_hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    if model.training or global_hooks or any(map(_is_watched, modules)):
        raise NotFused("it is in training mode, or has hooks")
    if model.dtype == torch.float32 and any(tensor.is_cuda for tensor in model.parameters()):
        raise NotFused("it is in fp32, and the GPU kernels take 16-bit inputs")
    config = model.config.get_text_config() if model.config.model_type in WRAPPERS else model.config
    if (build := FAMILIES.get(config.model_type)) is None:
        return traced(model, modules)
    # A family knows transformers' code. Adapters bring classes of their own, and kernel libraries patch whole classes.
    kinds = {kind for kind in {type(module) for module in modules} if not _is_known(kind.forward)}
    try:
        return Parts(model, {module for module in modules if type(module) in kinds} if kinds else ()).checked(build)
    except NotFused:
        if kinds:
            with suppress(NotFused):
                return traced(model, modules)
        raise


def _is_known(forward: Callable[..., object]) -> bool:
    return getattr(inspect.unwrap(forward), "__module__", "").startswith(_KNOWN_CODE)


def _modules_of(model: nn.Module) -> list[nn.Module]:
    """Five times as quick as `modules`, which builds each one's name. This delays every call of `generate`."""
    modules = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    return modules


def _is_watched(module: nn.Module) -> bool:
    """Whether someone counts on the module being called. The libraries' own hooks move or record tensors."""
    if "forward" in vars(module) and not getattr(module.forward, "is_transparent", False):
        return True
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    owners = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    return any(not owner.startswith(("tailbite.", "transformers.")) for owner in owners)
