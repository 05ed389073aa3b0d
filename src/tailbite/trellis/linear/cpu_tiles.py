"""Vector code for the linear operator on a CPU: reading tiles, and the rotation.

Positions 32c to 32c + 31 of a ring fill columns c and c + 8 of its tile. So with one lane for each c, all eight lanes
find their states at the same shifts and meet the same input row.
"""

import math
from collections.abc import Iterator

from tailbite.runtime.simd import F32, I32, I64, Code, Value, Variable, concatenate, emitter, vector
from tailbite.trellis.format.codebooks import CODEBOOKS, INCREMENT, MUL1_OFFSET, MUL1_SLOPE, MULTIPLIER
from tailbite.trellis.format.rotation import BLOCK

_WORDS, _FLOATS = vector(I32, 8), vector(F32, 8)

# A mul1 value is (byte sum - _MIDDLE) * MUL1_SLOPE + _OFFSET, before it is rounded to fp16.
_MIDDLE = 510
_OFFSET = _MIDDLE * MUL1_SLOPE + MUL1_OFFSET

# A rotated block of inputs, as `multiply_block` reads it: 128 values of 32 bits, then for mul1, whose values are
# integers, three numbers that undo the change: a factor, an integer to add before it and a float to add after it.
INPUT_BYTES = 4 * BLOCK + 32
_FACTOR, _BEFORE, _AFTER = (4 * BLOCK + 4 * i for i in range(3))


def variant_of(codebook: str, words: int) -> int:
    """The compile-time number for a codebook and a tile of `words` 32-bit words (8 for each bit of the rate)."""
    return words * len(CODEBOOKS) + CODEBOOKS.index(codebook)


def _describe(variant: int) -> tuple[str, int]:
    words, index = divmod(variant, len(CODEBOOKS))
    return CODEBOOKS[index], words


def _interleaved(a: Value, b: Value, run: int) -> tuple[Value, Value]:
    """Runs from each in turn, with no lane leaving its half of the vector: one cheap instruction for each result."""
    order = [
        half + source + start + i
        for half in (0, 4)
        for start in range(0, 2, run)
        for source in (0, 8)
        for i in range(run)
    ]
    return a.shuffle(order, b), a.shuffle([lane + 2 for lane in order], b)


def _transposed(code: Code, first: Value, stride: int) -> list[Value]:
    """Vector i holds word i of eight runs of four words, which lie `stride` bytes apart."""
    runs = [code.load(first + stride * lane, vector(I32, 4)) for lane in range(8)]
    a, b, c, d = (concatenate([runs[lane], runs[lane + 4]]) for lane in range(4))
    pairs = zip(_interleaved(a, b, 1), _interleaved(c, d, 1), strict=True)
    return [each for low, high in pairs for each in _interleaved(low, high, 2)]


def _products(code: Code, variant: int, tile: Value) -> Iterator[tuple[int, int, Value]]:
    """Yield (row, half, states times the codebook's multiplier), for columns 8 * half to 8 * half + 7."""
    codebook, words = _describe(variant)
    ring = code.load(tile, vector(I32, words))
    starts = [4 * words * lane for lane in range(8)]  # In bits. At a half rate, every second lane starts mid-word.
    # A long ring is transposed by hand: LLVM's shuffles across whole vectors would be a quarter of the work.
    own: dict[int, Value] = {}
    if words >= 32 and words % 8 == 0:
        for first in words // 8 - 4, 0:
            own |= enumerate(_transposed(code, tile + 4 * first, words // 2), first)
        own[-1] = own[words // 8 - 1].shuffle([7, *range(7)])

    def whole_words(index: int) -> Value:
        return own.get(index) or ring.shuffle([(start // 32 + index) % words for start in starts])

    def lane_words(index: int) -> Value:
        if words % 8 == 0:
            return whole_words(index)
        return whole_words(index).funnel(whole_words(index + 1), [start % 32 for start in starts])

    for position in range(32):
        end = (position + 1) * words // 8
        index, used = divmod(end - 1, 32)
        if used >= 15:
            state = lane_words(index) >> 31 - used
        else:
            state = lane_words(index - 1).funnel(lane_words(index), 16) >> 15 - used
        row = (position & 1) + 8 * (position >> 1 & 1) + 2 * (position >> 3)
        yield row, position >> 2 & 1, (state & 0xFFFF) * MULTIPLIER[codebook] + INCREMENT[codebook]


def _values(code: Code, codebook: str, product: Value) -> Value:
    """The codebook's values before their rounding to fp16. This much is exact in fp32."""
    if codebook == "mul1":
        sums = code.weighted_byte_sums(product, code.constant(I32, 0x10001))
        return sums.to_float().multiply_add(MUL1_SLOPE, MUL1_OFFSET)
    # The format's mask 0x8FFF and pattern 0x3B60, moved to where fp32 keeps those bits, with the exponent rebiased.
    upper, lower = ((half.shift_signed(3) & 0x81FFE000 ^ 0x3F6C0000).view(F32) for half in (product, product << 16))
    return upper + lower


@emitter
def decode_tile(code: Code, variant: int, tile: Value, out: Value, row_bytes: Value) -> None:
    """Write a tile's 16 x 16 fp16 values as fp32."""
    for row, half, product in _products(code, variant, tile):
        exact = _values(code, _describe(variant)[0], product).view(I32)
        # To nearest, ties to even. The few values that are subnormal in fp16 have no bits to lose.
        code.store(out + row_bytes * row + 32 * half, exact + 0xFFF + (exact >> 13 & 1) & 0xFFFFE000)


@emitter
def multiply_block(
    code: Code, variant: int, tiles: Value, stride: Value, ahead: Value, inputs: Value, sums: Value
) -> None:
    """Add to 16 `sums` the product of a block of inputs and 8 tiles, `stride` bytes apart.

    The tiles `ahead` bytes further on are fetched meanwhile.
    """
    codebook, words = _describe(variant)
    integers = codebook == "mul1"
    totals = [Variable(code.constant(_WORDS if integers else _FLOATS, 0)) for _ in range(2)]
    with code.loop(BLOCK // 16) as index:
        tile = tiles + index * stride
        for line in range(0, 4 * words, 64):
            code.prefetch(tile + ahead + line)
        for row, half, product in _products(code, variant, tile):
            x, total = inputs + index * 64 + 4 * row, totals[half]
            if integers:
                total.value = total.value + code.weighted_byte_sums(product, code.load(x, I32))
            else:
                total.value = _values(code, codebook, product).multiply_add(code.load(x, F32).splat(8), total.value)
    for half, total in enumerate(totals):
        result = total.value
        if integers:
            # The total may have wrapped, but once centred it fits: 128 * 510 * 32767 < 2^31.
            centred = (result + code.load(inputs + _BEFORE, I32).splat(8)).to_float()
            result = centred.multiply_add(*(code.load(inputs + at, F32).splat(8) for at in (_FACTOR, _AFTER)))
        code.store(sums + 32 * half, code.load(sums + 32 * half, _FLOATS) + result)


def _rotate(parts: list[Value]) -> list[Value]:
    """The orthonormal Hadamard transform of 16 vectors of 8."""
    for span in (1, 2, 4):
        signs = [-1.0 if lane & span else 1.0 for lane in range(8)]
        parts = [part.multiply_add(signs, part.shuffle([lane ^ span for lane in range(8)])) for part in parts]
    for span in (1, 2, 4, 8):
        parts = [parts[i ^ span] - part if i & span else part + parts[i ^ span] for i, part in enumerate(parts)]
    return [part * BLOCK**-0.5 for part in parts]


@emitter
def rotate_input(code: Code, _: int, block: Value, scales: Value) -> None:
    """Multiply 128 floats by their fp16 scales and rotate them, in place."""
    parts = [code.load(block + 32 * i, _FLOATS) * code.load_halves(scales + 16 * i, 8) for i in range(16)]
    for i, part in enumerate(_rotate(parts)):
        code.store(block + 32 * i, part)


@emitter
def rotate_output(code: Code, _: int, block: Value, scales: Value) -> None:
    """Rotate 128 floats and multiply them by their fp16 scales, in place."""
    for i, part in enumerate(_rotate([code.load(block + 32 * i, _FLOATS) for i in range(16)])):
        code.store(block + 32 * i, part * code.load_halves(scales + 16 * i, 8))


@emitter
def round_input(code: Code, _: int, block: Value) -> None:
    """Turn a rotated block into 16-bit integers for the mul1 product, in place."""
    peaks = Variable(code.constant(_WORDS, 0x08000000))  # 2^-111, so that 32767 / peak is finite.
    with code.loop(4 * BLOCK, 32) as at:
        peaks.value = peaks.value.max(code.load(block + at, _WORDS) & 0x7FFFFFFF)
    # As integers, infinity and NaN are the largest of all, so they reach the output through `unit`.
    peak = peaks.value.reduce("umax").view(F32)
    unit, gain = peak / 32767.0, (code.constant(F32, 32767.0) / peak).splat(8)
    totals = Variable(code.constant(_WORDS, 0))
    with code.loop(4 * BLOCK, 32) as at:
        # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        whole = code.load(block + at, _FLOATS).multiply_add(gain, 1.5 * 2**23).view(I32) - 0x4B400000
        totals.value = totals.value + whole
        code.store(block + at, whole << 16 | whole & 0xFFFF)
    total = totals.value.reduce("add")
    code.store(block + _FACTOR, unit * MUL1_SLOPE)
    code.store(block + _BEFORE, total * -_MIDDLE)
    code.store(block + _AFTER, total.to_float() * _OFFSET * unit)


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


@emitter
def count_arrival(code: Code, _: int, counter: Value) -> Value:
    """Add one to a counter and give the new count. What earlier arrivals wrote can then be read."""
    return Value(code, code.builder.atomic_rmw("add", code.pointer(counter, I64), I64(1), "acq_rel")) + 1
