"""Sends a checked call to the CPU path or the kernels, and is the torch.library operator that compiled graphs see."""

import torch
from torch import Tensor

from tailbite.attention.checks import check_contents
from tailbite.attention.cpu import blocks as cpu
from tailbite.attention.decode import launch as decode
from tailbite.attention.options import Mask, Rope
from tailbite.attention.problem import Problem
from tailbite.attention.views import ExactTokens
from tailbite.cache import ops as cache_ops
from tailbite.cache.formats import Centring, Store
from tailbite.cache.pages import Pages
from tailbite.cache.transfer import Transfer
from tailbite.runtime.checks import checks_indices
from tailbite.runtime.device import card


def run(problem: Problem, out: Tensor, lse: Tensor | None) -> None:
    if torch.compiler.is_compiling():
        _attend(problem.q, *_flatten(problem), out, lse)
    else:
        _run(problem, out, lse)  # the dispatcher would double the host's time


def append_and_run(transfer: Transfer, problem: Problem, out: Tensor) -> None:
    device = problem.pages.device
    if out.is_cuda and not torch.compiler.is_compiling() and decode.suits(problem, out, None, card(device), transfer):
        if checks_indices(device):
            cache_ops.check_slots(transfer)
            check_contents(problem)
        decode.run(problem, out, None, card(device), transfer)
    else:
        cache_ops.write(transfer)
        run(problem, out, None)


def _run(problem: Problem, out: Tensor, lse: Tensor | None) -> None:
    device = problem.pages.device
    if checks_indices(device):
        check_contents(problem)
    if out.is_cpu:
        cpu.run(problem, out, lse)
    elif decode.suits(problem, out, lse, card(device)):
        decode.run(problem, out, lse, card(device))
    else:
        from tailbite.attention.portable import launch as gpu  # Triton is missing where there is no GPU

        gpu.run(problem, out, lse, card(device))


def _flatten(p: Problem) -> tuple[list[Tensor | None], list[int], list[float]]:
    """An operator takes only tensors and numbers. What is absent is None or 0."""
    keys, values, exact, centring, mask, rope = p.pages.keys, p.pages.values, p.exact, p.centring, p.mask, p.rope
    v_factor, v_scale = (1.0, p.v_scale) if isinstance(p.v_scale, Tensor) else (p.v_scale, None)
    tensors = [
        keys.data,
        keys.scales,
        values.data,
        values.scales,
        p.table,
        p.starts,
        p.lengths,
        p.seats,
        p.query_starts,
        p.ahead,
        p.value_queries,
    ]
    tensors += [None, None] if exact is None else [exact.pages.keys.data, exact.pages.values.data]
    tensors += [None] * 3 if centring is None else centring.tensors
    tensors += [None, None] if mask is None else [mask.data, mask.starts]
    tensors += [p.sinks, p.alibi, v_scale, *p.score_scales]
    counts = [keys.size, values.size, p.requests, int(p.causal), p.window or 0, int(p.split), int(p.alibi_from_row)]
    counts += [0, 0] if exact is None else [exact.first, exact.latest]
    counts.append(p.most_queries or 0)
    return (
        tensors,
        counts,
        [p.scale, v_factor, p.soft_cap or 0.0, *([0.0, 0.0] if rope is None else [rope.theta, rope.scale])],
    )


@torch.library.custom_op(
    "tailbite::attend",
    mutates_args=("out", "lse"),
    schema="(Tensor q, Tensor?[] tensors, SymInt[] counts, float[] factors, Tensor(a!) out, Tensor(b!)? lse) -> ()",
)
def _attend(q: Tensor, tensors: list, counts: list[int], factors: list[float], out: Tensor, lse: Tensor | None) -> None:
    keys, key_scales, values, value_scales, table, starts, lengths, seats, query_starts, *tensors = tensors
    ahead, value_queries, *tensors = tensors
    exact_keys, exact_values, key_mean, key_spread, value_mean, mask, mask_starts, *tensors = tensors
    sinks, alibi, v_scale, *score_scales = tensors
    key_size, value_size, requests, causal, window, split, alibi_from_row, first, latest, most_queries = counts
    scale, v_factor, soft_cap, theta, rope_scale = factors
    problem = Problem(
        q, Pages(Store(keys, key_scales, size=key_size), Store(values, value_scales, size=value_size)),
        requests, table, starts, lengths,
        ExactTokens(Pages(exact_keys, exact_values), first=first, latest=latest) if latest else None,
        None if key_mean is None else Centring(key_mean, key_spread, value_mean),
        seats, query_starts, bool(causal), window or None, scale, tuple(score_scales),
        v_factor if v_scale is None else v_scale, soft_cap or None, sinks,
        None if mask is None else Mask(mask, mask_starts), alibi,
        Rope(theta=theta, scale=rope_scale) if theta else None, bool(split), bool(alibi_from_row), ahead, value_queries,
        most_queries or None,
    )  # fmt: skip
    _run(problem, out, lse)


def _merged(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    tokens, _, heads, size = outs.shape
    return outs.new_empty(tokens, heads, size), lses.new_empty(tokens, heads)


@torch.library.custom_op("tailbite::merge_states", mutates_args=())
def merge_states(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = _merged(outs, lses)
    if outs.is_cuda:
        facts = card(outs.device)  # which says so if Triton is missing
        from tailbite.attention.portable import launch as gpu

        outs = outs if outs.stride(3) == 1 else outs.contiguous()
        gpu.plan_merge(outs, lses.contiguous(), out, lse).run(outs.device, facts)
    else:
        cpu.merge_states(outs, lses, out, lse)
    return out, lse


merge_states.register_fake(_merged)
