"""Low-rank updates behind the CPU's packed product, as two kernels that a recording can hold."""

from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from tailbite.runtime.cpu import Kernel, integer, pieces, pointer, vectorised
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.cpu_fused import Product
from tailbite.trellis.linear.cpu_inputs import take_input
from tailbite.trellis.linear.cpu_job import BLOCKS, PRODUCT, ROWS, WIDTH, Y_WIDTH, Y
from tailbite.trellis.linear.low_rank import RANK_MULTIPLE, Update

MOST_ROWS = 16  # Beyond this, torch multiplies by the updates more quickly.
_WEIGHTS_PER_MICROSECOND = 2500  # On one core, roughly.
_PIECE_COLUMNS = 512

# A job has the numbers of the product's, and then these.
INNER, ALL_RANKS, DOWNS, COUNT, TABLE = range(Y + 1, Y + 6)
# The numbers in TABLE for each piece of the outputs.
UP, UP_STRIDE, FIRST_RANK, RANKS, FIRST_COLUMN, COLUMNS, PIECE_FIELDS = range(7)


@vectorised
def _four_dots(row: int, weights: int, width: int, to: int) -> None:
    x, down, sums = pointer(row, np.float32), pointer(weights, np.float32), pointer(to, np.float32)
    a = b = c = d = np.float32(0)
    for i in range(width):
        a += x[i] * down[i]
        b += x[i] * down[width + i]
        c += x[i] * down[2 * width + i]
        d += x[i] * down[3 * width + i]
    sums[0], sums[1], sums[2], sums[3] = a, b, c, d


@vectorised
def _add_four_rows(factors: int, weights: int, stride: int, width: int, to: int) -> None:
    four, up, y = pointer(factors, np.float32), pointer(weights, np.float32), pointer(to, np.float32)
    a, b, c, d = four[0], four[1], four[2], four[3]
    for i in range(width):
        y[i] += a * up[i] + b * up[stride + i] + c * up[2 * stride + i] + d * up[3 * stride + i]


@cache
def _kernels() -> tuple[Kernel, Kernel]:
    def shrink(job: Any) -> None:
        product = pointer(job[PRODUCT], np.int64)
        row_bytes = 4 * BLOCK * product[BLOCKS]
        memory = np.empty(job[ROWS] * row_bytes, np.uint8)
        taken = integer(memory.ctypes.data)
        for row in range(job[ROWS]):
            take_input(job, product, row, taken + row * row_bytes)
        for piece in pieces(job, job[ALL_RANKS] // RANK_MULTIPLE):
            for row in range(job[ROWS]):
                to = job[INNER] + 4 * (row * job[ALL_RANKS] + piece * RANK_MULTIPLE)
                _four_dots(taken + row * row_bytes, pointer(job[DOWNS], np.int64)[piece], job[WIDTH], to)
        memory[0] = 0  # Its last use: numba would free it while its address was held.

    def expand(job: Any) -> None:
        y_width = pointer(job[PRODUCT], np.int64)[Y_WIDTH]
        for number in pieces(job, job[COUNT]):
            piece = pointer(job[TABLE] + 8 * PIECE_FIELDS * number, np.int64)
            for rank in range(0, piece[RANKS], RANK_MULTIPLE):
                for row in range(job[ROWS]):
                    factors = job[INNER] + 4 * (row * job[ALL_RANKS] + piece[FIRST_RANK] + rank)
                    to = job[Y] + 4 * (row * y_width + piece[FIRST_COLUMN])
                    up = piece[UP] + 4 * rank * piece[UP_STRIDE]
                    _add_four_rows(factors, up, piece[UP_STRIDE], piece[COLUMNS], to)

    return Kernel(shrink), Kernel(expand)


class AdaptedProduct:
    """`product`, with an update or None for each of its matrices, whose outputs have `widths`."""

    def __init__(self, product: Product, updates: Sequence[Update | None], widths: Sequence[int]) -> None:
        updates = [update and update.to(torch.float32) for update in updates]
        downs, table, first_column = array("q"), array("q"), 0
        for update, width in zip(updates, widths, strict=True):
            if update:
                down, up = update
                for start in range(0, width, _PIECE_COLUMNS):
                    table.extend((up.data_ptr() + 4 * start, up.stride(0), RANK_MULTIPLE * len(downs), len(up)))
                    table.extend((first_column + start, min(_PIECE_COLUMNS, width - start)))
                downs.extend(down.data_ptr() + 4 * rank * down.stride(0) for rank in range(0, len(down), RANK_MULTIPLE))
            first_column += width
        self._product, self._ranks, self._held = product, RANK_MULTIPLE * len(downs), (updates, downs, table)
        self._numbers = self._ranks, downs.buffer_info()[0], len(table) // PIECE_FIELDS, table.buffer_info()[0]
        sizes = (sum(tensor.numel() for tensor in side) for side in zip(*filter(None, updates), strict=True))
        self._steps = [
            (kernel, size / _WEIGHTS_PER_MICROSECOND) for kernel, size in zip(_kernels(), sizes, strict=True)
        ]

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        if x.dtype != torch.float32:
            return self(x.float(), None if residual is None else residual.float()).to(x.dtype)
        y, inner = self._product(x, residual), x.new_empty((len(x), self._ranks))
        job = *self._product.job(x, None, y), inner.data_ptr(), *self._numbers
        for kernel, row_microseconds in self._steps:
            kernel.run(*job, microseconds=len(x) * row_microseconds)
        return y
