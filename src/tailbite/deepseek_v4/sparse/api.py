"""Sparse attention: each token attends to its own list of keys in one or two caches. A key is also its value."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from tailbite.deepseek_v4.caches.api import KeyCache
from tailbite.deepseek_v4.caches.codes import KEY_SIZE
from tailbite.deepseek_v4.sparse import cpu as sparse_cpu
from tailbite.deepseek_v4.sparse import gpu as sparse_gpu
from tailbite.deepseek_v4.sparse.keys import Keys
from tailbite.errors import InputError
from tailbite.runtime.checks import FLOATS, check_count, check_not_expanded, check_tensor

__all__ = ["Keys", "sparse_attend"]

MAX_HEADS = 1024


@overload
def sparse_attend(
    q: Tensor, window: Keys, entries: Keys | None = None, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def sparse_attend(
    q: Tensor, window: Keys, entries: Keys | None = None, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def sparse_attend(  # type: ignore[misc]
    q: Tensor,
    window: Keys,
    entries: Keys | None = None,
    *,
    sinks: Tensor | None = None,
    scale: float | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """One softmax of q, bf16 [tokens, heads, 512], over both sets of keys. On a CPU q may be float32 too.

    sinks: [heads] scores that join the softmax with no value.
    scale: multiplies q . k; by default 512^-1/2.
    out: a buffer like q to fill.
    return_lse: also gives the softmax's natural log-sum-exp, sink included, as float32 [tokens, heads].

    A token with no key gives 0.
    """
    sets = [window] if entries is None else [window, entries]
    for keys in sets:
        if not isinstance(keys, Keys):
            raise InputError(f"window and entries must be Keys(cache, indices), not {type(keys).__name__}")
    device = window.cache.device
    dtypes = [torch.bfloat16, torch.float32] if device.type == "cpu" else [torch.bfloat16]
    check_tensor("q", q, dtypes, ("tokens", "heads", KEY_SIZE), device)
    check_count("the number of heads", q.shape[1], 1, MAX_HEADS)
    for name, keys in zip(("window", "entries"), sets, strict=False):
        check_tensor(f"{name}.indices", keys.indices, [torch.int32], (q.shape[0], "keys"), device)
    if sinks is not None:
        check_tensor("sinks", sinks, FLOATS, q.shape[1:2], device)
        sinks = sinks.detach()
    if scale is None:
        scale = KEY_SIZE**-0.5
    elif not isinstance(scale, int | float) or not 0 < scale < math.inf:
        raise InputError(f"scale must be a positive number, not {scale!r}")
    if out is None:
        out = q.new_empty(q.shape)
    else:
        check_tensor("out", out, [q.dtype], q.shape, device)
        check_not_expanded("out", out)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    if torch.compiler.is_compiling():
        tensors = [t for k in sets for t in (k.cache.storage, k.indices, k.lengths, k.block_table, k.requests)]
        _operator(q.detach(), tensors, [k.cache.block_size for k in sets], sinks, float(scale), out, lse)
    else:
        _attend(q.detach(), sets, sinks, float(scale), out, lse)
    return out if lse is None else (out, lse)


def _attend(
    q: Tensor, sets: Sequence[Keys], sinks: Tensor | None, scale: float, out: Tensor, lse: Tensor | None
) -> None:
    if len(q):
        (sparse_gpu.attend if q.is_cuda else sparse_cpu.attend)(q, sets, sinks, scale, out, lse)


@torch.library.custom_op(
    "tailbite::sparse_attend",
    mutates_args=("out", "lse"),
    schema="(Tensor q, Tensor?[] tensors, SymInt[] block_sizes, Tensor? sinks, float scale, Tensor(a!) out, "
    "Tensor(b!)? lse) -> ()",
)
def _operator(
    q: Tensor, tensors: list, block_sizes: list[int], sinks: Tensor | None, scale: float, out: Tensor,
    lse: Tensor | None,
) -> None:  # fmt: skip
    sets = []
    for i, size in enumerate(block_sizes):
        storage, indices, lengths, table, requests = tensors[5 * i : 5 * i + 5]
        sets.append(
            Keys(KeyCache(storage, block_size=size), indices, lengths=lengths, block_table=table, requests=requests)
        )
    _attend(q, sets, sinks, scale, out, lse)
