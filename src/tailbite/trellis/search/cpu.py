"""The tile search on a CPU: the full Viterbi search, or a beam search that keeps the cheapest of its survivors.

The ring is closed by going on into a second lap: a survivor that stands where the first lap's path stood is a ring.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from tailbite.runtime.cpu import ARGUMENTS, WORKERS, Kernel, claim, integer, pieces, pointer, subroutine
from tailbite.trellis.format.codebooks import SPREAD, codebook_values
from tailbite.trellis.format.packing import POSITIONS
from tailbite.trellis.search import cpu_step as steps
from tailbite.trellis.search.cpu_step import COST_MASK, NO_COST, UNREACHABLE

# The second lap ends after 160 steps, beyond which the first lap's path has not settled, or as soon as its best
# survivor has been a ring twice: by then the two laps have merged, and the ring no longer changes.
_STEPS = POSITIONS + 160
_AGREEMENTS = 2

# For each whole rate, the beam search's slots and about how many survivors it keeps. The steps cost about the same.
_BEAMS = {
    1: (1024, 128),
    2: (1024, 128),
    3: (1024, 128),
    4: (1024, 64),
    5: (512, 64),
    6: (512, 32),
    7: (512, 32),
    8: (256, 16),
}

_INPUT_LIMIT = 16.0  # In standard deviations. The codebooks end near 3.3; larger inputs only blur the costs.
_KEPT_SLACK, _COUNTS_BYTES = 64, 2048  # Whole cache lines.
_TILES_PER_THREAD = 256  # In one launch, which cannot be interrupted.


class _Search(NamedTuple):
    half_bits: int
    width: int  # The most slots.
    beam: int  # About how many survivors to keep, or 0 for all.
    # The rest are addresses.
    tables: int  # fp32 [3, 65536]: the codebook over its spread, then as arranged for even and for odd steps.
    tile: int  # fp32 [256]
    winners: int  # uint32 [width]: each slot's cheapest word.
    kept: int  # uint32 [width]: those of the winners that are in the beam.
    words: int  # uint32 [width]: the survivors that enter the next step.
    counts: int  # int32 [steps + 1]: how many survivors entered each step.
    history: int  # uint16 [steps, width]: the states of each step's survivors, in the order of their slots.


@subroutine
def _fresh(search: _Search, step: int) -> int:
    """The bits that a step adds: at a half rate, odd positions add one more."""
    return (search.half_bits + (step & 1)) >> 1


@subroutine
def _slots(search: _Search, step: int) -> int:
    """The number of slots that a step fills."""
    return min(search.width, 65536 >> _fresh(search, step + 1))


@subroutine
def _survivor(search: _Search, step: int, state: int) -> int:
    """The state that, after `step`, holds the slot of `state`. There must be one."""
    row, mask = pointer(search.history + step * search.width * 2, np.uint16), _slots(search, step) - 1
    if not search.beam:
        return integer(row[state & mask])
    low, size = 0, integer(pointer(search.counts, np.int32)[step + 1])
    while size > 1:
        half = size >> 1
        low += half * (row[low + half] & mask <= state & mask)
        size -= half
    return integer(row[low])


@subroutine
def _error(search: _Search, step: int, state: int) -> float:
    miss = pointer(search.tables, np.float32)[state] - pointer(search.tile, np.float32)[step % POSITIONS]
    return miss * miss


@subroutine
def _cost(word: int) -> float:
    return float(np.uint32(word & COST_MASK).view(np.float32))


@subroutine
def _advance_all(search: _Search, step: int, x: int) -> tuple[int, int, int]:
    fresh, slots = _fresh(search, step), _slots(search, step)
    arguments = (search.words, fresh, search.tables + (1 + step % 2) * 65536 * 4, x, search.winners, slots)
    if fresh == 1:
        best = steps.extend_all(8, arguments)
    elif fresh == 2:
        best = steps.extend_all(4, arguments)
    elif fresh == 3:
        best = steps.extend_all(2, arguments)
    else:
        best = steps.extend_all(1, arguments)
    return search.winners, slots, best


@subroutine
def _advance_beam(search: _Search, step: int, x: int) -> tuple[int, int, int]:
    fresh, slots, count = _fresh(search, step), _slots(search, step), pointer(search.counts, np.int32)[step]
    arguments = (search.words, count, fresh, search.tables, x, search.winners, slots)
    if fresh == 1:
        steps.extend_few(2, arguments)
    elif fresh == 2:
        steps.extend_few(4, arguments)
    elif fresh == 3:
        steps.extend_few(8, arguments)
    elif fresh == 4:
        steps.extend_few(16, arguments)
    else:
        steps.extend_few(32, arguments)
    reach = (127 + 5 - fresh) << 23  # The fp32 number 32 / 2^fresh, far past the cost of any useful survivor.
    found = steps.survey(0, (search.winners, slots, search.beam, reach, search.kept))
    best, excess = found >> 32, np.uint32(found).view(np.float32)
    # Few states have large values, so more survivors are needed just before a large input.
    tile = pointer(search.tile, np.float32)
    margin = excess * (0.85 + 0.2 * tile[(step + 1) % POSITIONS] ** 2 + 0.1 * tile[(step + 2) % POSITIONS] ** 2)
    limit = (np.float32(_cost(best) + margin).view(np.int32) | 0xFFFF) + 1
    return search.kept, steps.select(0, (search.winners, slots, limit, search.kept)), best


@subroutine
def _advance(search: _Search, step: int) -> int:
    """Take one step, and return the best survivor's cost as a word."""
    x = search.tile + step % POSITIONS * 4
    survivors, count, best = _advance_beam(search, step, x) if search.beam else _advance_all(search, step, x)
    pointer(search.counts, np.int32)[step + 1] = count
    record = search.history + step * search.width * 2
    steps.settle(0, (survivors, count, best, _fresh(search, step + 1), search.words, record))
    return best


@subroutine
def _trace(search: _Search, last: int, length: int, state: int, states: Any) -> int:
    """Write the `length` states of the path that is in `state` at step `last`, and return the earliest."""
    states[last % POSITIONS] = state
    for step in range(last - 1, last - length, -1):
        state = _survivor(search, step, state >> _fresh(search, step + 1))
        states[step % POSITIONS] = state
    return state


@subroutine
def _cheapest(search: _Search, step: int, closing: int, node: int) -> int:
    """The state of the cheapest survivor of `step`, with the cost of `closing` more steps that lead to `node`."""
    row, words = pointer(search.history + step * search.width * 2, np.uint16), pointer(search.words, np.uint32)
    least, chosen = np.inf, integer(0)
    for index in range(pointer(search.counts, np.int32)[step + 1]):
        cost, state = _cost(words[index]), integer(row[index])
        for later in range(step + 1, step + closing + 1):
            state = _toward(search, later, state, step + closing, node)
            cost += _error(search, later, state)
        if cost < least:
            least, chosen = cost, integer(row[index])
    return chosen


@subroutine
def _toward(search: _Search, step: int, state: int, last: int, node: int) -> int:
    """The successor of `state` at `step` whose fresh bits will be those of `node` by step `last`."""
    fresh, to_come = _fresh(search, step), ((last + 1) * search.half_bits >> 1) - ((step + 1) * search.half_bits >> 1)
    return state << fresh & 0xFFFF | node >> to_come & (1 << fresh) - 1


@subroutine
def _close_by_force(search: _Search, start: int, states: Any) -> None:
    """Search one lap from the state that `states` has before step `start`, and end it with that state's bits."""
    words, node, fresh = pointer(search.words, np.uint32), integer(states[start - 1]), _fresh(search, start)
    count = 1 if search.beam else _slots(search, start - 1)
    for slot in range(count):
        words[slot] = UNREACHABLE | slot << fresh
    words[node & count - 1] = NO_COST | node << fresh & 0xFFFF
    pointer(search.counts, np.int32)[start] = count

    last, closing, bits = start + POSITIONS - 1, integer(0), 0
    while bits < 16 - fresh:
        bits += _fresh(search, last - closing)
        closing += 1
    for step in range(start, last - closing + 1):
        _advance(search, step)
    state = _cheapest(search, last - closing, closing, node)
    _trace(search, last - closing, POSITIONS - closing, state, states)
    for step in range(last - closing + 1, last + 1):
        state = _toward(search, step, state, last, node)
        states[step % POSITIONS] = state


@subroutine
def _search_tile(search: _Search, states: Any) -> None:
    zero, length = integer(0), integer(POSITIONS)
    pointer(search.counts, np.int32)[0] = count = _slots(search, length - 1)
    for slot in range(count):
        pointer(search.words, np.uint32)[slot] = NO_COST | slot << _fresh(search, zero)
    for step in range(length):
        _advance(search, step)
    _trace(search, length - 1, length, _cheapest(search, length - 1, zero, zero), states)

    # `gain` is how much more the second lap's best path has cost than the first lap's path had at the same position.
    gain, least, seam, closing, agreed = 0.0, np.inf, zero, zero, 0
    for step in range(length, _STEPS):
        best = _cost(_advance(search, step))
        earlier = integer(states[step - length])
        gain += best - _error(search, step, earlier)
        slot = earlier & _slots(search, step) - 1
        word = pointer(search.winners, np.uint32)[slot] | slot
        if word < UNREACHABLE and (word ^ earlier) << _fresh(search, step + 1) & 0xFFFF == 0:
            excess = _cost(word) - best
            if gain + excess < least:
                least, seam, closing = gain + excess, step, word & 0xFFFF
            agreed += excess == 0
        if agreed == _AGREEMENTS:
            break
    if seam:
        # The survivor is a ring unless its own first lap differs from the one that was traced, which is rare.
        fresh = _fresh(search, seam + 1)
        if _trace(search, seam, length, closing, states) >> fresh == closing & 0xFFFF >> fresh:
            return
    _close_by_force(search, length // 2, states)


def _search_tiles(job: Any) -> None:
    at = ARGUMENTS
    tiles, out, count, tables = job[at], job[at + 1], job[at + 2], job[at + 3]
    half_bits, width, beam = job[at + 4], job[at + 5], job[at + 6]
    winners = job[at + 7] + claim(job, WORKERS) * job[at + 8]
    kept = winners + 4 * width
    words = kept + 4 * width + _KEPT_SLACK
    counts = words + 4 * width
    history = counts + _COUNTS_BYTES
    for index in pieces(job, count):
        tile = tiles + index * POSITIONS * 4
        search = _Search(half_bits, width, beam, tables, tile, winners, kept, words, counts, history)
        _search_tile(search, pointer(out + index * POSITIONS * 2, np.uint16))


@cache
def _kernel() -> Kernel:
    return Kernel(_search_tiles)


@cache
def _tables(codebook: str, bits: float) -> torch.Tensor:
    values = codebook_values(codebook).float() / SPREAD[codebook]
    even_slots, odd_slots = 65536 >> int(bits + 0.5), 65536 >> int(bits)
    return torch.stack([values, steps.arrange(values, even_slots), steps.arrange(values, odd_slots)])


def search(tiles: torch.Tensor, bits: float, codebook: str, prune: bool) -> torch.Tensor:
    """The tail-biting states, int16 [N, 256], of the rings nearest to `tiles`, fp32 [N, 256]."""
    width, beam = _BEAMS[int(bits)] if prune else (65536 >> int(bits), 0)
    tables = _tables(codebook, bits)
    threads = torch.get_num_threads()
    scratch = tiles.new_empty((threads, width * (12 + 2 * _STEPS) + _KEPT_SLACK + _COUNTS_BYTES), dtype=torch.uint8)
    states = tiles.new_empty(tiles.shape, dtype=torch.int16)
    batch = _TILES_PER_THREAD * threads
    for first in range(0, len(tiles), batch):
        part = (tiles[first : first + batch] / SPREAD[codebook]).nan_to_num_().clamp_(-_INPUT_LIMIT, _INPUT_LIMIT)
        _kernel().run(
            *(part.data_ptr(), states[first:].data_ptr(), len(part), tables.data_ptr()),
            *(int(2 * bits), width, beam, scratch.data_ptr(), scratch.stride(0)),
            microseconds=(len(part) - 1) * (100 if prune else 1000),
            threads=threads,
        )
    return states
