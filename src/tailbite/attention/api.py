"""`attend`: checks its arguments and picks the implementation from their device."""

from dataclasses import replace
from itertools import product
from typing import Any, Literal, overload

import torch
from torch import Tensor

from tailbite.attention import ops
from tailbite.attention.checks import KV, describe, inputs_of
from tailbite.attention.decode import launch as decode
from tailbite.attention.problem import Problem
from tailbite.attention.views import PagedKV
from tailbite.cache.formats import MAX_HEAD_SIZE
from tailbite.cache.transfer import Rotary
from tailbite.errors import InputError
from tailbite.runtime.checks import FLOATS, check_not_expanded, checks_gpu_indices
from tailbite.runtime.device import card
from tailbite.runtime.replay import is_eager, replayed


@overload
def attend(q: Tensor, kv: KV, *, return_lse: Literal[False] = False, **options: Any) -> Tensor: ...
@overload
def attend(q: Tensor, kv: KV, *, return_lse: Literal[True], **options: Any) -> tuple[Tensor, Tensor]: ...
@overload
def attend(q: Tensor, kv: KV, *, return_lse: bool, **options: Any) -> Tensor | tuple[Tensor, Tensor]: ...
def attend(
    q: Tensor, kv: KV, *, out: Tensor | None = None, lse: Tensor | None = None, return_lse: bool = False, **options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of q [tokens, heads, size] over kv; returns [tokens, heads, value size].

    kv: (keys, values), each [tokens, kv heads, size], for one request; or a RaggedKV or a PagedKV for a batch.
    query_starts: [requests + 1]; request r owns these rows of q, and rows that none owns are not written.
        By default the rows divide evenly. A request's queries are its last positions.
    most_queries: a promise that no request has more. With up to 16, a GPU can give a ragged batch to its decode kernel.
    causal: a query sees no later key; true by default.
    ahead: [tokens]; each query also sees so many of the tokens that follow it in its request, as within an image.
    window: a query sees its own token and the window - 1 before it (and later ones, unless causal).
    scale: multiplies q . k, with q_scale and k_scale; by default 1 / sqrt(size). v_scale multiplies the output.
    value_queries: [tokens, heads, value size]; their product with a value joins q . k, and their size joins that of q
        in the default scale. So the values are also a part of the keys, as in latent attention, and are stored once.
    soft_cap: scores become soft_cap * tanh(score / soft_cap).
    sinks: [heads] scores that join the softmax with no value.
    mask: bool [queries, keys] or a Mask; hides keys in addition to `causal` and `window`.
    alibi: [heads] slopes; adds slope * (key position - query position) before the soft cap.
    alibi_from_row: the query's row in its request takes the place of its position there, as in FlashInfer.
    rope: a Rope, which rotates queries and keys on the fly.
    split: lets a GPU divide a request's keys among processors, as it does by default. Without, a request's bits do
        not depend on the other requests.
    out, lse: buffers to fill. The LSE is a natural logarithm, fp32 [tokens, heads].

    A query that sees no key gives 0, with an LSE of -inf.
    """
    if not is_eager(q) or checks_gpu_indices():
        return _attend(q, kv, out, lse, return_lse, options)
    inputs = (q, *inputs_of(kv, options), return_lse, out, lse)
    key: tuple[object, ...] = (_attend, type(kv), *options)
    return replayed(key, inputs, lambda: _attend(q, kv, out, lse, return_lse, options))


def _attend(
    q: Tensor, kv: KV, out: Tensor | None, lse: Tensor | None, return_lse: bool, options: dict[str, Any]
) -> Tensor | tuple[Tensor, Tensor]:
    problem = describe(q, kv, **options)
    out, shape = _output(problem, out), q.shape
    if lse is None:
        lse = q.new_empty(shape[:2], dtype=torch.float32) if return_lse else None
    elif lse.shape != shape[:2] or lse.dtype != torch.float32 or lse.device != q.device:
        raise InputError(f"lse must be fp32 {list(shape[:2])} on {q.device}")
    else:
        check_not_expanded("lse", lse)
    ops.run(problem, out, lse)
    return (out, lse) if return_lse and lse is not None else out


def append_and_attend(
    q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, kv: PagedKV, *, requests: Tensor | None = None,
    exact_slots: Tensor | None = None, rotary: Rotary | None = None, out: Tensor | None = None, **options: Any,
) -> Tensor:  # fmt: skip
    """`kv.pages.write` of the queries' own keys and values, and then `attend`: in a decode step, one pass does both.

    The rows must be each request's last positions, which `kv.lengths` already counts. `exact_slots` says where they go
    among kv's exact tokens, and `requests` which row of the centring each takes: that of its request's seat. With a
    `rotary`, q must be its queries, and holds nothing of use afterwards.
    """
    if not isinstance(kv, PagedKV):
        raise InputError(f"kv must be a PagedKV, not {type(kv).__name__}")
    if (kv.exact is None) != (exact_slots is None):
        raise InputError("exact_slots must be given if kv has exact tokens, and only then")
    if q.shape[:1] != keys.shape[:1] or (rotary is not None and rotary.queries is not q):
        raise InputError("keys must have a row for each row of q, and rotary.queries must be q itself")
    copy = None if kv.exact is None or exact_slots is None else (kv.exact.pages, exact_slots)
    transfer = kv.pages.transfer(keys, values, slots, centring=kv.centring, requests=requests, copy=copy, rotary=rotary)
    problem = describe(q, kv, **options)
    out = _output(problem, out)
    ops.append_and_run(transfer, problem, out)
    return out


def _output(problem: Problem, out: Tensor | None) -> Tensor:
    q = problem.q
    shape = (q.shape[0], q.shape[1], problem.pages.values.size)
    if out is None:
        return q.new_empty(shape)
    if out.shape != shape or out.dtype not in FLOATS or out.device != q.device or out.stride(2) != 1:
        raise InputError(f"out must be fp16, bf16 or fp32 {list(shape)} on {q.device}, with a dense last axis")
    check_not_expanded("out", out)
    return out


def precompile(q: Tensor, kv: KV, *, return_lse: bool = False, **options: Any) -> None:
    """Compiles the prefill and decode kernels that `attend` needs for calls like this one.

    Only types, head counts and sizes, the page size and which options are given matter: no length, and no content.
    """
    problem = describe(q, kv, **options)
    if q.is_cuda:
        facts = card(q.device)  # which says so if Triton is missing
        from tailbite.attention.portable import launch as gpu

        out = q.new_empty(*q.shape[:2], problem.pages.values.size)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
        gpu.load(problem, out, lse, facts)
        batches = [1] if problem.exact is None else [1, 2 * facts.processors + 1]  # a large one has smaller blocks
        for requests, queries in product(batches, (1, 2)):
            few = replace(problem, q=q.new_empty(requests * queries, *q.shape[1:]), requests=requests)
            for kernel in decode.kernels(few, facts) if decode.serves(few, out, lse) else ():
                kernel.load(q.device)


def merge_states(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Joins attention over separate sets of keys into attention over all of them.

    outs: [tokens, states, heads, size] and lses: fp32 [tokens, states, heads], natural logarithms, as `attend` returns
    them. Gives (out, lse) without the axis of states. A state whose LSE is -inf is ignored, whatever it holds.
    """
    if outs.ndim != 4 or outs.dtype not in FLOATS or not 0 < outs.shape[3] <= MAX_HEAD_SIZE:
        raise InputError(
            f"outs must be floats [tokens, states, heads, size <= {MAX_HEAD_SIZE}], not {outs.dtype} {list(outs.shape)}"
        )
    if lses.shape != outs.shape[:3] or lses.dtype != torch.float32 or lses.device != outs.device:
        raise InputError(f"lses must be fp32 {list(outs.shape[:3])} on {outs.device}")
    return ops.merge_states(outs, lses)
