"""Mamba-2, from its convolution to its gated norm, in plain torch and fp32 on any device.

With d = softplus(dt + bias), a head's matrix S becomes exp(-rate d) S + d x B', and its output is S C + skip x. A few
sequences at a time pass in rectangles of a few tokens, so the scratch memory has a fixed bound. A place in a rectangle
that no token fills has d = 0, which leaves S as it is. No shape depends on what a tensor holds.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailbite.recurrent.rule import Batch

_SEQUENCES, _TOKENS = 16, 64  # of a rectangle
_LEAST_LOG_DECAY = -30.0  # which has erased a matrix; larger logarithms would only cost their sums precision


class Mamba(NamedTuple):
    """A layer's constants, in fp32. Each group of heads shares B and C, and is normed as one."""

    groups: int
    convolution: Tensor  # [channels, taps], over [x | B | C]
    convolution_bias: Tensor | None
    rates: Tensor  # this and the next two: [heads]
    biases: Tensor
    skips: Tensor
    limits: tuple[float, float]  # of d
    norm_weight: Tensor  # [heads * head size]
    epsilon: float

    def needs(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """A sequence's matrices, and the convolution's last inputs, oldest first."""
        (channels, taps), heads, inner = self.convolution.shape, len(self.rates), len(self.norm_weight)
        sizes = self.groups, heads // self.groups, inner // heads, (channels - inner) // (2 * self.groups)
        return {"matrices": (sizes, torch.float32), "recent": ((taps - 1, channels), torch.float32)}


def advance(layer: Mamba, inputs: Tensor, batch: Batch, matrices: Tensor, recent: Tensor) -> Tensor:
    """inputs [rows, z | x | B | C | dt] -> [rows, heads * head size], with zeros in idle rows."""
    out = inputs.new_zeros(len(inputs) + 1, len(layer.norm_weight))  # the last row takes what no token gave
    singles, starts = torch.arange(len(batch.lengths), device=inputs.device), batch.prompt_starts.long()
    for firsts, counts, all_seats, longest in (
        (singles, (batch.lengths > 0).long(), batch.seats[: len(singles)], 1),
        (starts[:-1], starts.diff(), batch.prompt_seats, batch.longest),
    ):
        for begin in range(0, len(firsts), _SEQUENCES):
            first, count, seats = (each[begin : begin + _SEQUENCES].long() for each in (firsts, counts, all_seats))
            # An idle sequence may name the seat of another. They come last, so each repeats the first of these.
            first, count, seats = (each.where(count > 0, each[:1]) for each in (first, count, seats))
            state = matrices[seats], recent[seats]
            for start in range(0, longest, _TOKENS):
                tokens = torch.arange(start, min(start + _TOKENS, longest), device=inputs.device)
                real, rows = tokens < count[:, None], first[:, None] + tokens
                y, state = _rectangle(
                    layer, inputs[rows.where(real, 0)].float().where(real[..., None], 0), real, *state
                )
                out[rows.where(real, len(inputs))] = y.to(out.dtype)
            matrices[seats], recent[seats] = state
    return out[:-1]


def _rectangle(
    layer: Mamba, inputs: Tensor, real: Tensor, matrices: Tensor, recent: Tensor
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """For inputs [sequences, tokens, ...], whose `real` tokens come first. It writes over the states."""
    (channels, taps), (groups, members, size, width) = layer.convolution.shape, matrices.shape[1:]
    z, fresh, dt = inputs.split([len(layer.norm_weight), channels, len(layer.rates)], 2)
    window, count = torch.cat([recent, fresh], 1), real.shape[1]
    mixed = window[:, :count] * layer.convolution[:, 0]
    for tap in range(1, taps):
        mixed.addcmul_(window[:, tap : tap + count], layer.convolution[:, tap])
    mixed = functional.silu(mixed if layer.convolution_bias is None else mixed.add_(layer.convolution_bias))
    latest = real.sum(1, keepdim=True) + torch.arange(taps - 1, device=real.device)
    recent = window.gather(1, latest[..., None].expand_as(recent))

    # Axes: n sequences; i and j tokens; g groups; m their heads; p a head's channels; s those of B and C.
    x, b, c = (each.unflatten(2, (groups, -1)) for each in mixed.split([z.shape[2], *[groups * width] * 2], 2))
    x, d = (
        x.unflatten(3, (members, size)),
        functional.softplus(dt + layer.biases).clamp(*layer.limits) * real[..., None],
    )
    logs = (-layer.rates * d).clamp(min=_LEAST_LOG_DECAY).cumsum(1).unflatten(2, (groups, members)).permute(0, 2, 3, 1)
    scaled = x * d.unflatten(2, (groups, members, 1))
    scores = (logs[..., None] - logs[..., None, :]).clamp_(max=0).exp_().tril_()
    scores *= torch.einsum("nigs,njgs->ngij", c, b)[:, :, None]
    y = torch.einsum("ngmps,nigs->ngmip", matrices, c) * logs.exp()[..., None]
    y = (y + torch.einsum("ngmij,njgmp->ngmip", scores, scaled)).permute(0, 3, 1, 2, 4)
    scaled *= (logs[..., -1:] - logs).exp().permute(0, 3, 1, 2)[..., None]
    matrices = matrices.mul_(logs[..., -1, None, None].exp()).add_(torch.einsum("njgmp,njgs->ngmps", scaled, b))

    y = (y + layer.skips.view(groups, members, 1) * x).flatten(3) * functional.silu(z).unflatten(2, (groups, -1))
    return functional.rms_norm(y, y.shape[3:], eps=layer.epsilon).flatten(2) * layer.norm_weight, (matrices, recent)
