"""Launches the indexer's kernels: scores into a scratch of bounded size, then the choice of the best."""

import functools
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tailbite.deepseek_v4.alignment import aligned
from tailbite.deepseek_v4.caches.codes import INDEXER_SIZE
from tailbite.deepseek_v4.indexer.cpu import Queries
from tailbite.runtime.device import Card, card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.runtime.tensor_map import tensor_map

if TYPE_CHECKING:
    from tailbite.runtime.triton_launch import Launch

SCRATCH_BYTES = 1 << 29
_STEP = 64  # entries of one product on Hopper
_HEADS = 64
_TEAMS = 3


@functools.cache
def quantize_kernel(weights: torch.dtype, facts: Card) -> Kernel:
    program = Program.of(
        "deepseek_v4/indexer/queries.cu", SIZE=INDEXER_SIZE, ALIGNMENT=16, NATIVE_FP8=facts.has_fp8,
        WEIGHT_BYTES=weights.itemsize, BFLOAT_WEIGHTS=weights == torch.bfloat16,
    )  # fmt: skip
    return Kernel(program, "quantize", 128, overlap=facts.overlaps)


@functools.cache
def select_kernel(overlap: bool) -> Kernel:
    shared = 53392
    return Kernel(Program.of("deepseek_v4/indexer/select.cu", SHARED_BYTES=shared), "select_best", 512, shared, overlap)


@functools.cache
def hopper_kernel(tile: int) -> Kernel:
    """For tiles of 1, 2 or 6 tokens. The first two wait on memory, and keep more entries in flight."""
    share_keys, depth = (True, 8) if tile > 2 else (False, 12)
    shared = 2 * tile * _HEADS * (INDEXER_SIZE + 4) + depth * _STEP * (INDEXER_SIZE + 4) + 512
    program = Program.of(
        "deepseek_v4/indexer/hopper.cu", QUERIES=min(tile, 2), SHARE_KEYS=share_keys, BUFFERS=depth, SHARED_BYTES=shared
    )
    return Kernel(program, "score", 128 * _TEAMS + 32, shared, overlap=True)


def quantize(q: Tensor, weights: Tensor, factor: float, codes: Tensor, folded: Tensor) -> None:
    q, rows = aligned(q), weights.numel()
    quantize_kernel(weights.dtype, card(q.device)).launch(
        q.device, (-(-rows // 16),), q, *q.stride()[:2], weights.contiguous(), codes, folded, rows, q.shape[1], factor
    )


def uses_hopper(queries: Queries, facts: Card) -> bool:
    cache = queries.cache
    fits = queries.codes.shape[1] == _HEADS and cache.block_size % _STEP == 0 and cache.alignment == 16
    return facts.is_hopper and fits and cache.blocks > 0


def tile_range(queries: Queries, first: int, stop: int, tile: int) -> range:
    """The numbers of the tiles, of `tile` tokens, that may hold the tokens from `first` to `stop`.

    A tile stays within a request. With equal requests the numbers run on without gaps. Otherwise request r's tiles
    begin at (its first token + r * (tile - 1)) // tile, which leaves room for them and needs no running sum.
    """
    requests = len(queries.table)
    if queries.starts is not None:
        return range(max(first // tile - 1, 0), (stop - 1 + (requests - 1) * (tile - 1)) // tile + 1)
    each = len(queries.codes) // requests
    low, high = (token // each * -(-each // tile) + token % each // tile for token in (first, stop - 1))
    return range(low, high + 1)


def _chunk_steps(tiles: int, steps: int, processors: int) -> int:
    """Long chunks cost less; but every processor should have some eight, so that all finish together."""
    return max(min(tiles * steps // (8 * processors), 32), 4)


def _maps(queries: Queries, tile: int) -> bytes:
    """The tensor maps of the codes, the weights, the keys and their scales."""
    codes, weights, cache = queries[:3]
    tokens, size, pool, stride = len(codes), cache.block_size, cache.storage.data_ptr(), cache.block_stride
    code_strides = (1, codes.stride(1), codes.stride(0) if tokens > 1 else 16)
    encode = functools.partial(tensor_map, cache.device)
    return (
        encode(codes.data_ptr(), (INDEXER_SIZE, _HEADS, tokens), code_strides, (INDEXER_SIZE, _HEADS, tile))
        + encode(weights.data_ptr(), (_HEADS, tokens), (4, 4 * _HEADS), (_HEADS, tile), swizzled=False)
        + encode(pool, (INDEXER_SIZE, size, cache.blocks), (1, INDEXER_SIZE, stride), (INDEXER_SIZE, _STEP, 1))
        + encode(pool + INDEXER_SIZE * size, (size, cache.blocks), (4, stride), (_STEP, 1), swizzled=False)
    )


def _score_hopper(queries: Queries, top_k: int, scores: Tensor, first: int, stop: int, facts: Card) -> None:
    codes, _, cache, table, visible, starts = queries
    tokens, each, device = len(codes), len(codes) // len(table), cache.device
    tile = 1 if tokens <= len(table) else 2 if tokens <= 4 * len(table) else 2 * _TEAMS
    tiles, steps = tile_range(queries, first, stop, tile), queries.capacity // _STEP
    chunk_steps = _chunk_steps(len(tiles), steps, facts.processors)
    chunks = -(-steps // chunk_steps)
    while math.gcd(chunks, facts.processors) > 1:  # or the first chunks, which all requests have, would go to a few
        chunks += 1
    hopper_kernel(tile).launch(
        device, (min(len(tiles) * chunks, facts.processors),), _maps(queries, tile), table, table.stride(0),
        len(table), cache.block_size, starts, each, visible, queries.capacity, top_k, scores, scores.stride(0), first,
        stop, tiles.start, len(tiles), chunks, chunk_steps,
    )  # fmt: skip


def plan_portable(queries: Queries, top_k: int, scores: Tensor, first: int, stop: int, facts: Card) -> "Launch":
    from tailbite.deepseek_v4.indexer import portable as indexer_portable  # Triton is missing where there is no GPU
    from tailbite.runtime.triton_launch import Launch, Strided

    codes, weights, cache, table, visible, starts = queries
    (tokens, heads, _), requests = codes.shape, table.shape[0]
    padded_heads = max(16, 1 << (heads - 1).bit_length())
    tile = 1 if tokens <= requests else 128 // padded_heads
    settings = indexer_portable.Settings(heads, padded_heads, tile, 128, cache.block_size, facts.has_fp8)
    tiles, steps = tile_range(queries, first, stop, tile), -(-queries.capacity // settings.entries)
    chunk_steps = _chunk_steps(len(tiles), steps, facts.processors)
    arguments = indexer_portable.Arguments(
        codes=Strided(codes, *codes.stride()[:2]), weights=weights, pool=Strided(cache.storage, cache.block_stride),
        blocks=cache.blocks, table=table, table_stride=table.stride(0), requests=requests, starts=starts,
        tokens_each=tokens // requests, visible=visible, capacity=queries.capacity, top_k=top_k,
        scores=Strided(scores, scores.stride(0)), first=first, stop=stop, first_tile=tiles.start,
        chunk=chunk_steps * settings.entries,
    )  # fmt: skip
    return Launch(indexer_portable.score, (len(tiles), -(-steps // chunk_steps), 1), arguments, settings, 4, 3)


def prepared(queries: Queries) -> Queries:
    """As the kernels read them. Only unusual views are copied."""
    codes, weights, cache, table, visible, starts = queries
    return Queries(
        aligned(codes.view(torch.uint8)), aligned(weights.contiguous()), cache,
        table if table.stride(1) == 1 else table.contiguous(), visible.contiguous(),
        None if starts is None else starts.contiguous(),
    )  # fmt: skip


def score(queries: Queries, top_k: int, scores: Tensor, first: int, stop: int) -> None:
    """Row i of `scores` gets the visible scores of token first + i, if it sees more than `top_k` entries."""
    facts = card(scores.device)
    if uses_hopper(queries, facts):
        _score_hopper(queries, top_k, scores, first, stop, facts)
    else:
        plan_portable(queries, top_k, scores, first, stop, facts).run(scores.device, facts)


def select(queries: Queries, scores: Tensor, first: int, stop: int, chosen: Tensor) -> None:
    select_kernel(card(scores.device).overlaps).launch(
        scores.device, (stop - first,), scores, scores.stride(0), queries.capacity, queries.visible, queries.starts,
        len(queries.table), first, chosen, chosen.shape[1],
    )  # fmt: skip


def choose(queries: Queries, chosen: Tensor) -> None:
    queries, (tokens, top_k) = prepared(queries), chosen.shape
    width = -(-queries.capacity // _STEP) * _STEP if queries.capacity > top_k else 0
    passes = -(-tokens // (SCRATCH_BYTES // max(4 * width, 1)))
    rows = -(-tokens // passes)
    scores = chosen.new_empty(rows, width, dtype=torch.float32)
    for first in range(0, tokens, rows):
        stop = min(first + rows, tokens)
        if width:
            score(queries, top_k, scores, first, stop)
        select(queries, scores, first, stop, chosen)
