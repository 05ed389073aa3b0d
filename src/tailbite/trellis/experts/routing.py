"""Chooses the experts of many rows."""

import functools

import torch

from tailbite.rowwise.kernels import is_aligned
from tailbite.rowwise.reference import Norm
from tailbite.runtime.device import Card, card
from tailbite.runtime.launch import Argument, Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.experts.plain import RULES, Choice, Router

_ROWS, _EXPERTS, _WARPS, _BLOCKS, _CHOOSERS = 32, 64, 8, 1, 4


@functools.cache
def kernels(dtype: torch.dtype, wide: bool, count: int, rule: str, hashed: bool, card: Card) -> tuple[Kernel, Kernel]:
    each = -(-count // 32)
    constants = {"BF16": dtype == torch.bfloat16, "WIDE": wide, "RULE": RULES.index(rule), "HASHED": hashed}
    sizes = {"ROWS": _ROWS, "EXPERTS": _EXPERTS, "WARPS": _WARPS, "BLOCKS": _BLOCKS, "CHOOSERS": _CHOOSERS}
    program = Program.of("trellis/experts/grouped/route.cu", **constants, **sizes, EACH=each)
    return (
        Kernel(program, "make_scores", 32 * _WARPS, 4 * _WARPS * _ROWS * (_EXPERTS + 4), card.overlaps),
        Kernel(program, "choose_rows", 32 * _CHOOSERS, 4 * _CHOOSERS * (64 * each + 4), card.overlaps),
    )


def serves(x: torch.Tensor, router: Router, norm: Norm | None) -> bool:
    """The kernel reads 16 bytes at a time."""
    tensors = x, router.weight, router.shared_gate, norm.weight if norm else None
    return all(tensor is None or is_aligned(tensor) for tensor in tensors)


def route(x: torch.Tensor, router: Router, arguments: tuple[Argument, ...]) -> Choice:
    """`arguments` are the struct of router.cuh."""
    rows, (weight, top_k, _, rule, gate, lists_shared) = x.shape[0], router
    count, wide = weight.shape[0], weight.dtype == torch.float32
    ids, weights = (x.new_empty(rows, top_k + lists_shared, dtype=dtype) for dtype in (torch.int32, torch.float32))
    gates = None if gate is None or lists_shared else weights.new_empty(rows)
    fields = arguments, x, weights.new_empty(rows, count + 1), ids, weights, gates, rows
    make_scores, choose_rows = kernels(x.dtype, wide, count, rule.kind, rule.table is not None, card(x.device))
    make_scores.launch(x.device, (-(-rows // _ROWS), -(-(count + (gate is not None)) // _EXPERTS)), *fields)
    choose_rows.launch(x.device, (-(-rows // _CHOOSERS),), *fields)
    return ids, weights, gates
