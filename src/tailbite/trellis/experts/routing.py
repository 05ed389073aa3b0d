"""Chooses each row's experts on a GPU: by route.cu for few rows, and by grouped/route.cu for many."""

import functools
from typing import NamedTuple

import torch

from tailbite.rowwise.kernels import is_aligned
from tailbite.rowwise.reference import Norm
from tailbite.runtime.device import Card, card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.experts import plain
from tailbite.trellis.experts.arguments import dense, router_arguments
from tailbite.trellis.experts.plain import RULES, Choice, Router

_FEW_ROWS = 128  # route.cu reads the router once a row, so beyond this a product is quicker
_BLOCK_EXPERTS = 4  # whose logits a block of route.cu makes
_ROWS, _EXPERTS, _WARPS, _CHOOSERS = 32, 64, 8, 4  # of a block of grouped/route.cu


class Kernels(NamedTuple):
    route: Kernel
    make_scores: Kernel
    choose_rows: Kernel


@functools.cache
def kernels(dtype: torch.dtype, wide: bool, count: int, rule: str, hashed: bool, card: Card) -> Kernels:
    """For inputs of `dtype`, and a router of that type too unless it is `wide`, in fp32."""
    each = -(-count // 32)
    size = 4 * (64 * each + _BLOCK_EXPERTS) + 16 * (_BLOCK_EXPERTS + 1)
    form = {"BF16": dtype == torch.bfloat16, "WIDE": wide, "RULE": RULES.index(rule), "HASHED": hashed, "EACH": each}
    few = Program.of("trellis/experts/route.cu", **form, SHARED_BYTES=size)
    sizes = {"ROWS": _ROWS, "EXPERTS": _EXPERTS, "WARPS": _WARPS, "CHOOSERS": _CHOOSERS}
    many = Program.of("trellis/experts/grouped/route.cu", **form, **sizes)
    return Kernels(
        Kernel(few, "route", 128, size, card.overlaps),
        Kernel(many, "make_scores", 32 * _WARPS, 4 * _WARPS * _ROWS * (_EXPERTS + 4), card.overlaps),
        Kernel(many, "choose_rows", 32 * _CHOOSERS, 4 * _CHOOSERS * (64 * each + 4), card.overlaps),
    )


def _serves(x: torch.Tensor, router: Router, norm: Norm | None) -> bool:
    weight, gate = router.weight, router.shared_gate
    if weight.dtype not in (x.dtype, torch.float32) or (gate is not None and gate.dtype != weight.dtype):
        return False
    if len(x) <= _FEW_ROWS:
        return len(x) > 0
    return all(tensor is None or is_aligned(tensor) for tensor in (x, weight, gate, norm.weight if norm else None))


def route(x: torch.Tensor, router: Router, norm: Norm | None, tokens: torch.Tensor | None = None) -> Choice:
    """As `plain.route`. `tokens` are int32 and contiguous."""
    if not _serves(x, router, norm):
        return plain.route(x, router, norm, tokens)
    rows, device, (weight, top_k, _, rule, gate, lists_shared) = len(x), x.device, router
    count, chooser = weight.shape[0], router_arguments(router, norm, tokens)
    logits = count + (gate is not None)
    ids, weights = (x.new_empty(rows, top_k + lists_shared, dtype=dtype) for dtype in (torch.int32, torch.float32))
    gates = None if gate is None or lists_shared else weights.new_empty(rows)
    chosen = kernels(x.dtype, weight.dtype == torch.float32, count, rule.kind, rule.table is not None, card(device))
    if rows <= _FEW_ROWS:
        blocks = -(-logits // _BLOCK_EXPERTS)
        mail = x.new_empty(rows * blocks * _BLOCK_EXPERTS, dtype=torch.int64)
        chosen.route.launch(device, (blocks, rows), chooser, dense(x), ids, weights, gates, mail)
    else:
        fields = chooser, x, weights.new_empty(rows, count + 1), ids, weights, gates, rows
        chosen.make_scores.launch(device, (-(-rows // _ROWS), -(-logits // _EXPERTS)), *fields)
        chosen.choose_rows.launch(device, (-(-rows // _CHOOSERS),), *fields)
    return ids, weights, gates
