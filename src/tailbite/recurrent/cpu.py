"""The gated delta rule on a CPU, in fp32, as one kernel. A piece of work is one value head of one sequence.

A head's matrix stays in the core's cache while a prompt's tokens pass, so prompts need no other method than singles.
"""

import math
from array import array
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from tailbite.recurrent.log import Log
from tailbite.recurrent.rule import UNIT_EPSILON, Batch, Gates, GateWeights, Rule, States, Tokens
from tailbite.runtime.cpu import ARGUMENTS, Kernel, integer, pieces, pointer, subroutine, vectorised
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.cpu_tiles import gate_block

_ENTRIES_PER_MICROSECOND = 5000  # of a matrix, on one core, roughly

# The numbers of a job. Each view is an address and two strides; CONSTANTS points to three doubles.
Q, K, V, Z, B, A, _END = range(ARGUMENTS, ARGUMENTS + 21, 3)
KEY_HEADS, GROUP, KEY, VALUE, TAPS, CONVOLUTION, RATES, BIASES, NORM_WEIGHT, MATRICES, RECENT = range(_END, _END + 11)
LENGTHS, SEATS, STARTS, PROMPT_SEATS, PROMPT_LENGTHS, SINGLES, PROMPTS, OUT = range(RECENT + 1, RECENT + 9)
X, X_STRIDE, HIDDEN, X_WEIGHT, CONSTANTS, RECORDS, SETTLED, UNDO = range(OUT + 1, OUT + 9)
EPSILON, X_EPSILON, X_OFFSET = range(3)


@subroutine
def _floats(address: int, index: int) -> Any:
    return pointer(address + 4 * index, np.float32)


@subroutine
def _copy(to: int, source: int, count: int) -> None:
    targets, sources = pointer(to, np.float32), pointer(source, np.float32)
    for i in range(count):
        targets[i] = sources[i]


@subroutine
def _view(job: Any, which: int, outer: int, inner: int, column: int) -> Any:
    return _floats(job[which], outer * job[which + 1] + inner * job[which + 2] + column)


@vectorised
def _dot(first: Any, second: Any, size: int) -> float:
    total = np.float32(0)
    for i in range(size):
        total += first[i] * second[i]
    return float(total)


@vectorised
def _normed_dot(x: Any, weight: Any, offset: Any, other: Any, size: int) -> float:
    total = np.float32(0)
    for i in range(size):
        total += x[i] * (weight[i] + offset) * other[i]
    return float(total)


@subroutine
def _gates(job: Any, row: int, key_head: int, member: int) -> tuple[float, float]:
    zero = integer(0)
    if not job[X]:
        b, a = _view(job, integer(B), row, key_head, member), _view(job, integer(A), row, key_head, member)
        return float(b[0]), float(a[0])
    b, a = _view(job, integer(B), key_head, member, zero), _view(job, integer(A), key_head, member, zero)
    x, size, constants = _floats(job[X], row * job[X_STRIDE]), job[HIDDEN], pointer(job[CONSTANTS], np.float64)
    if not job[X_WEIGHT]:
        return _dot(x, b, size), _dot(x, a, size)
    weight, offset = _floats(job[X_WEIGHT], zero), np.float32(constants[X_OFFSET])
    scale = 1 / math.sqrt(_dot(x, x, size) / size + constants[X_EPSILON])
    return scale * _normed_dot(x, weight, offset, b, size), scale * _normed_dot(x, weight, offset, a, size)


@subroutine
def _convolve(job: Any, row: int, head: int, history: int, to: int, record: int) -> None:
    """Writes [q | k | v | z], each after its SiLU, and moves the recent inputs on."""
    key, value, taps, key_head, zero = job[KEY], job[VALUE], job[TAPS], head // job[GROUP], integer(0)
    channels, first, mixed = 2 * key + value, head % job[GROUP] * value, _floats(to, zero)
    q, k = _view(job, integer(Q), row, key_head, zero), _view(job, integer(K), row, key_head, zero)
    v, z = _view(job, integer(V), row, key_head, first), _view(job, integer(Z), row, key_head, first)
    for i in range(key):
        mixed[i], mixed[key + i] = q[i], k[i]
    for i in range(value):
        mixed[2 * key + i], mixed[channels + i] = v[i], z[i]
    if record:
        _copy(record, to, channels)
    # From the newest input back, each takes the place of the one before it.
    moving = _floats(to, channels + value)
    weights = _floats(job[CONVOLUTION], (head * taps + taps - 1) * channels)
    for i in range(channels):
        moving[i] = mixed[i]
        mixed[i] *= weights[i]
    for tap in range(taps - 2, -1, -1):
        weights = _floats(job[CONVOLUTION], (head * taps + tap) * channels)
        recent = _floats(history, tap * channels)
        for i in range(channels):
            older = recent[i]
            mixed[i] += older * weights[i]
            recent[i], moving[i] = moving[i], older
    for start in range(0, channels + value, BLOCK):
        gate_block(0, (to + 4 * start, False))


@subroutine
def _advance_token(job: Any, row: int, head: int, matrix: int, history: int, scratch: int, record: int) -> None:
    """The last four are addresses, of which `record` may be 0."""
    key, value, zero = job[KEY], job[VALUE], integer(0)
    _convolve(job, row, head, history, scratch, record)
    q, k, v = _floats(scratch, zero), _floats(scratch, key), _floats(scratch, 2 * key)
    z, change = _floats(scratch, 2 * key + value), _floats(scratch, 2 * key + 2 * value)
    b, a = _gates(job, row, head // job[GROUP], head % job[GROUP])
    a += _floats(job[BIASES], head)[0]
    decay = np.float32(math.exp(-_floats(job[RATES], head)[0] * (a if a > 20 else math.log1p(math.exp(a)))))
    q_scale = np.float32(1 / math.sqrt((_dot(q, q, key) + UNIT_EPSILON) * key))
    k_scale, strength = np.float32(1 / math.sqrt(_dot(k, k, key) + UNIT_EPSILON)), np.float32(1 / (1 + math.exp(-b)))
    out = _floats(job[OUT], (row * job[KEY_HEADS] * job[GROUP] + head) * value)
    for j in range(value):
        change[j], out[j] = v[j], 0
    for i in range(key):
        line, factor = _floats(matrix, i * value), decay * k_scale * k[i]
        for j in range(value):
            change[j] -= factor * line[j]
    for i in range(key):
        line = _floats(matrix, i * value)
        factor, query = strength * k_scale * k[i], q_scale * q[i]
        for j in range(value):
            entry = decay * line[j] + factor * change[j]
            line[j] = entry
            out[j] += query * entry
    scale = np.float32(1 / math.sqrt(_dot(out, out, value) / value + pointer(job[CONSTANTS], np.float64)[EPSILON]))
    gains = _floats(job[NORM_WEIGHT], zero)
    for j in range(value):
        out[j] *= scale * gains[j] * z[j]
    if record:
        rest = _floats(record, 2 * key + value)
        for i in range(key):
            rest[i] = strength * k_scale * k[i]
        _copy(record + 4 * (3 * key + value), scratch + 4 * (2 * key + 2 * value), value)
        rest[key + value] = decay


@subroutine
def _replay(job: Any, record: int, matrix: int, history: int) -> None:
    key, value, channels = job[KEY], job[VALUE], 2 * job[KEY] + job[VALUE]
    for tap in range(1, job[TAPS]):
        newer = record if tap == job[TAPS] - 1 else history + 4 * tap * channels
        _copy(history + 4 * (tap - 1) * channels, newer, channels)
    k, change = _floats(record, channels), _floats(record, channels + key)
    decay = change[value]
    for i in range(key):
        line, factor = _floats(matrix, i * value), k[i]
        for j in range(value):
            line[j] = decay * line[j] + factor * change[j]


@subroutine
def _advance_rows(
    job: Any, first: int, stop: int, length: int, head: int, place: int, scratch: int, spare: int
) -> None:
    """Tokens that may be taken back go on from a copy of the state, in `spare`."""
    undo, channels, start = job[UNDO], 2 * job[KEY] + job[VALUE], length - (stop - first)
    entries, inputs, width = job[KEY] * job[VALUE], (job[TAPS] - 1) * channels, channels + job[KEY] + job[VALUE] + 1
    matrix, history = job[MATRICES] + 4 * place * entries, job[RECENT] + 4 * place * inputs
    settled, kept = start, length
    if undo:
        counts = pointer(job[SETTLED], np.int32)
        settled = integer(counts[place])
        kept = counts[place] = max(settled, length - undo)
    for token in range(settled, length):
        if token == kept:
            _copy(spare, matrix, entries)
            _copy(spare + 4 * entries, history, inputs)
            matrix, history = spare, spare + 4 * entries
        record = job[RECORDS] + 4 * (place * undo + token % max(undo, 1)) * width
        if token < start:
            _replay(job, record, matrix, history)
        else:
            _advance_token(job, first + token - start, head, matrix, history, scratch, record * (token >= kept))


@cache
def _kernel() -> Kernel:
    def delta_rule(job: Any) -> None:
        heads, value, prompts = job[KEY_HEADS] * job[GROUP], job[VALUE], job[PROMPTS]
        memory = np.zeros(4 * job[KEY] + 3 * value + BLOCK, np.float32)
        spare = np.empty(job[KEY] * value + job[TAPS] * (2 * job[KEY] + value) if job[UNDO] else 1, np.float32)
        for piece in pieces(job, (prompts + job[SINGLES]) * heads):  # the long ones first
            sequence, head = piece // heads, piece % heads
            if sequence < prompts:
                starts = pointer(job[STARTS], np.int32)
                first, stop = integer(starts[sequence]), integer(starts[sequence + 1])
                seat = pointer(job[PROMPT_SEATS], np.int32)[sequence]
                length = integer(pointer(job[PROMPT_LENGTHS], np.int32)[sequence])
            else:
                first = sequence - prompts
                length = integer(pointer(job[LENGTHS], np.int32)[first])
                stop = first + (length != 0)
                seat = pointer(job[SEATS], np.int32)[first]
                for j in range(value if stop == first and not prompts else 0):
                    _floats(job[OUT], (first * heads + head) * value)[j] = 0
            if first < stop:
                addresses = integer(memory.ctypes.data), integer(spare.ctypes.data)
                _advance_rows(job, first, stop, length, head, seat * heads + head, *addresses)
        memory[0] = spare[0] = 0  # Their last use: numba would free them while their addresses were held.

    return Kernel(delta_rule)


def advance(
    rule: Rule, tokens: Tokens, gates: Gates | GateWeights, states: States, batch: Batch, log: Log | None
) -> Tensor:
    """All in fp32. Without prompts torch does none of the work, so that a recording can hold it."""
    sizes, rows, prompts = rule.sizes, len(tokens.q), len(batch.prompt_seats)
    out = (tokens.q.new_zeros if prompts else tokens.q.new_empty)((rows, sizes.heads * sizes.value))
    x, norm = (gates.x, gates.norm) if isinstance(gates, GateWeights) else (None, None)
    constants = array("d", (rule.epsilon, *(norm[1:] if norm else ())))
    views = (number for each in (*tokens, gates.b, gates.a) for number in (each.data_ptr(), *each.stride()[:2]))
    tensors = rule.convolution, rule.rates, rule.biases, rule.norm_weight, *states, *batch[:-1]
    _kernel().run(
        *views, *sizes, *(each.data_ptr() for each in tensors), len(batch.lengths), prompts, out.data_ptr(),
        *((0, 0, 0) if x is None else (x.data_ptr(), x.stride(0), x.shape[1])),
        norm.weight.data_ptr() if norm else 0, constants.buffer_info()[0],
        *((log.records.data_ptr(), log.settled.data_ptr(), log.undo) if log else (0, 0, 0)),
        microseconds=rows * sizes.heads * sizes.key * sizes.value / _ENTRIES_PER_MICROSECOND, hold=(constants, rule),
    )  # fmt: skip
    return out
