"""Vector code for one step of the full tile search on a CPU.

A survivor is one 32-bit word: the upper half of its fp32 cost, then 16 bits of state. Costs are not negative, so an
integer minimum picks the cheapest word and brings its state along. The best cost is taken off after each step, which
makes eight significant bits enough at every rate, and a cost of zero stays exactly zero.

Successors compete for slots, which are the low bits of their states. Each step is `extend_all` and then `settle`.
The words that enter a step hold the state of their first successor.
"""

import numpy as np
import torch

from tailbite.runtime.cpu import subroutine
from tailbite.runtime.simd import F32, I16, I32, I64, Code, Value, Variable, emitter, vector

COST_MASK = 0xFFFF0000
NO_COST = 0x21800000  # 2^-60. With a true zero, a word would be a subnormal number, and those are slow.
UNREACHABLE = 0x70000000
_LANES = 16


def arrange(values: torch.Tensor, slots: int) -> torch.Tensor:
    """The codebook in the order that `extend_all` reads it. As it is, a slot's states share one set of the L1 cache."""
    return values.view(-1, slots // _LANES, _LANES).transpose(0, 1).flatten()


@subroutine
def cost_of(word: int) -> float:
    return float(np.uint32(word & COST_MASK).view(np.float32))


def with_state(cost: Value, state: Value) -> Value:
    """The upper halves of `cost` joined to the lower halves of `state`."""
    count = 2 * cost.kind.count
    halves = vector(I16, count)
    mixed = cost.reshape(halves).shuffle([i if i % 2 else count + i for i in range(count)], state.reshape(halves))
    return mixed.reshape(vector(I32, count // 2))


def _candidates(words: Value, values: Value, target: Value) -> Value:
    miss = target - values
    return with_state(miss.multiply_add(miss, words), words)


@emitter
def extend_all(
    code: Code, parents: int, words: Value, fresh: Value, table: Value, x: Value, out: Value, slots: Value
) -> Value:
    """Extend a survivor of every node by `fresh` bits, and return the best word.

    16 neighbouring states descend from `parents` nodes, which is max(16 >> fresh, 1). `table` is from `arrange`.
    """
    target = code.load(x, F32).splat(_LANES)
    worst = code.constant(vector(I32, _LANES), UNREACHABLE)
    overall, row = Variable(worst), Variable(table)
    stride = (slots >> fresh) * 4  # Bytes between the words that compete for a slot.
    unroll = 2 if parents >= 4 else 4
    with code.loop(slots, _LANES) as slot:
        best = Variable(worst)
        with code.loop(code.constant(I64, 4 << 16) >> fresh, stride * unroll) as rival:
            for ahead in range(unroll):
                word = code.load(words + (slot >> fresh) * 4 + rival + stride * ahead, vector(F32, parents))
                word = word.shuffle([lane * parents // _LANES for lane in range(_LANES)])
                best.value = best.value.min(_candidates(word, code.load(row.value, word.kind), target))
                row.value += 4 * _LANES
        winners = best.value | slot.narrow(I32).splat(_LANES) | range(_LANES)
        overall.value = overall.value.min(winners)
        code.store(out + slot * 4, winners)
    return overall.value.reduce("umin").widen(I64)


@emitter
def settle(
    code: Code, _: int, winners: Value, count: Value, best: Value, fresh: Value, words: Value, record: Value
) -> None:
    """Record the winners' states, take off the best cost, and shift the states for a step of `fresh` bits."""
    least = (best.narrow(I32) & COST_MASK).view(F32).splat(_LANES)
    shift = fresh.narrow(I32).splat(_LANES)
    with code.loop(count, _LANES) as index:
        word = code.load(winners + index * 4, shift.kind)
        code.store(record + index * 2, word.narrow(I16))
        cost = ((word & COST_MASK).view(F32) - least).view(I32).max(NO_COST)
        code.store(words + index * 4, with_state(cost, word << shift))
