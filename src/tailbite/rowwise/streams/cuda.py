"""Launches of streams.cu, for fp16 or bf16 streams."""

from functools import cache

import torch
from torch import Tensor

from tailbite.rowwise.streams.reference import Gates, Update
from tailbite.runtime.device import Card, card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program

_SLICE, _MOST_TILE, _READERS = 128, 32, 512


@cache
def kernels(dtype: torch.dtype, facts: Card) -> dict[str, Kernel]:
    constants = {"BF16": dtype == torch.bfloat16, "SLICE": _SLICE, "MOST_TILE": _MOST_TILE, "READERS": _READERS}
    program = Program.of("rowwise/streams/streams.cu", **constants)
    shapes = {"merge": (_SLICE, 0), "project": (_SLICE, 4 * _MOST_TILE * _SLICE), "collapse": (_READERS, _READERS // 8)}
    return {name: Kernel(program, name, *shape, facts.overlaps) for name, shape in shapes.items()}


def merge(streams: Tensor, update: Update) -> None:
    rows, _, hidden = streams.shape
    kernel = kernels(streams.dtype, card(streams.device))["merge"]
    kernel.launch(streams.device, (rows, -(-hidden // (8 * _SLICE))), streams, update, rows, hidden)


def read(streams: Tensor, update: Update | None, gates: Gates, x: Tensor, mix: Tensor) -> None:
    (rows, _, hidden), device, facts = streams.shape, streams.device, card(streams.device)
    slices, (weight, norm_epsilon, _) = -(-hidden // _SLICE), gates.norm or (None, 0.0, 0.0)
    # A longer tile reads the weights less often, but each processor should have a few blocks.
    tile = min(-(-rows * slices // (4 * facts.processors)), _MOST_TILE)
    arguments = (
        streams, update or (None, None), rows, hidden, gates.weight, gates.base, gates.scale, len(gates.base),
        gates.rounds, weight, mix.new_empty(rows, slices, 32), tile, x, mix, float(gates.rms_epsilon),
        float(gates.epsilon), float(norm_epsilon),
    )  # fmt: skip
    found = kernels(streams.dtype, facts)
    found["project"].launch(device, (-(-rows // tile), slices), *arguments)
    found["collapse"].launch(device, (rows, 1 + gates.mixes), *arguments)
