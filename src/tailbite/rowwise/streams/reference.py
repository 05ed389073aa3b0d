"""The streams in plain torch: the definition that the kernels follow. They are contiguous [rows, 4, hidden]."""

from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.rowwise.reference import Norm

STREAMS = 4
MIX = STREAMS + STREAMS**2  # a result's share in each stream, and then the share of stream i in stream j


class Gates(NamedTuple):
    """The weights by which the streams decide their own mixing. Tensors are contiguous and fp32, the norm's too.

    Of the 24 rows, 4 weigh the streams for reading, and the others give the mix. After the last block there are only 4.
    """

    weight: Tensor  # [24, 4 * hidden], for the streams' RMS norm
    base: Tensor  # [24]
    scale: Tensor  # [3]: one for each of those kinds of row
    rms_epsilon: float
    epsilon: float
    rounds: int = 0  # of Sinkhorn's iteration
    norm: Norm | None = None  # of what is read

    @property
    def mixes(self) -> bool:
        return len(self.base) > STREAMS


class Update(NamedTuple):
    result: Tensor  # contiguous [rows, hidden]
    mix: Tensor  # fp32 [rows, MIX]


def merge(streams: Tensor, update: Update) -> None:
    shares, kept = update.mix[:, :STREAMS, None], update.mix[:, STREAMS:].unflatten(1, (STREAMS, STREAMS))
    streams.copy_((kept.mT @ streams.to(kept.dtype)).addcmul_(shares, update.result[:, None]))


def read(streams: Tensor, update: Update | None, gates: Gates, x: Tensor, mix: Tensor) -> None:
    """Merges `update`, and then fills x and, if the gates have one, the next mix."""
    if update is not None:
        merge(streams, update)
    wide, epsilon = streams.to(mix.dtype), gates.epsilon
    found = _normed(wide.flatten(1), gates.rms_epsilon) @ gates.weight.T.to(mix.dtype)
    kinds = torch.arange(len(gates.base), device=x.device).div(STREAMS, rounding_mode="floor").clamp(max=2)
    found = found * gates.scale[kinds] + gates.base
    x.copy_(((found[:, None, :STREAMS].sigmoid() + epsilon) @ wide)[:, 0])
    if gates.norm is not None:
        x.copy_(_normed(x.to(mix.dtype), gates.norm.epsilon) * gates.norm.weight)
    if gates.mixes:
        kept = found[:, 2 * STREAMS :].unflatten(1, (STREAMS, STREAMS)).softmax(2) + epsilon
        for axis in [1] + [2, 1] * (gates.rounds - 1):
            kept = kept / (kept.sum(axis, keepdim=True) + epsilon)
        mix[:, :STREAMS], mix[:, STREAMS:] = 2 * found[:, STREAMS : 2 * STREAMS].sigmoid(), kept.flatten(1)


def _normed(x: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(1, keepdim=True) + epsilon).rsqrt()
