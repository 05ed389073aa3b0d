"""A mixture of experts on a GPU. Which experts run is known only there: every grid follows from the shapes alone."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch

from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime.device import Card, card
from tailbite.runtime.launch import Kernel, wiped_if_interrupted
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.experts.arguments import dense, pairs_arguments
from tailbite.trellis.experts.dealt import launch as dealt
from tailbite.trellis.experts.grouped import launch as grouped
from tailbite.trellis.experts.plain import Experts, Shared, Stack
from tailbite.trellis.format.packing import rate_of
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.cuda import Matrix, Routes, fused
from tailbite.trellis.linear.plan import GEMV_ROWS, GROUP_ROWS, Format, Input, Plan, fused_plan, group_rows

MAX_EXPERTS = 1024  # one thread each when pairs are sorted
MAX_TOP_K = 32  # one lane each when they are chosen
MAX_GROUPS = 32  # of a sigmoid router; one lane each when they are ranked
_SCRATCH_BYTES = 512 << 20  # besides the groups' empty rows; more rows than fit are taken in turns
_LARGE_UNITS = 1024  # of 128 x 128 weights; a smaller matrix is too short a job for groups that have a processor each
_MOST_PAIRS = 1 << 15  # keeps the groups within a grid's second axis


class Kernels(NamedTuple):
    group: Kernel
    combine: Kernel


@functools.cache
def kernels(dtype: torch.dtype, card: Card) -> Kernels:
    program = Program.of("trellis/experts/experts.cu", BF16=dtype == torch.bfloat16, MAX_EXPERTS=MAX_EXPERTS)
    overlap = card.overlaps
    return Kernels(
        Kernel(program, "group", MAX_EXPERTS, 4 * (MAX_EXPERTS + MAX_EXPERTS // 32), overlap),
        Kernel(program, "combine", 128, 0, overlap),
    )


class Product(NamedTuple):
    """The shape and format of one launch of `fused`."""

    k: int
    widths: tuple[int, ...]
    form: Format

    @property
    def units(self) -> int:
        return self.k * sum(self.widths) // BLOCK**2


class Schedule(NamedTuple):
    group_rows: int  # 1: each pair is a group of its own, and nothing is sorted
    groups: int  # the most that any choice of experts needs
    plans: tuple[Plan, ...]


def _group_rows(pairs: int, top_k: int, count: int, card: Card) -> int:
    """A group reads its expert's weights once, but pays for its empty rows too."""
    if pairs == top_k or 2 * pairs <= count:
        return 1
    return group_rows(min(-(-2 * pairs // count), GROUP_ROWS), card)


def _blocks(rows: int, groups: int, top_k: int, units: int, card: Card) -> int:
    """For each group. One row's groups are all busy and start at once; others are cut finer, so as to end together."""
    if rows == 1 and groups == top_k:
        twice = units >= _LARGE_UNITS and card.is_hopper  # Mixtral's take 83 us in place of 132
        return max(1, (1 + twice) * card.processors // groups)
    # The blocks that a processor holds, and the least work that repays starting one.
    places, least = (2, 32) if rows <= GEMV_ROWS else (1, 96)
    return max(1, places * card.processors // groups, min(units // least, 8 * card.processors // groups))


@functools.lru_cache(1024)
def schedule(pairs: int, top_k: int, count: int, products: tuple[Product, ...], card: Card) -> Schedule:
    rows = _group_rows(pairs, top_k, count, card)
    while True:
        busy = min(count, pairs)
        groups = pairs if rows == 1 else busy + (pairs - busy) // rows
        shares = (replace(card, processors=_blocks(rows, groups, top_k, product.units, card)) for product in products)
        plans = tuple(fused_plan(rows, 1, *product, share) for product, share in zip(products, shares, strict=True))
        planned = max(plan.tiling.rows for plan in plans)
        if planned == rows:
            return Schedule(rows, groups, plans)
        rows = planned  # very long rows have no kernel for small groups


def _routes(
    ids: torch.Tensor, experts: Experts, plan: Schedule, kernel: Kernel, trusted: bool
) -> tuple[torch.Tensor, Routes]:
    """Each pair's expert in the stacks, or -1, and the groups."""
    top_k, ids = ids.shape[1], ids.contiguous()
    if trusted and experts.numbers is None and plan.group_rows == 1:
        return ids, Routes(ids.view(-1), None, top_k)
    chosen, groups, places = ids.new_empty(ids.numel(), dtype=torch.int32), None, None
    if plan.group_rows > 1:
        groups, places = chosen.new_empty(plan.groups), chosen.new_empty(plan.groups, plan.group_rows)
    kernel.launch(ids.device, (1,), pairs_arguments(ids, experts), chosen, groups, places, plan.groups, plan.group_rows)
    return chosen, Routes(chosen if groups is None else groups, places, top_k)


def _product(stacks: tuple[Stack, ...], x: torch.Tensor, kind: Input, extra: int) -> Product:
    form = Format(rate_of(stacks[0].trellis), stacks[0].codebook, x.dtype == torch.bfloat16, kind, True, extra)
    return Product(stacks[0].suh.shape[1], tuple(stack.svh.shape[1] for stack in stacks), form)


def _combine(
    outputs: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor, addends: list[torch.Tensor | None],
    y: torch.Tensor, letters: torch.Tensor | None = None,
) -> None:  # fmt: skip
    """Fills y, and wipes each row's `letters`."""
    (rows, hidden), count = y.shape, 0 if letters is None else letters.shape[1]
    # The blocks gather on the first processors that fall idle, so more of them share the wiping among more processors.
    grid = rows, max(-(-hidden // 512), count // 256)
    fields = outputs, chosen, weights, *addends, y, hidden, weights.shape[1], letters, count
    kernels(y.dtype, card(y.device)).combine.launch(y.device, grid, *fields)


def mix(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: Experts,
    norm: Norm | None,
    residual: torch.Tensor | None,
    trusted: bool,
    shared: Shared | None = None,
) -> torch.Tensor:
    """As `experts_plain.mix`. `trusted` ids come from `route`, so they need no check."""
    (rows, hidden), top_k, stacks, extra = x.shape, ids.shape[1], experts.stacks, experts.extra
    x, weights, y = dense(x), weights.float().contiguous(), x.new_empty(rows, hidden)
    addends = [None if tensor is None else dense(tensor) for tensor in (*(shared or (None, None)), residual)]
    if grouped.serves(ids, experts):
        return grouped.mix(x, ids.contiguous(), weights, experts, norm, addends, y)
    if kernel := dealt.plan(x, ids.numel(), experts, norm, card(x.device)):
        with wiped_if_interrupted(letters := dealt.letters(x, ids, experts)):
            outputs, chosen = dealt.run(kernel, x, ids.contiguous(), experts, norm, letters)
            _combine(outputs, chosen, weights, addends, y, letters)
        return y
    alike = len({(stack.codebook, stack.trellis.shape) for stack in stacks[:-1]}) == 1
    firsts, last = [slice(0, len(stacks) - 1)] if alike else [slice(0, 1), slice(1, 2)], slice(len(stacks) - 1, None)
    count = min(experts.up.trellis.shape[0], experts.known)
    activation = experts.activation if isinstance(experts.activation, Activation) else None
    products = [_product(stacks[some], x, "norm" if norm else "bare", count if extra else 0) for some in firsts]
    products.append(_product(stacks[last], x, activation or "bare", count if extra else 0))
    # A pair has rotated inputs, fp32 sums and outputs for either product.
    most = max(1, min(_MOST_PAIRS, _SCRATCH_BYTES // (6 * hidden + 12 * experts.inner)) // top_k)
    step = -(-rows // -(-rows // most)) if rows else 1
    for start in range(0, rows, step):
        part = slice(start, start + step)
        inputs = x[part]
        plan = schedule(len(inputs) * top_k, top_k, count + bool(extra), tuple(products), card(x.device))
        chosen, routes = _routes(ids[part], experts, plan, kernels(x.dtype, card(x.device)).group, trusted)
        halves = [
            fused(
                inputs,
                _matrices(stacks[some], experts.inner),
                stacks[some.start].codebook,
                norm=norm,
                routes=routes,
                plan=each,
                extra=_matrices(extra[some], experts.inner),
            )
            for some, each in zip(firsts, plan.plans, strict=False)
        ]
        middle = halves[0] if alike else torch.cat(halves, 1)
        if activation is None:
            middle = experts.activation(*middle.chunk(len(stacks) - 1, 1)).to(x.dtype).contiguous()
        outputs = fused(
            middle,
            _matrices(stacks[last], hidden),
            experts.down.codebook,
            gate=activation,
            routes=routes._replace(fan=1),
            plan=plan.plans[-1],
            extra=_matrices(extra[last], hidden),
        )
        added = [None if tensor is None else tensor[part] for tensor in addends]
        _combine(outputs, chosen, weights[part], added, y[part])
        del halves, middle, outputs  # their memory serves the next turn
    return y


def _matrices(stacks: tuple[Stack, ...], width: int) -> list[Matrix]:
    return [Matrix(stack.trellis, stack.suh, stack.svh, stack.bias, width) for stack in stacks]
