"""Attention as single families have changed it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tailbite.layers.attention import Attention, Heads
from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm
from tailbite.memory.needs import Needs
from tailbite.memory.step import Step


class GatedAttention(Attention):
    """Qwen3.5's: each head's query is followed by a gate, whose sigmoid multiplies the head's result."""

    def _project(self, x: Tensor, norm: Norm | None) -> Heads:
        both, k, v = self._split(self.inputs([x], norm=norm), [2 * self.heads, self.key_heads, self.key_heads])
        q, gates = both.view(len(x), self.heads, 2, self.size).unbind(2)
        return q, k, v, gates


@dataclass(eq=False, kw_only=True)
class SoftplusGatedAttention(Attention):
    """Laguna's: the softplus of `gates`, one for each head or for each channel, multiplies the result."""

    gates: Linear

    def _project(self, x: Tensor, norm: Norm | None) -> Heads:
        q, k, v, _ = super()._project(x, norm)
        return q, k, v, joined(self.gates([x], norm=norm))

    def _gate(self, attended: Tensor, gates: Tensor) -> Tensor:
        return attended.mul_(functional.softplus(gates).view(len(gates), self.heads, -1))


@dataclass(eq=False, kw_only=True)
class NormedValuesAttention(Attention):
    """Gemma 4's: values pass an RMS norm with no weight. With `keys_are_values`, `inputs` has no values of its own."""

    keys_are_values: bool

    def needs(self, like: Tensor, norm: Norm | None, *, trials: int) -> Needs:
        found = super().needs(like, norm, trials=trials)
        assert found.pages is not None
        return replace(found, pages=replace(found.pages, magnitudes=found.pages.magnitudes._replace(value_peak=0.0)))

    def _project(self, x: Tensor, norm: Norm | None) -> Heads:
        counts = [self.heads, *[self.key_heads] * (1 if self.keys_are_values else 2)]
        q, *others = self._split(self.inputs([x], norm=norm), counts)
        return q, others[0], others[-1], None

    @cached_property
    def _norm_weights(self) -> dict[str, Any]:
        weights = super()._norm_weights
        return weights | {"value_norm": torch.ones_like(weights["key_norm"])}


@dataclass(eq=False, kw_only=True)
class WideNormsAttention(Attention):
    """MiniMax's: the norms of the queries and of the keys each run across all heads."""

    wide_norms: tuple[Norm, Norm]

    def _project(self, x: Tensor, norm: Norm | None) -> Heads:
        q, k, v, _ = super()._project(x, norm)
        return self.wide_norms[0](q.flatten(1)).view(q.shape), self.wide_norms[1](k.flatten(1)).view(k.shape), v, None

    def _before_norms(self, x: Tensor, norm: Norm) -> tuple[Heads, Tensor | None]:
        return super()._project(x, norm), self.wide_norms[1].module.get_parameter("weight")


@dataclass(eq=False, kw_only=True)
class SharpeningAttention(Attention):
    """Ministral 3's: a query grows by `slope` times the logarithm of the number of `period`s that it has begun."""

    slope: float
    period: int

    def _scaled(self, q: Tensor, step: Step) -> Tensor:
        gains = torch.log1p(step.positions // self.period).mul_(self.slope)
        return q.addcmul_(q, gains[:, None, None])
