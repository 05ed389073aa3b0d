"""The first kernel of a product on a CPU: rows are normed or activated, rotated for each matrix, and rounded."""

import math
from functools import cache
from typing import Any

import numpy as np

from tailbite.rowwise.reference import ACTIVATIONS
from tailbite.runtime.cpu import Kernel, integer, pieces, pointer, subroutine, vectorised
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.cpu_job import (
    BLOCKS,
    CONSTANTS,
    COUNT,
    END_ROW,
    EXPERT,
    FIRST_ROW,
    HALVES,
    INPUT,
    INPUTS,
    PRODUCT,
    SOURCES,
    SUH,
    WEIGHT,
    WIDTH,
    WORDS,
    X_STRIDE,
    X,
    count_groups,
    first_input,
    group_of,
    matrix_of,
)
from tailbite.trellis.linear.cpu_tiles import INPUT_BYTES, gate_block, rotate_input, round_input
from tailbite.trellis.linear.plan import ACTIVATED, NORMED

_GELU, _RELU2 = (list(ACTIVATIONS).index(name) for name in ("gelu_tanh", "relu2"))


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


@vectorised
def _squares(block: int) -> float:
    values, total = pointer(block, np.float32), 0.0
    for i in range(BLOCK):
        total += np.float64(values[i]) * values[i]
    return total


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
        constants, weight = pointer(product[CONSTANTS], np.float64), pointer(product[WEIGHT], np.float32)
        squares = 0.0
        for start in range(0, width, BLOCK):
            squares += _squares(to + 4 * start)
        scale, offset = np.float32(1 / math.sqrt(squares / width + constants[0])), np.float32(constants[1])
        for i in range(width):
            values[i] *= scale * (weight[i] + offset)
    elif kind == ACTIVATED:
        _activate(pointer(product[CONSTANTS], np.float64), job[X] + 4 * row * job[X_STRIDE], width, to)


@cache
def inputs_kernel() -> Kernel:
    def prepare(job: Any) -> None:
        product, groups = pointer(job[PRODUCT], np.int64), count_groups(job)
        blocks, current = product[BLOCKS], 0
        memory = np.empty((blocks + 1) * 4 * BLOCK + 64, np.uint8)
        rotated = integer(memory.ctypes.data) + 63 & -64
        taken = rotated + 4 * BLOCK
        for row in pieces(job, group_of(job, groups - 1)[END_ROW] if groups else 0):
            while row >= group_of(job, current)[END_ROW]:
                current += 1
            group = group_of(job, current)
            take_input(job, product, pointer(job[SOURCES], np.int64)[row] if job[SOURCES] else row, taken)
            for number in range(product[COUNT]):
                matrix = matrix_of(job, number)
                for block in range(blocks):
                    scales = matrix[SUH] + 2 * BLOCK * (group[EXPERT] * blocks + block)
                    rotate_input(0, (taken + 4 * BLOCK * block, scales, rotated))
                    place = first_input(job, number, group, block) + row - group[FIRST_ROW]
                    round_input(0, (rotated, matrix[HALVES], matrix[WORDS], job[INPUTS] + place * INPUT_BYTES))
        memory[0] = 0  # Its last use: numba would free it while its addresses were held.

    return Kernel(prepare)
