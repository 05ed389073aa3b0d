"""Norms and activations in plain torch: the definitions that every kernel follows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}


class Activation(NamedTuple):
    """What an MLP does between its layers: f(gate) * (up + lift), or f of its only input if it is not `gated`.

    f(x) is the named function of sharpness * x, divided by the sharpness. A positive `limit` caps the gate, and clamps
    `up` on both sides. DeepSeek-V4 has a limit, and GPT-OSS a limit, a sharpness and a lift.
    """

    name: str
    gated: bool = True
    limit: float = 0.0
    late: bool = False  # the cap comes after f, and not before it
    sharpness: float = 1.0
    lift: float = 0.0

    @classmethod
    def of(cls, activation: "str | Activation") -> "Activation":
        """A name stands for that function with a plain gate."""
        return cls(activation) if isinstance(activation, str) else activation

    @property
    def inputs(self) -> int:
        return 1 + self.gated

    def __call__(self, gate: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
        function, limit = ACTIVATIONS[self.name], self.limit
        x = gate.clamp(max=limit) if limit and not self.late else gate
        x = function(x) if self.sharpness == 1 else function(x * self.sharpness) / self.sharpness
        x = x.clamp(max=limit) if limit and self.late else x
        if up is None:
            return x
        up = up.clamp(-limit, limit) if limit else up
        return x.mul_(up + self.lift if self.lift else up)


class Norm(NamedTuple):
    """x / rms(x) * (weight + offset), with the weight in x's dtype."""

    weight: torch.Tensor
    epsilon: float
    offset: float = 0.0
