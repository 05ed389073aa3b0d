"""The kernels that merge partial results, and the last step of every output row."""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tailbite.attention.portable.schedule import find_work, request_span, tile_rows

LOG2_E = tl.constexpr(math.log2(math.e))
SLICE, STEP = tl.constexpr(8), tl.constexpr(128)  # columns and pieces that a program takes at once, of many pieces
FLOOR = tl.constexpr(-3e38)  # the largest score of a row before it sees a key: finite, since -inf - -inf is NaN


@triton.jit
def write_result(
    a: tl.tuple, result: tl.tensor, lse: tl.tensor, column: tl.tensor, target: tl.tuple, C: tl.constexpr
) -> None:
    """Takes normalised rows and their LSE in units of log2, and applies the sinks and the values' scale."""
    q_row, q_head, real = target
    gain = tl.full(lse.shape, 1, tl.float32) * a.v_factor
    if a.v_scale is not None:
        gain *= tl.load(a.v_scale).to(tl.float32)
    if a.sinks is not None:
        sink = tl.load(a.sinks + q_head).to(tl.float32) * LOG2_E
        top = tl.maximum(tl.maximum(lse, sink), FLOOR)
        share = tl.exp2(lse - top)
        total = share + tl.exp2(sink - top)
        gain, lse = gain * share / tl.maximum(total, 1.0), top + tl.log2(total)
    at = a.out.data + q_row * a.out.stride0 + q_head.to(tl.int64) * a.out.stride1
    tl.store(at[:, None] + column, result * gain[:, None], real[:, None] & (column < C.value_size))
    if a.lse is not None:
        part = tl.full(real.shape, 0, tl.int32) + tl.program_id(2)  # Triton's interpreter cannot spread a lone bool
        tl.store(
            a.lse + q_row * a.lse_row_stride + q_head.to(tl.int64) * a.lse_head_stride, lse / LOG2_E, real & (part == 0)
        )


@triton.jit
def _merge(
    results: tl.tuple, lses: tl.tuple, count: tl.tensor, UNIT: tl.constexpr, BATCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Merges `count` states, BATCH at a time. UNIT takes their LSE to log2.

    `results` and `lses` each hold pointers to the first state, the stride to the next, and which pointers are real.
    """
    top = tl.full((BATCH, results[0].shape[0]), FLOOR, tl.float32)
    total, sums = tl.zeros_like(top), tl.zeros((BATCH, results[0].shape[0], results[0].shape[1]), tl.float32)
    for first in range(0, count, BATCH):
        state = first + tl.arange(0, BATCH)[:, None]
        lse = tl.load(lses[0] + state.to(tl.int64) * lses[1], (state < count) & lses[2], -float("inf")) * UNIT
        state = state[:, :, None]
        result = tl.load(results[0] + state.to(tl.int64) * results[1], (state < count) & results[2], 0.0)
        result = tl.where(lse[:, :, None] == -float("inf"), 0.0, result)  # an empty state may hold anything
        new_top = tl.maximum(top, lse)
        weight, shrink = tl.exp2(lse - new_top), tl.exp2(top - new_top)
        top, total, sums = new_top, total * shrink + weight, sums * shrink[:, :, None] + result * weight[:, :, None]
    best = tl.max(top, 0)
    share = tl.exp2(top - best)
    whole = tl.sum(total * share, 0)
    return tl.sum(sums * share[:, :, None], 0) / tl.maximum(whole, 0.5)[:, None], best + tl.log2(whole)


@triton.jit
def merge_pieces(a: tl.tuple, C: tl.constexpr) -> None:
    """Grid: (tiles that may have several pieces x key heads, parts of a tile's rows, 1 or parts of the columns).

    A batch of few tiles has many pieces to each, and is given a program for every SLICE columns.
    """
    head = tl.program_id(0) % a.heads
    request, tile, _, pieces, slot = find_work(a, tl.program_id(0) // a.heads, True, C)
    first_row, queries, _length = request_span(a, request)
    rows = tl.program_id(1) * C.merge_rows + tl.arange(0, C.merge_rows)
    query, member = tile_rows(queries, tile, rows, C)
    target = ((first_row + query).to(tl.int64), head * C.group + member, query < queries)
    at = (slot * a.heads + head) * C.block_rows + rows
    if C.overlap:
        gdc_launch_dependents()
        gdc_wait()  # idle programs too: the next kernel waits for this one alone
    if pieces == 0:
        return
    if C.narrow and tl.num_programs(2) > 1:
        _merge_columns(a, at, pieces, tl.program_id(2) * SLICE + tl.arange(0, SLICE), target, STEP, C)
    else:
        _merge_columns(a, at, pieces, tl.arange(0, C.value_block), target, 8 // C.merge_rows, C)


@triton.jit
def _merge_columns(
    a: tl.tuple, at: tl.tensor, pieces: tl.tensor, column: tl.tensor, target: tl.tuple, BATCH: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    stride = a.heads * C.block_rows
    results = (a.scratch.data + at[:, None] * C.value_block + column, stride * C.value_block, target[2][:, None])
    result, lse = _merge(results, (a.scratch.data + a.scratch.stride0 + at, stride, target[2]), pieces, 1.0, BATCH)
    write_result(a, result, lse, column, target, C)


@triton.jit
def merge_states(a: tl.tuple, C: tl.constexpr) -> None:
    """A program for each (row, head). results: [rows, states, heads, size]; lses: contiguous [rows, states, heads]."""
    pair, column = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, C.block)[None, :]
    row, head = pair // a.heads, pair % a.heads
    results = a.results.data + (row * a.results.stride0 + head * a.results.stride2)[:, None] + column
    lses = a.lses + row * a.states * a.heads + head
    result, lse = _merge((results, a.results.stride1, column < C.size), (lses, a.heads, row >= 0), a.states, LOG2_E, 4)
    tl.store(a.out + pair[:, None] * C.size + column, result, column < C.size)
    tl.store(a.lse + pair, lse / LOG2_E)
