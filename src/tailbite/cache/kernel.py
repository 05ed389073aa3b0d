"""The kernel that writes and reads pages. `a` is gpu.Arguments and `C` is gpu.Settings.

A program takes some steps of `rows` tokens of one head. The grid's second axis picks keys, values, or one of the
query heads that go with the key head. `where` is the head, and each token's page, row, and whether it has a slot.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from tailbite.cache import codes
from tailbite.cache.tiles import ROOT, hadamard, load_rows, load_tile, rotate

LARGEST, MARGIN = tl.constexpr(codes.LARGEST), tl.constexpr(codes.MARGIN)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds an fp32 number to a whole one, which lands in the lowest bits


@triton.jit
def copy_rows(a: tl.tuple, C: tl.constexpr) -> None:
    if C.overlap:
        gdc_wait()
    head = (tl.program_id(0) % a.heads).to(tl.int64)
    first = tl.program_id(0) // a.heads * a.steps * C.rows
    if tl.program_id(1) == 0:
        _copy_side(
            a, a.key_rows, a.key_data, a.key_scales, a.key_copy, a.key_mean, a.key_spread, a.key_gain, a.cos,
            a.key_norm, first, head, C.key_size, C.key_block, C.key_bits, C.key_fp8, C,
        )  # fmt: skip
    elif tl.program_id(1) == 1:
        _copy_side(
            a, a.value_rows, a.value_data, a.value_scales, a.value_copy, a.value_mean, None, a.value_gain, None,
            a.value_norm, first, head, C.value_size, C.value_block, C.value_bits, C.value_fp8, C,
        )  # fmt: skip
    elif a.queries is not None:
        for step in range(a.steps):
            token = (first + step * C.rows + tl.arange(0, C.rows)).to(tl.int64)
            at = _in_rows(a.queries, token, head * (tl.num_programs(1) - 2) + tl.program_id(1) - 2)
            q = _load_turned(a, at, token, a.query_norm, C)
            tl.debug_barrier()  # other threads read what this one overwrites
            _store_rows(at, q, token < a.tokens, C.key_size)


@triton.jit
def _copy_side(
    a: tl.tuple, rows: tl.tuple, data: tl.tuple, scales: tl.tuple, copy: tl.tuple, mean: tl.tensor, spread: tl.tensor,
    gain: tl.tensor, cos: tl.tuple, norm: tl.tensor, first: tl.tensor, head: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr, FP8: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    for step in range(a.steps):
        token = (first + step * C.rows + tl.arange(0, C.rows)).to(tl.int64)
        where = _locate(a.slots + token, token < a.tokens, head, a.capacity, C.page_size)
        at, real = _in_rows(rows, token, head), where[3]
        if C.writing:
            if cos is not None:
                x = _load_turned(a, at, token, norm, C)
            else:
                x = load_rows(at, real if copy is None else token < a.tokens, SIZE, BLOCK)
                if norm is not None:
                    wide, column = x.to(tl.float32), tl.arange(0, BLOCK)
                    x = (wide * _shrink(a, wide, SIZE) * tl.load(norm + column, column < SIZE, 0.0)).to(x.dtype)
            if copy is not None:
                second = _locate(a.copy_slots + token, token < a.tokens, head, a.copy_capacity, a.copy_page_size)
                _store_rows(_in_pages(copy, second), x, second[3], SIZE)
            if mean is not None:
                x = _centre(a, x, mean, spread, token, head, SIZE) * gain
            _write(x, data, scales, where, SIZE, BITS, FP8, spread is not None)
        else:
            source = _in_pages(data, where)
            x = load_tile(source, _in_pages(scales, where) if BITS else source, real, SIZE, BLOCK, BITS, FP8, False)
            _store_rows(at, rotate(x, True) if BITS else x, real, SIZE)


@triton.jit
def _locate(
    slots: tl.tensor, live: tl.tensor, head: tl.tensor, capacity: tl.tensor, page_size: tl.tensor
) -> tuple[tl.tensor, ...]:
    slot = tl.load(slots, live, -1)
    real, slot = (slot >= 0) & (slot < capacity), tl.maximum(slot, 0)
    return head, (slot // page_size).to(tl.int64), (slot % page_size).to(tl.int64), real


@triton.jit
def _in_pages(view: tl.tuple, where: tl.tuple) -> tl.tensor:
    return view.data + (where[1] * view.stride0 + where[2] * view.stride1 + where[0] * view.stride2)


@triton.jit
def _in_rows(view: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return view.data + (token * view.stride0 + head * view.stride1)


@triton.jit
def _store_rows(rows: tl.tensor, tile: tl.tensor, real: tl.tensor, COUNT: tl.constexpr) -> None:
    column = tl.arange(0, tile.shape[1])
    tl.store(rows[:, None] + column, tile, real[:, None] & (column < COUNT))


@triton.jit
def _load_turned(a: tl.tuple, at: tl.tensor, token: tl.tensor, norm: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """Rotary.apply on the rows at these pointers."""
    live, column = token < a.tokens, tl.arange(0, C.key_block)
    own, partner = load_rows(at, live, C.key_size, C.key_block), (column + C.turned // 2) % C.turned
    partner_at = partner
    if C.adjacent:
        own_at = tl.where(column < C.turned, column % (C.turned // 2) * 2 + column // (C.turned // 2), column)
        own = tl.load(at[:, None] + own_at, live[:, None] & (column < C.key_size), 0.0)
        partner_at = (own_at ^ 1) % C.turned
    x, other = own.to(tl.float32), tl.load(at[:, None] + partner_at, live[:, None], 0.0).to(tl.float32)
    if norm is not None:
        shrink = _shrink(a, x, C.key_size)
        x *= shrink * tl.load(norm + column, column < C.key_size, 0.0)
        other *= shrink * tl.load(norm + partner)
    cos = load_rows(_in_rows(a.cos, token, 0), live, C.turned, C.key_block)
    sin = load_rows(_in_rows(a.sin, token, 0), live, C.turned, C.key_block)
    return tl.where(column < C.turned, x * cos + tl.where(column < C.turned // 2, -other, other) * sin, x).to(own.dtype)


@triton.jit
def _shrink(a: tl.tuple, x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / SIZE + a.eps)[:, None]


@triton.jit
def _centre(
    a: tl.tuple, x: tl.tensor, mean: tl.tensor, spread: tl.tensor, token: tl.tensor, head: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    BLOCK: tl.constexpr = x.shape[1]
    request = tl.load(a.requests + token, token < a.tokens, -1).to(tl.int64)
    at, known = (request * a.heads + head) * SIZE, (request >= 0) & (request < a.request_count)
    centred = x.to(tl.float32) - load_rows(mean + at, known, SIZE, BLOCK)
    if spread is not None:
        centred /= tl.where(tl.arange(0, BLOCK) < SIZE, load_rows(spread + at, known, SIZE, BLOCK), 1.0)
    return centred


@triton.jit
def _write(
    x: tl.tensor, data: tl.tuple, scales: tl.tuple, where: tl.tuple,
    SIZE: tl.constexpr, BITS: tl.constexpr, FP8: tl.constexpr, STEERED: tl.constexpr,
) -> None:  # fmt: skip
    at, real = _in_pages(data, where), where[3]
    if BITS:
        ROWS: tl.constexpr = x.shape[0]
        GROUPS: tl.constexpr = (SIZE + 31) // 32
        code, scale = _encode(hadamard(tl.reshape(x, (x.numel // 32, 32))), 1 << BITS - 1, STEERED)
        _store_rows(_in_pages(scales, where), tl.reshape(scale, (ROWS, x.shape[1] // 32)), real, GROUPS)
        for plane in tl.static_range(4):
            if BITS & (8 >> plane):
                words = _pack(code >> (BITS & -(16 >> plane)), 8 >> plane)
                words = tl.reshape(words, (ROWS, words.numel // ROWS))
                _store_rows(at + (BITS & -(16 >> plane)) * GROUPS, words, real, (8 >> plane) * GROUPS)
    else:
        _store_rows(at, _to_fp8(x.to(tl.float32), FP8) if FP8 else x, real, SIZE)


@triton.jit
def _encode(values: tl.tensor, MIDDLE: tl.constexpr, STEERED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """codes.encode on [groups, 32] that still lack the rotation's factor. Only the lowest bits of the codes count."""
    low, high = tl.min(values, 1), tl.max(values, 1)
    peak = tl.where(high > -low, high, low)
    step = tl.where(tl.abs(peak) > 1e-30, -MIDDLE / peak, 0.0)
    rounded = _round(values * step[:, None], MIDDLE)
    if STEERED:
        rounded = _steered(values * step[:, None], rounded, MIDDLE)
    levels = rounded - (ROUNDER + MIDDLE)
    scale = tl.sum(levels * values, 1) * ROOT / tl.maximum(tl.sum(levels * levels, 1), 1.0)
    scale = tl.clamp(scale, -LARGEST / MIDDLE, LARGEST / MIDDLE, tl.PropagateNan.ALL)
    return rounded.to(tl.int32, bitcast=True), scale


@triton.jit
def _round(wanted: tl.tensor, MIDDLE: tl.constexpr) -> tl.tensor:
    """The codes, plus ROUNDER."""
    return tl.minimum(wanted + (ROUNDER + MIDDLE), ROUNDER + 2 * MIDDLE - 1)


@triton.jit
def _steered(wanted: tl.tensor, rounded: tl.tensor, MIDDLE: tl.constexpr) -> tl.tensor:
    """codes._steered on the results of `_round`. Partners meet in sums, which leave each value in its thread."""
    pairs, nearest = tl.reshape(wanted, (wanted.shape[0], 2, 16)), tl.reshape(rounded, (wanted.shape[0], 2, 16))
    sums, errors = tl.sum(pairs, 1), pairs - (nearest - (ROUNDER + MIDDLE))
    correlation = tl.sum(sums * sums, 1) / tl.maximum(tl.sum(wanted * wanted, 1), 1.0) - 1
    owed = correlation[:, None, None] * (tl.sum(errors, 1)[:, None, :] - errors)
    moved = tl.maximum(_round(pairs + owed, MIDDLE), ROUNDER)
    savings = (moved - nearest) * (2 * (errors + owed) - (moved - nearest))
    is_first = tl.arange(0, 2)[None, :, None] == 0
    first_wins = tl.sum(tl.where(is_first, savings, -savings), 1)[:, None, :] > MARGIN
    return tl.reshape(tl.where(is_first == first_wins, moved, nearest), wanted.shape)


@triton.jit
def _pack(code: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    value = tl.arange(0, 32)
    place = value // 2 % 2 * 8 if WIDTH == 8 else value // 2 % 4 * 4 + value // 8 * WIDTH % 4  # codes.shifts
    fields = (code & (1 << WIDTH) - 1) << place + value % 2 * 16
    return tl.sum(tl.reshape(fields, (code.shape[0], WIDTH, 32 // WIDTH)), 2)


@triton.jit
def _to_fp8(x: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """The nearest e4m3 or e5m2 number, saturating, as a byte. Needs no FP8 type on the card."""
    BIAS: tl.constexpr = 7 if MANTISSA == 3 else 15
    size = tl.minimum(tl.abs(x), 448.0 if MANTISSA == 3 else 57344.0)
    bits = size.to(tl.int32, bitcast=True)
    half_to_even = (1 << 22 - MANTISSA) - 1 + (bits >> 23 - MANTISSA & 1)
    normal = (bits + half_to_even >> 23 - MANTISSA) - (127 - BIAS << MANTISSA)
    subnormal = (size * (1 << BIAS - 1 + MANTISSA) + ROUNDER).to(tl.int32, bitcast=True) & 127
    byte = tl.where(x != x, 127, tl.where(bits >> 23 > 127 - BIAS, normal, subnormal))
    return (byte | x.to(tl.int32, bitcast=True) >> 24 & 128).to(tl.uint8)
