"""A mixture's experts on a CPU. Rows are sorted by expert, so that those of one share the decoding of its weights."""

from functools import cache
from typing import Any

import numpy as np
import torch

from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime.cpu import ARGUMENTS, Kernel, integer, pieces, pointer, subroutine
from tailbite.trellis.experts.plain import Experts, Shared, Stack
from tailbite.trellis.linear.cpu_fused import Product
from tailbite.trellis.linear.cpu_job import END_ROW, EXPERT, FIRST_ROW, GROUP_FIELDS, GROUP_ROWS
from tailbite.trellis.linear.cuda import Matrix

_SUMS_PER_MICROSECOND = 4000  # On one core, roughly.
_PAIR_BYTES = 1 << 28  # Rows go in turns, so that the outputs of their experts take no more than this.

# A pair is a row and one of its choices. SOURCES has the row of each sorted pair, and PLACES where a pair went, or -1.
ROWS, TOP_K, PLACES = range(ARGUMENTS, ARGUMENTS + 3)
IDS, WIDE_IDS, KNOWN, NUMBERS, GROUPS, SOURCES = range(PLACES + 1, PLACES + 7)
WEIGHTS, OUTPUTS, WIDTH, SHARED, GATES, RESIDUAL, Y = range(PLACES + 1, PLACES + 8)


@subroutine
def _expert_of(job: Any, pair: int) -> int:
    """Where it lies in the stacks, or -1."""
    named = pointer(job[IDS], np.int64)[pair] if job[WIDE_IDS] else integer(pointer(job[IDS], np.int32)[pair])
    if not 0 <= named < job[KNOWN]:
        return integer(-1)
    return integer(pointer(job[NUMBERS], np.int32)[named]) if job[NUMBERS] else named


def _sort(job: Any) -> None:
    pairs, known = job[ROWS] * job[TOP_K], job[KNOWN]
    places, groups, sources = (
        pointer(job[PLACES], np.int64),
        pointer(job[GROUPS], np.int64),
        pointer(job[SOURCES], np.int64),
    )
    starts = np.zeros(known, np.int64)
    for pair in range(pairs):
        places[pair] = _expert_of(job, pair)
        if places[pair] >= 0:
            starts[places[pair]] += 1
    groups[0], end = 0, integer(0)
    for expert in range(known):
        end += starts[expert]
        starts[expert] = end - starts[expert]
        for first in range(starts[expert], end, GROUP_ROWS):
            group = 1 + groups[0] * GROUP_FIELDS
            groups[group + EXPERT], groups[group + FIRST_ROW] = expert, first
            groups[group + END_ROW] = min(first + GROUP_ROWS, end)
            groups[0] += 1
    for pair in range(pairs):
        expert = places[pair]
        if expert >= 0:
            places[pair] = starts[expert]
            sources[places[pair]] = pair // job[TOP_K]
            starts[expert] += 1


def _combine(job: Any) -> None:
    width = job[WIDTH]
    for row in pieces(job, job[ROWS]):
        y = pointer(job[Y] + 4 * row * width, np.float32)
        for i in range(width):
            y[i] = 0
        for pair in range(row * job[TOP_K], (row + 1) * job[TOP_K]):
            place, weight = pointer(job[PLACES], np.int64)[pair], pointer(job[WEIGHTS], np.float32)[pair]
            outputs = pointer(job[OUTPUTS] + 4 * place * width, np.float32)
            for i in range(width if place >= 0 else 0):
                y[i] += weight * outputs[i]
        gate = pointer(job[GATES], np.float32)[row] if job[GATES] else np.float32(1)
        for address, weight in (job[SHARED], gate), (job[RESIDUAL], np.float32(1)):
            added = pointer(address + 4 * row * width, np.float32)
            for i in range(width if address else 0):
                y[i] += weight * added[i]


@cache
def _kernels() -> tuple[Kernel, Kernel]:
    return Kernel(_sort), Kernel(_combine)


def _product(stacks: tuple[Stack, ...], width: int, **options: Any) -> Product:
    matrices = [Matrix(stack.trellis, stack.suh, stack.svh, stack.bias, width) for stack in stacks]
    return Product(matrices, [stack.codebook for stack in stacks], **options)


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def mix(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: Experts,
    norm: Norm | None,
    residual: torch.Tensor | None,
    shared: Shared | None,
) -> torch.Tensor:
    """As `plain.mix`, for experts that have an `Activation` and no `extra`."""
    assert isinstance(experts.activation, Activation) and not experts.extra
    (sort, combine), (rows, hidden), top_k = _kernels(), x.shape, ids.shape[1]
    first = _product(experts.stacks[:-1], experts.inner, norm=norm)
    second = _product(experts.stacks[-1:], hidden, gate=experts.activation)
    dtype, x, ids = x.dtype, x.float().contiguous(), ids.contiguous()
    floats = [None if each is None else each.float().contiguous() for each in (*(shared or (None, None)), residual)]
    weights, y, step = weights.float().contiguous(), x.new_empty(x.shape), max(_PAIR_BYTES // (4 * top_k * hidden), 1)
    for start in range(0, rows, step):
        turn, count = slice(start, start + step), min(step, rows - start)
        pairs = count * top_k
        most_groups = min(pairs, experts.known + pairs // GROUP_ROWS)
        places, sources, groups = (
            x.new_empty(n, dtype=torch.int64) for n in (pairs, pairs, 1 + most_groups * GROUP_FIELDS)
        )
        sizes, named = (
            (count, top_k, places.data_ptr()),
            (ids[turn].data_ptr(), ids.dtype == torch.int64, experts.known),
        )
        sort.run(*sizes, *named, *map(_address, (experts.numbers, groups, sources)), microseconds=0)
        outputs = second.grouped(first.grouped(x[turn], groups, sources), groups)
        addends = (_address(None if each is None else each[turn]) for each in (*floats, y))
        microseconds = (pairs - top_k) * hidden / _SUMS_PER_MICROSECOND
        combine.run(*sizes, weights[turn].data_ptr(), outputs.data_ptr(), hidden, *addends, microseconds=microseconds)
    return y.to(dtype)
