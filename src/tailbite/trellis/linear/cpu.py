"""The linear operator on a CPU: the integer product, or slabs in fp32 for many rows on a processor without AVX2.

Such a processor has no multiply-add of pairs, while torch may have a matrix unit there, as it does on Apple silicon.
"""

import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tailbite.runtime.cpu import ARGUMENTS, Kernel, call, integer, pieces
from tailbite.runtime.simd import I32, Code, Value, emitter, vector, vector_bits
from tailbite.trellis.format.codebooks import MUL1_OFFSET, MUL1_SLOPE
from tailbite.trellis.format.rotation import BLOCK, rotate
from tailbite.trellis.linear import cpu_decoding as at
from tailbite.trellis.linear.cpu_fused import WEIGHTS_PER_MICROSECOND, Product
from tailbite.trellis.linear.cuda import Matrix

MOST_ROWS = sys.maxsize if vector_bits() else 16  # of the integer product
_SLAB_WEIGHTS = 1 << 20  # 4 MB as fp32, which stays in the last cache. A slab is at least 128 columns wide.

TRELLIS, BLOCKS, COLUMNS, STRIDE, WORDS, MUL1, DECODER, SLAB = range(ARGUMENTS, ARGUMENTS + 8)
_USUAL_ROWS, _ROWS_AT_4_BITS = (tuple(at.paired_rows(words)) for words in (0, 32))


@emitter
def _store_pair(code: Code, _: int, pairs: Value, mul1: Value, first: Value, second: Value) -> None:
    """Write the values of two decoded rows of a tile as fp32, before their rounding to fp16."""
    order = [at.LANE_COLUMNS.index(column) for column in range(16)]
    both = code.load(pairs, vector(I32, 16)).shuffle(order)
    for row, upper in (first, both << 16), (second, both):
        whole = upper.shift_signed(16).to_float()
        code.store(row, mul1.if_below(1, whole * at.HALVES_UNIT, whole.multiply_add(MUL1_SLOPE, MUL1_OFFSET)))


@cache
def _slab_kernel() -> Kernel:
    def decode_slab(job: Any) -> None:
        memory = np.zeros(at.DECODER_FIELDS + at.DECODED_BYTES // 8, np.int64)
        decoding, row_bytes = integer(memory.ctypes.data), 64 * job[COLUMNS]
        memory[at.STRIDE], memory[at.DECODED] = job[STRIDE], decoding + 8 * at.DECODER_FIELDS
        rows = _ROWS_AT_4_BITS if job[WORDS] == 32 else _USUAL_ROWS
        for piece in pieces(job, job[BLOCKS] * job[COLUMNS] // 8):
            block, panel = divmod(piece, job[COLUMNS] // 8)
            for column in range(8 * panel, 8 * panel + 8, at.COLUMNS_AT_ONCE):
                memory[at.TILES] = memory[at.AHEAD] = job[TRELLIS] + 8 * block * job[STRIDE] + 4 * job[WORDS] * column
                call(job[DECODER], decoding)
                for pair in range(at.DECODED_BYTES // at.PAIR_BYTES):
                    tile = job[SLAB] + (block * BLOCK + pair // 8 % 8 * 16) * row_bytes + 64 * (column + pair // 64)
                    first, second = tile + rows[2 * pair % 16] * row_bytes, tile + rows[2 * pair % 16 + 1] * row_bytes
                    _store_pair(0, (memory[at.DECODED] + pair * at.PAIR_BYTES, job[MUL1], first, second))

    return Kernel(decode_slab)


def _slabs(trellis: torch.Tensor, codebook: str) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield (columns, their decoded values as fp32 [k, width]). Each slab overwrites the one before."""
    strips, columns, halves = trellis.shape
    step = min(columns, max(_SLAB_WEIGHTS // (256 * strips) // 8, 1) * 8)
    scratch = trellis.new_empty(strips * step * 256, dtype=torch.float32)
    for first in range(0, columns, step):
        count = min(step, columns - first)
        _slab_kernel().run(
            *(trellis.data_ptr() + first * halves * 2, strips // 8, count, columns * halves * 2, halves // 2),
            *(codebook == "mul1", at.decoder(codebook, halves // 2).address, scratch.data_ptr()),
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
    if len(x) <= MOST_ROWS:
        matrix = Matrix(trellis, suh, svh, None if bias is None else bias.contiguous(), out_features)
        return Product([matrix], codebook)(x.contiguous())
    with torch.autocast("cpu", enabled=False):
        rotated = rotate(functional.pad(x.float(), (0, len(suh) - x.shape[1])) * suh)
        sums = rotated.new_empty(len(x), len(svh))
        for part, slab in _slabs(trellis, codebook):
            torch.mm(rotated, slab, out=sums[:, part])
        y = rotate(sums).mul_(svh)
    return (y if bias is None else y.add_(bias))[:, :out_features].to(x.dtype).contiguous()
