"""One step of the beam search on a CPU. Its words are those of `cpu_step`: the upper half of a cost, then a state.

Only a successor whose value lies near the input can survive. So each node's successors are sorted by value, and a table
says where the four nearest to an input begin. A step extends each survivor by those four, and keeps the cheapest.
"""

from functools import cache

import numpy as np
import torch

from tailbite.runtime.cpu import integer, pointer, subroutine
from tailbite.runtime.simd import F32, I8, I16, I32, I64, Code, Value, Variable, concatenate, emitter, vector
from tailbite.trellis.format.codebooks import SPREAD, codebook_values
from tailbite.trellis.search.cpu_step import COST_MASK, NO_COST, UNREACHABLE, cost_of, with_state

NEAREST = 4
LANES = 8  # A list of words is padded to a multiple of this with unreachable ones.
MERGE_SLOTS = 4096
_WORDS, _FLOATS = vector(I32, LANES), vector(F32, LANES)
_RANGE = 4  # All values lie within so many standard deviations.
_UNIT = _RANGE / 2**31
_STARTS = 4 * 65536  # Where the second part of `successors` begins.


@cache
def successors(codebook: str, fresh: int) -> torch.Tensor:
    """The bytes of two tables for steps of `fresh` bits.

    int32 [nodes, 2^fresh] has each node's successors in rising order: the value in `_UNIT`, with the state in its lower
    half. uint8 [4 * 2^fresh, nodes] has the place of the first of the nearest, for each of equal ranges of the input.
    """
    values, states = codebook_values(codebook).double() / SPREAD[codebook], torch.arange(65536, device="cpu")
    words = ((values / _UNIT - states) / 65536).round().int() << 16 | states.int()
    ordered = words.view(-1, 1 << fresh).sort().values
    # The window moves on when the value after it is nearer than its first.
    turns = (ordered[:, NEAREST:].double() + ordered[:, :-NEAREST]) * (_UNIT / 2)
    inputs = (torch.arange(4 << fresh, dtype=torch.float64, device="cpu") + 0.5) * (2 * _RANGE / (4 << fresh)) - _RANGE
    starts = torch.searchsorted(turns, inputs.expand(len(turns), -1).contiguous())
    return torch.cat([ordered.view(torch.uint8).flatten(), starts.T.flatten().to(torch.uint8)])


@emitter
def _extend(
    code: Code, nearest: int, words: Value, count: Value, least: Value, fresh: Value, table: Value, starts: Value,
    x: Value, out: Value,
) -> Value:  # fmt: skip
    """Write `nearest` candidates for each word, with the cost `least` taken off, and return the best."""
    target, nodes = code.load(x, F32).splat(LANES) * -1.0, (code.constant(I64, 65536) >> fresh) - 1
    offset = (least.narrow(I32).view(F32) - code.constant(I32, NO_COST).view(F32)).splat(LANES)
    best, row_bytes = Variable(code.constant(_WORDS, UNREACHABLE)), code.constant(I64, 4) << fresh

    def window(word: Value) -> Value:
        node = code.load_again(word, I16).widen(I64) & nodes
        first = table + node * row_bytes + code.load(starts + node, I8).widen(I64) * 4
        return code.load(first, vector(I32, nearest))

    with code.loop(count * 4, 4 * LANES) as at:
        costs = code.load(words + at, _FLOATS) - offset
        for part in range(nearest):
            parents = range(part, LANES, nearest)  # so that no cost crosses the middle of a vector
            found = concatenate([window(words + at + 4 * parent) for parent in parents])
            miss = found.to_float().multiply_add(_UNIT, target)
            before = costs.shuffle([parent for parent in parents for _ in range(nearest)])
            candidates = with_state(miss.multiply_add(miss, before), found)
            best.value = best.value.min(candidates)
            code.store(out + at * nearest + 4 * LANES * part, candidates)
    return best.value.reduce("umin").widen(I64)


@emitter
def _count_below(code: Code, _: int, words: Value, count: Value, limit: Value) -> Value:
    limits, totals = limit.narrow(I32).splat(2 * LANES), Variable(code.constant(vector(I32, 2 * LANES), 0))
    with code.loop(count * 4, 8 * LANES) as at:
        totals.value += code.load(words + at, limits.kind) - limits >> 31
    return totals.value.reduce("add").widen(I64)


@emitter
def _select(code: Code, _: int, words: Value, count: Value, limit: Value, kept: Value) -> Value:
    """List the words below `limit`, and return how many."""
    limits, end = limit.narrow(I32).splat(LANES), Variable(kept)
    with code.loop(count * 4, 8 * LANES) as at:
        for ahead in (0, 4 * LANES):
            end.value += code.store_below(end.value, code.load(words + at + ahead, _WORDS), limits)
    return end.value - kept >> 2


@emitter
def pad(code: Code, _: int, words: Value, count: Value) -> None:
    code.store(words + count * 4, code.constant(_WORDS, UNREACHABLE))


@emitter
def holder(code: Code, _: int, words: Value, count: Value, state: Value, fresh: Value) -> Value:
    """The cheapest of the words that lead to the same node as `state`, before a step of `fresh` bits."""
    wanted, nodes = (each.narrow(I32).splat(LANES) for each in (state, code.constant(I64, 0xFFFF) >> fresh))
    worst = code.constant(_WORDS, UNREACHABLE)
    best = Variable(worst)
    with code.loop(count * 4, 4 * LANES) as at:
        word = code.load(words + at, _WORDS)
        best.value = best.value.min(((word ^ wanted) & nodes).if_below(1, word, worst))
    return best.value.reduce("umin").widen(I64)


@subroutine
def extend(words: int, count: int, best: int, fresh: int, table: int, x: int, out: int) -> tuple[int, int]:
    """From the survivors, whose best is `best`, to the candidates for the input at `x`: how many, and their best."""
    ranges = 4 << fresh
    place = integer((pointer(x, np.float32)[0] + _RANGE) * (ranges / (2 * _RANGE)))
    starts = table + _STARTS + (min(max(place, 0), ranges - 1) << 16 - fresh)
    arguments, padded = (words, count, best & COST_MASK, fresh, table, starts, x, out), count + LANES - 1 & -LANES
    if fresh == 1:
        return 2 * padded, _extend(2, arguments)
    return NEAREST * padded, _extend(NEAREST, arguments)


@subroutine
def _limit(best: int, margin: float) -> int:
    return max(integer(np.float32(cost_of(best) + margin).view(np.int32)), best) + 1


@subroutine
def fitted(candidates: int, count: int, best: int, margin: float, wanted: float) -> float:
    """`margin`, moved towards one that keeps `wanted` candidates."""
    within = _count_below(0, (candidates, count, _limit(best, margin)))
    return margin * np.sqrt(np.float32(wanted) / np.float32(within))


@subroutine
def prune(candidates: int, count: int, best: int, margin: float, most: int, kept: int) -> int:
    """Keep those within `margin` of the best, or fewer if they are more than `most`. Returns how many."""
    while True:
        limit = _limit(best, margin)
        left = _select(0, (candidates, count, limit, kept))
        if left <= most or limit == best + 1:  # in the second case all are copies of the best
            return min(left, most)
        margin *= 0.75


@subroutine
def merge(words: int, count: int, fresh: int, slots: int) -> int:
    """Of the words that lead to one node, or share one of the `slots`, keep the cheapest. Returns how many are left.

    The slots are unreachable before and after.
    """
    own, cheapest, left = pointer(words, np.uint32), pointer(slots, np.uint32), 0
    mask = 0xFFFF >> fresh & MERGE_SLOTS - 1
    for index in range(count):
        cheapest[own[index] & mask] = min(cheapest[own[index] & mask], own[index])
    for index in range(count):
        own[left] = word = own[index]
        winner = cheapest[word & mask]
        cheapest[word & mask] = UNREACHABLE if winner == word else winner
        left += winner == word
    return left
