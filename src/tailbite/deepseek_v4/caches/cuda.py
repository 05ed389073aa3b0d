"""Launches the kernels of copies.cu, compress.cu, logged.cu and rotary.cu. Each has a twin in reference.py."""

import functools

import torch
from torch import Tensor

from tailbite.deepseek_v4.alignment import aligned, alignment
from tailbite.deepseek_v4.caches import codes
from tailbite.deepseek_v4.caches.pool import Pool
from tailbite.deepseek_v4.compressor.compression import MAX_LENGTH, Compression
from tailbite.runtime.checks import FLOATS
from tailbite.runtime.device import Card, card
from tailbite.runtime.launch import Argument, Kernel
from tailbite.runtime.nvrtc import Program

THREADS, ROWS = 128, 2  # of a block that copies, and of each of its threads
DEPTH, RESIDENT_THREADS = 8, 768  # the compressor's tokens in flight, and the threads that must fit on a processor


@functools.cache
def copy_kernel(name: str, size: int, access: int, facts: Card, half: bool = False) -> Kernel:
    constants = {"SIZE": size, "ALIGNMENT": access, "NATIVE_FP8": facts.has_fp8, "HALF": half}
    program = Program.of("deepseek_v4/caches/copies.cu", THREADS=THREADS, ROWS=ROWS, **constants)
    return Kernel(program, name, THREADS, overlap=facts.overlaps)


@functools.cache
def compress_kernel(
    size: int, ratio: int, dtype: torch.dtype, access: int, facts: Card, name: str = "compress"
) -> Kernel:
    threads = size // 4
    program = Program.of(
        f"deepseek_v4/compressor/{'compress' if name == 'compress' else 'logged'}.cu",
        SIZE=size,
        RATIO=ratio,
        TYPE=FLOATS.index(dtype),
        ALIGNMENT=access,
        NATIVE_FP8=facts.has_fp8,
        MAX_LENGTH=MAX_LENGTH,
        DEPTH=DEPTH,
        RESIDENT=RESIDENT_THREADS // threads,
    )
    return Kernel(program, name, threads, 16)  # overlapped, it takes a tenth longer at ratio 128


@functools.cache
def rotary_kernel(dtype: torch.dtype) -> Kernel:
    program = Program.of("deepseek_v4/rotary.cu", THREADS=THREADS, TYPE=FLOATS.index(dtype))
    return Kernel(program, "rotate_rows", THREADS)


def _pool(cache: Pool) -> tuple[Argument, ...]:
    return cache.storage, cache.blocks, cache.block_size, cache.block_stride


def _indices(tensor: Tensor | None) -> tuple[Argument, ...]:
    return (None, 0, 0) if tensor is None else (tensor, tensor.stride(-1), tensor.itemsize == 8)


def _table(table: Tensor) -> tuple[Argument, ...]:
    return table, table.itemsize == 8, *table.stride(), table.shape[1]


def _strides(tensor: Tensor) -> list[int]:
    """In bytes, for all axes but the last."""
    return [stride * tensor.itemsize for stride in tensor.stride()[:-1]]


def _blocks(rows: int, row_bytes: int) -> int:
    return -(-rows * row_bytes // (16 * THREADS * ROWS))


def insert(cache: Pool, rows: Tensor, slots: Tensor, scale_format: str) -> None:
    rows, count = aligned(rows), slots.shape[0]
    kernel = copy_kernel("insert", cache.SIZE, cache.alignment, card(cache.device), rows.dtype == torch.float16)
    arguments = *_pool(cache), rows, rows.stride(0), count, *_indices(slots), codes.SCALE_FORMATS.index(scale_format)
    kernel.launch(cache.device, (_blocks(count, 2 * cache.SIZE),), *arguments)


def gather_keys(cache: Pool, out: Tensor, table: Tensor, lengths: Tensor, counts: Tensor) -> None:
    kernel = copy_kernel("gather_keys", cache.SIZE, min(cache.alignment, alignment(out)), card(cache.device))
    blocks = _blocks(out.shape[1], 2 * cache.SIZE)
    source = *_pool(cache), *_table(table), *_indices(lengths), *_indices(counts)
    kernel.launch(cache.device, (lengths.shape[0] * blocks,), *source, out, *_strides(out), out.shape[1], blocks)


def gather_codes(cache: Pool, out: Tensor, scales: Tensor, table: Tensor, starts: Tensor) -> None:
    kernel = copy_kernel("gather_codes", cache.SIZE, min(cache.alignment, alignment(out)), card(cache.device))
    source = *_pool(cache), *_table(table), *_indices(starts), table.shape[0]
    rows = min(out.shape[0], scales.shape[0])
    target: tuple[Argument, ...] = out, scales, *_strides(out), *_strides(scales), rows
    kernel.launch(cache.device, (_blocks(rows, cache.SIZE),), *source, *target)


def compress(cache: Pool, job: Compression) -> None:
    values, gates, requests = aligned(job.values), aligned(job.gates), len(job.lengths)
    kind = cache.SIZE, job.ratio, values.dtype, cache.alignment, card(cache.device)
    blocks = len(values) // job.ratio + requests * job.series
    arguments = (
        *_pool(cache), *_table(job.table), *_indices(job.lengths), *_indices(job.starts), *_indices(job.state_rows),
        requests, len(values), values, gates, *_strides(values), *_strides(gates), job.bias, job.weight,
        job.frequencies, job.state, len(job.state), job.eps,
    )  # fmt: skip
    if job.log is None:
        compress_kernel(*kind).launch(cache.device, (blocks,), *arguments)
        return
    records, settled = job.log
    log = records, records.stride(0), records.stride(2), job.log.undo, settled, settled.stride(0)
    for name, grid in ("compress_logged", blocks), ("settle", requests):
        compress_kernel(*kind, name).launch(cache.device, (grid,), *arguments, *log)


def rotate(
    out: Tensor, rows: Tensor, positions: Tensor, frequencies: Tensor, weight: Tensor | None, eps: float | None
) -> None:
    rows = aligned(rows)
    rotary_kernel(rows.dtype).launch(
        rows.device, (-(-rows.shape[0] * rows.shape[1] * 32 // THREADS),), rows, *_strides(rows), out, *_strides(out),
        *rows.shape, positions, frequencies, weight, eps is not None, eps or 0.0,
    )  # fmt: skip
