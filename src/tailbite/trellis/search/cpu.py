"""The tile search on a CPU: the full Viterbi search, or a beam search that keeps the cheapest of its survivors.

The ring is closed by going on into a second lap: a survivor that stands where the first lap's path stood is a ring.
"""

from functools import cache
from typing import Any

import numpy as np
import torch

from tailbite.runtime.cpu import ARGUMENTS, WORKERS, Kernel, claim, integer, pieces, pointer, prefetch, subroutine
from tailbite.trellis.format.codebooks import SPREAD, codebook_values
from tailbite.trellis.format.packing import POSITIONS
from tailbite.trellis.search import cpu_beam as beam
from tailbite.trellis.search import cpu_paths as paths
from tailbite.trellis.search import cpu_step as steps
from tailbite.trellis.search.cpu_paths import BEAM, fresh_bits
from tailbite.trellis.search.cpu_step import UNREACHABLE, cost_of

# The second lap ends after 160 steps, beyond which the first lap's path has not settled, or as soon as its best
# survivor has been a ring twice: by then the two laps have merged, and the ring no longer changes.
_STEPS = POSITIONS + 160
_AGREEMENTS = 2
_NEAR_ENOUGH = 0.3  # The beam search ends sooner, at a ring that is within this share of its margin of the best path.

# For each whole rate, about how many survivors the beam search keeps.
_BEAMS = {1: 88, 2: 88, 3: 88, 4: 56, 5: 54, 6: 36, 7: 34, 8: 14}
_BEAMS_TOGETHER = 2  # Tiles whose first laps go step by step together. More would crowd the tables out of the cache.

_INPUT_LIMIT = 16.0  # In standard deviations. The codebooks end near 3.3; larger inputs only blur the costs.
_SEARCH_BYTES = 8 * (paths.COUNTS + _STEPS + 1) + 63 & -64
_TILES_PER_THREAD = 256  # In one launch, which cannot be interrupted.

# Of a job, which ends with the fields that all searches share.
TILES, STATES, COUNT, SCRATCH, TOGETHER, SHARED = range(ARGUMENTS, ARGUMENTS + 6)


@subroutine
def _error(search: Any, step: int, state: int) -> float:
    values, tile = pointer(search[paths.VALUES], np.float32), pointer(search[paths.TILE], np.float32)
    miss = values[state] - tile[step % POSITIONS]
    return miss * miss


@subroutine
def _trace(search: Any, last: int, length: int, state: int, states: Any) -> int:
    """Write the `length` states of the path that is in `state` at step `last`, and return the earliest."""
    states[last % POSITIONS], closes_lap = state, length == POSITIONS <= last
    for step in range(last - 1, last - length, -1):
        for line in range(0, 320 if search[BEAM] else 0, 64):
            prefetch(paths.record(search, step - 6) + line)
        state = paths.survivor(search, step, state >> fresh_bits(search, step + 1))
        if closes_lap and step < POSITIONS and states[step] == state:  # From here back it is the first lap's path.
            return integer(states[last + 1 - length])
        states[step % POSITIONS] = state
    return state


@subroutine
def _cheapest(search: Any, step: int, closing: int, node: int) -> int:
    """The state of the cheapest survivor of `step`, with the cost of `closing` more steps that lead to `node`."""
    least, chosen = np.inf, integer(0)
    for index in range(search[paths.COUNTS + step + 1]):
        word = paths.latest_word(search, step, index)
        cost, state = cost_of(word), word & 0xFFFF
        for later in range(step + 1, step + closing + 1):
            state = _toward(search, later, state, step + closing, node)
            cost += _error(search, later, state)
        if cost < least:
            least, chosen = cost, word & 0xFFFF
    return chosen


@subroutine
def _toward(search: Any, step: int, state: int, last: int, node: int) -> int:
    """The successor of `state` at `step` whose fresh bits will be those of `node` by step `last`."""
    fresh, half_bits = fresh_bits(search, step), search[paths.HALF_BITS]
    to_come = ((last + 1) * half_bits >> 1) - ((step + 1) * half_bits >> 1)
    return state << fresh & 0xFFFF | node >> to_come & (1 << fresh) - 1


@subroutine
def _close_by_force(search: Any, start: int, states: Any) -> None:
    """Search one lap from the state that `states` has before step `start`, and end it with that state's bits."""
    node, fresh = integer(states[start - 1]), fresh_bits(search, start)
    paths.begin(search, start, node)
    last, closing, bits = start + POSITIONS - 1, integer(0), 0
    while bits < 16 - fresh:
        bits += fresh_bits(search, last - closing)
        closing += 1
    for step in range(start, last - closing + 1):
        paths.advance(search, step)
    state = _cheapest(search, last - closing, closing, node)
    _trace(search, last - closing, POSITIONS - closing, state, states)
    for step in range(last - closing + 1, last + 1):
        state = _toward(search, step, state, last, node)
        states[step % POSITIONS] = state


@subroutine
def _close(search: Any, states: Any) -> None:
    """Find the ring, after the first lap."""
    zero, length = integer(0), integer(POSITIONS)
    _trace(search, length - 1, length, _cheapest(search, length - 1, zero, zero), states)

    # `gain` is how much more the second lap's best path has cost than the first lap's path had at the same position.
    gain, least, seam, closing, agreed = 0.0, np.inf, zero, zero, 0
    for step in range(length, _STEPS):
        earlier = integer(states[step - length])
        prefetch(search[paths.VALUES] + 4 * earlier)
        paths.advance(search, step)
        best = search[paths.BEST]
        gain += cost_of(best) - _error(search, step, earlier)
        word = paths.winner(search, earlier)
        if word < UNREACHABLE:
            excess = cost_of(word) - cost_of(best)
            if gain + excess < least:
                least, seam, closing = gain + excess, step, word & 0xFFFF
            agreed += excess == 0
        if agreed == _AGREEMENTS or (search[BEAM] and least - gain < _NEAR_ENOUGH * paths.usual_margin(search)):
            break
    if seam:
        # The survivor is a ring unless its own first lap differs from the one that was traced, which is rare.
        fresh = fresh_bits(search, seam + 1)
        if _trace(search, seam, length, closing, states) >> fresh == closing & 0xFFFF >> fresh:
            return
    _close_by_force(search, length // 2, states)


def _search_tiles(job: Any) -> None:
    together, apart, zero = job[TOGETHER], job[SHARED + paths.APART], integer(0)
    start = job[SCRATCH] + claim(job, WORKERS) * together * apart
    leader, slots = pointer(start, np.int64), beam.MERGE_SLOTS if job[SHARED + BEAM] else job[SHARED + paths.WIDTH]
    for address in range(start, start + together * apart, apart):
        search, winners = pointer(address, np.int64), address + _SEARCH_BYTES
        for field in range(paths.SHARED_FIELDS):
            search[field] = job[SHARED + field]
        search[paths.SELF], search[paths.WINNERS], search[paths.TILES] = address, winners, 1
        search[paths.WORDS], search[paths.HISTORY] = winners + 4 * slots, winners + 8 * slots
        for slot in range(slots):
            pointer(search[paths.WORDS], np.uint32)[slot] = UNREACHABLE
    for piece in pieces(job, -(-job[COUNT] // together)):
        first = piece * together
        count = leader[paths.TILES] = min(together, job[COUNT] - first)
        for index in range(count):
            search = pointer(start + index * apart, np.int64)
            search[paths.TILE] = job[TILES] + (first + index) * POSITIONS * 4
            paths.begin(search, zero, zero - 1)
        for step in range(POSITIONS):
            paths.advance(leader, step)
        leader[paths.TILES] = 1
        for index in range(count):
            states = pointer(job[STATES] + (first + index) * POSITIONS * 2, np.uint16)
            _close(pointer(start + index * apart, np.int64), states)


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
    wanted, together = (_BEAMS[int(bits)], _BEAMS_TOGETHER) if prune else (0, 1)
    width, threads = 8 * wanted or 65536 >> int(bits), torch.get_num_threads()
    slots, record = (beam.MERGE_SLOTS, 4 * (width + beam.LANES)) if prune else (width, 2 * width)
    # `prune` lists all that are within its margin before it counts them, which may fill several rows of the history.
    size = _SEARCH_BYTES + 8 * slots + record * (_STEPS + 1 + prune * beam.NEAREST)
    scratch = tiles.new_empty((threads * together, size + 63 & -64), dtype=torch.uint8)
    states = tiles.new_empty(tiles.shape, dtype=torch.int16)
    batch = _TILES_PER_THREAD * threads
    for first in range(0, len(tiles), batch):
        part = (tiles[first : first + batch] / SPREAD[codebook]).nan_to_num_().clamp_(-_INPUT_LIMIT, _INPUT_LIMIT)
        _kernel().run(
            *(part.data_ptr(), states[first:].data_ptr(), len(part), scratch.data_ptr(), together),
            *(int(2 * bits), width, wanted, record, scratch.stride(0), paths.stepper(prune).address),
            *(table.data_ptr() for table in _tables(codebook, bits, prune)),
            microseconds=(len(part) - together) * (40 if prune else 1000),
            threads=threads,
        )
    return states
