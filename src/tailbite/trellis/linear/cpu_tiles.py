"""Vector code for the linear operator on a CPU: the rotation, the rounding of inputs, and their product with tiles.

Weights and inputs are 16-bit integers, and each block of 128 inputs has a scale of its own. A block's sums are exact,
so a row's result has the same bits whichever rows come with it.
"""

import math
from typing import Any

from tailbite.runtime.cpu import subroutine
from tailbite.runtime.simd import F32, I16, I32, Code, PairSums, Value, Variable, emitter, vector, vector_bits
from tailbite.trellis.format.codebooks import MUL1_OFFSET, MUL1_SLOPE
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.cpu_decoding import (
    COLUMN_BYTES,
    COLUMNS_AT_ONCE,
    HALVES_UNIT,
    LANE_COLUMNS,
    PAIR_BYTES,
    PAIRS,
    paired_rows,
)

_WORDS, _FLOATS = vector(I32, 8), vector(F32, 8)

# A block of inputs as `multiply_rows` reads it: 128 integers, the factor of their sums, and what those start from.
INPUT_BYTES = 2 * BLOCK + 16
_FACTOR, _START = 2 * BLOCK, 2 * BLOCK + 4

# mul1 needs no care, since 128 * 511 * 32767 < 2^31. The other codebooks' integers lose their last bits, and the
# magnitudes of a block of inputs may add up to only so much. Each costs half of what a rounding to fp16 does.
DROPPED_BITS = 2
_MOST_MEAN = 2 ** (16 + DROPPED_BITS) / BLOCK
_MEAN_DROPPED = 0.25

# Their sums take at most half of the registers. With two columns of 16, an input is loaded once for two multiply-adds.
ROWS_AT_ONCE, _COLUMNS = {0: (2, 1), 256: (4, 1), 512: (8, 2)}[vector_bits()]


def input_pair(code: Code, address: Value) -> Value:
    return code.load(address, I32).splat(16).reshape(PAIRS)


def add_scaled(code: Code, totals: list[PairSums], block: Value, sums: Value) -> None:
    """Add to 16 `sums` what the products of a block of inputs came to."""
    whole = sum((each.value for each in totals), code.load(block + _START, I32).splat(16))
    factor = code.load(block + _FACTOR, F32).splat(16)
    code.store(sums, whole.to_float().multiply_add(factor, code.load(sums, factor.kind)))


@emitter
def _multiply(code: Code, rows: int, weights: Value, inputs: Value, depth: Value, sums: Value, apart: Value) -> None:
    blocks = [inputs + row * INPUT_BYTES for row in range(rows)]
    # AVX-512 multiplies and adds at once, so a few rows need several sums each, or each would wait for the last.
    steps, chains = 2 if rows > 2 else 8, max(4 // rows, 1) if vector_bits() == 512 else 1
    totals = [[[PairSums(code) for _ in range(chains)] for _ in range(_COLUMNS)] for _ in blocks]
    with code.loop(depth * 2, 4 * steps) as at:
        for step in range(steps):
            first = weights + at * (PAIR_BYTES // 4) + step * PAIR_BYTES
            columns = [code.load(first + column * COLUMN_BYTES, PAIRS) for column in range(_COLUMNS)]
            for block, row in zip(blocks, totals, strict=True):
                both = input_pair(code, block + at + 4 * step)
                for pairs, own in zip(columns, row, strict=True):
                    own[step % chains].add(pairs, both)
    for number, (block, row) in enumerate(zip(blocks, totals, strict=True)):
        for column, own in enumerate(row):
            add_scaled(code, own, block, sums + 64 * number + apart * column)


@subroutine
def multiply_rows(decoded: int, inputs: int, depth: int, sums: int, row: int, rows: int) -> int:
    """Multiply a decoder's columns by a few of `rows` blocks of inputs, from `row` on, and return the next row.

    `sums` is fp32 [columns, rows, 16]. Past `depth`, a multiple of 16, the inputs must be zero.
    """
    count = ROWS_AT_ONCE if rows - row >= ROWS_AT_ONCE else min(rows - row, 2)
    for column in range(0, COLUMNS_AT_ONCE, _COLUMNS):
        weights, own = decoded + column * COLUMN_BYTES, sums + 64 * (column * rows + row)
        operands = weights, inputs + row * INPUT_BYTES, depth, own, 64 * rows
        if count == ROWS_AT_ONCE:
            _multiply(ROWS_AT_ONCE, operands)
        elif count == 2:
            _multiply(2, operands)
        else:
            _multiply(1, operands)
    return row + count


def _rotate(parts: list[Value]) -> list[Value]:
    """The orthonormal Hadamard transform of 16 vectors of 8."""
    for span in (1, 2, 4):
        signs = [-1.0 if lane & span else 1.0 for lane in range(8)]
        parts = [part.multiply_add(signs, part.shuffle([lane ^ span for lane in range(8)])) for part in parts]
    for span in (1, 2, 4, 8):
        parts = [parts[i ^ span] - part if i & span else part + parts[i ^ span] for i, part in enumerate(parts)]
    return [part * BLOCK**-0.5 for part in parts]


@emitter
def rotate_input(code: Code, _: int, block: Value, scales: Value, to: Value) -> None:
    """Multiply 128 floats by their fp16 scales and rotate them."""
    parts = [code.load(block + 32 * i, _FLOATS) * code.load_halves(scales + 16 * i, 8) for i in range(16)]
    for i, part in enumerate(_rotate(parts)):
        code.store(to + 32 * i, part)


@emitter
def rotate_output(code: Code, _: int, sums: Value, stride: Value, scales: Value, to: Value) -> None:
    """Rotate 8 runs of 16 sums, which lie `stride` bytes apart, and multiply them by their fp16 scales."""
    order = [LANE_COLUMNS.index(column) for column in range(16)]
    runs = [code.load(sums + stride * run, vector(F32, 16)) for run in range(8)]
    parts = [run.shuffle(half) for run in runs for half in (order[:8], order[8:])]
    for i, part in enumerate(_rotate(parts)):
        code.store(to + 32 * i, part * code.load_halves(scales + 16 * i, 8))


def _nearest(x: Value, factor: Value) -> Value:
    """Of x * factor, below 2^22. Adding 1.5 * 2^23 leaves the nearest integer in the low bits."""
    return x.multiply_add(factor, 1.5 * 2**23).view(I32) - 0x4B400000


@emitter
def round_input(code: Code, _: int, block: Value, halves: Value, words: Value, to: Value) -> None:
    """Turn a rotated block into integers, for tiles of so many `words` in mul1, or in a codebook of `halves`."""

    def by_codebook(kind: Any, mul1: float, other: float) -> Value:
        return halves.if_below(1, code.constant(kind, mul1), code.constant(kind, other))

    peaks = Variable(code.constant(_WORDS, 0x0D000000))  # 2^-101, so that the factor is a normal number.
    means = Variable(code.constant(_FLOATS, 0))
    with code.loop(4 * BLOCK, 32) as at:
        sizes = code.load(block + at, _WORDS) & 0x7FFFFFFF
        peaks.value, means.value = peaks.value.max(sizes), sizes.view(F32).multiply_add(1 / BLOCK, means.value)
    # As integers, infinity and NaN are the largest of all, so they reach the output through `unit`.
    least = (means.value.sum() * by_codebook(F32, 0, 1 / _MOST_MEAN)).view(I32) & 0x7FFFFFFF
    unit = (peaks.value.reduce("umax").view(F32) / 32767.0).view(I32).max(least).view(F32)
    gain, totals = (code.constant(F32, 1) / unit).splat(16), Variable(code.constant(vector(I32, 16), 0))
    with code.loop(2 * BLOCK, 32) as at:
        whole = _nearest(code.load(block + at * 2, gain.kind), gain)
        totals.value = totals.value + whole
        usual, at_4_bits = (whole.narrow(I16).shuffle(paired_rows(each)) for each in (0, 32))
        code.store(to + at, (words ^ 32).if_below(1, at_4_bits, usual))
    # A weight is its integer plus an offset, times a slope. A sum that starts at the offset's share fits 32 bits.
    total, (whole_offset, rest) = totals.value.reduce("add"), divmod(MUL1_OFFSET / MUL1_SLOPE, 1)
    start = total * by_codebook(I32, int(whole_offset), 0) + _nearest(
        total.to_float(), by_codebook(F32, rest, _MEAN_DROPPED)
    )
    code.store(to + _START, start)
    code.store(to + _FACTOR, unit * by_codebook(F32, MUL1_SLOPE, HALVES_UNIT * 2**DROPPED_BITS))


@emitter
def add_halves(code: Code, _: int, block: Value, halves: Value) -> None:
    """Add 128 fp16 numbers to 128 floats."""
    with code.loop(BLOCK, 8) as at:
        code.store(block + at * 4, code.load(block + at * 4, _FLOATS) + code.load_halves(halves + at * 2, 8))


def _exp(x: Value) -> Value:
    """To 2e-7, for x cut to [-80, 80]. A NaN counts as one of those ends."""
    bits = x.view(I32)
    power = ((bits & 0x7FFFFFFF).min(0x42A00000) | bits & 0x80000000).view(F32) * math.log2(math.e)
    rounded = power + 1.5 * 2**23  # The nearest integer is now in the low bits.
    rest, series = power - (rounded - 1.5 * 2**23), x.code.constant(x.kind, 0.0)
    for n in range(6, -1, -1):
        series = series.multiply_add(rest, math.log(2) ** n / math.factorial(n))
    return (series.view(I32) + (rounded.view(I32) << 23)).view(F32)


@emitter
def gate_block(code: Code, _: int, block: Value, gelu: Value) -> None:
    """SiLU, or the tanh form of GELU, of 128 floats in place. Both are x times the sigmoid of x (a + b x^2)."""
    root = math.sqrt(8 / math.pi)
    a, b = (
        gelu.if_below(1, code.constant(F32, -silu), code.constant(F32, -other)).splat(8)
        for silu, other in ((1.0, root), (0.0, 0.044715 * root))
    )
    with code.loop(4 * BLOCK, 32) as at:
        x = code.load(block + at, _FLOATS)
        code.store(block + at, x / (_exp((x * b).multiply_add(x, a) * x) + 1.0))
