"""The integer product on a CPU for plain weights, which are rounded to the thousand steps of mul1's grid.

For some dozens of rows it is twice as quick as fp32 and takes half the memory, with an error of about a hundredth.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tailbite.runtime.cpu import ARGUMENTS, Kernel, integer, pieces, pointer, prefetch
from tailbite.trellis.format.codebooks import MUL1_OFFSET, MUL1_SLOPE
from tailbite.trellis.format.packing import TILE
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.cpu_decoding import COLUMNS_AT_ONCE, DECODED_BYTES, paired_rows
from tailbite.trellis.linear.cpu_tiles import INPUT_BYTES, multiply_rows, round_input

_REACH = 500 * MUL1_SLOPE  # of an output's largest weight; the grid goes 510 steps each way
_PANEL = COLUMNS_AT_ONCE * TILE  # outputs
_FETCHED = 192  # bytes of the next block of weights for each row, so that all is fetched by the 43rd
_ROUNDED_AT_ONCE = 1024  # outputs
_PRODUCTS_PER_MICROSECOND = 50_000

_X, _ROWS, _INPUTS, _WEIGHTS, _SCALES, _OUTPUTS, _Y = range(ARGUMENTS, ARGUMENTS + 7)


def _multiply(job: Any) -> None:
    """Each thread rounds all the inputs for itself, and then takes a panel at a time."""
    blocks, rows = -(-job[_INPUTS] // BLOCK), job[_ROWS]
    memory = np.empty(64 + 4 * BLOCK + rows * (4 * _PANEL + blocks * INPUT_BYTES), np.uint8)
    spare = integer(memory.ctypes.data) + 63 & -64
    sums = spare + 4 * BLOCK
    inputs, values, totals = sums + rows * 4 * _PANEL, pointer(spare, np.float32), pointer(sums, np.float32)
    for row in range(rows):
        for block in range(blocks):
            x = pointer(job[_X] + 4 * (row * job[_INPUTS] + block * BLOCK), np.float32)
            count = min(BLOCK, job[_INPUTS] - block * BLOCK)
            for i in range(count):
                values[i] = x[i]
            for i in range(count, BLOCK):
                values[i] = 0
            round_input(0, (spare, 0, 0, inputs + (block * rows + row) * INPUT_BYTES))
    for panel in pieces(job, -(-job[_OUTPUTS] // _PANEL)):
        for i in range(rows * _PANEL):
            totals[i] = 0
        for block in range(blocks):
            weights, row = job[_WEIGHTS] + (panel * blocks + block) * DECODED_BYTES, integer(0)
            depth, fetched = min(BLOCK, job[_INPUTS] - block * BLOCK + TILE - 1 & -TILE), 0
            while row < rows:
                row = multiply_rows(weights, inputs + block * rows * INPUT_BYTES, depth, sums, row, rows)
                while fetched < min(row * _FETCHED, DECODED_BYTES):
                    prefetch(weights + DECODED_BYTES + fetched)
                    fetched += 64
        for column in range(COLUMNS_AT_ONCE):
            first = panel * _PANEL + column * TILE
            scales = pointer(job[_SCALES] + 4 * first, np.float32)
            for row in range(rows):
                y = pointer(job[_Y] + 4 * (row * job[_OUTPUTS] + first), np.float32)
                for i in range(min(TILE, job[_OUTPUTS] - first)):
                    y[i] = totals[(column * rows + row) * TILE + i] * scales[i]
    memory[0] = 0  # Its last use: numba would free it while its addresses were held.


@cache
def _kernel() -> Kernel:
    return Kernel(_multiply)


class CoarseLinear:
    """x weight' + bias in fp32, for a weight [outputs, inputs] of any floating type."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        (self._outputs, self._inputs), self._bias = weight.shape, bias
        weights, scales = zip(*map(_rounded, weight.split(_ROUNDED_AT_ONCE)), strict=True)
        self._weights, self._scales = torch.cat(weights), torch.cat(scales)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(x.shape[:-1].numel(), self._inputs).float().contiguous()
        y = rows.new_empty(*x.shape[:-1], self._outputs)
        _kernel().run(
            *(rows.data_ptr(), *rows.shape, self._weights.data_ptr(), self._scales.data_ptr()),
            *(self._outputs, y.data_ptr()),
            microseconds=len(rows) * self._weights.numel() / _PRODUCTS_PER_MICROSECOND,
        )
        return y if self._bias is None else y.add_(self._bias)


def _rounded(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As `multiply_rows` reads them, int16 [panels, blocks, columns, pairs, 16 x 2], and each output's scale."""
    weight = functional.pad(weight.float(), (0, -weight.shape[1] % BLOCK, 0, -len(weight) % _PANEL))
    scales = weight.abs().amax(1) / _REACH
    steps = (weight / scales[:, None]).nan_to_num_(0, 0, 0).sub_(MUL1_OFFSET).div_(MUL1_SLOPE).round_().short()
    tiles = steps.view(-1, TILE)
    paired = tiles.gather(1, torch.tensor(paired_rows(0), device="cpu").expand(tiles.shape)).view(torch.int32)
    paired = paired.view(len(steps) // _PANEL, COLUMNS_AT_ONCE, TILE, -1, BLOCK // 2)
    return paired.permute(0, 3, 1, 4, 2).contiguous().view(torch.int16), scales
