"""Turns the arguments of `attend` into a Problem, or into an error that names the one at fault."""

from itertools import pairwise
from numbers import Integral
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tailbite.attention.options import Mask, Rope
from tailbite.attention.problem import Problem
from tailbite.attention.views import PagedKV, RaggedKV, count_seats
from tailbite.cache.pages import Pages
from tailbite.errors import InputError, UnsupportedError
from tailbite.runtime.checks import FLOATS, check_indices, check_tensors
from tailbite.runtime.recording import unrecorded

KV: TypeAlias = tuple[Tensor, Tensor] | RaggedKV | PagedKV
Scale: TypeAlias = float | Tensor | None
MAX_LENGTH = 2**30  # positions are 32-bit in the kernels


def describe(
    q: Tensor,
    kv: KV,
    *,
    query_starts: Tensor | None = None,
    most_queries: int | None = None,
    causal: bool = True,
    ahead: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    value_queries: Tensor | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | Mask | None = None,
    alibi: Tensor | None = None,
    alibi_from_row: bool = False,
    rope: Rope | None = None,
    split: bool = True,
) -> Problem:
    """Takes the options that `attend` explains, and checks all that can be checked without reading a tensor."""
    table = starts = lengths = exact = centring = seats = None
    if isinstance(kv, PagedKV):
        pages, requests = kv.pages, kv.lengths.shape[0]
        table, starts, lengths, exact, centring = kv.table, kv.table_starts, kv.lengths, kv.exact, kv.centring
        seats = None if exact is None and centring is None else kv.seats
    elif isinstance(kv, RaggedKV):
        pages, requests, starts = _unpaged(kv.keys, kv.values), kv.starts.shape[0] - 1, kv.starts
    elif isinstance(kv, tuple | list) and len(kv) == 2:
        pages, requests = _unpaged(*kv), 1
    else:
        raise InputError(f"kv must be (keys, values), a RaggedKV or a PagedKV, not {type(kv).__name__}")
    _check_queries(q, pages)
    tokens, _, size = q.shape
    device = pages.device
    if query_starts is not None:
        check_indices("query_starts", query_starts, (requests + 1,), device)
    elif tokens % requests if requests else tokens:
        raise InputError(f"q has {tokens} rows for {requests} requests; pass query_starts to say how they divide")
    if most_queries is not None and (not isinstance(most_queries, int | Integral) or most_queries < 1):
        raise InputError(f"most_queries must be a whole number from 1, or None, not {most_queries!r}")
    if ahead is not None:
        check_indices("ahead", ahead, (tokens,), device)
    if window is not None and (not isinstance(window, int | Integral) or window < 1):
        raise InputError(f"window counts the query's own token, so it must be a whole number from 1, not {window!r}")
    if soft_cap is not None and not 0 < soft_cap < float("inf"):
        raise InputError(f"soft_cap must be positive and finite, or None, not {soft_cap}")
    if rope is not None and size % 2:
        raise InputError(f"rope needs an even head size, not {size}")
    if value_queries is not None:
        _check_value_queries(value_queries, q, pages.values.size)
        if rope is not None:
            raise UnsupportedError("rope cannot be used with value_queries; turn the keys as they are written")
        size += pages.values.size
    if exact is not None:
        if not causal:
            raise UnsupportedError("exact tokens need causal attention; pass causal=True or a view without them")
        if q.dtype != torch.float32 and any(tensor.dtype != q.dtype for tensor in exact.pages.tensors):
            raise InputError(f"exact tokens must have the dtype of q, {q.dtype}")
        if query_starts is None:  # or only its contents tell the longest request
            _check_exact_room(exact.first + exact.latest, exact.pages.page_size, tokens // max(requests, 1))
    scale = size**-0.5 if scale is None else float(scale)
    score_scales = []
    for factor in (_scale("q_scale", q_scale, device), _scale("k_scale", k_scale, device)):
        if isinstance(factor, Tensor):
            score_scales.append(factor)
        else:
            scale *= factor
    mask = _mask(mask, tokens, pages.count if table is None and starts is None else None, requests, device)
    return Problem(
        q, pages, requests, table, starts, lengths, exact, centring, seats, query_starts, bool(causal),
        None if window is None else min(int(window), MAX_LENGTH), scale, tuple(score_scales),
        _scale("v_scale", v_scale, device), None if soft_cap is None else float(soft_cap),
        _per_head("sinks", sinks, q), mask, _per_head("alibi", alibi, q), rope, split,
        alibi is not None and bool(alibi_from_row), ahead if causal else None, value_queries,
        None if most_queries is None else int(most_queries),
    )  # fmt: skip


def inputs_of(kv: KV, options: dict[str, Any]) -> list[Any]:
    """All the tensors and numbers that `describe` finds in these, in a fixed order."""
    inputs: list[Any]
    if type(kv) is PagedKV:
        keys, values, exact, centring = kv.pages.keys, kv.pages.values, kv.exact, kv.centring
        inputs = [keys.data, keys.scales, keys.size, values.data, values.scales, values.size]
        inputs += kv.table, kv.table_starts, kv.lengths, kv.seats
        inputs += (
            (None,) if exact is None else (exact.pages.keys.data, exact.pages.values.data, exact.first, exact.latest)
        )
        inputs += (None,) if centring is None else (*centring.tensors, *centring.gains)
    elif type(kv) is RaggedKV:
        inputs = [kv.keys, kv.values, kv.starts]
    else:
        inputs = list(kv) if isinstance(kv, tuple | list) else [kv]
    for value in options.values():
        kind = type(value)
        if kind is Mask:
            inputs += Mask, value.data, value.starts
        elif kind is Rope:
            inputs += Rope, value.theta, value.scale
        else:
            inputs.append(value)
    return inputs


def _text(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def _unpaged(keys: Tensor, values: Tensor) -> Pages:
    check_tensors(keys=keys, values=values)
    if keys.ndim != 3 or values.ndim != 3:
        raise InputError(f"keys and values must be [tokens, heads, size], not {_text(keys)} and {_text(values)}")
    return Pages(keys.unsqueeze(1), values.unsqueeze(1))


def _check_queries(q: Tensor, pages: Pages) -> None:
    check_tensors(q=q)
    if q.ndim != 3 or q.shape[2] != pages.keys.size or q.device != pages.device:
        raise InputError(
            f"q must be [tokens, heads, {pages.keys.size}] on {pages.device} like the keys, not {_text(q)}"
        )
    if q.dtype not in FLOATS:
        raise InputError(f"q must be fp16, bf16 or fp32, not {q.dtype}")
    if q.shape[1] % pages.heads or not q.shape[1]:
        raise InputError(f"q has {q.shape[1]} heads, which is not a multiple of the {pages.heads} heads of the keys")
    if q.stride(2) != 1 and q.shape[2] > 1:
        raise InputError("the last axis of q must be dense; call .contiguous() on it")
    for name, store in (("keys", pages.keys), ("values", pages.values)):
        if store.data.dtype in FLOATS and store.data.dtype != q.dtype:
            raise InputError(f"q is {q.dtype} but the {name} are {store.data.dtype}; give both one dtype")


def _check_value_queries(queries: Tensor, q: Tensor, size: int) -> None:
    check_tensors(value_queries=queries)
    shape = (*q.shape[:2], size)
    if (queries.shape, queries.dtype, queries.device) != (shape, q.dtype, q.device) or queries.stride(2) != 1 < size:
        raise InputError(
            f"value_queries must be {q.dtype} {list(shape)} on {q.device} with a dense last axis, not {_text(queries)}"
        )


def _check_exact_room(kept: int, rows: int, queries: int) -> None:
    if kept + queries - 1 > rows:
        raise InputError(f"exact has {rows} rows a request, but {queries} queries need {kept + queries - 1}")


def _per_head(name: str, tensor: Tensor | None, q: Tensor) -> Tensor | None:
    if tensor is None:
        return None
    if tensor.shape != q.shape[1:2] or tensor.dtype not in FLOATS or tensor.device != q.device:
        raise InputError(f"{name} must be floats [{q.shape[1]}] on {q.device}, not {_text(tensor)}")
    return tensor.contiguous()


def _scale(name: str, scale: Scale, device: torch.device) -> float | Tensor:
    if not isinstance(scale, Tensor):
        return 1.0 if scale is None else float(scale)
    if (
        scale.numel() != 1
        or scale.dtype not in (*FLOATS, torch.float64)
        or not (scale.is_cpu or scale.device == device)
    ):
        raise InputError(f"{name} must be a float or a tensor of one float on {device}, not {_text(scale)}")
    return scale if scale.device == device else float(scale)


def _mask(
    mask: Tensor | Mask | None, tokens: int, keys: int | None, requests: int, device: torch.device
) -> Mask | None:
    if mask is None:
        return None
    if isinstance(mask, Tensor):
        if mask.dtype != torch.bool or mask.ndim != 2 or mask.shape[0] != tokens or keys not in (None, mask.shape[1]):
            raise InputError(f"mask must be bool [{tokens}, {keys or 'keys'}] or a Mask, not {_text(mask)}")
        mask = Mask(mask.flatten().contiguous())
    data = mask.data
    if (
        data.dtype not in (torch.bool, torch.uint8)
        or data.ndim != 1
        or data.device != device
        or not data.is_contiguous()
    ):
        raise InputError(f"mask must hold flat, contiguous bool or uint8 on {device}, not {_text(data)}")
    if mask.starts is not None:
        check_indices("mask.starts", mask.starts, (requests + 1,), device)
    elif requests > 1:
        raise InputError(f"a mask for {requests} requests must be a Mask with starts")
    return mask


@unrecorded()
def check_contents(problem: Problem) -> None:
    """Reads the index tensors, so on a GPU it waits for the device."""
    pages, seats = problem.pages, count_seats(problem.exact, problem.centring)
    _check_starts("query_starts", problem.query_starts, problem.q.shape[0])
    if problem.table is None:
        _check_starts("starts", problem.starts, pages.count)
    else:
        _check_starts("table_starts", problem.starts, problem.table.shape[0])
    for request in problem.each_request:
        r, queries = request.number, request.queries
        if queries > (problem.most_queries or queries):
            raise InputError(f"request {r} has {queries} queries, but most_queries is {problem.most_queries}")
        room = min(request.table.shape[0] * pages.page_size, MAX_LENGTH)
        if not 0 <= request.length <= room:
            raise InputError(f"lengths[{r}] is {request.length}, but its table has room for 0 to {room} tokens")
        if seats is not None and not 0 <= request.seat < seats:
            raise InputError(f"seats[{r}] is {request.seat}, but the exact tokens and the centring have {seats} seats")
        seen = problem.keys_seen(request, range(queries))
        if problem.table is not None and queries and seen:
            used = request.table[seen.start // pages.page_size : -(-seen.stop // pages.page_size)].tolist()
            for page in (min(used), max(used)):
                if not 0 <= page < pages.count:
                    raise InputError(f"table lists page {page} for request {r}, but there are {pages.count} pages")
        if problem.exact is not None:
            _check_exact_room(problem.exact.first + problem.exact.latest, problem.exact.pages.page_size, queries)
        if problem.mask is not None:
            data, starts = problem.mask.data, problem.mask.starts
            need = queries * request.length if data.dtype == torch.bool else -(-queries * request.length // 8)
            start, stop = (0, len(data)) if starts is None else starts[r : r + 2].tolist()
            if start < 0 or stop > len(data) or stop - start != need:
                raise InputError(f"mask must have {need} elements for the {queries} x {request.length} of request {r}")


def _check_starts(name: str, starts: Tensor | None, end: int) -> None:
    if starts is not None and any(a > b for a, b in pairwise([0, *starts.tolist(), end])):
        raise InputError(f"{name} must rise from 0 or more to at most {end}, and never fall")
