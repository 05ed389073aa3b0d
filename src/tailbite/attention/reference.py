"""Attention by its definition, in float64 and with the whole matrix of scores: the oracle of tests and benchmarks."""

from typing import Any

import torch
from torch import Tensor

from tailbite.attention.checks import KV, describe
from tailbite.attention.options import Rope
from tailbite.attention.problem import Problem, Request
from tailbite.cache import codes
from tailbite.cache.formats import Store


def apply_rope(x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    """x: [tokens, heads, size]."""
    half = x.shape[2] // 2
    rates = rope.theta ** (-torch.arange(half, dtype=torch.float64, device=x.device) / half) / rope.scale
    angles = positions[:, None, None] * rates
    cos, sin, a, b = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x[..., :half], x[..., half:]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def attend_reference(q: Tensor, kv: KV, **options: Any) -> tuple[Tensor, Tensor]:
    """The output and the LSE of `attend`, with the same options, in float64."""
    problem = describe(q, kv, **options)
    out = q.new_zeros(*q.shape[:2], problem.pages.values.size, dtype=torch.float64)
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float64)
    for request in problem.each_request:
        if request.queries:
            out[request.rows], lse[request.rows] = _one_request(problem, request)
    return out, lse


def _restore(store: Store, slots: Tensor) -> Tensor:
    where = slots // store.data.shape[1], slots % store.data.shape[1]
    if store.scales is None:
        return store.data[where].double()
    return codes.rotate(codes.decode_rotated(store.data[where], store.scales[where]).double())[..., : store.size]


def _one_request(problem: Problem, request: Request) -> tuple[Tensor, Tensor]:
    q, seat, exact = problem.q[request.rows].double(), request.seat, problem.exact
    rows, keys = torch.arange(len(q), device=q.device), torch.arange(request.length, device=q.device)
    positions = request.length - len(q) + rows
    age = positions[:, None] - keys
    visible = keys <= problem.last_seen(request, range(len(q)))[:, None]
    if problem.window is not None:
        visible &= age < problem.window
    if problem.mask is not None:
        visible &= problem.mask_at(request, rows, keys)

    # Each source is the positions that some query reads from it, their keys and values, and who reads which.
    copied = torch.zeros_like(visible) if exact is None else (keys < exact.first) | (age < exact.latest)
    used = keys[(visible & ~copied).any(0)]
    k, v = (_restore(store, problem.slots(request, used)) for store in (problem.pages.keys, problem.pages.values))
    if (centring := problem.centring) is not None:
        k, v = k * centring.key_spread[seat] + centring.key_mean[seat], v + centring.value_mean[seat]
    sources = [(used, k, v, (visible & ~copied).T[used])]
    if exact is not None:
        used = keys[(visible & copied).any(0)]
        k, v = (_restore(store, exact.slots(seat, used)) for store in (exact.pages.keys, exact.pages.values))
        sources.append((used, k, v, (visible & copied).T[used]))
    keys, k, v, readers = (torch.cat(parts) for parts in zip(*sources, strict=True))

    if problem.rope is not None:
        q, k = apply_rope(q, positions, problem.rope), apply_rope(k, keys, problem.rope)
    if problem.value_queries is not None:
        q, k = torch.cat([q, problem.value_queries[request.rows].double()], 2), torch.cat([k, v], 2)
    scores = torch.einsum("ihgd,jhd->ihgj", q.unflatten(1, (k.shape[1], -1)), k).flatten(1, 2) * problem.host_scale()
    if problem.alibi is not None:
        origins = rows if problem.alibi_from_row else positions
        scores = scores + problem.alibi.double()[:, None] * (keys - origins[:, None, None])
    if problem.soft_cap is not None:
        scores = problem.soft_cap * torch.tanh(scores / problem.soft_cap)
    scores = scores.masked_fill(~readers.T[:, None], -torch.inf)
    lse = scores.logsumexp(-1)
    if problem.sinks is not None:
        lse = torch.logaddexp(lse, problem.sinks.double())
    weights = (scores - lse.masked_fill(lse.isneginf(), 0)[..., None]).exp()
    out = torch.einsum("ihgj,jhd->ihgd", weights.unflatten(1, (k.shape[1], q.shape[1] // k.shape[1])), v)
    return out.flatten(1, 2) * float(problem.v_scale), lse
