"""Decoding tiles to 16-bit integers on a CPU. This is all of the linear operator that is compiled for each format.

Positions 32c to 32c + 31 of a ring fill columns c and c + 8 of its tile. So with a 32-bit lane for each c, all eight
lanes find their states at the same shifts. Each lane takes two states of one column, as a multiply-add of pairs wants.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from tailbite.runtime.cpu import Kernel
from tailbite.runtime.simd import (
    I8,
    I16,
    I32,
    Code,
    Value,
    concatenate,
    emitter,
    has_bit_fields,
    has_byte_dots,
    vector,
    vector_bits,
)
from tailbite.trellis.format.codebooks import CODEBOOKS, HALVES_FLIP, INCREMENT, MULTIPLIER

# A decoded tile is 8 vectors, each of two rows: 16 lanes of two weights. Lane i holds column LANE_COLUMNS[i].
PAIRS, PAIR_BYTES = vector(I16, 32), 64
_RUNS = (0, 2, 4, 6, 1, 3, 5, 7)
LANE_COLUMNS = (
    [run + half for run in range(8) for half in (0, 8)]
    if has_bit_fields()
    else [run + half for half in (0, 8) for run in _RUNS]
)
COLUMN_BYTES = 8 * 8 * PAIR_BYTES  # of 8 tiles, one below the other
COLUMNS_AT_ONCE = 2
DECODED_BYTES = COLUMNS_AT_ONCE * COLUMN_BYTES

# A mul1 weight is decoded to its sum of bytes. The others are sums of two fp16 numbers, and multiples of this.
HALVES_UNIT = 2.0**-13

# A decoder's job: a few columns of 8 tiles, whose strips lie STRIDE bytes apart, go to DECODED. A sum of halves loses
# its last SHIFT bits. For each column, a strip of 8 neighbouring tiles is fetched, from AHEAD on.
TILES, STRIDE, DECODED, SHIFT, AHEAD, AHEAD_STRIDE, DECODER_FIELDS = range(7)


def _paired_positions(words: int) -> list[tuple[int, int]]:
    """Those of a lane's 32 that lie in its first column. Each is followed, 4 later, by the same row of the second."""
    if has_bit_fields():
        return [(first, first + 1) for first in range(32) if not first & 5]
    if words == 32:  # At 4 bits these lie a byte apart, so that one shuffle of bytes takes both.
        return [(first, first + 2) for first in range(32) if not first & 6]
    return [(first, first + 16) for first in range(16) if not first & 4]


def paired_rows(words: int) -> list[int]:
    """The rows of a tile of so many 32-bit words, in the order in which they are decoded."""
    return [(at & 1) + 8 * (at >> 1 & 1) + 2 * (at >> 3) for pair in _paired_positions(words) for at in pair]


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
    if stride == 16:
        a, b, c, d = (code.load(first + 32 * i, vector(I32, 8)) for i in range(4))
    else:
        runs = [code.load(first + stride * column, vector(I32, 4)) for column in range(8)]
        a, b, c, d = (concatenate(runs[i : i + 2]) for i in range(0, 8, 2))
    pairs = zip(_interleaved(a, b, 1), _interleaved(c, d, 1), strict=True)
    return [each for low, high in pairs for each in _interleaved(low, high, 2)]


class _Lanes:
    """A tile's ring, cut into a run of 32 positions for each lane."""

    def __init__(self, code: Code, tile: Value, words: int) -> None:
        self._ring, self._words = code.load(tile, vector(I32, words)), words
        self._starts = [4 * words * column for column in _RUNS]  # In bits. At a half rate some are mid-word.
        # A long ring is transposed by hand: LLVM's shuffles across whole vectors would be a quarter of the work.
        self._own: dict[int, Value] = {}
        if words >= 32:
            for first in words // 8 - 4, 0:
                self._own |= enumerate(_transposed(code, tile + 4 * first, words // 2), first)
            before = [_RUNS.index((column - 1) % 8) for column in _RUNS]
            self._own[-1] = self._own[words // 8 - 1].shuffle(before)

    def _whole_word(self, index: int) -> Value:
        return self._own.get(index) or self._ring.shuffle([(at // 32 + index) % self._words for at in self._starts])

    def _word(self, index: int) -> Value:
        if self._words % 8 == 0:
            return self._whole_word(index)
        return self._whole_word(index).funnel(self._whole_word(index + 1), [start % 32 for start in self._starts])

    def _ending_at(self, end: int) -> Value:
        """32 bits of each run."""
        index, used = divmod(end, 32)
        return self._word(index - 1).funnel(self._word(index), used) if used else self._word(index - 1)

    def _halves(self, end: int) -> Value:
        """The 16 bits that end there, paired with those that end 16 positions later."""
        parts, order = [], []
        for source, at in enumerate((end, end + 2 * self._words)):
            upper = at % 32 == 16
            parts.append(self._ending_at(at + 16 * upper).reshape(vector(I16, 16)))
            order.append(16 * source + upper)
        return parts[0].shuffle([2 * lane + each for lane in range(8) for each in order], parts[1])

    def states(self, position: int) -> Value:
        """Of a position and the one that it is paired with, in both of each run's columns."""
        return concatenate([self._column_states(position), self._column_states(position + 4)])

    def _column_states(self, position: int) -> Value:
        end = (position + 1) * self._words // 8
        if self._words == 32:
            window = self._ending_at(end + -end % 16) >> -(end + 8) % 16
            order = [4 * lane + byte for lane in range(8) for byte in (1, 2, 0, 1)]
            return window.reshape(vector(I8, 32)).shuffle(order).reshape(vector(I16, 16))
        used = end % 16
        return self._halves(end - used).funnel(self._halves(end - used + 16), used) if used else self._halves(end)


class _Windows:
    """With VBMI, a permutation brings 64 bits of each run into a lane, and one instruction cuts four states from it."""

    def __init__(self, code: Code, tile: Value, words: int) -> None:
        self._code, self._words = code, words
        # Whole vectors, of which the last overlaps the one before. LLVM shuffles odd sizes byte by byte.
        size = min(64, 1 << (4 * words).bit_length() - 1)
        starts = [min(at, 4 * words - size) for at in range(0, 1 << (4 * words - 1).bit_length(), size)]
        self._ring = concatenate([code.load(tile + at, vector(I8, size)) for at in starts])
        self._bytes = [at + byte for at in starts for byte in range(size)]

    def states(self, position: int) -> Value:
        """As `_Lanes.states`."""
        # Up to 6 bits a window holds 8 states, and so serves two calls.
        last = position | 7 if self._words <= 48 else position + 5
        order, lowest = [], []
        for run in range(0, 256, 32):
            end = -(-(run + last + 1) * self._words // 64)  # in bytes
            order += [self._bytes.index((end - 1 - byte) % (4 * self._words) ^ 3) for byte in range(8)]
            lowest += [8 * end - (run + position + step + 1) * self._words // 8 for step in (0, 1, 4, 5)]
        return self._code.bit_fields(self._ring.shuffle(order), lowest)


def _half(code: Code, bits: Value) -> Value:
    """The fp16 number that the format makes of these bits, in HALVES_UNIT. Two bits of its exponent can vary."""
    mantissa, flip = bits & 0x3FF ^ (HALVES_FLIP & 0x3FF | 0x400), HALVES_FLIP >> 10 & 3
    if vector_bits() != 256:
        size, sign = mantissa << (bits >> 10 & 3 ^ flip), bits.shift_signed(15)
        return (size ^ sign) - sign
    # AVX2 cannot shift such lanes each by its own count. The product gathers the sign and the exponent in three bits.
    factors = [sign << (exponent ^ flip) for sign in (1, -1) for exponent in range(4)]
    gathered = (bits & 0x8C00).multiply_high(64 + 8).reshape(vector(I8, 64))
    indices = gathered.shuffle([lane & -2 for lane in range(64)]) + [0, 8] * 32
    table = [factor >> shift & 0xFF for shift in (0, 8) for factor in factors]
    return mantissa * code.look_up(table, indices).reshape(PAIRS)


def _weights(code: Code, codebook: str, states: Value, shift: Value) -> Value:
    if codebook == "mul1" and has_byte_dots():
        both = states.reshape(vector(I32, 16))
        first, second = (state * MULTIPLIER[codebook] for state in (both & 0xFFFF, both >> 16))
        return code.add_bytes(code.add_bytes(code.constant(both.kind, 0), second) << 16, first).reshape(PAIRS)
    (factor_high, factor_low), (carried, added) = (divmod(each[codebook], 1 << 16) for each in (MULTIPLIER, INCREMENT))
    low, high = states * factor_low + added, states.multiply_high(factor_low) + states * factor_high + carried
    if codebook == "mul1":
        return code.byte_sums(low) + code.byte_sums(high)
    high = low.if_below(added, high + 1, high)
    return (_half(code, low) + _half(code, high)).shift_signed(shift.narrow(I16).splat(32))


def variant_of(codebook: str, words: int) -> int:
    """A tile has 8 `words` for each bit of the rate."""
    return words * len(CODEBOOKS) + CODEBOOKS.index(codebook)


def decoded_column(
    code: Code, variant: int, tiles: Value, stride: Value, shift: Value, ahead: Value
) -> Iterator[tuple[Value, int, Value]]:
    """Emit a loop over 8 tiles, and yield inside it the tile's index, and each pair of rows with its number."""
    words, codebook = divmod(variant, len(CODEBOOKS))
    with code.loop(8) as index:
        for line in range(0, 4 * words, 64):
            code.prefetch(ahead + index * 4 * words + line)
        lanes = (_Windows if has_bit_fields() else _Lanes)(code, tiles + index * stride, words)
        for pair, (position, _) in enumerate(_paired_positions(words)):
            yield index, pair, _weights(code, CODEBOOKS[codebook], lanes.states(position), shift & 15)


@emitter
def _decode(code: Code, variant: int, tiles: Value, stride: Value, to: Value, shift: Value, ahead: Value) -> None:
    for index, pair, weights in decoded_column(code, variant, tiles, stride, shift, ahead):
        code.store(to + (index * 8 + pair) * PAIR_BYTES, weights)


@cache
def decoder(codebook: str, words: int) -> Kernel:
    """For other kernels to `call`."""
    variant = variant_of(codebook, words)

    def decode(job: Any) -> None:
        for column in range(COLUMNS_AT_ONCE):
            tiles, to = job[TILES] + 4 * words * column, job[DECODED] + column * COLUMN_BYTES
            _decode(variant, (tiles, job[STRIDE], to, job[SHIFT], job[AHEAD] + column * job[AHEAD_STRIDE]))

    return Kernel(decode, variant)
