"""Runs a mixture's experts on many rows. layout.cuh says what the launches pass to each other."""

from typing import cast

import torch

from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime.device import card
from tailbite.runtime.launch import Address, Argument
from tailbite.trellis.experts.arguments import pairs_arguments
from tailbite.trellis.experts.grouped.plan import MOST_WIDTH, Coding, Form, Launch, most_rows, plan
from tailbite.trellis.experts.plain import Experts, Stack
from tailbite.trellis.format.packing import rate_of
from tailbite.trellis.format.rotation import padded

_FEW_PAIRS = 4  # for each expert, on average: up to here the kernels for few rows are quicker


def serves(ids: torch.Tensor, experts: Experts) -> bool:
    """Whether this route takes the call, and is the quicker one."""
    if ids.numel() <= _FEW_PAIRS * experts.known or experts.extra or not isinstance(experts.activation, Activation):
        return False
    return max(experts.up.suh.shape[1], experts.inner) <= MOST_WIDTH


def _turn(
    form: Form, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: Experts, norm: Norm | None,
    addends: list[torch.Tensor | None], y: torch.Tensor,
) -> None:  # fmt: skip
    rows, device, (*firsts, down) = x.shape[0], x.device, experts.stacks
    planned, hidden, inner = plan(form, rows, card(device)), padded(form.hidden), padded(form.inner)
    memory, places = x.new_empty(planned.scratch.end, dtype=torch.uint8), planned.places
    base = memory.data_ptr()
    inputs, sums, first_scales, down_scales, place_of, row_at, expert_at, groups, counters, _ = (
        Address(base + start) for start in planned.scratch
    )
    down_sums = Address(inputs + 2 * inner * places)

    def run(launch: Launch, *arguments: Argument) -> None:
        launch.kernel.launch(device, launch.grid, *arguments)

    def multiply(launch: Launch, stacks: list[Stack], source: int, target: int, counter: int, k: int, n: int) -> None:
        tables, sizes = (groups, counters, Address(counters + 4 * counter)), (len(stacks), k // 64, n // 64, places)
        run(launch, stacks[0].trellis, stacks[-1].trellis, Address(source), Address(target), *tables, *sizes)

    run(planned.sort, pairs_arguments(ids, experts), place_of, row_at, expert_at, groups, counters, places)

    weight, *numbers = (norm.weight, float(norm.epsilon), float(norm.offset)) if norm else (None, 0.0, 0.0)
    factors = [stack.suh for stack in firsts]
    run(planned.spread, expert_at, inputs, first_scales, places, row_at, x, weight, *factors, *numbers)
    for i, launch in enumerate(planned.firsts):
        stacks = firsts if len(planned.firsts) == 1 else firsts[i : i + 1]
        multiply(launch, stacks, inputs + 2 * i * hidden * places, sums + 2 * i * inner * places, 1 + i, hidden, inner)

    factors, biases = [stack.svh for stack in firsts], [stack.bias for stack in firsts]
    run(planned.activate, expert_at, inputs, down_scales, places, sums, first_scales, *factors, *biases, down.suh)
    multiply(planned.down, [down], inputs, down_sums, 3, inner, hidden)

    chosen = place_of, expert_at, weights
    run(planned.collect, down_sums, down_scales, down.svh, down.bias, *chosen, *addends, y, places, form.top_k)


def mix(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: Experts, norm: Norm | None,
    addends: list[torch.Tensor | None], y: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    """Fills y. The addends are a shared expert's outputs, their gates and the residual. All is contiguous."""
    (rows, hidden), activation = x.shape, cast(Activation, experts.activation)
    codings = tuple(Coding(rate_of(stack.trellis), stack.codebook, stack.bias is not None) for stack in experts.stacks)
    sizes = min(experts.up.suh.shape[0], experts.known), experts.known, hidden, experts.inner, ids.shape[1]
    form = Form(*sizes, codings, activation, x.dtype == torch.bfloat16, norm is not None)
    turns = -(-rows // most_rows(form))
    if turns == 1:  # views would cost the host more than a launch
        _turn(form, x, ids, weights, experts, norm, addends, y)
        return y
    for part in (slice(rows * i // turns, rows * (i + 1) // turns) for i in range(turns)):
        added = [None if tensor is None else tensor[part] for tensor in addends]
        _turn(form, x[part], ids[part], weights[part], experts, norm, added, y[part])
    return y
