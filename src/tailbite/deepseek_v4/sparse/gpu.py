"""Launches the kernels of sparse attention."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.deepseek_v4.alignment import aligned, alignment
from tailbite.deepseek_v4.caches.codes import KEY_SIZE
from tailbite.deepseek_v4.sparse.keys import Keys
from tailbite.runtime.device import Card, card
from tailbite.runtime.launch import Argument, Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.runtime.tensor_map import tensor_map

_BLOCK_HEADS = 64
_MOST_SPLITS = 32
_NO_KEYS = (0,) * 16


class Kernels(NamedTuple):
    attend: Kernel
    merge: Kernel
    tile: int  # keys are shared among splits in runs of this many


def _kernels(program: Program, threads: int, shared: int, overlap: bool, tile: int) -> Kernels:
    merge = Kernel(program, "merge_splits", KEY_SIZE // 4, overlap=overlap)
    return Kernels(Kernel(program, "attend", threads, shared, overlap), merge, tile)


@functools.cache
def hopper_kernels() -> Kernels:
    shared = 227 << 10
    program = Program.of("deepseek_v4/sparse/hopper.cu", SHARED_BYTES=shared)
    return _kernels(program, 512, shared, True, 64)


@functools.cache
def portable_kernels(wide_loads: bool, overlap: bool) -> Kernels:
    shared = 96 << 10
    program = Program.of("deepseek_v4/sparse/portable.cu", ALIGNED=wide_loads, SHARED_BYTES=shared)
    return _kernels(program, 256, shared, overlap, 32)


def uses_hopper(sets: Sequence[Keys], facts: Card) -> bool:
    return facts.is_hopper and all(keys.cache.alignment == 16 for keys in sets)


def share_work(tokens: int, heads: int, tiles: int, processors: int) -> tuple[int, int]:
    """Among how many blocks a token's tiles of keys are split, and how many heads a block takes.

    The splits are the fewest that finish soonest in one wave. Processors that are still idle then take some of the
    heads, which decodes keys again but leaves each block less to write.
    """
    most = max(1, min(processors // (tokens * -(-heads // _BLOCK_HEADS)), tiles, _MOST_SPLITS))
    splits = max(1, -(-tiles // max(1, -(-tiles // most))))
    return splits, next((size for size in (16, 32) if tokens * splits * -(-heads // size) <= processors), _BLOCK_HEADS)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.stride(-1) == 1 else tensor.contiguous()


def _divisor(value: int) -> tuple[int, int]:
    """A Divisor of sparse.cuh. The multiplier is too large by less than 1, which no number below 2^31 can show."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value) | shift << 32


def _fields(keys: Keys) -> tuple[Argument, ...]:
    """A KeySet of sparse.cuh."""
    cache, indices, table = keys.cache, _dense(keys.indices), _dense(keys.block_table)
    assert indices is not None
    if table is not None and not table.numel():
        return _NO_KEYS
    paging = (0, 0, 0) if table is None else (table.stride(0), *table.shape)
    return (
        cache.storage, cache.block_stride, cache.blocks, *_divisor(cache.block_size), indices, indices.stride(0),
        indices.shape[1], _dense(keys.lengths), table, *paging, _dense(keys.requests),
        *_divisor(max(1, len(indices) // max(1, paging[1]))),
    )  # fmt: skip


def _query_map(q: Tensor) -> bytes:
    (tokens, heads, _), panels = q.shape, KEY_SIZE // 64
    strides = (2, 2 * q.stride(1) if heads > 1 else 16, 128, 2 * q.stride(0) if tokens > 1 else 16)
    return tensor_map(q.device, q.data_ptr(), (64, heads, panels, tokens), strides, (64, _BLOCK_HEADS, panels, 1))


def attend(
    q: Tensor, sets: Sequence[Keys], sinks: Tensor | None, scale: float, out: Tensor, lse: Tensor | None
) -> None:
    facts, (tokens, heads, _) = card(q.device), q.shape
    hopper, wide_loads = uses_hopper(sets, facts), all(keys.cache.alignment == 16 for keys in sets)
    kernels = hopper_kernels() if hopper else portable_kernels(wide_loads, facts.overlaps)
    tiles = sum(-(-keys.indices.shape[1] // kernels.tile) for keys in sets)
    splits, block_heads = share_work(tokens, heads, tiles, facts.processors)
    head_blocks, rows = -(-heads // block_heads), tokens * splits * heads
    partial = q.new_empty(rows * (KEY_SIZE + 2), dtype=torch.float32) if splits > 1 else None
    q, target = aligned(q), out if alignment(out) == 16 else q.new_empty(q.shape)
    arguments = (
        *_fields(sets[0]), *(_fields(sets[1]) if sets[1:] else _NO_KEYS), q, *q.stride()[:2], target,
        *target.stride()[:2], lse, None if sinks is None else sinks.float().contiguous(), partial,
        None if partial is None else partial.data_ptr() + 4 * rows * KEY_SIZE, tokens, heads, block_heads,
        *_divisor(head_blocks), *_divisor(splits), scale * math.log2(math.e),
    )  # fmt: skip
    if hopper:
        blocks = min(tokens * head_blocks * splits, facts.processors)
        kernels.attend.launch(q.device, (blocks,), _query_map(q), *arguments)
    else:
        kernels.attend.launch(q.device, (tokens, head_blocks, splits), *arguments)
    if splits > 1:
        kernels.merge.launch(q.device, (tokens * heads,), *arguments)
    if target is not out:
        out.copy_(target)
