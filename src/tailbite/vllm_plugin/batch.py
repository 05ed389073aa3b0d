"""One step's requests as vLLM describes them, in groups that one call of `attend` serves."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

# Each prompt of a group borrows as many exact rows as the longest one needs. This bounds them, unless all are alike.
_MOST_BORROWED = 16384
_BESIDE_QUERIES = 48  # the latest tokens before a prompt, and rounding


class RequestGroup(NamedTuple):
    requests: slice
    rows: slice  # of the queries
    longest: int  # the most queries that one has
    table: Tensor
    lengths: Tensor
    query_starts: Tensor | None  # among all rows of the step. None: one query each


@dataclass(eq=False)
class Batch:
    """`slots` has an entry for each row, and -1 for padding. `host_starts` is `query_starts` on the host.

    `most_pages` bounds the longest request's pages. With None, the batch holds for any later contents of the tensors
    that have the same longest query, as a CUDA graph needs.
    """

    table: Tensor
    lengths: Tensor
    query_starts: Tensor
    slots: Tensor
    host_starts: list[int]
    most_pages: int | None

    @cached_property
    def groups(self) -> list[RequestGroup]:
        """The leading requests that have one query, which take the decode kernels, and then the others."""
        starts, tokens = self.host_starts, len(self.slots)
        counts = [end - start for start, end in pairwise(starts)]
        decodes = next((r for r, count in enumerate(counts) if count != 1), len(counts))
        if self.most_pages is None and not decodes == len(counts) == tokens:
            return [self._prompts(slice(0, len(counts)), slice(0, tokens), max(counts))]
        singles = slice(0, decodes)
        groups = [RequestGroup(singles, singles, 1, self.table[singles], self.lengths[singles], None)] * bool(decodes)
        for run in _runs(counts, decodes):
            groups.append(self._prompts(run, slice(starts[run.start], starts[run.stop]), max(counts[run])))
        return groups

    def _prompts(self, requests: slice, rows: slice, longest: int) -> RequestGroup:
        # A prefill's route and scratch follow the table's width, and vLLM's has room for the model's whole context.
        table, starts = self.table[requests, : self.most_pages], self.query_starts[requests.start : requests.stop + 1]
        return RequestGroup(requests, rows, longest, table, self.lengths[requests], starts)


def _runs(counts: list[int], first: int) -> Iterator[slice]:
    longest = 0
    for request in range(first, len(counts)):
        if longest and (request + 1 - first) * (max(longest, counts[request]) + _BESIDE_QUERIES) > _MOST_BORROWED:
            yield slice(first, request)
            first, longest = request, 0
        longest = max(longest, counts[request])
    if longest:
        yield slice(first, len(counts))
