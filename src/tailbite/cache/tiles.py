"""Triton functions that turn rows of pages into tiles of 16-bit numbers. codes.py defines the packed layout.

A side (keys or values) is described by the constants SIZE, its head size; BITS, its width or 0; and FP8, the number
of mantissa bits of an FP8 type that arrives as bytes, or 0.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailbite.cache.formats import Store
from tailbite.runtime.device import Card
from tailbite.runtime.triton_launch import INTERPRETED

ROOT = tl.constexpr(32**-0.5)


def tile_size(store: Store) -> int:
    return max(1 << (store.size - 1).bit_length(), 32 if store.bits else 16)


def as_bytes(data: Tensor, card: Card | None = None) -> tuple[Tensor, int]:
    """A store's data as a kernel takes it, and its FP8 constant. Given a card that converts e4m3, that type stays."""
    if data.dtype == torch.float8_e5m2:
        return data.view(torch.uint8), 2
    if data.dtype == torch.float8_e4m3fn and (card is None or not card.has_fp8):
        return data.view(torch.uint8), 3
    return data, 0


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    if INTERPRETED:  # the interpreter multiplies bf16 wrongly
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="tf32x3")


@triton.jit
def interleave(x: tl.tensor, PARTS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Cuts the columns into PARTS and takes RUN from each in turn.

    A tensor core deals columns to its lanes in the same way, so each lane is left with neighbours, which it packs or
    unpacks with no exchange: 4 lanes and runs of 4 along a sum, 4 and 2 in a result, 8 and 1 along the other axes.
    """
    parts = tl.reshape(x, (x.shape[0], PARTS, x.shape[1] // (PARTS * RUN), RUN))
    return tl.reshape(tl.permute(parts, (0, 2, 1, 3)), x.shape)


@triton.jit
def hadamard(x: tl.tensor, UNPACKED: tl.constexpr = False) -> tl.tensor:
    """Multiplies each group of 32 columns by the matrix of signs; fp32. UNPACKED: x comes straight from load_tile."""
    index, groups = tl.arange(0, 32), tl.reshape(x, (x.numel // 32, 32))
    row, column = index, index // 2 % 4 * 8 + index // 8 * 2 + index % 2  # interleave(index, 4, 2)
    if UNPACKED:
        row, groups = index // 4 % 4 * 8 + index // 16 * 4 + index % 4, interleave(groups, 4, 4)
    common = row[:, None] & column
    odd = 0x96696996 >> common.to(tl.uint32) & 1  # the parities of 0 to 31
    signs = (odd << 31 | 0x3F800000).to(tl.float32, bitcast=True).to(x.dtype)
    return tl.reshape(interleave(dot(groups, signs), 4, 2), x.shape)


@triton.jit
def rotate(x: tl.tensor, UNPACKED: tl.constexpr = False) -> tl.tensor:
    return hadamard(x, UNPACKED) * ROOT


@triton.jit
def load_rows(rows: tl.tensor, real: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[rows, BLOCK]: the first COUNT elements behind each pointer that is real, and zeros elsewhere."""
    column = tl.arange(0, BLOCK)
    mask = real[:, None]
    if COUNT < BLOCK:
        mask &= column < COUNT
    return tl.load(rows[:, None] + column, mask, 0.0)


@triton.jit
def load_tile(
    data: tl.tensor, scales: tl.tensor, real: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr, FP8: tl.constexpr, ACROSS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, BLOCK] from pointers to each row's data and scales. FP8 and packed rows give fp16, the latter rotated.

    A tensor core takes pairs of neighbours along the axis that it sums over: ACROSS says that this is the rows.
    """
    if BITS:
        tile = _unpack(data, scales, real, (SIZE + 31) // 32, BLOCK // 32, BITS, ACROSS)
    else:
        tile = load_rows(data, real, SIZE, BLOCK)
        if FP8 == 2:
            tile = (tile.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
        elif FP8 == 3:
            byte = tile.to(tl.uint16)
            half = tl.where(byte & 127 == 127, 0x7E00, (byte & 128) << 8 | (byte & 127) << 7)
            tile = half.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0  # the exponents' biases differ by 8
        elif tile.dtype.is_fp8():
            tile = tile.to(tl.float16)
    return tile


@triton.jit
def _unpack(
    data: tl.tensor, scales: tl.tensor, real: tl.tensor,
    GROUPS: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr, ACROSS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Works on [rows, groups, 16 pairs, 1], or ACROSS on [pairs of rows, groups, 16, 2], two codes to an int32.

    What several pairs have in common is written for each, and computed once by the compiler.
    """
    ROWS: tl.constexpr = data.shape[0]
    pair = tl.arange(0, 16)[None, None, :, None]
    quarter, odd = pair // 4, pair % 2 * 4
    if BITS & 2:
        narrow = _plane(data, real, GROUPS, BLOCK, 2, BITS & 4, ACROSS) >> quarter % 2 * 2
    if BITS & 1:
        single = _plane(data, real, GROUPS, BLOCK, 1, BITS - 1, ACROSS)
        if BITS & 2:
            narrow = _select(0x33333333, narrow, single >> tl.maximum(quarter - 2, 0) << tl.maximum(2 - quarter, 0))
        else:
            narrow = single >> quarter
    # `word` has the codes at bit `place` of each half.
    if BITS == 8:
        word, place = _plane(data, real, GROUPS, BLOCK, 8, 0, ACROSS) >> odd * 2, odd * 0
    elif BITS > 4:
        word = _select(0x0F0F0F0F, _plane(data, real, GROUPS, BLOCK, 4, 0, ACROSS) >> odd, narrow << 4 - odd)
        word, place = word >> pair % 4 // 2 * 8, odd * 0
    else:
        word = _plane(data, real, GROUPS, BLOCK, 4, 0, ACROSS) if BITS == 4 else narrow
        word, place = word >> pair % 4 // 2 * 8, odd
    # A code put at bit `place` of the fp16 number 2^(10 - place) adds itself to that number.
    base = (25 - place << 10) * 0x10001
    biased = _select(((1 << BITS) - 1) * 0x10001 << place, word, base)
    zero = base | (0x10001 << BITS - 1) << place
    scale = load_rows(scales, real, GROUPS, BLOCK)
    if ACROSS:
        even, odd = _row_pairs(scale)
        low, high = _scale_pair(biased, zero, even[:, :, None, None], odd[:, :, None, None])
        tile = tl.permute(tl.join(low, high), (0, 4, 1, 2, 3))
    else:
        low, high = _scale_pair(biased, zero, scale[:, :, None, None], scale[:, :, None, None])
        tile = tl.join(low, high)
    return tl.reshape(tile, (ROWS, BLOCK * 32))


@triton.jit
def _row_pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0] // 2, 2, x.shape[1])), (0, 2, 1)))


@triton.jit
def _plane(
    data: tl.tensor, real: tl.tensor,
    GROUPS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, LOWEST: tl.constexpr, ACROSS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each pair, the word of this plane that holds it."""
    words = load_rows(data + LOWEST * GROUPS, real, WIDTH * GROUPS, WIDTH * BLOCK)
    if ACROSS:
        even, odd = _row_pairs(words)
        words = tl.join(_halves(even, odd, False), _halves(even, odd, True))[:, :, None, :]
    else:
        words = words[:, :, None, None]
    words = tl.broadcast_to(words, (words.shape[0], WIDTH * BLOCK, 16 // WIDTH, words.shape[3]))
    return tl.reshape(words, (words.shape[0], BLOCK, 16, words.shape[3]))


@triton.jit
def _halves(a: tl.tensor, b: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """The low (or high) halves of a and b, as one word."""
    if INTERPRETED:
        word = a >> 16 & 0xFFFF | b >> 16 << 16 if HIGH else a & 0xFFFF | b << 16
    else:
        ASM: tl.constexpr = "prmt.b32 $0, $1, $2, 0x7632;" if HIGH else "prmt.b32 $0, $1, $2, 0x5410;"
        word = tl.inline_asm_elementwise(ASM, "=r,r,r", [a, b], tl.int32, True, 1)
    return word


@triton.jit
def _select(mask: tl.tensor, ones: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """Bit by bit. One instruction, where the compiler would spend two on constants."""
    if INTERPRETED:
        word = (ones ^ zeros) & mask ^ zeros
    else:
        word = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xe2;", "=r,r,r,r", [ones, mask, zeros], tl.int32, True, 1
        )
    return word


@triton.jit
def _scale_pair(biased: tl.tensor, zero: tl.tensor, first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(biased - zero) * (first, second), where `biased` and `zero` each hold two fp16 numbers."""
    if INTERPRETED:
        offset = zero.to(tl.int16).to(tl.float16, bitcast=True)
        low = (biased.to(tl.int16).to(tl.float16, bitcast=True) - offset) * first
        high = ((biased >> 16).to(tl.int16).to(tl.float16, bitcast=True) - offset) * second
    else:
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 x, s; mov.b32 s, {$4, $5}; sub.f16x2 x, $2, $3; mul.f16x2 x, x, s; mov.b32 {$0, $1}, x; }",
            "=h,=h,r,r,h,h", [biased, zero, first, second], (tl.float16, tl.float16), True, 1,
        )  # fmt: skip
    return low, high
