"""One layer's attention over a step of vLLM's: the write, the rings of exact tokens, and a call for each group."""

from typing import Any

import torch
from torch import Tensor

from tailbite.attention import ExactTokens, PagedKV, attend
from tailbite.cache.pages import Pages
from tailbite.memory.exact_tokens import Ring
from tailbite.vllm_plugin.batch import Batch, RequestGroup
from tailbite.vllm_plugin.seats import Seating

LATEST = 32


def attend_pages(q: Tensor, pages: Pages, batch: Batch, out: Tensor, **options: Any) -> None:
    """Reads every token from the pages. q and out are [tokens, heads, size]; `options` are those of `attend`."""
    for group in batch.groups:
        _attend(q, PagedKV(pages, group.table, group.lengths), group, out, options)


def _attend(q: Tensor, kv: PagedKV, group: RequestGroup, out: Tensor, options: dict[str, Any]) -> None:
    if group.query_starts is None:
        attend(q[group.rows], kv, out=out[group.rows], **options)
    else:
        attend(q, kv, query_starts=group.query_starts, most_queries=group.longest, out=out, **options)


def _by_slot(rows: Tensor) -> Pages:
    """Rings as pages of one token, to be written: that kernel is compiled anew for each size of page."""
    return Pages(*rows.flatten(0, 1)[:, None].chunk(2, 3))


class Rings:
    """A layer's unrounded copies of the latest tokens, for each seat and a spare one."""

    def __init__(self, seats: int, ring: Ring, heads: int, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.ring = ring
        self.rows = torch.zeros(seats + 1, ring.rows, heads, 2 * size, dtype=dtype, device=device)
        self._exact, self._by_slot = self._exact_tokens(self.rows), _by_slot(self.rows)

    def _exact_tokens(self, rows: Tensor) -> ExactTokens:
        return ExactTokens(Pages(*rows.chunk(2, 3)), first=0, latest=self.ring.latest)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, pages: Pages, batch: Batch, seating: Seating, out: Tensor, **options: Any
    ) -> None:
        """Stores k and v, which have a row for each of the batch's slots, and attends."""
        rings, fitting = self._by_slot, self.ring.undo + 1
        borrows = any(group.longest > fitting for group in batch.groups)
        # This comes first, since a request may read a prefix that another one writes in the same step.
        pages.write(k, v, batch.slots, copy=None if borrows else (rings, seating.ring_slots))
        lost = k.new_empty(2, len(seating.lost), *k.shape[1:])
        rings.write(*pages.read(seating.lost, out=(lost[0], lost[1])), seating.refilled)
        if borrows:
            past = self.rows[seating.seats[:, None], seating.past % self.ring.rows]
            rings.write(k, v, seating.ring_slots)
        for group in batch.groups:
            if group.longest > fitting:
                exact, seats = self._borrow(k, v, past, group, seating), None
            else:
                exact, seats = self._exact, seating.seats[group.requests]
            _attend(q, PagedKV(pages, group.table, group.lengths, exact=exact, seats=seats), group, out, options)

    def _borrow(self, k: Tensor, v: Tensor, past: Tensor, group: RequestGroup, seating: Seating) -> ExactTokens:
        """Rings that are wide enough for all that a group's queries read."""
        requests, rows, width = group.requests, group.rows, self.ring.latest + group.longest + -group.longest % 16
        wide = past.new_zeros(len(group.lengths), width, *past.shape[2:])
        wide[torch.arange(len(wide), device=k.device)[:, None], seating.past[requests] % width] = past[requests]
        slots = (seating.requests[rows] - requests.start) * width + seating.positions[rows] % width
        _by_slot(wide).write(k[rows], v[rows], slots.masked_fill_(seating.padding[rows], -1))
        return self._exact_tokens(wide)
