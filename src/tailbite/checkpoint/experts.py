"""The stacked experts of transformers' models, recognised by what they compute and not by their class."""

from typing import Any

import torch
from torch import nn

from tailbite.trellis.experts import plain as experts_plain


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
    fits = (name for name, act in experts_plain.ACTIVATIONS.items() if gated.allclose(act(gate) * up, 1e-5, 1e-4))
    return next(fits, None)


def expert_paths(model: nn.Module) -> list[str]:
    """The modules of a model with plain weights whose place a TrellisExperts can take."""
    return [path for path, module in model.named_modules() if activation_of(module)]
