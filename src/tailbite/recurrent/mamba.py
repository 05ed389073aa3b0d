"""Mamba-2, from its convolution to its gated norm, in plain torch and fp32 on any device.

With d = softplus(dt + bias), a head's matrix S becomes exp(-rate d) S + d x B', and its output is S C + skip x. A few
sequences at a time pass in rectangles of a few tokens, so the scratch memory has a fixed bound. A place in a rectangle
that no token fills has d = 0, which leaves S as it is. No shape depends on what a tensor holds.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailbite.recurrent.log import Log
from tailbite.recurrent.rule import Batch

_SEQUENCES, _TOKENS = 16, 64  # of a rectangle
_LEAST_LOG_DECAY = -30.0  # which has erased a matrix; larger logarithms would only cost their sums precision
_State = tuple[Tensor, Tensor]  # the matrices and the recent inputs of some sequences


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

    @property
    def record(self) -> int:
        """The width of a token's record in a log, which has one head: its inputs [x | B | C | dt]."""
        return len(self.convolution) + len(self.rates)

    def needs(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """A sequence's matrices, and the convolution's last inputs, oldest first."""
        (channels, taps), heads, inner = self.convolution.shape, len(self.rates), len(self.norm_weight)
        sizes = self.groups, heads // self.groups, inner // heads, (channels - inner) // (2 * self.groups)
        return {"matrices": (sizes, torch.float32), "recent": ((taps - 1, channels), torch.float32)}


class _Sequences(NamedTuple):
    """Those of a rectangle, as columns [sequences, 1]. Each brings its tokens from `starts` to `stops`."""

    seats: Tensor
    first_rows: Tensor
    starts: Tensor
    stops: Tensor


def advance(
    layer: Mamba, inputs: Tensor, batch: Batch, matrices: Tensor, recent: Tensor, log: Log | None = None
) -> Tensor:
    """inputs [rows, z | x | B | C | dt] -> [rows, heads * head size], with zeros in idle rows."""
    out = inputs.new_zeros(len(inputs) + 1, len(layer.norm_weight))  # the last row takes what no token gave

    def run(own: _Sequences, state: _State, since: Tensor, until: Tensor, most: int, *, records: bool) -> _State:
        """Through at most `most` tokens. Those before a sequence's start are read from the log."""
        for offset in range(0, most, _TOKENS):
            tokens = since + torch.arange(offset, min(offset + _TOKENS, most), device=inputs.device)
            real, rows = tokens < until, own.first_rows + tokens - own.starts
            new = real & (tokens >= own.starts)
            x = inputs[rows.where(new, 0)].float()
            if log:
                places, logged = (own.seats, 0, tokens % log.undo), x[..., -layer.record :]
                logged.copy_(logged.where(new[..., None], log.records[places]))
                if records:
                    log.records[places] = logged
            y, state = _rectangle(layer, x.where(real[..., None], 0), real, *state)
            out[rows.where(new, len(inputs))] = y.to(out.dtype)
        return state

    for own, longest in _in_rectangles(batch):
        seats = own.seats[:, 0]
        settled = log.settled[seats].long() if log else own.starts
        kept = settled.maximum(own.stops - log.undo) if log else own.stops
        state = run(own, (matrices[seats], recent[seats]), settled, kept, longest, records=False)
        matrices[seats], recent[seats] = state
        if log:
            run(own, state, kept, own.stops, log.undo, records=True)
            log.settled[seats] = kept.int()
    return out[:-1]


def _in_rectangles(batch: Batch) -> Iterator[tuple[_Sequences, int]]:
    """Each with the most tokens that one of its sequences may bring."""
    singles, rows = torch.arange(len(batch.lengths), device=batch.lengths.device), batch.prompt_starts
    for columns, longest in (
        ((batch.seats[: len(singles)], singles, (batch.lengths - 1).clamp(min=0), batch.lengths), 1),
        ((batch.prompt_seats, rows[:-1], batch.prompt_lengths - rows.diff(), batch.prompt_lengths), batch.longest),
    ):
        for begin in range(0, len(columns[0]), _SEQUENCES):
            own = _Sequences(*(each[begin : begin + _SEQUENCES, None].long() for each in columns))
            # An idle sequence may name the seat of another. They come last, so each repeats the first of these.
            yield _Sequences(*(each.where(own.starts < own.stops, each[:1]) for each in own)), longest


def _rectangle(layer: Mamba, inputs: Tensor, real: Tensor, matrices: Tensor, recent: Tensor) -> tuple[Tensor, _State]:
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
    x = x.unflatten(3, (members, size))
    d = functional.softplus(dt + layer.biases).clamp(*layer.limits) * real[..., None]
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
