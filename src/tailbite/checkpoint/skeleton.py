"""A transformers model without its weights."""

import copy
import inspect
import re
import sys
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from tailbite.checkpoint.configuration import WRAPPERS
from tailbite.checkpoint.files import first_line
from tailbite.errors import InputError

MAX_DERIVED_BYTES = 2**28  # of the tables that a model computes from its configuration
DELICATE = re.compile(r"(\.e_score_correction_bias|\.A_log|[._]hc[._](fn|base|scale))$")


def auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM] | type[AutoModelForImageTextToText]:
    return AutoModelForImageTextToText if config.model_type in WRAPPERS else AutoModelForCausalLM


def empty_model(config: PreTrainedConfig, dtype: torch.dtype, maker: Any = None) -> PreTrainedModel:
    """The model in eval mode with its weights on the meta device; rotary tables and the like are real, on the CPU."""
    config = copy.deepcopy(config)
    try:
        with torch.device("meta"):
            model = (maker or auto_class(config)).from_config(config, dtype=dtype, trust_remote_code=False)
        if sum(buffer.nbytes for module in model.modules() for _, buffer in _derived(module)) > MAX_DERIVED_BYTES:
            raise ValueError(f"its tables of positions would take more than {MAX_DERIVED_BYTES >> 20} MiB")
        _compute_buffers(model, model)
    except Exception as error:  # a constructor trips over a bad field with errors of many kinds
        if isinstance(error, KeyError) and error.args and (field := _field_of(error.args[0], config.to_dict())):
            raise InputError(
                f"{field} in config.json is {error.args[0]!r:.40}, which transformers does not know; correct it, or "
                "try a newer transformers"
            ) from error
        raise InputError(
            f"transformers cannot build the model in config.json ({first_line(error):.300}); correct that file"
        ) from error
    _refuse_unknown_layers(model)
    widen_delicate(model)
    return model.eval().requires_grad_(False)


def widen_delicate(model: nn.Module) -> None:
    """Gives fp32 to the small tensors that are published in it, which transformers does only for some families.

    Routing biases may lie near 7 and differ by a thousandth. In bf16 most tokens would then choose other experts.
    """
    for path, module in model.named_modules():
        for held in module._parameters, module._buffers:
            for name, tensor in held.items():
                if tensor is not None and DELICATE.search(f"{path}.{name}"):
                    wide = tensor.float()
                    held[name] = nn.Parameter(wide, False) if isinstance(tensor, nn.Parameter) else wide


def _field_of(word: object, settings: dict[str, Any]) -> str | None:
    """The field, at any depth, that is set to this word."""
    for key, value in settings.items():
        if isinstance(value, dict) and (inner := _field_of(word, value)):
            return f"{key}.{inner}"
        if isinstance(value, str) and value == word:
            return key
    return None


def _refuse_unknown_layers(model: PreTrainedModel) -> None:
    """transformers checks layer_types against those of all architectures, and none of them lists its own.

    One whose code never names a type builds plain attention for it, and fails when it runs.
    """
    text = model.config.get_text_config()
    kinds = {str(kind) for kind in vars(text).get("layer_types") or ()} - {"full_attention", "sliding_attention"}
    if kinds:
        modules = {type(each).__module__ for each in (text, *model.modules())}
        code = "".join(inspect.getsource(sys.modules[name]) for name in modules if ".models." in name)
        if unknown := sorted(kind for kind in kinds if kind not in code):
            raise InputError(
                f"layer_types in config.json has {unknown[0]!r:.40}, and {type(model).__name__} has no such layers; "
                "correct it"
            )


def _derived(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [(n, b) for n, b in module.named_buffers(recurse=False) if n in module._non_persistent_buffers_set]


def _compute_buffers(module: Any, owner: PreTrainedModel) -> None:
    """Fill the buffers that no checkpoint holds. The nearest enclosing transformers model knows their values."""
    owner = module if hasattr(module, "_init_weights") else owner
    derived = _derived(module)
    for name, buffer in derived:
        setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
    if derived:
        with torch.no_grad():
            owner._init_weights(module)
    for child in module.children():
        _compute_buffers(child, owner)
    if module is owner:  # some fill the buffers of their blocks only here (Falcon-H1)
        with torch.no_grad():
            owner._init_weights(module)
