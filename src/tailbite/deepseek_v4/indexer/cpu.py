"""The indexer in plain torch: the CPU's path and, in float64, the oracle of the kernels."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.deepseek_v4 import reference
from tailbite.deepseek_v4.caches import codes
from tailbite.deepseek_v4.caches.api import IndexerCache
from tailbite.errors import InputError

_ENTRIES = 1024  # decoded at a time
_PRODUCTS = 1 << 18  # of a head and an entry at a time, so that they stay in a CPU's cache
_SCORES = 1 << 23  # held at a time


class Queries(NamedTuple):
    """The checked arguments of `choose_entries`."""

    codes: Tensor
    weights: Tensor
    cache: IndexerCache
    table: Tensor
    visible: Tensor
    starts: Tensor | None

    @property
    def capacity(self) -> int:
        """The most entries that a token can see."""
        return self.table.shape[1] * self.cache.block_size


def quantize(q: Tensor, weights: Tensor, factor: float, q_codes: Tensor, folded: Tensor) -> None:
    for first in range(0, len(q), 64):
        rows = slice(first, first + 64)
        q_codes[rows], scales = codes.quantize(q[rows].float())
        folded[rows] = weights[rows].float() * factor * scales[..., 0]


@torch.autocast("cpu", enabled=False)
def score(queries: Queries, request: int, rows: slice, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """[rows, count]: the scores of a request's first entries, visible or not."""
    q, weights = queries.codes[rows].to(dtype), queries.weights[rows, None].to(dtype)
    scores = q.new_empty(len(q), count)
    for first in range(0, count, _ENTRIES):
        entries = torch.arange(first, min(first + _ENTRIES, count), device=q.device)
        slots = reference.table_slots(queries.cache, queries.table, request, entries)
        values, scales = reference.records(queries.cache, slots)
        keys, factors = values.view(torch.float8_e4m3fn).to(dtype).T, scales.view(torch.float32)[:, 0]
        step = max(1, _PRODUCTS // (q.shape[1] * len(entries)))
        for some_q, some_weights, out in zip(q.split(step), weights.split(step), scores.split(step), strict=True):
            out[:, first : first + _ENTRIES] = (some_weights @ (some_q @ keys).relu_())[:, 0] * factors
    return scores


def select(scores: Tensor, visible: Tensor, chosen: Tensor) -> None:
    """Fills the start of each row of `chosen` with the best of the row's first `visible` scores."""
    seen = torch.arange(scores.shape[1], device=scores.device) < visible[:, None]
    scores = scores.masked_fill(~seen | scores.isnan(), -torch.inf)
    top_k = min(chosen.shape[1], scores.shape[1])
    cut = scores.topk(top_k, sorted=False).values.amin(1, keepdim=True)
    above, tied = scores > cut, (scores == cut) & seen
    taken = above | (tied & (tied.cumsum(1, dtype=torch.int32) <= top_k - above.sum(1, keepdim=True)))
    filled = torch.arange(chosen.shape[1], device=scores.device) < taken.sum(1, keepdim=True)
    chosen[filled] = taken.nonzero()[:, 1].int()


def spans(queries: Queries) -> list[tuple[int, int]]:
    """Each request's first token and the one after its last."""
    tokens = len(queries.codes)
    starts = range(0, tokens + 1, tokens // len(queries.table)) if queries.starts is None else queries.starts.tolist()
    if starts[0] < 0 or starts[-1] > tokens or any(first > stop for first, stop in pairwise(starts)):
        raise InputError(f"query_starts must not fall, and must stay between 0 and the {tokens} tokens")
    return list(pairwise(starts))


def choose(queries: Queries, chosen: Tensor) -> None:
    visible, top_k = queries.visible.clamp(0, queries.capacity), chosen.shape[1]
    first_entries = torch.arange(top_k, dtype=torch.int32, device=chosen.device)
    chosen.fill_(-1)
    for request, (start, stop) in enumerate(spans(queries)):
        step = max(1, _SCORES // max(1, int(visible[start:stop].max()))) if stop > start else 1
        for first in range(start, stop, step):
            rows = slice(first, min(first + step, stop))
            count = int(visible[rows].max())
            if count > top_k:
                select(score(queries, request, rows, count), visible[rows], chosen[rows])
            else:
                chosen[rows] = torch.where(first_entries < visible[rows, None], first_entries, -1)
