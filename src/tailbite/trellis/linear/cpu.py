"""The linear operator on a CPU. Few rows are multiplied by the packed weights, many by slabs decoded in turn."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch

from tailbite.runtime.cpu import ARGUMENTS, Kernel, pieces, pointer
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.cpu_fused import FEW_ROWS, WEIGHTS_PER_MICROSECOND, Product
from tailbite.trellis.linear.cpu_tiles import decode_tile, rotate_input, rotate_output, variant_of
from tailbite.trellis.linear.cuda import Matrix

_SLAB_WEIGHTS = 1 << 20  # 4 MB as fp32, which stays in the last cache. A slab is at least 128 columns wide.


def _prepare(job: Any) -> None:
    """Pad, scale and rotate rows of inputs."""
    at = ARGUMENTS
    x, rows, width, row_stride, column_stride = job[at], job[at + 1], job[at + 2], job[at + 3], job[at + 4]
    scales, blocks, out = job[at + 5], job[at + 6], job[at + 7]
    for row in pieces(job, rows):
        for block in range(blocks):
            address = out + (row * blocks + block) * 4 * BLOCK
            source = pointer(x + (row * row_stride + block * BLOCK * column_stride) * 4, np.float32)
            values = pointer(address, np.float32)
            for i in range(BLOCK):
                values[i] = 0
            for i in range(min(BLOCK, width - block * BLOCK)):
                values[i] = source[i * column_stride]
            rotate_input(0, (address, scales + block * BLOCK * 2))


def _finish(job: Any) -> None:
    """Rotate and scale rows of sums, and cut them to their true width."""
    at = ARGUMENTS
    sums, rows, padded, scales, out, width = job[at], job[at + 1], job[at + 2], job[at + 3], job[at + 4], job[at + 5]
    for row in pieces(job, rows):
        for first in range(0, width, BLOCK):
            address = sums + (row * padded + first) * 4
            rotate_output(0, (address, scales + first * 2))
            values, target = pointer(address, np.float32), pointer(out + (row * width + first) * 4, np.float32)
            for i in range(min(BLOCK, width - first)):
                target[i] = values[i]


@cache
def _edge_kernels() -> tuple[Kernel, Kernel]:
    return Kernel(_prepare), Kernel(_finish)


@cache
def _decode_kernel(codebook: str, words: int) -> Kernel:
    variant, tile_bytes = variant_of(codebook, words), 4 * words

    def decode(job: Any) -> None:
        at = ARGUMENTS
        trellis, strips, columns, stride, out = job[at], job[at + 1], job[at + 2], job[at + 3], job[at + 4]
        for strip in pieces(job, strips):
            for column in range(columns):
                tile = trellis + strip * stride + column * tile_bytes
                decode_tile(variant, (tile, out + (strip * 16 * columns + column) * 64, columns * 64))

    return Kernel(decode, variant)


def _slabs(trellis: torch.Tensor, codebook: str) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield (columns, their decoded values as fp32 [k, width]). Each slab overwrites the one before."""
    strips, columns, halves = trellis.shape
    step = min(columns, max(_SLAB_WEIGHTS // (256 * strips) // 8, 1) * 8)
    scratch = trellis.new_empty(strips * step * 256, dtype=torch.float32)
    for first in range(0, columns, step):
        count = min(step, columns - first)
        _decode_kernel(codebook, halves // 2).run(
            *(trellis.data_ptr() + first * halves * 2, strips, count, columns * halves * 2, scratch.data_ptr()),
            microseconds=2 * strips * count * 256 / WEIGHTS_PER_MICROSECOND,
        )
        yield slice(16 * first, 16 * (first + count)), scratch[: strips * count * 256].view(16 * strips, 16 * count)


def linear(
    x: torch.Tensor,
    trellis: torch.Tensor,
    suh: torch.Tensor,
    svh: torch.Tensor,
    bias: torch.Tensor | None,
    codebook: str,
    out_features: int,
) -> torch.Tensor:
    """x [rows, in_features] times the layer's weights, as [rows, out_features] in x's dtype."""
    trellis, suh, svh = trellis.contiguous(), suh.contiguous(), svh.contiguous()
    if len(x) <= FEW_ROWS[codebook]:
        matrix = Matrix(trellis, suh, svh, None if bias is None else bias.contiguous(), out_features)
        return Product([matrix], codebook)(x.contiguous())

    prepare, finish = _edge_kernels()
    dtype, x = x.dtype, x.float()
    (rows, in_features), k, n = x.shape, len(suh), len(svh)
    rotating = rows * max(k, n) / 1000
    rotated, scratch = x.new_empty((rows, k)), x.new_empty((rows, n))
    source = x.data_ptr(), rows, in_features, *x.stride()
    prepare.run(*source, suh.data_ptr(), k // BLOCK, rotated.data_ptr(), microseconds=rotating)
    for part, slab in _slabs(trellis, codebook):
        torch.mm(rotated, slab, out=scratch[:, part])  # With `out`, autocast leaves it in fp32.
    y = scratch if scratch.shape == (rows, out_features) else x.new_empty((rows, out_features))
    finish.run(scratch.data_ptr(), rows, n, svh.data_ptr(), y.data_ptr(), out_features, microseconds=rotating)
    if bias is not None:
        y += bias[:out_features]
    return y if dtype == torch.float32 else y.to(dtype)
