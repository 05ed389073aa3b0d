"""Typed views of a batch's keys and values: where each request's tokens lie, and how many it has."""

from dataclasses import KW_ONLY, dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from tailbite.cache.formats import Centring
from tailbite.cache.pages import Pages
from tailbite.errors import InputError
from tailbite.runtime.checks import FLOATS, check_indices, check_tensors

Indices = TypeVar("Indices", Tensor, np.ndarray)


def ring_slots(seats: Indices | int, positions: Indices, *, first: int, rows: int) -> Indices:
    """The slots of exact tokens, in pages of `rows` rows that keep the `first` tokens. For torch and numpy alike."""
    later, cycle = positions - first, rows - first
    return seats * rows + positions - (later > 0) * (later // cycle * cycle)


@dataclass(frozen=True)
class ExactTokens:
    """Unrounded copies of each request's first and latest tokens, which attention reads in place of the paged ones.

    A request owns the page of its seat. Position j lies in row j if j < first; later positions go round the other rows.
    A query at position p reads the copies of j < first and of j > p - latest, so a call with n queries a request
    needs page_size >= first + latest + n - 1.
    """

    pages: Pages
    _: KW_ONLY
    first: int
    latest: int

    def __post_init__(self) -> None:
        if self.first < 0 or self.latest < 1 or self.first + self.latest > self.pages.page_size:
            raise InputError(
                f"exact tokens need first >= 0, latest >= 1 and first + latest <= {self.pages.page_size}, "
                f"their page size, not {self.first} and {self.latest}"
            )
        if any(tensor.dtype not in FLOATS for tensor in self.pages.tensors):
            raise InputError("exact tokens must be stored in 16 bits, not packed or in FP8")

    def slots(self, requests: Tensor | int, positions: Tensor) -> Tensor:
        """Where `pages.write` puts these positions of the requests in these seats. No write may hold a slot twice."""
        return ring_slots(requests, positions, first=self.first, rows=self.pages.page_size)


@dataclass(frozen=True)
class PagedKV:
    """Keys and values in pages. `lengths` [requests] counts each request's tokens, those of the queries included.

    Token j of request r lies in page table[r, j // page_size], or, with `table_starts` [requests + 1] and a flat table,
    in page table[table_starts[r] + j // page_size]. Entries for tokens that no query sees are never read.

    Request r has page seats[r] of the exact tokens and row seats[r] of the centring; without `seats`, page and row r.
    An idle request has length 0 and any seat that exists, and its queries give 0.
    """

    pages: Pages
    table: Tensor
    lengths: Tensor
    _: KW_ONLY
    table_starts: Tensor | None = None
    exact: ExactTokens | None = None
    centring: Centring | None = None
    seats: Tensor | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.pages, Pages):
            raise InputError(f"pages must be a Pages, such as Pages(keys, values), not {type(self.pages).__name__}")
        check_tensors(table=self.table, lengths=self.lengths)
        pages, requests = self.pages, self.lengths.numel()
        check_indices("lengths", self.lengths, (requests,), pages.device)
        if self.table_starts is None:
            check_indices("table", self.table, (requests, self.table.shape[-1] if self.table.ndim else 1), pages.device)
        else:
            check_indices("table", self.table, (self.table.numel(),), pages.device)
            check_indices("table_starts", self.table_starts, (requests + 1,), pages.device)
        if self.seats is not None:
            check_indices("seats", self.seats, (requests,), pages.device)
        if self.centring is not None:
            self.centring.check(pages.keys, pages.values, requests if self.seats is None else None)
        if self.exact is not None:
            have, want = ((p.heads, p.keys.size, p.values.size, p.device) for p in (self.exact.pages, pages))
            if have != want:
                raise InputError("exact must have the pages' heads, sizes and device")
            if self.seats is None and self.exact.pages.count < requests:
                raise InputError(f"exact needs a page for each of {requests} requests, or pass seats")
        if requests and count_seats(self.exact, self.centring) == 0:
            raise InputError("seats needs at least one page of exact tokens and one row of centring to point to")


def count_seats(exact: ExactTokens | None, centring: Centring | None) -> int | None:
    """How many seats both have, or None if there is neither."""
    if centring is None:
        return None if exact is None else exact.pages.count
    rows = centring.key_mean.shape[0]
    return rows if exact is None else min(rows, exact.pages.count)


@dataclass(frozen=True)
class RaggedKV:
    """Keys and values [tokens, heads, size], of which request r owns the rows starts[r] to starts[r + 1] - 1."""

    keys: Tensor
    values: Tensor
    starts: Tensor

    def __post_init__(self) -> None:
        check_tensors(keys=self.keys, values=self.values, starts=self.starts)
        check_indices("starts", self.starts, (max(self.starts.numel(), 1),), self.keys.device)
