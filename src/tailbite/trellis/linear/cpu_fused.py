"""The packed product on a CPU, with what `linear_cuda.fused` takes in, as two kernels."""

from array import array
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from tailbite.rowwise.reference import ACTIVATIONS, Activation, Norm
from tailbite.runtime.cpu import PIECES, Kernel, call, claim, integer, pointer, subroutine
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear import cpu_decoding as decoding
from tailbite.trellis.linear import cpu_job as at
from tailbite.trellis.linear import cpu_row
from tailbite.trellis.linear.cpu_inputs import inputs_kernel
from tailbite.trellis.linear.cpu_job import count_groups, first_input, group_of, matrix_of
from tailbite.trellis.linear.cpu_tiles import (
    DROPPED_BITS,
    INPUT_BYTES,
    ROWS_AT_ONCE,
    add_halves,
    multiply_rows,
    rotate_output,
)
from tailbite.trellis.linear.cuda import Matrix
from tailbite.trellis.linear.plan import input_kind

# On one core, roughly.
WEIGHTS_PER_MICROSECOND = 12_000
_INPUTS_PER_MICROSECOND = 1000

_MOST_TASKS = 8  # in a piece
_LEAST_PIECES = 4  # for each thread, so that a slow one holds up little


@subroutine
def _find(job: Any, task: int) -> tuple[Any, int, int, int, int]:
    """A task is one panel for one group: its group, matrix, panel in that, first tile, and the bytes of a strip."""
    product = pointer(job[at.PRODUCT], np.int64)
    group, panel, number = group_of(job, task // product[at.PANELS]), task % product[at.PANELS], product[at.COUNT] - 1
    while panel < matrix_of(job, number)[at.FIRST_PANEL]:
        number -= 1
    matrix = matrix_of(job, number)
    panel, stride = panel - matrix[at.FIRST_PANEL], 4 * matrix[at.WORDS] * matrix[at.COLUMNS]
    tiles = matrix[at.TRELLIS] + group[at.EXPERT] * 8 * product[at.BLOCKS] * stride + panel * 32 * matrix[at.WORDS]
    return group, number, panel, tiles, stride


@subroutine
def _write_panel(job: Any, group: Any, matrix: Any, panel: int, sums: int, spare: int) -> None:
    first, y_width = panel * BLOCK, pointer(job[at.PRODUCT], np.int64)[at.Y_WIDTH]
    halves = 2 * (group[at.EXPERT] * 16 * matrix[at.COLUMNS] + first)
    rows, count = group[at.END_ROW] - group[at.FIRST_ROW], min(BLOCK, matrix[at.OUT_FEATURES] - first)
    for row in range(rows):
        place = 4 * ((group[at.FIRST_ROW] + row) * y_width + matrix[at.FIRST_OUTPUT] + first)
        rotate_output(0, (sums + 64 * row, 64 * rows, matrix[at.SVH] + halves, spare))
        if matrix[at.BIAS]:
            add_halves(0, (spare, matrix[at.BIAS] + halves))
        values, y = pointer(spare, np.float32), pointer(job[at.Y] + place, np.float32)
        residual = pointer(job[at.RESIDUAL] + place, np.float32)
        for i in range(count if job[at.RESIDUAL] else 0):
            values[i] += residual[i]
        for i in range(count):
            y[i] = values[i]


@subroutine
def _multiply_block(order_address: int, matrix: Any, tiles: int, ahead: int, inputs: int, sums: int, rows: int) -> None:
    """Of 8 x 8 tiles. A few at a time are decoded into the first cache, and there meet all rows."""
    order = pointer(order_address, np.int64)
    if rows == 1:
        order[decoding.TILES], order[decoding.AHEAD] = tiles, ahead
        order[cpu_row.INPUTS], order[cpu_row.SUMS] = inputs, sums
        call(matrix[at.ROW_MULTIPLIER], order_address)
        return
    for column in range(0, 8, decoding.COLUMNS_AT_ONCE):
        order[decoding.TILES] = tiles + 4 * matrix[at.WORDS] * column
        order[decoding.AHEAD] = ahead + column * order[decoding.AHEAD_STRIDE]
        call(matrix[at.DECODER], order_address)
        row = integer(0)
        while row < rows:
            row = multiply_rows(order[decoding.DECODED], inputs, integer(BLOCK), sums + 64 * column * rows, row, rows)


@cache
def _kernel() -> Kernel:
    def multiply(job: Any) -> None:
        """A piece is a run of tasks, which advance together. Memory gives long runs of a strip more quickly."""
        product, most_rows = pointer(job[at.PRODUCT], np.int64), min(job[at.ROWS], at.GROUP_ROWS)
        blocks, tasks = product[at.BLOCKS], product[at.PANELS] * count_groups(job)
        widest = min(_MOST_TASKS, at.GROUP_ROWS // max(most_rows, 1))
        count = min(tasks, job[at.THREADS] * max(_LEAST_PIECES, -(-tasks // (widest * job[at.THREADS]))))
        sums_bytes = 4 * BLOCK * most_rows
        memory = np.empty(8 * cpu_row.ROW_FIELDS + 64 + decoding.DECODED_BYTES + widest * sums_bytes, np.uint8)
        order_address = integer(memory.ctypes.data)
        decoded = order_address + 8 * cpu_row.ROW_FIELDS + 63 & -64
        sums, order = decoded + decoding.DECODED_BYTES, pointer(order_address, np.int64)
        order[decoding.DECODED], order[decoding.SHIFT] = decoded, DROPPED_BITS
        piece = claim(job, PIECES)
        while piece < count:
            first, end = piece * tasks // count, (piece + 1) * tasks // count
            group, number, panel, tiles, order[decoding.STRIDE] = _find(job, first)
            for block in range(blocks):
                for task in range(first, end):
                    later, below = (task + 1, block) if task + 1 < end else (first, block + 1)
                    if below == blocks:  # The next piece is claimed early, so that its first tiles can be fetched.
                        piece = claim(job, PIECES)
                        later, below = min(piece, count - 1) * tasks // count, 0
                    found, own = _find(job, later), sums + (task - first) * sums_bytes
                    ahead, order[decoding.AHEAD_STRIDE] = found[3] + 8 * below * found[4], found[4]
                    matrix, rows = matrix_of(job, number), group[at.END_ROW] - group[at.FIRST_ROW]
                    for i in range(0 if block else rows * BLOCK):
                        pointer(own, np.float32)[i] = 0
                    inputs = job[at.INPUTS] + first_input(job, number, group, block) * INPUT_BYTES
                    _multiply_block(order_address, matrix, tiles, ahead, inputs, own, rows)
                    if block == blocks - 1:
                        _write_panel(job, group, matrix, panel, own, decoded)
                    group, number, panel, tiles, order[decoding.STRIDE] = found[0], found[1], found[2], ahead, found[4]
        memory[0] = 0  # Its last use: numba would free it while its addresses were held.

    return Kernel(multiply)


@lru_cache(maxsize=256)
def _even_groups(rows: int) -> "array[int]":
    count = -(-rows // at.GROUP_ROWS)
    ends = [-(-number * rows // count // ROWS_AT_ONCE) * ROWS_AT_ONCE for number in range(count)]
    return array("q", (count, *(field for first, end in pairwise([*ends, rows]) for field in (0, first, end))))


class Product:
    """Contiguous matrices on one input, in one codebook or each in its own. Each may be a stack of experts."""

    def __init__(
        self,
        matrices: Sequence[Matrix],
        codebook: str | Sequence[str],
        *,
        norm: Norm | None = None,
        gate: str | Activation | None = None,
    ) -> None:
        codebooks = [codebook] * len(matrices) if isinstance(codebook, str) else codebook
        blocks, fields, panels, width = matrices[0].trellis.shape[-3] // 8, array("q"), 0, 0
        for (trellis, suh, svh, bias, out_features), own in zip(matrices, codebooks, strict=True):
            columns, words = trellis.shape[-2], trellis.shape[-1] // 2
            fields.extend((trellis.data_ptr(), suh.data_ptr(), svh.data_ptr(), 0 if bias is None else bias.data_ptr()))
            fields.extend((columns, out_features, width, panels, words, own != "mul1"))
            fields.extend((decoding.decoder(own, words).address, cpu_row.row_multiplier(own, words).address))
            panels, width = panels + columns // 8, width + out_features
        weight, constants = (norm.weight.float(), array("d", norm[1:])) if norm else (None, array("d"))
        if activation := Activation.of(gate) if gate else None:
            constants = array("d", (list(ACTIVATIONS).index(activation.name), *activation[1:]))
        numbers = array("q", (
            blocks, panels, width, input_kind(gate or ("norm" if norm else "bare")),
            0 if weight is None else weight.data_ptr(), constants.buffer_info()[0], len(matrices), *fields,
        ))  # fmt: skip
        self._held = matrices, weight, constants, numbers
        self._address, self._width = numbers.buffer_info()[0], width
        self._inputs, self._row_blocks = activation.inputs if activation else 1, len(matrices) * blocks
        self._row_microseconds = blocks * panels * BLOCK * BLOCK / WEIGHTS_PER_MICROSECOND
        self._prepare, self._multiply = inputs_kernel(), _kernel()

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        """x is [rows, in_features], or twice as wide for a gate, with a dense last axis."""
        if x.dtype != torch.float32:
            return self(x.float(), None if residual is None else residual.float()).to(x.dtype)
        groups = _even_groups(x.shape[0])
        return self._run(
            x, None if residual is None else residual.contiguous(), x.shape[0], groups.buffer_info()[0], 0, groups
        )

    def grouped(self, x: torch.Tensor, groups: torch.Tensor, sources: torch.Tensor | None = None) -> torch.Tensor:
        """For fp32 rows x, or x[sources], that meet the experts of their groups. Rows in no group are left unset."""
        rows, address = (x.shape[0], 0) if sources is None else (sources.shape[0], sources.data_ptr())
        return self._run(x, None, rows, groups.data_ptr(), address, None)

    def job(self, x: torch.Tensor, residual: torch.Tensor | None, y: torch.Tensor) -> tuple[int, ...]:
        """The numbers from PRODUCT to Y."""
        width, added = x.shape[1] // self._inputs, 0 if residual is None else residual.data_ptr()
        return self._address, x.data_ptr(), x.stride(0), y.shape[0], width, added, y.data_ptr()

    def _run(
        self, x: torch.Tensor, residual: torch.Tensor | None, rows: int, groups: int, sources: int, hold: object
    ) -> torch.Tensor:
        y, inputs = x.new_empty((rows, self._width)), x.new_empty(rows * self._row_blocks * INPUT_BYTES // 4)
        job = *self.job(x, residual, y), inputs.data_ptr(), groups, sources, torch.get_num_threads()
        shared = (rows - 1) * self._row_blocks * BLOCK / _INPUTS_PER_MICROSECOND  # A row is one thread's work.
        self._prepare.run(*job, microseconds=shared, hold=(self, hold))
        self._multiply.run(*job, microseconds=rows * self._row_microseconds)
        return y
