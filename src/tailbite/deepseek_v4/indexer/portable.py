"""The indexer's scores for any card from sm_80, any block size and any number of heads."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tailbite.runtime.triton_launch import Strided

SIZE = tl.constexpr(128)


class Arguments(NamedTuple):
    codes: Strided  # uint8 [tokens, heads, 128]
    weights: Tensor
    pool: Strided
    blocks: int
    table: Tensor
    table_stride: int
    requests: int
    starts: Tensor | None
    tokens_each: int
    visible: Tensor
    capacity: int
    top_k: int
    scores: Strided  # of the tokens from `first` to `stop`
    first: int
    stop: int
    first_tile: int
    chunk: int  # entries of one program


@dataclass(frozen=True)
class Settings:
    heads: int
    padded_heads: int
    queries: int  # of one tile
    entries: int  # of one product
    block_size: int
    fp8: bool  # the card multiplies e4m3


@triton.jit
def _find_tile(a: tl.tuple, tile: tl.tensor, QUERIES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's request, its first token and the request's end. `tile_range` says how tiles are numbered."""
    if a.starts is None:
        tiles_each = tl.cdiv(a.tokens_each, QUERIES)
        request = tile // tiles_each
        return request, request * a.tokens_each + tile % tiles_each * QUERIES, (request + 1) * a.tokens_each
    else:
        request, after = tl.zeros_like(tile), a.requests + tl.zeros_like(tile)
        while after - request > 1:
            middle = (request + after) // 2
            reached = (tl.load(a.starts + middle) + middle * (QUERIES - 1)) // QUERIES <= tile
            request, after = tl.where(reached, middle, request), tl.where(reached, after, middle)
        start = tl.load(a.starts + request)
        own = tile - (start + request * (QUERIES - 1)) // QUERIES
        return request, start + own * QUERIES, tl.where(own < 0, 0, tl.load(a.starts + request + 1))


@triton.jit
def _operand(codes: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Without FP8, a code is moved into fp16's fields, where it is 2^-8 times its value."""
    if FP8:
        return codes.to(tl.float8e4nv, bitcast=True)
    else:
        return (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4001).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def score(a: tl.tuple, C: tl.constexpr) -> None:
    """Grid: (tiles of queries, chunks of entries)."""
    request, first, stop = _find_tile(a, a.first_tile + tl.program_id(0), C.queries)
    token = first + tl.arange(0, C.queries)
    real = (token >= a.first) & (token < tl.minimum(stop, a.stop))
    count = tl.minimum(tl.max(tl.load(a.visible + token, real, 0)), a.capacity)
    start = tl.program_id(1) * a.chunk
    if (count <= a.top_k) | (count <= start):
        return

    column = tl.arange(0, C.queries * C.padded_heads)
    column_token, head = (first + column // C.padded_heads).to(tl.int64), column % C.padded_heads
    used = (column_token >= a.first) & (column_token < a.stop) & (head < C.heads)
    q_at = a.codes.data + column_token * a.codes.stride0 + head.to(tl.int64) * a.codes.stride1
    q = _operand(tl.load(q_at[None, :] + tl.arange(0, SIZE)[:, None], used[None, :], 0), C.fp8)
    weights = tl.load(a.weights + column_token * C.heads + head, used, 0.0)
    table = a.table + request.to(tl.int64) * a.table_stride
    out = a.scores.data + (token - a.first).to(tl.int64) * a.scores.stride0

    for step in range(start, tl.minimum(start + a.chunk, count), C.entries):
        entry = step + tl.arange(0, C.entries)
        block = tl.load(table + entry // C.block_size, entry < count, -1)
        found, place = (block >= 0) & (block < a.blocks), entry % C.block_size
        at = a.pool.data + block.to(tl.int64) * a.pool.stride0
        keys = tl.load((at + place * SIZE)[:, None] + tl.arange(0, SIZE), found[:, None], 0)
        scales = tl.load((at + C.block_size * SIZE).to(tl.pointer_type(tl.float32)) + place, found, 0.0)
        terms = tl.maximum(tl.dot(_operand(keys, C.fp8), q), 0.0) * weights
        sums = tl.sum(tl.reshape(terms, (C.entries, C.queries, C.padded_heads)), 2)
        if not C.fp8:
            sums *= 65536.0
        tl.store(out + entry[:, None], sums * scales[:, None], (entry < count)[:, None] & real)
