"""What the gated delta rule takes. Each key head serves a group of value heads, which follow one another."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.rowwise.reference import Norm

UNIT_EPSILON = 1e-6  # under the root that gives queries and keys their length


class Sizes(NamedTuple):
    key_heads: int
    group: int  # value heads for each key head
    key: int
    value: int
    taps: int

    @property
    def heads(self) -> int:
        return self.key_heads * self.group

    @property
    def channels(self) -> int:
        """Those of one value head's query, key and value, which pass the convolution."""
        return 2 * self.key + self.value

    @property
    def record(self) -> int:
        """The width of a token's record in a log: [the channels before the convolution | k | change | decay].

        The token has made the matrix decay S + k change'.
        """
        return self.channels + self.key + self.value + 1


class Rule(NamedTuple):
    """A layer's constants, as contiguous fp32 tensors."""

    sizes: Sizes
    convolution: Tensor  # [heads, taps, channels]
    rates: Tensor  # [heads]: a state decays by exp(-rate * softplus(a + bias))
    biases: Tensor  # [heads]
    norm_weight: Tensor  # [value]
    epsilon: float

    @classmethod
    def of(
        cls, sizes: Sizes, convolution: Tensor, a_log: Tensor, dt_bias: Tensor, norm_weight: Tensor, epsilon: float
    ) -> "Rule":
        """From a checkpoint's tensors, where the convolution is [all of q | all of k | all of v, 1, taps]."""
        widths = sizes.key, sizes.key, sizes.group * sizes.value
        q, k, v = by_key_head([convolution.detach()[:, 0].T], sizes.key_heads, widths, interleaved=False)
        tensors = by_head(q, k, v, sizes).transpose(0, 1), a_log.float().exp(), dt_bias, norm_weight
        weights, rates, biases, norm_weight = (each.detach().float().contiguous() for each in tensors)
        return cls(sizes, weights, rates, biases, norm_weight, float(epsilon))


class Tokens(NamedTuple):
    """Views [rows, key heads, n] of one type, whose last axis is dense."""

    q: Tensor  # n = key
    k: Tensor
    v: Tensor  # n = group * value
    z: Tensor


class Gates(NamedTuple):
    """Views [rows, key heads, group] of one type, before the sigmoid and the softplus."""

    b: Tensor
    a: Tensor


class GateWeights(NamedTuple):
    """Gates that a kernel works out for itself, as the products of norm(x) with rows of two weights."""

    x: Tensor  # [rows, hidden]
    norm: Norm | None
    b: Tensor  # views [key heads, group, hidden], of x's type
    a: Tensor


class States(NamedTuple):
    """Contiguous fp32 tensors. Value heads share no inputs, so each can be advanced without waiting for another."""

    matrices: Tensor  # [seats, heads, key, value]
    recent: Tensor  # [seats, heads, taps - 1, channels]: the convolution's last inputs, oldest first

    @staticmethod
    def needs(sizes: Sizes) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return {
            "matrices": ((sizes.heads, sizes.key, sizes.value), torch.float32),
            "recent": ((sizes.heads, sizes.taps - 1, sizes.channels), torch.float32),
        }


class Batch(NamedTuple):
    """Whose the rows are, in int32. Single tokens come first. An idle single's row may belong to a prompt."""

    lengths: Tensor  # [singles], the new token included: 0 for one that is idle
    seats: Tensor  # [singles or more]
    prompt_starts: Tensor  # [prompts + 1]
    prompt_seats: Tensor  # [prompts]
    prompt_lengths: Tensor  # [prompts]
    longest: int  # no prompt has more rows

    def has_chunks(self, undo: int) -> bool:
        """Whether a prompt may be longer than a log of `undo` tokens."""
        return len(self.prompt_seats) > 0 and self.longest > undo


def by_key_head(columns: Sequence[Tensor], key_heads: int, widths: Sequence[int], *, interleaved: bool) -> list[Tensor]:
    """Parts [rows, key heads, width] of tensors that lie side by side. They are views unless one spans two tensors.

    The parts follow one another as wholes, or, if they are `interleaved`, within each key head.
    """
    if interleaved:
        whole = columns[0] if len(columns) == 1 else torch.cat(list(columns), 1)
        return list(whole.unflatten(1, (key_heads, -1)).split_with_sizes(widths, 2))
    parts, start = [], 0
    for width in widths:
        pieces, first, stop = [], 0, start + key_heads * width
        for each in columns:
            if first < stop and start < first + each.shape[1]:
                pieces.append(each[:, max(start - first, 0) : stop - first])
            first += each.shape[1]
        parts.append((pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)).unflatten(1, (key_heads, width)))
        start = stop
    return parts


def by_head(q: Tensor, k: Tensor, v: Tensor, sizes: Sizes) -> Tensor:
    """[rows, heads, channels]"""
    shared = torch.cat([q, k], 2).repeat_interleave(sizes.group, 1)
    return torch.cat([shared, v.reshape(len(v), sizes.heads, sizes.value)], 2)
