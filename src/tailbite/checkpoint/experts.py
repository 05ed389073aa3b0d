"""The stacked experts of transformers' models, recognised by what they compute and not by their class."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from tailbite.rowwise.reference import ACTIVATIONS, Activation


class ExpertForm(NamedTuple):
    """What each expert of a stack computes: down(activate(gate(x), up(x))), or with no gate down(activate(up(x)))."""

    members: int
    hidden: int
    inner: int
    has_gate: bool
    has_bias: bool
    activate: Callable[..., torch.Tensor]
    activation: Activation | None  # the same as `activate`, if the kernels have it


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
    activate = partial(_gated if module.has_gate else _ungated, module)
    activation = recognised(activate, module, gated=module.has_gate)
    return ExpertForm(count, hidden, inner, module.has_gate, module.has_bias, activate, activation)


def _gated(module: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """The model's own gate, on channels in the order of its fused projection."""
    return module._apply_gate(torch.stack([gate, up], -2 if module.is_concatenated else -1).flatten(-2))


def _ungated(module: Any, up: torch.Tensor) -> torch.Tensor:
    return module.act_fn(up)


def recognised(activate: Callable[..., torch.Tensor], module: nn.Module, *, gated: bool) -> Activation | None:
    """The kernels' activation that computes what `activate` does, with the settings that `module` holds."""

    def setting(name: str) -> float:
        values = (getattr(each, key, None) for each in module.modules() for key in (name, f"swiglu_{name}"))
        return next((float(value) for value in values if isinstance(value, int | float) and 0 < value < 1e30), 0.0)

    candidates = [Activation(name, gated) for name in ACTIVATIONS]
    if gated and (limit := setting("limit")):  # these come first, as the probe might not reach a high limit
        clamped = Activation("silu", limit=limit)
        lifted = clamped._replace(sharpness=setting("alpha") or 1.0, lift=1.0)
        candidates = [clamped, clamped._replace(late=True), lifted, *candidates]
    gate = torch.linspace(-8, 8, 64, device="cpu", dtype=torch.float32)[None] ** 3  # far enough out to meet a clamp
    inputs = (gate, gate.flip(1).roll(5))[: 1 + gated]
    actual = activate(*(each.clone() for each in inputs))
    return next((each for each in candidates if actual.allclose(each(*inputs), 1e-5, 1e-4)), None)
