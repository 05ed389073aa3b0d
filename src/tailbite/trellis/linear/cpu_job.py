"""The numbers that the kernels of a product on a CPU read."""

from typing import Any

import numpy as np

from tailbite.runtime.cpu import ARGUMENTS, pointer, subroutine

# Of a job. INPUTS is room for the rounded inputs. Row i reads row i of X, or row SOURCES[i] if that is not null.
PRODUCT, X, X_STRIDE, ROWS, WIDTH, RESIDUAL, Y, INPUTS, GROUPS, SOURCES, THREADS = range(ARGUMENTS, ARGUMENTS + 11)
# Of the product that it names, and of each matrix, which follow the product's. A panel is 128 columns.
BLOCKS, PANELS, Y_WIDTH, INPUT, WEIGHT, CONSTANTS, COUNT, MATRICES = range(8)
TRELLIS, SUH, SVH, BIAS, COLUMNS, OUT_FEATURES, FIRST_OUTPUT, FIRST_PANEL = range(8)
WORDS, HALVES, DECODER, ROW_MULTIPLIER, MATRIX_FIELDS = range(8, 13)  # WORDS are a tile's; HALVES is 0 for mul1
# GROUPS holds their count, and then these for each: a run of rows, and which of a stack of matrices they meet.
EXPERT, FIRST_ROW, END_ROW, GROUP_FIELDS = range(4)

GROUP_ROWS = 256  # at most. They share the decoding of a weight, and a panel of their sums stays in the second cache.


@subroutine
def matrix_of(job: Any, number: int) -> Any:
    return pointer(job[PRODUCT] + 8 * (MATRICES + number * MATRIX_FIELDS), np.int64)


@subroutine
def count_groups(job: Any) -> int:
    return pointer(job[GROUPS], np.int64)[0]


@subroutine
def group_of(job: Any, number: int) -> Any:
    return pointer(job[GROUPS] + 8 * (1 + number * GROUP_FIELDS), np.int64)


@subroutine
def first_input(job: Any, matrix: int, group: Any, block: int) -> int:
    """Where in INPUTS, counted in blocks, that block of the group's first row lies. Those of its other rows follow."""
    blocks = pointer(job[PRODUCT], np.int64)[BLOCKS]
    return (matrix * job[ROWS] + group[FIRST_ROW]) * blocks + block * (group[END_ROW] - group[FIRST_ROW])
