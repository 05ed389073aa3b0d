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
from tailbite.trellis.search import cpu_beam as beam
from tailbite.trellis.search import cpu_step as steps
from tailbite.trellis.search.cpu_step import COST_MASK, NO_COST, UNREACHABLE, cost_of

# The second lap ends after 160 steps, beyond which the first lap's path has not settled, or as soon as its best
# survivor has been a ring twice: by then the two laps have merged, and the ring no longer changes.
_STEPS = POSITIONS + 160
_AGREEMENTS = 2
_NEAR_ENOUGH = 0.3  # The beam search ends sooner, at a ring that is within this share of its margin of the best path.

# For each whole rate, about how many survivors the beam search keeps.
_BEAMS = {1: 88, 2: 88, 3: 88, 4: 56, 5: 54, 6: 36, 7: 34, 8: 14}
_MARGIN = 8.0  # About how far the last survivor is behind the best, in units of 4^-bits.
_MERGE_EVERY = 16  # steps

_INPUT_LIMIT = 16.0  # In standard deviations. The codebooks end near 3.3; larger inputs only blur the costs.
_COUNTS_BYTES = 2048  # Whole cache lines.
_TILES_PER_THREAD = 256  # In one launch, which cannot be interrupted.


class _Search(NamedTuple):
    half_bits: int
    width: int  # The most survivors.
    beam: int  # About how many survivors to keep, or 0 for all.
    margin: float
    # The rest are addresses.
    values: int  # fp32 [65536]: the codebook over its spread.
    even: int  # The table for even steps, from `arrange` or `successors`.
    odd: int
    tile: int  # fp32 [256]
    winners: int  # uint32: each slot's cheapest word, or the beam's candidates.
    words: int  # uint32: the survivors that enter the next step, or the slots in which the beam's are merged.
    counts: int  # int32 [steps + 1]: how many survivors entered each step.
    history: int  # Each step's survivors: their states by slot, or the beam's words.


@subroutine
def _fresh(search: _Search, step: int) -> int:
    """The bits that a step adds: at a half rate, odd positions add one more."""
    return (search.half_bits + (step & 1)) >> 1


@subroutine
def _slots(search: _Search, step: int) -> int:
    """The number of nodes after a step."""
    return 65536 >> _fresh(search, step + 1)


@subroutine
def _record(search: _Search, step: int) -> int:
    """Where a step's survivors are. That is also known for the step before the first."""
    return search.history + (step + 1) * (4 * (search.width + beam.LANES) if search.beam else 2 * search.width)


@subroutine
def _survivors(search: _Search, step: int) -> int:
    return integer(pointer(search.counts, np.int32)[step + 1])


@subroutine
def _survivor(search: _Search, step: int, node: int) -> int:
    """The state by which the best path has come to `node` after `step`. There must be one."""
    if search.beam:
        return (
            beam.holder(0, (_record(search, step), _survivors(search, step), node, _fresh(search, step + 1))) & 0xFFFF
        )
    return integer(pointer(_record(search, step), np.uint16)[node])


@subroutine
def _word(search: _Search, step: int, index: int) -> int:
    """A survivor of the latest step."""
    if search.beam:
        return integer(pointer(_record(search, step), np.uint32)[index])
    return pointer(search.words, np.uint32)[index] & COST_MASK | _survivor(search, step, index)


@subroutine
def _error(search: _Search, step: int, state: int) -> float:
    miss = pointer(search.values, np.float32)[state] - pointer(search.tile, np.float32)[step % POSITIONS]
    return miss * miss


@subroutine
def _begin(search: _Search, step: int, node: int) -> None:
    """Let paths start at `step`, from the node of the state `node`, or from many nodes if that is negative."""
    fresh, nodes = _fresh(search, step), _slots(search, step - 1)
    if search.beam:
        words, count = pointer(_record(search, step - 1), np.uint32), search.beam if node < 0 else 1
        for index in range(count):
            words[index] = NO_COST | (index if node < 0 else node)
        beam.pad(0, (_record(search, step - 1), count))
    else:
        words, count = pointer(search.words, np.uint32), nodes
        for index in range(count):
            words[index] = (NO_COST if node < 0 or index == node & nodes - 1 else UNREACHABLE) | index << fresh
    pointer(search.counts, np.int32)[step] = count


@subroutine
def _advance_all(search: _Search, step: int, table: int, x: int) -> tuple[int, int]:
    fresh, slots = _fresh(search, step), _slots(search, step)
    arguments = (search.words, fresh, table, x, search.winners, slots)
    if fresh == 1:
        best = steps.extend_all(8, arguments)
    elif fresh == 2:
        best = steps.extend_all(4, arguments)
    elif fresh == 3:
        best = steps.extend_all(2, arguments)
    else:
        best = steps.extend_all(1, arguments)
    steps.settle(0, (search.winners, slots, best, _fresh(search, step + 1), search.words, _record(search, step)))
    pointer(search.counts, np.int32)[step + 1] = slots
    return slots, best


@subroutine
def _advance_beam(search: _Search, step: int, table: int, x: int, best: int) -> tuple[int, int]:
    before, kept, tile = _record(search, step - 1), _record(search, step), pointer(search.tile, np.float32)
    found, best = beam.extend(
        before, _survivors(search, step - 1), best, _fresh(search, step), table, x, search.winners
    )
    # Few states have large values, so more survivors are needed just before a large input.
    near, far = tile[(step + 1) % POSITIONS] ** 2, tile[(step + 2) % POSITIONS] ** 2
    room = 0.82 + 0.2 * near + 0.1 * far + (near / 5) ** 3 + (far / 8) ** 3
    count = beam.prune(search.winners, found, best, search.margin, search.beam * room, search.width, kept)
    if step % _MERGE_EVERY == 0:
        count = beam.merge(kept, count, _fresh(search, step + 1), search.words)
    beam.pad(0, (kept, count))
    pointer(search.counts, np.int32)[step + 1] = count
    return found, best


@subroutine
def _advance(search: _Search, step: int, best: int) -> tuple[int, int]:
    """Take one step. Returns the number of its winners, and the best of them, which the next step is to be given."""
    table, x = search.odd if step & 1 else search.even, search.tile + step % POSITIONS * 4
    return _advance_beam(search, step, table, x, best) if search.beam else _advance_all(search, step, table, x)


@subroutine
def _winner(search: _Search, step: int, winners: int, state: int) -> int:
    """The latest step's cheapest word that leads to the node of `state`, which may be unreachable."""
    if search.beam:
        return beam.holder(0, (search.winners, winners, state, _fresh(search, step + 1)))
    return integer(pointer(search.winners, np.uint32)[state & winners - 1])


@subroutine
def _trace(search: _Search, last: int, length: int, state: int, states: Any) -> int:
    """Write the `length` states of the path that is in `state` at step `last`, and return the earliest."""
    states[last % POSITIONS], closes_lap = state, length == POSITIONS <= last
    for step in range(last - 1, last - length, -1):
        state = _survivor(search, step, state >> _fresh(search, step + 1))
        if closes_lap and step < POSITIONS and states[step] == state:  # From here back it is the first lap's path.
            return integer(states[last + 1 - length])
        states[step % POSITIONS] = state
    return state


@subroutine
def _cheapest(search: _Search, step: int, closing: int, node: int) -> int:
    """The state of the cheapest survivor of `step`, with the cost of `closing` more steps that lead to `node`."""
    least, chosen = np.inf, integer(0)
    for index in range(_survivors(search, step)):
        word = _word(search, step, index)
        cost, state = cost_of(word), word & 0xFFFF
        for later in range(step + 1, step + closing + 1):
            state = _toward(search, later, state, step + closing, node)
            cost += _error(search, later, state)
        if cost < least:
            least, chosen = cost, word & 0xFFFF
    return chosen


@subroutine
def _toward(search: _Search, step: int, state: int, last: int, node: int) -> int:
    """The successor of `state` at `step` whose fresh bits will be those of `node` by step `last`."""
    fresh, to_come = _fresh(search, step), ((last + 1) * search.half_bits >> 1) - ((step + 1) * search.half_bits >> 1)
    return state << fresh & 0xFFFF | node >> to_come & (1 << fresh) - 1


@subroutine
def _close_by_force(search: _Search, start: int, states: Any) -> None:
    """Search one lap from the state that `states` has before step `start`, and end it with that state's bits."""
    node, fresh, best = integer(states[start - 1]), _fresh(search, start), integer(NO_COST)
    _begin(search, start, node)
    last, closing, bits = start + POSITIONS - 1, integer(0), 0
    while bits < 16 - fresh:
        bits += _fresh(search, last - closing)
        closing += 1
    for step in range(start, last - closing + 1):
        _, best = _advance(search, step, best)
    state = _cheapest(search, last - closing, closing, node)
    _trace(search, last - closing, POSITIONS - closing, state, states)
    for step in range(last - closing + 1, last + 1):
        state = _toward(search, step, state, last, node)
        states[step % POSITIONS] = state


@subroutine
def _search_tile(search: _Search, states: Any) -> None:
    zero, length, best = integer(0), integer(POSITIONS), integer(NO_COST)
    _begin(search, zero, zero - 1)
    for step in range(length):
        _, best = _advance(search, step, best)
    _trace(search, length - 1, length, _cheapest(search, length - 1, zero, zero), states)

    # `gain` is how much more the second lap's best path has cost than the first lap's path had at the same position.
    gain, least, seam, closing, agreed = 0.0, np.inf, zero, zero, 0
    for step in range(length, _STEPS):
        winners, best = _advance(search, step, best)
        earlier = integer(states[step - length])
        gain += cost_of(best) - _error(search, step, earlier)
        word = _winner(search, step, winners, earlier)
        if word < UNREACHABLE:
            excess = cost_of(word) - cost_of(best)
            if gain + excess < least:
                least, seam, closing = gain + excess, step, word & 0xFFFF
            agreed += excess == 0
        if agreed == _AGREEMENTS or (search.beam and least - gain < _NEAR_ENOUGH * search.margin):
            break
    if seam:
        # The survivor is a ring unless its own first lap differs from the one that was traced, which is rare.
        fresh = _fresh(search, seam + 1)
        if _trace(search, seam, length, closing, states) >> fresh == closing & 0xFFFF >> fresh:
            return
    _close_by_force(search, length // 2, states)


def _search_tiles(job: Any) -> None:
    at = ARGUMENTS
    tiles, out, count, values, even, odd = job[at], job[at + 1], job[at + 2], job[at + 3], job[at + 4], job[at + 5]
    half_bits, width, wanted, margin = job[at + 6], job[at + 7], job[at + 8], _MARGIN / (1 << job[at + 6])
    counts = job[at + 9] + claim(job, WORKERS) * job[at + 10]
    winners, slots = counts + _COUNTS_BYTES, beam.MERGE_SLOTS if wanted else width
    words, history = winners + 4 * slots, winners + 8 * slots
    for slot in range(slots):
        pointer(words, np.uint32)[slot] = UNREACHABLE
    for index in pieces(job, count):
        tile = tiles + index * POSITIONS * 4
        search = _Search(half_bits, width, wanted, margin, values, even, odd, tile, winners, words, counts, history)
        _search_tile(search, pointer(out + index * POSITIONS * 2, np.uint16))


@cache
def _kernel() -> Kernel:
    return Kernel(_search_tiles)


@cache
def _tables(codebook: str, bits: float, prune: bool) -> list[torch.Tensor]:
    values, even, odd = codebook_values(codebook).float() / SPREAD[codebook], int(bits), int(bits + 0.5)
    if prune:
        return [values, beam.successors(codebook, even), beam.successors(codebook, odd)]
    return [values, steps.arrange(values, 65536 >> odd), steps.arrange(values, 65536 >> even)]


def search(tiles: torch.Tensor, bits: float, codebook: str, prune: bool) -> torch.Tensor:
    """The tail-biting states, int16 [N, 256], of the rings nearest to `tiles`, fp32 [N, 256]."""
    wanted = _BEAMS[int(bits)] if prune else 0
    width = 8 * wanted or 65536 >> int(bits)
    # `prune` lists all that are within its margin before it counts them, which may fill several rows of the history.
    lists = 8 * beam.MERGE_SLOTS + 4 * (width + beam.LANES) * (_STEPS + 1 + beam.NEAREST)
    size, threads = _COUNTS_BYTES + (lists if prune else width * (8 + 2 * (_STEPS + 1))), torch.get_num_threads()
    scratch = tiles.new_empty((threads, size + 63 & -64), dtype=torch.uint8)
    states = tiles.new_empty(tiles.shape, dtype=torch.int16)
    batch = _TILES_PER_THREAD * threads
    for first in range(0, len(tiles), batch):
        part = (tiles[first : first + batch] / SPREAD[codebook]).nan_to_num_().clamp_(-_INPUT_LIMIT, _INPUT_LIMIT)
        _kernel().run(
            *(part.data_ptr(), states[first:].data_ptr(), len(part)),
            *(table.data_ptr() for table in _tables(codebook, bits, prune)),
            *(int(2 * bits), width, wanted, scratch.data_ptr(), scratch.stride(0)),
            microseconds=(len(part) - 1) * (40 if prune else 1000),
            threads=threads,
        )
    return states
