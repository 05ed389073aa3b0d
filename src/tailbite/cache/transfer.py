"""One write or read of pages after its checks, in the form that the CPU path and the kernel both take."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.cache.formats import Centring, Store
from tailbite.errors import InputError
from tailbite.runtime.checks import FLOATS


@dataclass(frozen=True)
class Rotary:
    """What a model does to its heads before attention, for `Pages.write` to do in the same launch.

    queries: [tokens, query heads, size]; changed in place. The keys and values that were passed are not.
    cos, sin: [tokens, n] as transformers makes them. Dimension d < n/2 pairs with d + n/2; those from n on stay.
    query_norm, key_norm: [size] weights of an RMS norm over each head, which comes first.
    value_norm: [value size] weights of the same for the values.
    adjacent: the pairs come as dimensions 2d and 2d + 1, and are moved to d and d + n/2 before all else.
    """

    queries: Tensor
    cos: Tensor
    sin: Tensor
    _: KW_ONLY
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    value_norm: Tensor | None = None
    eps: float = 1e-6
    adjacent: bool = False

    def check(self, keys: Tensor, values: Tensor) -> None:
        tokens, heads, size = keys.shape
        q, turned = self.queries, self.cos.shape[-1]
        if q.ndim != 3 or q.shape[::2] != (tokens, size) or q.shape[1] % heads or q.dtype != keys.dtype:
            raise InputError(f"rotary.queries must be {keys.dtype} [{tokens}, a multiple of {heads}, {size}]")
        if turned % 2 or not 0 < turned <= size:
            raise InputError(f"rotary.cos must have an even number of columns from 2 to {size}, not {turned}")
        shapes = (q.shape, (tokens, turned), (tokens, turned), (size,), (size,), values.shape[2:])
        for name, shape in zip(("queries", "cos", "sin", "query_norm", "key_norm", "value_norm"), shapes, strict=True):
            x = getattr(self, name)
            if x is not None and (
                x.shape != shape or x.dtype not in FLOATS or x.device != keys.device or x.stride(-1) != 1
            ):
                raise InputError(f"rotary.{name} must be floats {list(shape)} on {keys.device}, the last axis dense")

    def apply(self, rows: Tensor, norm: Tensor | None) -> Tensor:
        """The definition: [tokens, heads, size] is worked on in fp32 and rounded once."""
        x, turned = rows.float(), self.cos.shape[1]
        if self.adjacent:
            x = torch.cat([x[..., :turned:2], x[..., 1:turned:2], x[..., turned:]], -1)
        x = self.normed(x, norm)
        low, high = x[..., :turned].chunk(2, -1)
        head = x[..., :turned] * self.cos[:, None] + torch.cat([-high, low], -1) * self.sin[:, None]
        return torch.cat([head, x[..., turned:]], -1).to(rows.dtype)

    def normed(self, rows: Tensor, norm: Tensor | None) -> Tensor:
        """All that is done to values."""
        if norm is None:
            return rows
        x = rows.float()
        return (x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * norm).to(rows.dtype)


class PageSlots(NamedTuple):
    """Where in which pages each token lies."""

    keys: Store
    values: Store
    slots: Tensor


class Transfer(NamedTuple):
    place: PageSlots
    keys: Tensor  # [tokens, heads, size]
    values: Tensor
    centring: Centring | None = None
    requests: Tensor | None = None
    copy: PageSlots | None = None
    rotary: Rotary | None = None
