"""The paths that a CPU's search holds for a tile, and the two kernels that take them a step further.

A search is an array of int64 at the start of its own memory. It is also the job of those kernels.
"""

from functools import cache
from typing import Any

import numpy as np

from tailbite.runtime.cpu import Kernel, call, integer, pointer, subroutine
from tailbite.trellis.format.packing import POSITIONS
from tailbite.trellis.search import cpu_beam as beam
from tailbite.trellis.search import cpu_step as steps
from tailbite.trellis.search.cpu_step import COST_MASK, NO_COST, UNREACHABLE

# The same for all tiles. WIDTH is the most survivors, and BEAM about how many to keep, or 0 for all. A step's record
# takes RECORD bytes, and the next tile's search lies APART bytes on. STEPPER is the address of the kernel for a step.
HALF_BITS, WIDTH, BEAM, RECORD, APART, STEPPER = range(6)
# Addresses: the codebook over its spread, fp32 [65536], and the tables for even and odd steps.
VALUES, EVEN, ODD, SHARED_FIELDS = range(6, 10)
# Addresses of this search, and of its tile, fp32 [256]. WINNERS has each slot's cheapest word, or the beam's
# candidates. WORDS has the survivors that enter the next step, or the slots in which the beam's are merged. HISTORY has
# each step's survivors: their states by slot, or the beam's words.
SELF, TILE, WINNERS, WORDS, HISTORY = range(SHARED_FIELDS, SHARED_FIELDS + 5)
# A kernel takes STEP in so many TILES, from this one on. It leaves how many winners it FOUND, and their BEST. MARGIN
# is its own. How many survivors entered each step follows from COUNTS on.
STEP, TILES, FOUND, BEST, MARGIN, COUNTS = range(HISTORY + 1, HISTORY + 7)

_USUAL_MARGIN = 8.0  # About how far the last survivor is behind the best, in units of 4^-bits.
_MERGE_EVERY = 16  # steps


@subroutine
def fresh_bits(search: Any, step: int) -> int:
    """The bits that a step adds: at a half rate, odd positions add one more."""
    return (search[HALF_BITS] + (step & 1)) >> 1


@subroutine
def usual_margin(search: Any) -> float:
    return _USUAL_MARGIN / (1 << search[HALF_BITS])


@subroutine
def record(search: Any, step: int) -> int:
    """Where a step's survivors are. That is also known for the step before the first."""
    return search[HISTORY] + (step + 1) * search[RECORD]


@subroutine
def survivor(search: Any, step: int, node: int) -> int:
    """The state by which the best path has come to `node` after `step`. There must be one."""
    if search[BEAM]:
        words, count = record(search, step), search[COUNTS + step + 1]
        return beam.holder(0, (words, count, node, fresh_bits(search, step + 1))) & 0xFFFF
    return integer(pointer(record(search, step), np.uint16)[node])


@subroutine
def latest_word(search: Any, step: int, index: int) -> int:
    """A survivor of the latest step."""
    if search[BEAM]:
        return integer(pointer(record(search, step), np.uint32)[index])
    return pointer(search[WORDS], np.uint32)[index] & COST_MASK | survivor(search, step, index)


@subroutine
def winner(search: Any, state: int) -> int:
    """The latest step's cheapest word that leads to the node of `state`, which may be unreachable."""
    if search[BEAM]:
        return beam.holder(0, (search[WINNERS], search[FOUND], state, fresh_bits(search, search[STEP] + 1)))
    return integer(pointer(search[WINNERS], np.uint32)[state & search[FOUND] - 1])


@subroutine
def begin(search: Any, step: int, node: int) -> None:
    """Let paths start at `step`, from the node of the state `node`, or from many nodes if that is negative."""
    fresh = fresh_bits(search, step)
    if search[BEAM]:
        words, count = pointer(record(search, step - 1), np.uint32), search[BEAM] if node < 0 else 1
        for index in range(count):
            words[index] = NO_COST | (index if node < 0 else node)
        beam.pad(0, (record(search, step - 1), count))
    else:
        words, count = pointer(search[WORDS], np.uint32), 65536 >> fresh
        for index in range(count):
            words[index] = (NO_COST if node < 0 or index == node & count - 1 else UNREACHABLE) | index << fresh
    search[COUNTS + step], search[BEST] = count, NO_COST


@subroutine
def advance(search: Any, step: int) -> None:
    search[STEP] = step
    call(search[STEPPER], search[SELF])


def _step_all(search: Any) -> None:
    step = search[STEP]
    fresh, later = fresh_bits(search, step), fresh_bits(search, step + 1)
    slots, x = 65536 >> later, search[TILE] + step % POSITIONS * 4
    arguments = search[WORDS], fresh, search[EVEN + (step & 1)], x, search[WINNERS], slots
    if fresh == 1:
        best = steps.extend_all(8, arguments)
    elif fresh == 2:
        best = steps.extend_all(4, arguments)
    elif fresh == 3:
        best = steps.extend_all(2, arguments)
    else:
        best = steps.extend_all(1, arguments)
    steps.settle(0, (search[WINNERS], slots, best, later, search[WORDS], record(search, step)))
    search[COUNTS + step + 1], search[FOUND], search[BEST] = slots, slots, best


def _step_beams(first: Any) -> None:
    """A tile's step is one chain of waits, for the caches and for sums. So the tiles take turns at each part of it."""
    step, start, apart = first[STEP], first[SELF], first[APART]
    fresh, table, usual = fresh_bits(first, step), first[EVEN + (step & 1)], usual_margin(first)
    for index in range(first[TILES]):
        search = pointer(start + index * apart, np.int64)
        x, count = search[TILE] + step % POSITIONS * 4, search[COUNTS + step]
        search[FOUND], search[BEST] = beam.extend(
            record(search, step - 1), count, search[BEST], fresh, table, x, search[WINNERS]
        )
    for index in range(first[TILES]):
        search = pointer(start + index * apart, np.int64)
        # Few states have large values, so more survivors are needed just before a large input.
        tile = pointer(search[TILE], np.float32)
        near, far = tile[(step + 1) % POSITIONS] ** 2, tile[(step + 2) % POSITIONS] ** 2
        room = 0.82 + 0.2 * near + 0.1 * far + (near / 5) ** 3 + (far / 8) ** 3
        own = beam.fitted(search[WINNERS], search[FOUND], search[BEST], usual, search[BEAM] * room)
        pointer(start + index * apart, np.float64)[MARGIN] = own
    for index in range(first[TILES]):
        search, own = pointer(start + index * apart, np.int64), pointer(start + index * apart, np.float64)[MARGIN]
        kept = record(search, step)
        count = beam.prune(search[WINNERS], search[FOUND], search[BEST], own, search[WIDTH], kept)
        if step % _MERGE_EVERY == 0:
            count = beam.merge(kept, count, fresh_bits(first, step + 1), search[WORDS])
        beam.pad(0, (kept, count))
        search[COUNTS + step + 1] = count


@cache
def stepper(prune: bool) -> Kernel:
    return Kernel(_step_beams if prune else _step_all)
