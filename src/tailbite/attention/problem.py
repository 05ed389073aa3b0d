"""One call of attention after its checks, in the form that the reference, the CPU path and the kernels all take."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.attention.options import Mask, Rope
from tailbite.attention.views import ExactTokens
from tailbite.cache.formats import Centring
from tailbite.cache.pages import Pages


class Request(NamedTuple):
    number: int
    seat: int  # its page of exact tokens and its row of the centring
    rows: slice  # of q
    length: int
    table: Tensor  # its pages, in order

    @property
    def queries(self) -> int:
        return self.rows.stop - self.rows.start


@dataclass
class Problem:
    """Unpaged keys are pages of one token with no table: all one request's, or divided by `starts`."""

    q: Tensor
    pages: Pages
    requests: int
    table: Tensor | None
    starts: Tensor | None  # where each request begins in a flat table, or in unpaged keys
    lengths: Tensor | None
    exact: ExactTokens | None
    centring: Centring | None
    seats: Tensor | None  # only with exact tokens or centring
    query_starts: Tensor | None
    causal: bool
    window: int | None
    scale: float
    score_scales: tuple[Tensor, ...]  # further factors of the scores, on the device
    v_scale: float | Tensor
    soft_cap: float | None
    sinks: Tensor | None
    mask: Mask | None
    alibi: Tensor | None
    rope: Rope | None
    split: bool
    alibi_from_row: bool
    ahead: Tensor | None  # only if causal
    value_queries: Tensor | None
    most_queries: int | None

    @property
    def longest(self) -> int:
        """A bound on the queries of a request."""
        if self.query_starts is None:
            return len(self.q) // max(self.requests, 1)
        return min(self.most_queries or len(self.q), len(self.q))

    @cached_property
    def each_request(self) -> list[Request]:
        """Reads the lengths on the host."""
        found = []
        share = self.q.shape[0] // max(self.requests, 1)
        rows = (
            [r * share for r in range(self.requests + 1)] if self.query_starts is None else self.query_starts.tolist()
        )
        starts = [0, self.pages.count] if self.starts is None else self.starts.tolist()
        lengths = None if self.lengths is None else self.lengths.tolist()
        seats = range(self.requests) if self.seats is None else self.seats.tolist()
        for r, seat in enumerate(seats):
            if self.table is None:
                table = torch.arange(starts[r], starts[r + 1], device=self.q.device)
            else:
                table = self.table[r] if self.starts is None else self.table[starts[r] : starts[r + 1]]
            length = len(table) if lengths is None else lengths[r]
            found.append(Request(r, seat, slice(rows[r], rows[r + 1]), length, table))
        return found

    def host_scale(self) -> float:
        return self.scale * math.prod(map(float, self.score_scales))

    def keys_seen(self, request: Request, rows: range) -> range:
        """The keys that causality and the window leave to at least one of these queries of the request."""
        offset = request.length - request.queries
        start = 0 if self.window is None else max(offset + rows.start - self.window + 1, 0)
        if self.ahead is not None and rows:
            return range(start, int(self.last_seen(request, rows).max()) + 1)
        return range(start, offset + rows.stop if self.causal else request.length)

    def last_seen(self, request: Request, rows: range) -> Tensor:
        """The last position that each of these queries of the request sees."""
        positions = torch.arange(rows.start, rows.stop, device=self.q.device) + (request.length - request.queries)
        if self.ahead is not None:
            positions += self.ahead[request.rows][rows.start : rows.stop].clamp(0, request.queries)
        return positions.clamp(max=request.length - 1) if self.causal else positions.fill_(request.length - 1)

    def slots(self, request: Request, positions: Tensor) -> Tensor:
        size = self.pages.page_size
        return request.table[positions // size].long() * size + positions % size

    def mask_at(self, request: Request, rows: Tensor, keys: Tensor) -> Tensor:
        """The custom mask, bool [rows, keys]."""
        assert self.mask is not None
        data = self.mask.data[0 if self.mask.starts is None else int(self.mask.starts[request.number]) :]
        index = rows[:, None] * request.length + keys
        return data[index] if data.dtype == torch.bool else (data[index // 8] >> index % 8 & 1).bool()
