"""The product of a single row on a CPU. No other row will want its weights, so they are never stored."""

from functools import cache
from typing import Any

from tailbite.runtime.cpu import Kernel
from tailbite.runtime.simd import Code, PairSums, Value, emitter, vector_bits
from tailbite.trellis.linear import cpu_decoding as at
from tailbite.trellis.linear.cpu_tiles import add_scaled, input_pair

# A decoder's job goes on with a block of inputs, and its 128 sums.
INPUTS, SUMS, ROW_FIELDS = range(at.DECODER_FIELDS, at.DECODER_FIELDS + 3)


@emitter
def _multiply(
    code: Code, variant: int, tiles: Value, stride: Value, shift: Value, ahead: Value, block: Value, sums: Value
) -> None:
    totals = [PairSums(code) for _ in range(2 if vector_bits() == 512 else 1)]
    for index, pair, weights in at.decoded_column(code, variant, tiles, stride, shift, ahead):
        totals[pair % len(totals)].add(weights, input_pair(code, block + index * 32 + 4 * pair))
    add_scaled(code, totals, block, sums)


@cache
def row_multiplier(codebook: str, words: int) -> Kernel:
    """For other kernels to `call`. It takes 8 x 8 tiles."""
    variant = at.variant_of(codebook, words)

    def multiply_row(job: Any) -> None:
        for column in range(8):
            tiles, ahead = job[at.TILES] + 4 * words * column, job[at.AHEAD] + column * job[at.AHEAD_STRIDE]
            _multiply(variant, (tiles, job[at.STRIDE], job[at.SHIFT], ahead, job[INPUTS], job[SUMS] + 64 * column))

    return Kernel(multiply_row, variant)
