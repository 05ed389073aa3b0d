"""The linear operator on a GPU: fused kernels for few rows, and decoding followed by a matmul for many."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tailbite.rowwise import kernels
from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime.device import card
from tailbite.trellis.format.packing import rate_of
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.arguments import MatrixArguments, ProductArguments, UpdateArguments, UpdatesArguments
from tailbite.trellis.linear.low_rank import RANK_MULTIPLE, Update, add_updates
from tailbite.trellis.linear.plan import (
    Format,
    Plan,
    adapted_plan,
    dense_kernel,
    fused_plan,
    group_rows,
    most_fused_rows,
    update_kernels,
)
from tailbite.trellis.linear.sliced import SLICED_ROWS, sliced_plan

_SCRATCH_BYTES = 512 << 20  # for decoded weights, or for the sums of the fused kernels, whatever the layer's size
_MOST_UPDATED = 1536  # rows x the highest rank. Beyond that, torch's products are quicker than low_rank.cu
_LEAST_GROUPS = 64  # of a launch that takes only some of a mixture's groups


class Matrix(NamedTuple):
    """A layer's tensors, or those of all the experts of a mixture, stacked along a first axis."""

    trellis: torch.Tensor
    suh: torch.Tensor
    svh: torch.Tensor
    bias: torch.Tensor | None
    out_features: int


class Routes(NamedTuple):
    """Groups of rows that go to one expert each. Row r of the output is made from row r // fan of the input.

    A product with an activation reads them before the kernel ahead of it has ended, which must be a product with the
    same routes.
    """

    experts: torch.Tensor  # int32 [groups]; -1 for an idle group
    places: torch.Tensor | None  # int32 [groups, rows]: rows of the output, or -1. None: group r is row r alone
    fan: int


def linear(
    x: torch.Tensor,
    trellis: torch.Tensor,
    suh: torch.Tensor,
    svh: torch.Tensor,
    bias: torch.Tensor | None,
    codebook: str,
    out_features: int,
) -> torch.Tensor:
    """x: fp16 or bf16 [rows, in_features] -> [rows, out_features]."""
    return joined(x, [Matrix(trellis, suh, svh, bias, out_features)], codebook)


def fused_rows(matrices: Sequence[Matrix]) -> int:
    """The most rows for which `fused` is the quickest route, and its sums fit the scratch memory."""
    stored = sum(matrix.svh.shape[0] for matrix in matrices)
    return min(most_fused_rows(card(matrices[0].svh.device)), _SCRATCH_BYTES // (8 * stored))


def joined(x: torch.Tensor, matrices: Sequence[Matrix], codebook: str) -> torch.Tensor:
    """The outputs of up to three matrices of one rate, side by side, by the quickest route for x's rows."""
    matrices = [
        Matrix(_aligned(trellis), _aligned(suh), _aligned(svh), bias if bias is None else _aligned(bias), out_features)
        for trellis, suh, svh, bias, out_features in matrices
    ]
    if 0 < x.shape[0] <= fused_rows(matrices):
        return fused(_aligned_rows(x), matrices, codebook)
    widths = [matrix.out_features for matrix in matrices]
    y = x.new_empty(x.shape[0], sum(widths))
    for matrix, out in zip(matrices, y.split(widths, 1), strict=True):
        decode_and_multiply(x, matrix, codebook, out)
    return y


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels read weights 16 bytes at a time. Only a view at an odd place in a larger buffer needs the copy."""
    if tensor.data_ptr() % 16 or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _aligned_rows(x: torch.Tensor) -> torch.Tensor:
    """Kernels read inputs up to eight at a time."""
    rows, width = x.shape
    if x.stride(1) == 1 and (x.data_ptr() // 2 | x.stride(0) | width) % 8 == 0:
        return x
    copy = x.new_zeros(rows, -(-width // 8) * 8)
    copy[:, :width] = x
    return copy


def fused(
    x: torch.Tensor,
    matrices: Sequence[Matrix],
    codebook: str,
    *,
    norm: Norm | None = None,
    gate: str | Activation | None = None,
    residual: torch.Tensor | None = None,
    routes: Routes | None = None,
    plan: Plan | None = None,
    extra: Sequence[Matrix] = (),
    updates: Sequence[Update | None] = (),
) -> torch.Tensor:
    """The outputs of up to three matrices of one rate, side by side, in one launch (three beyond 16 rows).

    x is first normed, or goes through the activation `gate`, whose inputs lie side by side in it. `residual`,
    contiguous, is added to the result. Nothing is checked here: all is aligned, and 4 divides the input's width and a
    residual's. `extra` has the matrices of the expert that the plan's format calls so, shaped as one of the stacks'.
    `updates` are added by the plan's helpers, or else by two more launches.
    """
    rows, k, device = x.shape[0] * (routes.fan if routes else 1), matrices[0].suh.shape[-1], x.device
    if routes:
        size, groups = 1 if routes.places is None else routes.places.shape[1], routes.experts.shape[0]
    else:
        size = plan.tiling.rows if plan else group_rows(rows, card(device))
        groups = -(-rows // size)
    if plan is None:
        form = _format(x, matrices[0], codebook, norm, gate, routed=routes is not None)
        widths = tuple(matrix.svh.shape[-1] for matrix in matrices)
        if size in SLICED_ROWS and not routes and _reads_eights(x, norm, gate):
            plan = sliced_plan(size, k, widths, form, card(device))
        plan = plan or fused_plan(size, groups, k, widths, form, card(device))
    parts, width, panels = [], 0, 0
    for (trellis, suh, svh, bias, out_features), (blocks_end, units) in zip(matrices, plan.shares, strict=True):
        n = svh.shape[-1]
        parts.append(MatrixArguments(trellis, suh, svh, bias, n, out_features, width, blocks_end, units))
        width, panels = width + out_features, panels + n // BLOCK
    parts += [MatrixArguments(*own[:4], *parts[i][4:]) for i, own in enumerate(extra)]
    blocks = plan.shares[-1][0]
    row_sums = plan.row_sums or BLOCK * (blocks + panels if plan.finish else 2 * blocks)
    row_inputs = len(matrices) * (k + 4) if plan.prepare else 0
    # A group has scratch for its empty rows too, so those of many large experts are taken in turns.
    turns = -(-groups * plan.tiling.rows * (4 * row_sums + 2 * row_inputs) // _SCRATCH_BYTES)
    at_once = -(-groups // max(min(turns, groups // _LEAST_GROUPS), 1)) if routes and plan.prepare else groups
    assert residual is None or width % 4 == 0, "the kernels would leave the residual out"
    y = x.new_empty(rows, width)
    sums = x.new_empty(at_once * plan.tiling.rows * row_sums, dtype=torch.float32)
    prepared = x.new_empty(at_once * plan.tiling.rows * row_inputs) if plan.prepare else None
    weight, epsilon, norm_offset = norm or (None, 0.0, 0.0)
    experts, places, fan = routes or (None, None, 1)
    in_features = x.shape[1] // (Activation.of(gate).inputs if gate else 1)
    arguments = ProductArguments(
        matrices=parts, x=x, norm=weight, residual=residual, y=y, sums=sums, prepared=prepared,
        experts=experts, places=places, fan=fan, x_stride=x.stride(0), y_stride=width, rows=rows,
        in_features=in_features, k=k, epsilon=epsilon, norm_offset=norm_offset,
    )  # fmt: skip
    more = [_updates_arguments(updates, matrices, plan, rows)] if updates else []
    for first in range(0, groups, at_once):
        count = min(at_once, groups - first)
        if first and experts is not None and places is not None:
            arguments = arguments._replace(experts=experts[first:], places=places[first:])
        if plan.prepare:
            plan.prepare.launch(device, (plan.tiling.rows, count, len(matrices)), arguments)
        plan.product.launch(device, (blocks, count), arguments, *(more if plan.helpers else ()))
        if plan.finish:
            plan.finish.launch(device, (panels * plan.tiling.rows // 8, count), arguments)
    if updates and not plan.helpers:
        lower, lift = update_kernels(
            _format(x, matrices[0], codebook, norm, gate, routed=False), len(matrices), card(device)
        )
        lower.launch(
            device, (max(each.rank for each in more[0].of) // RANK_MULTIPLE, rows, len(matrices)), arguments, *more
        )
        lift.launch(device, (panels, -(-rows // 8)), arguments, *more)
    return y


def _reads_eights(x: torch.Tensor, norm: Norm | None, gate: str | Activation | None) -> bool:
    """Whether inputs and the norm's weight can be read 16 bytes at a time."""
    in_features = x.shape[1] // (Activation.of(gate).inputs if gate else 1)
    return (x.data_ptr() // 2 | x.stride(0) | in_features | (norm[0].data_ptr() // 2 if norm else 0)) % 8 == 0


def _format(
    x: torch.Tensor, matrix: Matrix, codebook: str, norm: Norm | None, gate: str | Activation | None, *, routed: bool
) -> Format:
    kind = gate or ("norm" if norm else "bare")
    return Format(rate_of(matrix.trellis), codebook, x.dtype == torch.bfloat16, kind, routed)


def _updates_arguments(
    updates: Sequence[Update | None], matrices: Sequence[Matrix], plan: Plan, rows: int
) -> UpdatesArguments:
    each, panels = [], 0
    for update, matrix in zip(updates, matrices, strict=True):
        down, up = update or (None, None)
        each.append(UpdateArguments(down, up, 0 if up is None else len(up), panels))
        panels += len(matrix.svh) // BLOCK
    floats = panels * plan.tiling.rows * 2 * BLOCK if plan.helpers else rows * sum(update.rank for update in each)
    letters = matrices[0].svh.new_empty(floats, dtype=torch.float32)
    return UpdatesArguments(each, letters, plan.helpers)


def adapted(
    x: torch.Tensor,
    matrices: Sequence[Matrix],
    codebook: str,
    updates: Sequence[Update | None],
    *,
    norm: Norm | None = None,
    gate: Activation | None = None,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """`fused`, with an update or None for each matrix. Few rows still take one launch. For many, torch adds them."""
    here, form = card(x.device), _format(x, matrices[0], codebook, norm, gate, routed=False)
    widths, ranks = tuple(len(each.svh) for each in matrices), tuple(len(each.up) if each else 0 for each in updates)
    plan = adapted_plan(group_rows(len(x), here), len(matrices[0].suh), widths, ranks, form, here)
    updates = [update and update.to(x.dtype) for update in updates]
    if plan or len(x) * max(ranks) <= _MOST_UPDATED:
        return fused(x, matrices, codebook, norm=norm, gate=gate, residual=residual, plan=plan, updates=updates)
    y = fused(x, matrices, codebook, norm=norm, gate=gate, residual=residual)
    if gate:
        inputs = x.chunk(gate.inputs, 1)
        x = kernels.gate(inputs[0].clone(), inputs[-1], gate)  # another launch may yet read x
    return add_updates(y, kernels.rms_norm(x, norm) if norm else x, updates, [each.out_features for each in matrices])


def decode_and_multiply(x: torch.Tensor, matrix: Matrix, codebook: str, y: torch.Tensor, *, add: bool = False) -> None:
    """The route for many rows. The result is written to y, or added to it."""
    trellis, suh, svh, bias, out_features = matrix
    k, n = suh.shape[0], svh.shape[0]
    kernel = dense_kernel(Format(rate_of(trellis), codebook, x.dtype == torch.bfloat16), card(x.device))
    slabs = -(-2 * k * n // _SCRATCH_BYTES)
    width = -(-n // (slabs * BLOCK)) * BLOCK
    scratch = x.new_empty(k * width)
    for start in range(0, out_features, width):
        decoded = min(width, n - start)
        kernel.launch(x.device, (decoded // BLOCK, k // BLOCK), trellis, suh, svh, scratch, n, start)
        out = y[:, start : start + width]
        weight = scratch[: k * decoded].view(k, decoded)[: x.shape[1], : out.shape[1]]
        if add:
            (out if bias is None else out.add_(bias[start : start + out.shape[1]])).addmm_(x, weight)
        elif bias is None:
            torch.mm(x, weight, out=out)
        else:
            torch.addmm(bias[start : start + out.shape[1]].to(x.dtype), x, weight, out=out)
