"""The cosines and sines by which RoPE turns each token of a step."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tailbite.memory.centring import Drift
from tailbite.rowwise.inputs import turn


@dataclass(eq=False)
class Rope:
    """Channel i of a head pairs with channel i + n, and turns by `rates[i]` a token; `rates` is fp32 [n].

    With M-RoPE an image's token has three positions, and `axes` [2n] says which of them each channel takes.
    """

    rates: Tensor
    context: int
    gain: float = 1.0
    axes: Tensor | None = None

    def __call__(self, positions: Tensor, horizons: Tensor) -> tuple[Tensor, Tensor]:
        """fp32 [rows, 2n] each. `horizons` is the length of each token's whole text."""
        by_channel = positions[:, None] if positions.ndim == 1 else positions[:, self.axes]
        return turn(by_channel, self._rates_at(horizons), self.gain)

    def drift(self, size: int, device: torch.device) -> Drift:
        """One object for all layers that turn alike, which then get their statistics together."""
        if (size, device) not in self._drifts:
            self._drifts[size, device] = Drift.of(self.rates, size, self.context, device)
        return self._drifts[size, device]

    @cached_property
    def _drifts(self) -> dict[tuple[int, torch.device], Drift]:
        return {}

    @cached_property
    def _both_halves(self) -> Tensor:
        return self.rates.repeat(2)

    def _rates_at(self, horizons: Tensor) -> Tensor:
        return self._both_halves


@dataclass(eq=False, kw_only=True)
class SwitchingRope(Rope):
    """LongRoPE: a text of more than `switch` tokens has other rates."""

    switch: int
    long_rates: Tensor

    def _rates_at(self, horizons: Tensor) -> Tensor:
        return self.long_rates.repeat(2).where(horizons[:, None] > self.switch, self._both_halves)


@dataclass(eq=False, kw_only=True)
class StretchingRope(Rope):
    """Dynamic NTK scaling: past the context, the base grows with the text."""

    factor: float

    def _rates_at(self, horizons: Tensor) -> Tensor:
        stretch = (horizons[:, None] * (self.factor / self.context) - (self.factor - 1)).clamp(min=1)
        pairs = torch.arange(len(self.rates), device=self.rates.device).repeat(2)
        return self._both_halves * stretch ** (pairs / (1 - len(self.rates)))
