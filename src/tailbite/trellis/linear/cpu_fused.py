"""The packed product of few rows on a CPU, with what `linear_cuda.fused` takes in, as one call of one kernel."""

import math
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from tailbite.rowwise.reference import ACTIVATIONS, Activation, Norm
from tailbite.runtime.cpu import ARGUMENTS, PIECES, Kernel, claim, integer, pointer, subroutine
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.cpu_tiles import (
    INPUT_BYTES,
    add_halves,
    count_arrival,
    gate_block,
    multiply_block,
    rotate_input,
    rotate_output,
    round_input,
    variant_of,
)
from tailbite.trellis.linear.cuda import Matrix
from tailbite.trellis.linear.plan import ACTIVATED, NORMED, input_kind

# The packed product decodes the weights once for each row, so beyond this many rows a slab and a matmul are quicker.
FEW_ROWS = {"3inst": 2, "mcg": 2, "mul1": 4}
WEIGHTS_PER_MICROSECOND = 10_000  # On one core, roughly.
_PIECE_TILES = 4  # The width of one thread's piece of a product. It divides the 8 tiles of a panel.
_PANEL_PIECES = 8 // _PIECE_TILES
_GELU, _RELU2 = (list(ACTIVATIONS).index(name) for name in ("gelu_tanh", "relu2"))

# The numbers of a job; of the product that it names; and of each matrix, which follow the product's.
PRODUCT, X, X_STRIDE, ROWS, WIDTH, RESIDUAL, Y = range(ARGUMENTS, ARGUMENTS + 7)
BLOCKS, ALL_PIECES, Y_WIDTH, INPUT, WEIGHT, CONSTANTS, SUMS, ARRIVALS, MATRICES = range(9)
TRELLIS, SUH, SVH, BIAS, COLUMNS, OUT_FEATURES, FIRST_OUTPUT, FIRST_PIECE, END_PIECE, MATRIX_FIELDS = range(10)


@subroutine
def _activate(settings: Any, source: int, width: int, to: int) -> None:
    """`settings` are the fields of an Activation. The row's first input lies at `to` already, padded with zeros."""
    function, gated, late = int(settings[0]), settings[1] != 0, settings[3] != 0
    limit, sharpness, lift = np.float32(settings[2] or np.inf), np.float32(settings[4]), np.float32(settings[5])
    before, after = (np.float32(np.inf), limit) if late else (limit, np.float32(np.inf))
    values, ups = pointer(to, np.float32), pointer(source + 4 * width, np.float32)
    for i in range(width):  # Comparisons keep a NaN, which min and max might drop.
        values[i] = (before if values[i] > before else values[i]) * sharpness
    if function == _RELU2:
        for i in range(width):
            values[i] = np.float32(0) if values[i] < 0 else values[i] * values[i]
    else:
        for start in range(0, width, BLOCK):
            gate_block(0, (to + 4 * start, function == _GELU))
    bluntness = np.float32(1) / sharpness
    for i in range(width):
        value = values[i] * bluntness
        values[i] = after if value > after else value
    for i in range(width if gated else 0):
        values[i] *= (limit if ups[i] > limit else -limit if ups[i] < -limit else ups[i]) + lift


@subroutine
def take_input(job: Any, product: Any, row: int, to: int) -> None:
    """One row, normed or activated, and padded with zeros."""
    width, size, kind = job[WIDTH], product[BLOCKS] * BLOCK, product[INPUT]
    x, values = pointer(job[X] + 4 * row * job[X_STRIDE], np.float32), pointer(to, np.float32)
    for i in range(width):
        values[i] = x[i]
    for i in range(width, size):
        values[i] = 0
    if kind == NORMED:
        constants, weight, squares = pointer(product[CONSTANTS], np.float64), pointer(product[WEIGHT], np.float32), 0.0
        for i in range(width):
            squares += x[i] * x[i]
        scale, offset = np.float32(1 / math.sqrt(squares / width + constants[0])), np.float32(constants[1])
        for i in range(width):
            values[i] *= scale * (weight[i] + offset)
    elif kind == ACTIVATED:
        _activate(pointer(product[CONSTANTS], np.float64), job[X] + 4 * row * job[X_STRIDE], width, to)


@subroutine
def _rotate_inputs(job: Any, blocks: int, suh: int, taken: int, to: int, integers: bool) -> None:
    for block in range(job[ROWS] * blocks):
        address = to + block * INPUT_BYTES
        source, values = pointer(taken + 4 * BLOCK * block, np.float32), pointer(address, np.float32)
        for i in range(BLOCK):
            values[i] = source[i]
        rotate_input(0, (address, suh + block % blocks * BLOCK * 2))
        if integers:
            round_input(0, (address,))


@subroutine
def _write_panel(job: Any, product: Any, matrix: Any, panel: int) -> None:
    first = panel * BLOCK - matrix[FIRST_PIECE] * 16 * _PIECE_TILES
    for row in range(job[ROWS]):
        address = product[SUMS] + (row * product[ALL_PIECES] // _PANEL_PIECES + panel) * 4 * BLOCK
        rotate_output(0, (address, matrix[SVH] + first * 2))
        if matrix[BIAS]:
            add_halves(0, (address, matrix[BIAS] + first * 2))
        at, count = (
            4 * (row * product[Y_WIDTH] + matrix[FIRST_OUTPUT] + first),
            min(BLOCK, matrix[OUT_FEATURES] - first),
        )
        values, y = pointer(address, np.float32), pointer(job[Y] + at, np.float32)
        for i in range(count if job[RESIDUAL] else 0):
            values[i] += pointer(job[RESIDUAL] + at, np.float32)[i]
        for i in range(count):
            y[i] = values[i]


@subroutine
def _matrix_of(job: Any, piece: int) -> int:
    address = job[PRODUCT] + 8 * MATRICES
    while piece >= pointer(address, np.int64)[END_PIECE]:
        address += 8 * MATRIX_FIELDS
    return address


@cache
def _kernel(codebook: str, words: int) -> Kernel:
    variant, tile_bytes, integers = variant_of(codebook, words), 4 * words, codebook == "mul1"

    def product(job: Any) -> None:
        """Each thread rotates the inputs for itself, and whichever completes a panel writes it: none ever waits."""
        fields, rows = pointer(job[PRODUCT], np.int64), job[ROWS]
        blocks, count = fields[BLOCKS], fields[ALL_PIECES]
        piece, rotated_for = claim(job, PIECES), 0
        memory = np.empty(rows * blocks * (4 * BLOCK + INPUT_BYTES) + 64, np.uint8)
        taken = integer(memory.ctypes.data) + 63 & -64
        inputs = taken + rows * blocks * 4 * BLOCK
        for row in range(rows if piece < count else 0):
            take_input(job, fields, row, taken + row * blocks * 4 * BLOCK)
        while piece < count:
            address = _matrix_of(job, piece)
            matrix = pointer(address, np.int64)
            if address != rotated_for:
                _rotate_inputs(job, blocks, matrix[SUH], taken, inputs, integers)
                rotated_for = address
            stride = matrix[COLUMNS] * tile_bytes
            first = matrix[TRELLIS] + (piece - matrix[FIRST_PIECE]) * _PIECE_TILES * tile_bytes
            following, ahead = count, 8 * stride
            for row in range(rows):
                totals = pointer(fields[SUMS] + (row * count + piece) * _PIECE_TILES * 64, np.float32)
                for i in range(16 * _PIECE_TILES):
                    totals[i] = 0
            for block in range(blocks):
                if block == blocks - 1:  # The next piece is claimed early, so that its first tiles can be fetched.
                    following = claim(job, PIECES)
                    ahead = (following - piece) * _PIECE_TILES * tile_bytes - 8 * block * stride
                for column in range(_PIECE_TILES):
                    tiles = first + 8 * block * stride + column * tile_bytes
                    for row in range(rows):
                        x = inputs + (row * blocks + block) * INPUT_BYTES
                        sums = fields[SUMS] + ((row * count + piece) * _PIECE_TILES + column) * 64
                        multiply_block(variant, (tiles, stride, ahead, x, sums))
            panel = piece // _PANEL_PIECES
            if count_arrival(0, (fields[ARRIVALS] + 8 * panel,)) % _PANEL_PIECES == 0:
                _write_panel(job, fields, matrix, panel)
            piece = following
        memory[0] = 0  # Its last use: numba would free it while its addresses were held.

    return Kernel(product, variant)


class Product:
    """Contiguous matrices of one format, ready to multiply up to FEW_ROWS rows. It serves one caller at a time."""

    def __init__(
        self,
        matrices: Sequence[Matrix],
        codebook: str,
        *,
        norm: Norm | None = None,
        gate: str | Activation | None = None,
    ) -> None:
        strips, _, halves = matrices[0].trellis.shape
        fields: list[int] = []
        pieces = width = 0
        for trellis, suh, svh, bias, out_features in matrices:
            fields += trellis.data_ptr(), suh.data_ptr(), svh.data_ptr(), 0 if bias is None else bias.data_ptr()
            end = pieces + trellis.shape[1] // _PIECE_TILES
            fields += trellis.shape[1], out_features, width, pieces, end
            pieces, width = end, width + out_features
        weight, constants = (norm.weight.float(), array("d", norm[1:])) if norm else (None, array("d"))
        if activation := Activation.of(gate) if gate else None:
            constants = array("d", (list(ACTIVATIONS).index(activation.name), *activation[1:]))
        sums = np.empty((FEW_ROWS[codebook], pieces * 16 * _PIECE_TILES), np.float32)
        arrivals = array("q", bytes(8 * pieces // _PANEL_PIECES))  # They count on from call to call.
        numbers = array("q", (
            strips // 8, pieces, width, input_kind(gate or ("norm" if norm else "bare")),
            0 if weight is None else weight.data_ptr(), constants.buffer_info()[0], sums.ctypes.data,
            arrivals.buffer_info()[0], *fields,
        ))  # fmt: skip
        self._held = matrices, weight, constants, sums, arrivals, numbers
        self._address, self._width = numbers.buffer_info()[0], width
        self._inputs = activation.inputs if activation else 1
        self._row_microseconds = strips * pieces * _PIECE_TILES * 256 / WEIGHTS_PER_MICROSECOND
        self._kernel = _kernel(codebook, halves // 2)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        """x is [rows, in_features], or twice as wide for a gate, with a dense last axis. `residual` is contiguous."""
        if x.dtype != torch.float32:
            return self(x.float(), None if residual is None else residual.float()).to(x.dtype)
        y = x.new_empty((x.shape[0], self._width))
        self._kernel.run(*self.job(x, residual, y), microseconds=x.shape[0] * self._row_microseconds)
        return y

    def job(self, x: torch.Tensor, residual: torch.Tensor | None, y: torch.Tensor) -> tuple[int, ...]:
        """The numbers from PRODUCT to Y."""
        (rows, width), added = x.shape, 0 if residual is None else residual.data_ptr()
        return self._address, x.data_ptr(), x.stride(0), rows, width // self._inputs, added, y.data_ptr()
