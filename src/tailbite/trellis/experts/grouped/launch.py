"""Runs a mixture's experts on many rows. layout.cuh says what the launches pass to each other."""

from itertools import accumulate
from typing import NamedTuple, cast

import torch

from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime.device import Card, card
from tailbite.runtime.launch import Address
from tailbite.trellis.experts.grouped import plan
from tailbite.trellis.experts.plain import Experts, Stack
from tailbite.trellis.format.packing import rate_of
from tailbite.trellis.format.rotation import BLOCK

_SCRATCH_BYTES = 480 << 20  # more rows than fit are taken in turns
_MOST_PAIRS = 1 << 16  # each block of sort.cu counts them all
_LEAST_PAIRS = 16  # for each expert, on average


def serves(ids: torch.Tensor, experts: Experts) -> bool:
    """Whether this route takes the call, and is the quicker one."""
    if ids.numel() < _LEAST_PAIRS * experts.known or experts.extra or not isinstance(experts.activation, Activation):
        return False
    return max(experts.up.suh.shape[1], experts.up.svh.shape[1]) <= plan.MOST_WIDTH


class _Scratch(NamedTuple):
    """Parts of one allocation. The down product uses the same `inputs` and `sums` as those before it."""

    inputs: Address
    sums: Address
    first_scales: Address
    down_scales: Address
    place_of: Address
    row_at: Address
    expert_at: Address
    groups: Address
    counters: Address


def _widths(experts: Experts) -> tuple[int, int]:
    """Of a place's inputs and sums, in the product that has more."""
    firsts, hidden, inner = len(experts.stacks) - 1, experts.up.suh.shape[1], experts.up.svh.shape[1]
    return max(firsts * hidden, inner), max(firsts * inner, hidden)


def _places(pairs: int, count: int) -> int:
    return (pairs + 7 * min(pairs, count)) // 8 * 8


def scratch_offsets(experts: Experts, pairs: int) -> list[int]:
    """Where each part of a `_Scratch` starts, and last where they end."""
    (inputs, sums), places = _widths(experts), _places(pairs, len(experts.up.suh))
    sizes = 2 * inputs * places, 2 * sums * places, 8 * places, 4 * places, 4 * pairs, 4 * places, places, 2 * places, 16
    return list(accumulate((-(-size // 128) * 128 for size in sizes), initial=0))


def most_rows(experts: Experts, top_k: int) -> int:
    """Of one turn. Each expert may leave seven places empty."""
    places = _SCRATCH_BYTES // (2 * sum(_widths(experts)) + 24)
    return max(1, min(_MOST_PAIRS, max(places - 7 * len(experts.up.suh), places // 8)) // top_k)


def _multiply(
    stacks: tuple[Stack, ...], scratch: _Scratch, places: int, counter: int, tiling: plan.Tiling, here: Card
) -> None:
    """Matrices that are coded alike share a launch. Each launch takes a counter, from `counter` on."""
    k, n = stacks[0].suh.shape[1], stacks[0].svh.shape[1]
    each = len(stacks) if len({(stack.codebook, stack.trellis.shape) for stack in stacks}) == 1 else 1
    groups = min(places // 8, places // tiling.most_rows + len(stacks[0].suh))
    blocks = tiling.blocks * here.processors if here.is_hopper else groups * each * -(-n // (64 * tiling.strips))
    for i in range(0, len(stacks), each):
        trellis = stacks[i].trellis
        plan.product_kernel(tiling, rate_of(trellis), stacks[i].codebook, here).launch(
            trellis.device,
            (blocks,),
            *(trellis, stacks[-1].trellis, scratch.inputs + 2 * i * k * places, scratch.sums + 2 * i * n * places),
            *(scratch.groups, scratch.counters, scratch.counters + 4 * (counter + i)),
            *(each, k // 64, n // 64, places),
        )


def _turn(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: Experts, norm: Norm | None,
    addends: list[torch.Tensor | None], y: torch.Tensor,
) -> None:  # fmt: skip
    (rows, hidden), top_k, pairs, device = x.shape, ids.shape[1], ids.numel(), x.device
    firsts, down, activation = experts.stacks[:-1], experts.down, cast(Activation, experts.activation)
    (count, k), here, bf16 = experts.up.suh.shape, card(device), x.dtype == torch.bfloat16
    places, tiling = _places(pairs, count), plan.tiling(pairs, experts.known, here)
    *starts, size = scratch_offsets(experts, pairs)
    memory = x.new_empty(size, dtype=torch.uint8)
    scratch = _Scratch._make(Address(memory.data_ptr() + start) for start in starts)

    plan.sort_kernel(tiling, here).launch(
        device,
        (-(-pairs // plan.SORTED_PAIRS),),
        *(ids, experts.numbers, scratch.place_of, scratch.row_at, scratch.expert_at, scratch.groups, scratch.counters),
        *(int(ids.dtype == torch.int64), pairs, top_k, experts.known, places),
    )
    weight, epsilon, offset = norm or (None, 0.0, 0.0)
    kernel, share = plan.inputs_pass("spread", hidden, activation, bf16, norm is not None, False, here)
    kernel.launch(
        device,
        (places // share,),
        (scratch.expert_at, scratch.inputs, scratch.first_scales, places),
        *(scratch.row_at, x, weight, [stack.suh for stack in firsts], float(epsilon), float(offset)),
    )
    _multiply(firsts, scratch, places, 1, tiling, here)
    biased = any(stack.bias is not None for stack in firsts)
    kernel, share = plan.inputs_pass("activate", experts.inner, activation, False, False, biased, here)
    kernel.launch(
        device,
        (places // share,),
        (scratch.expert_at, scratch.inputs, scratch.down_scales, places),
        *(scratch.sums, scratch.first_scales, [stack.svh for stack in firsts], [stack.bias for stack in firsts]),
        down.suh,
    )
    _multiply((down,), scratch, places, 3, tiling, here)
    kernel, share = plan.collect_pass(hidden, top_k, bf16, down.bias is not None, here)
    kernel.launch(
        device,
        (rows, -(-k // BLOCK // share)),
        *(scratch.sums, scratch.down_scales, down.svh, down.bias, scratch.place_of, scratch.expert_at, weights),
        *(*addends, y, places, top_k),
    )


def mix(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: Experts, norm: Norm | None,
    addends: list[torch.Tensor | None], y: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    """Fills y. The addends are a shared expert's outputs, their gates and the residual. All is contiguous."""
    rows, most = len(ids), most_rows(experts, ids.shape[1])
    if rows <= most:
        _turn(x, ids, weights, experts, norm, addends, y)
        return y
    step = -(-rows // -(-rows // most))
    for part in (slice(start, start + step) for start in range(0, rows, step)):
        added = [None if tensor is None else tensor[part] for tensor in addends]
        _turn(x[part], ids[part], weights[part], experts, norm, added, y[part])
    return y
