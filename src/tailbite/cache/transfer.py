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
    """What a model does to queries and keys before attention, for `Pages.write` to do in the same launch.

    queries: [tokens, query heads, size]; changed in place. The keys that were passed in are not.
    cos, sin: [tokens, n] as transformers makes them. Dimension d < n/2 pairs with d + n/2; those from n on stay.
    query_norm, key_norm: [size] weights of an RMS norm over each head, which comes first.
    """

    queries: Tensor
    cos: Tensor
    sin: Tensor
    _: KW_ONLY
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    eps: float = 1e-6

    def check(self, keys: Tensor) -> None:
        tokens, heads, size = keys.shape
        q, turned = self.queries, self.cos.shape[-1]
        if q.ndim != 3 or q.shape[::2] != (tokens, size) or q.shape[1] % heads or q.dtype != keys.dtype:
            raise InputError(f"rotary.queries must be {keys.dtype} [{tokens}, a multiple of {heads}, {size}]")
        if turned % 2 or not 0 < turned <= size:
            raise InputError(f"rotary.cos must have an even number of columns from 2 to {size}, not {turned}")
        shapes = (q.shape, (tokens, turned), (tokens, turned), (size,), (size,))
        for name, shape in zip(("queries", "cos", "sin", "query_norm", "key_norm"), shapes, strict=True):
            x = getattr(self, name)
            if x is not None and (
                x.shape != shape or x.dtype not in FLOATS or x.device != keys.device or x.stride(-1) != 1
            ):
                raise InputError(f"rotary.{name} must be floats {list(shape)} on {keys.device}, the last axis dense")

    def apply(self, rows: Tensor, norm: Tensor | None) -> Tensor:
        """The definition: [tokens, heads, size] is worked on in fp32 and rounded once."""
        x, turned = rows.float(), self.cos.shape[1]
        if norm is not None:
            x = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * norm
        low, high = x[..., :turned].chunk(2, -1)
        head = x[..., :turned] * self.cos[:, None] + torch.cat([-high, low], -1) * self.sin[:, None]
        return torch.cat([head, x[..., turned:]], -1).to(rows.dtype)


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
