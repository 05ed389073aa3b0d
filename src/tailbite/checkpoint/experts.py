"""The stacked experts of transformers' models, recognised by what they compute and not by their class."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from tailbite.rowwise.reference import ACTIVATIONS


class ExpertForm(NamedTuple):
    """What each expert of a stack computes: down(activate(gate(x), up(x))), or with no gate down(activate(up(x)))."""

    members: int
    hidden: int
    inner: int
    has_gate: bool
    has_bias: bool
    activate: Callable[..., torch.Tensor]
    activation: str | None  # its name, if they are plain gated MLPs


def form_of(module: Any) -> ExpertForm | None:
    """None unless the module follows transformers' interface for experts, and holds only their layers."""
    if not hasattr(module, "_apply_gate") or getattr(module, "has_post_expert_norm", False):
        return None
    stacks = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
    stacks |= {f"{name}_bias" for name in stacks if module.has_bias}
    if {name for name, _ in (*module.named_parameters(), *module.named_buffers())} != stacks:
        return None
    if module.down_proj.dim() != 3:
        return None
    count, hidden, inner = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    activate = partial(_gated, module) if module.has_gate else module.act_fn
    return ExpertForm(count, hidden, inner, module.has_gate, module.has_bias, activate, activation_of(module))


def _gated(module: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """The model's own gate, on channels in the order of its fused projection."""
    return module._apply_gate(torch.stack([gate, up], -2 if module.is_concatenated else -1).flatten(-2))


def activation_of(module: Any) -> str | None:
    """The activation of transformers' stacked experts, if they are plain gated MLPs that TrellisExperts can replace."""
    if module._parameters.keys() != {"gate_up_proj", "down_proj"} or not hasattr(module, "_apply_gate"):
        return None
    if module.gate_up_proj.dim() != 3 or module.is_transposed or len([*module.parameters(), *module.buffers()]) != 2:
        return None
    if getattr(module, "has_post_expert_norm", False):
        return None
    gate = torch.linspace(-8, 8, 64, device="cpu", dtype=torch.float32)[None] ** 3  # far enough out to meet any clamp
    up = gate.flip(1).roll(5)
    gated = module._apply_gate(torch.cat([gate, up], 1))
    fits = (name for name, act in ACTIVATIONS.items() if gated.allclose(act(gate) * up, 1e-5, 1e-4))
    return next(fits, None)


def expert_paths(model: nn.Module) -> list[str]:
    """The modules of a model with plain weights whose place a TrellisExperts can take."""
    return [path for path, module in model.named_modules() if activation_of(module)]
