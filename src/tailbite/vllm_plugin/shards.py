"""A rank's share of a stored matrix.

The rotations mix runs of 128 channels, so a share holds the whole blocks that cover its inputs and outputs. It is
exact all the same: inputs outside it count as zeros, and outputs outside it are dropped.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, product
from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.errors import InputError
from tailbite.trellis.format.packing import TILE
from tailbite.trellis.format.rotation import BLOCK, padded
from tailbite.trellis.linear.module import MARKED_CODEBOOKS, TrellisLinear
from tailbite.trellis.linear.tensors import SUFFIXES, read_layer

LOADED = tuple(suffix for suffix in SUFFIXES if suffix != "bias")  # vLLM keeps a linear layer's bias itself
# For each axis of a tensor: whether it runs along inputs (0) or outputs (1), and the channels in one step of it.
_AXES = {
    "trellis": ((0, TILE), (1, TILE)), "suh": ((0, 1),), "svh": ((1, 1),), "su": ((0, 16),), "sv": ((1, 16),),
    "bias": ((1, 1),),
}  # fmt: skip


def cover(channels: range) -> range:
    """From the start of the first block that holds any of them."""
    return range(channels.start - channels.start % BLOCK, channels.stop)


def share(size: int, rank: int) -> range:
    return range(rank * size, (rank + 1) * size)


def overlaps(channels: range, widths: Sequence[int]) -> list[range]:
    """What `channels` take of each of several matrices that lie side by side, in that matrix's own numbering."""
    starts = accumulate(widths, initial=0)
    return [
        range(min(max(channels.start - start, 0), width), min(max(channels.stop - start, 0), width))
        for start, width in zip(starts, widths, strict=False)
    ]


class Shard:
    """Collects a matrix's tensors, in any order, and keeps of each only what these inputs and outputs need."""

    def __init__(self, name: str, inputs: range, outputs: range) -> None:
        self.name, self.inputs, self.outputs = name, inputs, outputs
        self.tensors: dict[str, Tensor] = {}
        self._stored_outputs = outputs

    def load(self, suffix: str, tensor: Tensor, device: torch.device, *, offset: int = 0) -> None:
        """`offset`: the stored matrix has so many other outputs ahead of those that `outputs` numbers."""
        outputs = range(self.outputs.start + offset, self.outputs.stop + offset)
        cuts = []
        if suffix == "weight":
            cuts = [slice(outputs.start, outputs.stop), slice(self.inputs.start, self.inputs.stop)]
        for side, step in _AXES.get(suffix, ()):
            channels = cover((self.inputs, outputs)[side])
            cuts.append(slice(channels.start // step, padded(channels.stop) // step))
        if tensor.dim() < len(cuts) or any(cut.stop > size for cut, size in zip(cuts, tensor.shape, strict=False)):
            raise InputError(
                f"{self.name}.{suffix} is {list(tensor.shape)}, too small for inputs up to {self.inputs.stop} and "
                f"outputs up to {outputs.stop}: the checkpoint is damaged or its config.json belongs to another model"
            )
        place = tensor.device if suffix in MARKED_CODEBOOKS else device  # a marker is only read on the host
        self.tensors[suffix] = tensor[tuple(cuts)].to(place, copy=True, memory_format=torch.contiguous_format)
        self._stored_outputs = outputs

    def finish(self) -> "Piece":
        tensors, self.tensors = self.tensors, {}
        if "weight" in tensors and "trellis" not in tensors:
            return Piece(tensors["weight"], 0, 0)
        named = {f"{self.name}.{suffix}": tensor for suffix, tensor in tensors.items()}
        inputs, outputs = self.inputs, self._stored_outputs
        layer = read_layer(self.name, named, in_features=len(cover(inputs)), out_features=len(cover(outputs)))
        return Piece(layer, inputs.start % BLOCK, outputs.start % BLOCK)


class Piece(NamedTuple):
    """A finished share: a packed layer, or the weight [outputs, inputs] of one that the checkpoint keeps at 16 bits."""

    layer: TrellisLinear | Tensor
    foreign_inputs: int  # so many of the layer's first inputs and outputs belong to the rank before
    foreign_outputs: int


def read_expert(
    stored: Mapping[str, Tensor], keys: Sequence[str], hidden: int, inner: range, device: torch.device
) -> list[TrellisLinear]:
    """Layers whose MLP is this rank's term of the output of the expert that has gate, up and down under `keys`.

    Gate and up give their whole first block. Down's input scales are zeroed where that is another rank's, which spares
    the kernels a crop. Only the first rank adds down's bias.
    """
    *firsts, down = keys
    shards = [*(Shard(key, range(hidden), inner) for key in firsts), Shard(down, inner, range(hidden))]
    for shard, suffix in product(shards, SUFFIXES):
        if (name := f"{shard.name}.{suffix}") in stored and not (name == f"{down}.bias" and inner.start):
            shard.load(suffix, stored[name], device)
    pieces = [shard.finish() for shard in shards]
    layers = [piece.layer for piece in pieces if isinstance(piece.layer, TrellisLinear)]
    layers[-1].suh[: pieces[-1].foreign_inputs] = 0
    return layers
