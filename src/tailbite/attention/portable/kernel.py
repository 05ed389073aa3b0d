"""The attention kernel, for prefill and decode and for every page format. schedule.py says what a program does.

Scores are in units of log2. `a` is launch.Arguments and `C` is launch.Settings. A state is the largest score of each
row, the sum of its weights, and its weighted sum of values.
"""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from tailbite.attention.portable.merge import FLOOR, LOG2_E, write_result
from tailbite.attention.portable.schedule import find_work, request_span, tile_rows
from tailbite.cache.tiles import dot, interleave, load_rows, load_tile, rotate
from tailbite.runtime.triton_launch import INTERPRETED

TURN = tl.constexpr(2 * math.pi)
EXACT_BLOCK = tl.constexpr(16)


@triton.jit
def attention(a: tl.tuple, C: tl.constexpr) -> None:
    if C.overlap:
        gdc_launch_dependents()
    head = tl.program_id(0) % a.heads
    request, tile, piece, pieces, slot = find_work(a, tl.program_id(0) // a.heads, False, C)
    if pieces == 0:
        return
    first_row, queries, length = request_span(a, request)
    seat = request
    if a.seats is not None:
        seat = tl.load(a.seats + request).to(tl.int32)
    query, member = tile_rows(queries, tile, tl.arange(0, C.block_rows), C)
    real, q_row, q_head = query < queries, (first_row + query).to(tl.int64), head * C.group + member
    q_at = a.q.data + q_row * a.q.stride0 + q_head.to(tl.int64) * a.q.stride1
    value_q_at = q_at
    if a.value_q is not None:
        value_q_at = a.value_q.data + q_row * a.value_q.stride0 + q_head.to(tl.int64) * a.value_q.stride1
    q_at = (q_at, value_q_at)
    position = length - queries + query
    oldest = length - queries + tile_rows(queries, tile, 0, C)[0]
    newest = tl.minimum(length - queries + tile_rows(queries, tile, C.block_rows - 1, C)[0], length - 1)

    scale = a.scale * LOG2_E
    if a.q_scale is not None:
        scale *= tl.load(a.q_scale).to(tl.float32)
    if a.k_scale is not None:
        scale *= tl.load(a.k_scale).to(tl.float32)
    mask_at = query.to(tl.int64) * length
    if a.mask_starts is not None:
        mask_at += tl.load(a.mask_starts + request).to(tl.int64) * C.mask_bits
    last, farthest = position, newest  # that each row sees, and that any does
    if a.ahead is not None:
        later = tl.minimum(tl.maximum(tl.load(a.ahead + q_row, real, 0), 0), queries).to(tl.int32)
        last = tl.minimum(position + later, length - 1)
        farthest = tl.max(last)
    rows = (position, q_head, mask_at, query, last)

    # Some row reads each of the keys start to stop - 1 from the pages, and all rows read clear_start to clear_stop - 1.
    start, clear_start, stop, clear_stop = a.first, a.first, length, length
    if a.window is not None:
        start, clear_start = tl.maximum(start, oldest + 1 - a.window), tl.maximum(start, newest + 1 - a.window)
    if C.causal:
        stop, clear_stop = newest + 1 - a.latest, oldest + 1 - a.latest
    if a.ahead is not None and a.exact_keys is None:
        stop = farthest + 1
    blocks = tl.maximum(tl.cdiv(stop, C.block_keys) - start // C.block_keys, 0)
    # The blocks of exact tokens follow those of the pages, and the pieces share all of them evenly.
    skipped = tl.maximum(oldest + 1 - a.latest - a.first, 0)  # keys between the first tokens and the latest
    every = blocks if a.exact_keys is None else blocks + tl.cdiv(tl.maximum(farthest + 1 - skipped, 0), EXACT_BLOCK)
    begin = piece * (every // pieces) + tl.minimum(piece, every % pieces)
    end = begin + every // pieces + (piece < every % pieces).to(tl.int32)

    top = tl.full((C.block_rows,), FLOOR, tl.float32)
    total, sums = tl.zeros_like(top), tl.zeros((C.block_rows, C.value_block), tl.float32)
    if a.exact_keys is None or begin < blocks:
        base = start // C.block_keys * C.block_keys
        span = (
            base + begin * C.block_keys,
            start,
            tl.minimum(stop, base + end * C.block_keys),
            clear_start,
            clear_stop,
        )
        top, total, sums = _attend_pages(a, q_at, real, scale, rows, request, seat, head, span, C)
    if a.exact_keys is not None and end > blocks:
        share = (tl.maximum(begin - blocks, 0), end - blocks, skipped, oldest, farthest)
        top, total, sums = _attend_exact(a, (top, total, sums), q_at, real, scale, rows, seat, head, share, C)
    # The best key's weight is about 1, so the floor only meets rows that saw nothing.
    result, lse = sums * (1 / tl.maximum(total, 1e-30))[:, None], top + tl.log2(total)
    column = tl.arange(0, C.value_block)
    if pieces == 1:
        write_result(a, result, lse, column, (q_row, q_head, real), C)
    else:
        at = ((slot + piece) * a.heads + head) * C.block_rows + tl.arange(0, C.block_rows)
        tl.store(a.scratch.data + at[:, None] * C.value_block + column, result, real[:, None])
        tl.store(a.scratch.data + a.scratch.stride0 + at, lse, real)


@triton.jit
def _attend_pages(
    a: tl.tuple, q_at: tl.tuple, real: tl.tensor, scale: tl.tensor, rows: tl.tuple,
    request: tl.tensor, seat: tl.tensor, head: tl.tensor, span: tl.tuple, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    begin, start, stop, clear_start, clear_stop = span
    table = request.to(tl.int64) * a.table_stride
    if a.starts is not None:
        table = tl.load(a.starts + request).to(tl.int64)
    pages = _look_up(a, table, begin, stop, C)
    channels = seat * a.heads + head
    q, turned, factor, shift = _prepare_queries(a, q_at[0], real, scale, rows[0], channels, True, False, C)
    if a.value_q is not None:
        value_q, _, value_factor, value_shift = _prepare_queries(a, q_at[1], real, scale, 0, channels, True, True, C)
        value_factor, shift = value_factor / factor, shift + value_shift
    top = tl.full((C.block_rows,), FLOOR, tl.float32)
    total = tl.zeros_like(top)
    # Few rows and packed pages: both products are transposed, so that the rows take the tensor core's short side.
    FLIPPED: tl.constexpr = C.narrow and C.value_bits > 0
    sums = tl.zeros((C.value_block, C.block_rows) if FLIPPED else (C.block_rows, C.value_block), tl.float32)

    for first in range(begin, stop, C.block_keys):
        key = first + tl.arange(0, C.block_keys)
        live = key < stop
        if a.window is not None or a.exact_keys is not None:
            live &= key >= start
        k_at = _row_pointers(a, a.key_data, table, pages, first, live, head, C)
        v_at = _row_pointers(a, a.value_data, table, pages, first, live, head, C)
        k_scales_at = _row_pointers(a, a.key_scales, table, pages, first, live, head, C) if C.key_bits else k_at
        v_scales_at = _row_pointers(a, a.value_scales, table, pages, first, live, head, C) if C.value_bits else v_at
        pages = _look_up(a, table, first + C.block_keys, stop, C)  # a step ahead, to hide its latency

        k = load_tile(k_at, k_scales_at, live, C.key_size, C.key_block, C.key_bits, C.key_fp8, False)
        if a.rope_rate is not None:
            if C.key_bits:
                k = rotate(k)
            if a.key_mean is not None:
                k = k * _channels(a.key_spread, channels, C.key_size, C.key_block)
                k += _channels(a.key_mean, channels, C.key_size, C.key_block)
            scores = _rope_scores(a, q, turned, k, key, C)
        else:
            if C.key_bits:
                k = interleave(k, 4, 4)
            scores = tl.trans(dot(k, tl.trans(q))) if C.narrow and C.key_bits else dot(q, tl.trans(k))
        if a.value_q is not None:
            v = load_tile(v_at, v_scales_at, live, C.value_size, C.value_block, C.value_bits, C.value_fp8, False)
            more = tl.trans(dot(interleave(v, 4, 4), tl.trans(value_q))) if FLIPPED else dot(value_q, tl.trans(v))
            scores += more * value_factor[:, None]
        scores, multiplier = _bias(a, scores, factor, shift, rows, key, real[:, None] & live, C)
        if (first < clear_start) | (first + C.block_keys > clear_stop):
            age = rows[0][:, None] - key
            seen = tl.broadcast_to(live[None, :], age.shape)
            if a.ahead is not None and a.exact_keys is None:
                seen &= key <= rows[4][:, None]
            elif C.causal:
                seen &= age >= a.latest
            if a.window is not None:
                seen &= age < a.window
            scores = tl.where(seen, scores, -float("inf"))
        if a.value_q is None or FLIPPED:
            v = load_tile(v_at, v_scales_at, live, C.value_size, C.value_block, C.value_bits, C.value_fp8, C.narrow)
        top, total, weights, shrink = _weigh(top, total, scores, multiplier)
        if FLIPPED:
            # interleave(v, 8, 1), transposed. Written as two steps, Triton would unpack through shared memory.
            v = tl.permute(tl.reshape(v, (C.block_keys, 8, C.value_block // 8)), (2, 1, 0))
            sums = dot(tl.reshape(v, (C.value_block, C.block_keys)), tl.trans(weights.to(v.dtype)), sums * shrink)
        else:
            sums = dot(weights.to(v.dtype), v, sums * shrink[:, None])

    if FLIPPED:
        sums = tl.trans(sums)
    if a.key_mean is not None and a.alibi is None and a.soft_cap is None:
        top = tl.where(total > 0, top + shift, top)
    if C.value_bits:
        mean = (sums * (1 / tl.maximum(total, 1e-30))[:, None]).to(tl.float16)
        sums = rotate(interleave(mean, C.value_block // 8, 1) if C.narrow else mean) * total[:, None]
    if a.value_mean is not None:
        sums += total[:, None] * _channels(a.value_mean, channels, C.value_size, C.value_block)
    return top, total, sums


@triton.jit
def _attend_exact(
    a: tl.tuple, state: tl.tuple, q_at: tl.tuple, real: tl.tensor, scale: tl.tensor, rows: tl.tuple,
    seat: tl.tensor, head: tl.tensor, share: tl.tuple, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    top, total, sums = state
    begin, end, skipped, oldest, farthest = share
    q, turned, factor, shift = _prepare_queries(a, q_at[0], real, scale, rows[0], 0, False, False, C)
    if a.value_q is not None:
        value_q = _prepare_queries(a, q_at[1], real, scale, 0, 0, False, True, C)[0]
    for block in tl.range(begin, end, num_stages=2):
        key = block * EXACT_BLOCK + tl.arange(0, EXACT_BLOCK)
        key = tl.where(key < a.first, key, key + skipped)
        live, age = key <= farthest, rows[0][:, None] - key
        seen = (age >= 0 if a.ahead is None else key <= rows[4][:, None]) & ((key < a.first) | (age < a.latest))
        if a.window is not None:
            live &= key > oldest - a.window
            seen &= age < a.window
        row = tl.where(key < a.first, key, a.first + (key - a.first) % a.ring)
        k = load_rows(_at(a.exact_keys, seat, row, head), live, C.key_size, C.key_block).to(q.dtype)
        v = load_rows(_at(a.exact_values, seat, row, head), live, C.value_size, C.value_block).to(q.dtype)
        scores = dot(q, tl.trans(k)) if a.rope_rate is None else _rope_scores(a, q, turned, k, key, C)
        if a.value_q is not None:
            scores = dot(value_q, tl.trans(v), scores)
        scores, multiplier = _bias(a, scores, factor, shift, rows, key, real[:, None] & live, C)
        top, total, weights, shrink = _weigh(top, total, tl.where(seen, scores, -float("inf")), multiplier)
        sums = dot(weights.to(v.dtype), v, sums * shrink[:, None])
    return top, total, sums


@triton.jit
def _prepare_queries(
    a: tl.tuple, q_at: tl.tensor, real: tl.tensor, scale: tl.tensor, position: tl.tensor, channels: tl.tensor,
    PAGED: tl.constexpr, VALUES: tl.constexpr, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The queries as the keys' format needs them, the same a quarter turn on (for RoPE), and for each row the
    positive factor and the shift that make a score of their product with a key. VALUES: the same of value queries."""
    SIZE: tl.constexpr = C.value_size if VALUES else C.key_size
    BLOCK: tl.constexpr = C.value_block if VALUES else C.key_block
    BITS: tl.constexpr = C.value_bits if VALUES else C.key_bits
    stored = a.value_data.data if VALUES else a.key_data.data
    q = load_rows(q_at, real, SIZE, BLOCK)
    factor = tl.full((C.block_rows,), 1, tl.float32) * tl.maximum(tl.abs(scale), 1e-30)
    shift = tl.zeros_like(factor)
    HALF: tl.constexpr = PAGED and (BITS > 0 or stored.dtype.element_ty.primitive_bitwidth == 8)
    OPERAND: tl.constexpr = tl.float16 if HALF else q.dtype
    q = q.to(tl.float32)
    if C.signed:
        q *= tl.where(scale < 0, -1.0, 1.0)
    turned = q
    if a.rope_rate is not None:
        column = tl.arange(0, C.key_block)
        other = tl.load(
            q_at[:, None] + (column + C.key_size // 2) % C.key_size, real[:, None] & (column < C.key_size), 0.0
        )
        other = other.to(tl.float32) * tl.where((column < C.key_size // 2) != (scale < 0), 1.0, -1.0)
        cos, sin = _rope_angles(a, position, C)
        q, turned = q * cos - other * sin, other * cos + q * sin
    elif PAGED and a.key_mean is not None:
        shift = tl.sum(q * _channels(a.value_mean if VALUES else a.key_mean, channels, SIZE, BLOCK), 1) * factor
        if not VALUES:
            q *= _channels(a.key_spread, channels, SIZE, BLOCK)
    if HALF or (PAGED and a.key_mean is not None):
        # A power of two brings each row into the range of fp16, and rounds nothing.
        exponent = tl.max(tl.abs(q), 1).to(tl.int32, bitcast=True) >> 23
        exponent = tl.minimum(tl.maximum(exponent, 100), 253)
        shrink = (254 - exponent << 23).to(tl.float32, bitcast=True)[:, None]
        q, turned, factor = q * shrink, turned * shrink, factor * (exponent << 23).to(tl.float32, bitcast=True)
    q = q.to(OPERAND)
    if PAGED and BITS and a.rope_rate is None:
        q = rotate(q).to(OPERAND)
        if C.narrow or not VALUES:
            q = interleave(q, 4, 4)
    return q, turned.to(OPERAND), factor, shift


@triton.jit
def _channels(statistic: tl.tensor, channels: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(statistic + channels.to(tl.int64) * SIZE + column, column < SIZE, 0.0)


@triton.jit
def _look_up(
    a: tl.tuple, table: tl.tensor, first: tl.tensor, stop: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The pages of the block of keys at `first`, where they are few enough to be held as scalars."""
    pages = (first,)
    for i in tl.static_range(C.block_pages):
        page = tl.load(a.table + table + (first // C.page_size + i), first + i * C.page_size < stop, 0)
        pages = pages + (page,) if i else (page,)  # type: ignore[assignment]  # noqa: RUF005
    return pages


@triton.jit
def _row_pointers(
    a: tl.tuple, view: tl.tuple, table: tl.tensor, pages: tl.tuple, first: tl.tensor, live: tl.tensor, head: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    lane = tl.arange(0, C.block_keys)
    if a.table is None:
        at = _at(view, table + first, 0, head) + lane.to(tl.int64) * view.stride0
    elif C.block_pages == 0:
        page = tl.load(a.table + table + (first + lane) // C.page_size, live, 0)
        at = _at(view, page, (first + lane) % C.page_size, head)
    elif C.block_pages == 1:
        at = _at(view, pages[0], first % C.page_size, head) + lane.to(tl.int64) * view.stride1
    else:
        page = pages[0]
        for i in tl.static_range(1, C.block_pages):
            page = tl.where(lane >= i * C.page_size, pages[i], page)
        at = _at(view, page, lane % C.page_size, head)
    return at


@triton.jit
def _at(view: tl.tuple, page: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    within = head.to(tl.int64) * view.stride2 + tl.cast(row, tl.int64) * view.stride1
    return view.data + within + page.to(tl.int64) * view.stride0


@triton.jit
def _bias(
    a: tl.tuple, products: tl.tensor, factor: tl.tensor, shift: tl.tensor, rows: tl.tuple, key: tl.tensor,
    real: tl.tensor, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Applies ALiBi, the soft cap and the custom mask. Returns the scores and the factor that they still lack."""
    position, q_head, mask_at, query, _last = rows
    scores = products
    if a.alibi is not None or a.soft_cap is not None:
        scores, factor = products * factor[:, None] + shift[:, None], tl.full(factor.shape, 1, tl.float32)
    if a.alibi is not None:
        origin = query if C.alibi_from_row else position
        scores += (tl.load(a.alibi + q_head).to(tl.float32) * LOG2_E)[:, None] * (key - origin[:, None])
    if a.soft_cap is not None:
        cap = a.soft_cap * LOG2_E
        scores = cap - 2 * cap / (1 + tl.exp2(tl.minimum(scores * (2 / a.soft_cap), 64.0)))  # cap * tanh(scores / cap)
    if a.mask is not None:
        index = mask_at[:, None] + key
        byte = tl.load(a.mask + index // C.mask_bits, real & (index >= 0) & (index // C.mask_bits < a.mask_size), 0)
        scores = tl.where(byte >> (index % C.mask_bits).to(tl.uint8) & 1 != 0, scores, -float("inf"))
    return scores, factor


@triton.jit
def _weigh(top: tl.tensor, total: tl.tensor, scores: tl.tensor, factor: tl.tensor) -> tuple[tl.tensor, ...]:
    """A step of the running softmax: the new top and total, the block's weights, and the factor of earlier sums."""
    new_top = tl.maximum(top, tl.max(scores, 1) * factor)
    weights, shrink = tl.exp2(scores * factor[:, None] - new_top[:, None]), tl.exp2(top - new_top)
    return new_top, total * shrink + tl.sum(weights, 1), weights, shrink


@triton.jit
def _rope_angles(a: tl.tuple, position: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rate = tl.exp2((tl.arange(0, C.key_block) % (C.key_size // 2)) * a.rope_decay) * (a.rope_rate / TURN)
    turns = position[:, None] * rate
    angle = (turns - tl.floor(turns + 0.5)) * TURN
    if INTERPRETED:
        cos, sin = tl.cos(angle), tl.sin(angle)
    else:
        cos, sin = tl.inline_asm_elementwise(
            "cos.approx.f32 $0, $2; sin.approx.f32 $1, $2;", "=&r,=&r,r", [angle], (tl.float32, tl.float32), True, 1
        )
    return cos, sin


@triton.jit
def _rope_scores(
    a: tl.tuple, q: tl.tensor, turned: tl.tensor, k: tl.tensor, key: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """q . rope(k) = q . (k cos) + turned . (k sin), in which no key's dimensions change places."""
    cos, sin = _rope_angles(a, key, C)
    return dot(turned, tl.trans((k * sin).to(q.dtype)), dot(q, tl.trans((k * cos).to(q.dtype))))
