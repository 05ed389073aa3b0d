"""Which matrices are multiplied in int8 on a GPU, and the launches that do it."""

import os
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from tailbite.errors import InputError
from tailbite.rowwise.kernels import MULTIPLE
from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime.device import Card, card
from tailbite.runtime.launch import wiped_if_interrupted
from tailbite.trellis.format.packing import rate_of
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.cuda import Matrix
from tailbite.trellis.linear.int8 import plan
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.plan import Format

MOST_BITS = 4  # the rounding adds under a tenth to the error of such weights, and four times as much for each bit more
LEAST_ROWS = 160
LEAST_SEQUENCES = 49  # of a step in which each brings one token; at 40, 16 bits were as quick
_LEAST_BATCH_WEIGHTS = 1 << 24  # of a launch in such a step
_PORTABLE_ROWS = 256  # beyond this, portable.cu was slower than cuBLAS on an H100, the only card that it has run on
_LEAST_WEIGHTS = 1 << 20  # of a launch; with fewer, the time is that of the launches
_MOST_ROWS = 4096  # in one turn, so that the L2 holds their inputs
_INPUT_BYTES = 256 << 20  # of scratch for a turn's rotated inputs, before its last group is filled up


def served_rows(card: Card) -> range:
    """The numbers of rows for which `product` is chosen."""
    setting = os.environ.get("TAILBITE_INT8", "").strip()
    if setting not in ("", "0", "1"):
        raise InputError(f"TAILBITE_INT8 is {setting!r}: use 0 for no int8 products, or 1 for more, or unset it")
    if setting == "0":
        return range(0)
    return range(LEAST_ROWS, sys.maxsize if card.is_hopper or setting == "1" else _PORTABLE_ROWS + 1)


def served_batches(card: Card, launches: Sequence[Sequence[TrellisLinear]]) -> range:
    """The further numbers of rows for which `product` is chosen if each row is the next token of a sequence."""
    is_large = all(_weights(layers) >= _LEAST_BATCH_WEIGHTS for layers in launches)
    return range(LEAST_SEQUENCES, LEAST_ROWS) if card.is_hopper and is_large and served_rows(card) else range(0)


def _weights(layers: Sequence[TrellisLinear]) -> int:
    return sum(layer.in_features * layer.out_features for layer in layers)


def serves(layers: Sequence[TrellisLinear]) -> bool:
    """Whether `product` is accurate enough for the layers of one launch, and has kernels for them."""
    first = layers[0]
    return (
        first.codebook == "mul1"
        and first.bits <= MOST_BITS
        and first.in_features <= plan.MOST_INPUTS
        and all(layer.in_features % MULTIPLE == layer.out_features % MULTIPLE == 0 for layer in layers)
        and _weights(layers) >= _LEAST_WEIGHTS
    )


def product(
    x: Tensor,
    matrices: Sequence[Matrix],
    *,
    norm: Norm | None = None,
    gate: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """As `cuda.fused`, for any number of rows, and aligned matrices that `serves` accepts."""
    x, residual = _aligned(x), None if residual is None else _aligned(residual.contiguous())
    rows = x.shape[0]
    y = x.new_empty(rows, sum(matrix.out_features for matrix in matrices))
    most = min(_MOST_ROWS, _INPUT_BYTES // (3 * len(matrices) * matrices[0].suh.shape[0]))
    if rows <= most:
        _launch(x, matrices, y, norm, gate, residual)
        return y
    at_once = plan.turn_rows(rows, most)
    for start in range(0, rows, at_once):
        turn = slice(start, start + at_once)
        _launch(x[turn], matrices, y[turn], norm, gate, None if residual is None else residual[turn])
    return y


def _aligned(x: Tensor) -> Tensor:
    """The kernels read 16 bytes at a time."""
    if x.stride(1) == 1 and (x.data_ptr() // 2 | x.stride(0)) % MULTIPLE == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _launch(
    x: Tensor,
    matrices: Sequence[Matrix],
    y: Tensor,
    norm: Norm | None,
    gate: Activation | None,
    residual: Tensor | None,
) -> None:
    (rows, given), device, first = x.shape, x.device, matrices[0]
    here, size, steps = card(device), plan.group_rows(rows), first.suh.shape[0] // BLOCK
    form = Format(rate_of(first.trellis), "mul1", x.dtype == torch.bfloat16, gate or ("norm" if norm else "bare"))
    ending = plan.Ending(any(matrix.bias is not None for matrix in matrices), residual is not None)
    loops = plan.loops(rows, steps)
    prepare, multiply, finish = plan.kernels(size, steps, len(matrices), form, ending, here, loops)
    parts, width, panels = [], 0, 0
    for trellis, suh, svh, bias, out_features in matrices:
        panels += svh.shape[0] // BLOCK
        parts.append((trellis, suh, svh, bias, svh.shape[0], out_features, width, panels))
        width += out_features
    groups = -(-rows // size)
    patches, slots = panels * groups, len(matrices) * groups * size
    blocks, whole, run = plan.divide(patches, steps, here.processors)
    inputs, scales = x.new_empty(slots * steps * BLOCK * 3 // 2), x.new_empty(2 * slots, dtype=torch.float32)
    votes, wide = (x.new_empty(len(matrices) * size, dtype=torch.int32) for size in (8 * steps * plan.SAMPLES, 8))
    pieces = x.new_empty((blocks + patches - whole) * size * BLOCK) if run else None
    weight, epsilon, offset = norm or (None, 0.0, 0.0)
    job = (  # the fields of job.cuh's Job
        parts, x, weight, residual, y, inputs, scales, votes, wide, pieces,
        x.stride(0), width, rows, given // (gate.inputs if gate else 1), steps, groups,
        patches, whole, run, float(epsilon), float(offset),
    )  # fmt: skip
    preparing = plan.preparing_blocks(rows, prepare.threads, len(matrices), here.processors) if loops else rows
    with wiped_if_interrupted(votes):
        prepare.launch(device, (len(matrices) * (plan.SAMPLES + preparing),), job)
        multiply.launch(device, (blocks,), job)
    if run:
        finish.launch(device, (patches - whole, size // 16), job)
