"""Chooses the experts of many rows."""

import functools

import torch

from tailbite.runtime.device import Card, card
from tailbite.runtime.launch import Argument, Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.experts.plain import RULES, Choice, Router

_ROWS, _EXPERTS, _WARPS, _CHOOSERS = 32, 64, 8, 4  # as in route.cu


@functools.cache
def kernels(dtype: torch.dtype, wide: bool, count: int, rule: str, hashed: bool, card: Card) -> tuple[Kernel, Kernel]:
    each = -(-count // 32)
    constants = {"BF16": dtype == torch.bfloat16, "WIDE": wide, "RULE": RULES.index(rule), "HASHED": hashed}
    program = Program.of("trellis/experts/grouped/route.cu", **constants, EACH=each)
    return (
        Kernel(program, "make_scores", 32 * _WARPS, 4 * _WARPS * _ROWS * (_EXPERTS + 4), card.is_hopper),
        Kernel(program, "choose_rows", 32 * _CHOOSERS, 4 * _CHOOSERS * (64 * each + 4), card.is_hopper),
    )


def route(x: torch.Tensor, router: Router, arguments: tuple[Argument, ...]) -> Choice:
    """`arguments` are the struct of router.cuh. x and its tensors are contiguous, in rows of whole runs of 16 bytes."""
    rows, (weight, top_k, _, rule, gate, lists_shared) = len(x), router
    count, wide = len(weight), weight.dtype == torch.float32
    ids, weights = (x.new_empty(rows, top_k + lists_shared, dtype=dtype) for dtype in (torch.int32, torch.float32))
    gates = None if gate is None or lists_shared else weights.new_empty(rows)
    fields = arguments, x, weights.new_empty(rows, count + 1), ids, weights, gates, rows
    make_scores, choose_rows = kernels(x.dtype, wide, count, rule.kind, rule.table is not None, card(x.device))
    make_scores.launch(x.device, (-(-rows // _ROWS), -(-(count + (gate is not None)) // _EXPERTS)), *fields)
    choose_rows.launch(x.device, (-(-rows // _CHOOSERS),), *fields)
    return ids, weights, gates
