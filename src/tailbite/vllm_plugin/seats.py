"""Which ring of exact tokens each request of a step has, though vLLM tells a backend nothing of who a request is.

A seat remembers the slots of the last tokens that it took. A request has the seat that holds its previous token.
Without one it takes the seat that was idle longest, and its ring is filled from the pages. So a seat is never needed
for a right answer, and nothing has to be told when a request ends or is preempted. No step waits for the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.cache.pages import Pages
from tailbite.memory.exact_tokens import Ring
from tailbite.vllm_plugin.batch import Batch


class Seating(NamedTuple):
    """The same for all layers that share a page table. A ring's slot is seat * rows + position % rows."""

    seats: Tensor  # [requests]. Idle ones have a spare seat
    past: Tensor  # [requests, latest - 1]: the positions before the queries that they read exactly, or negative ones
    lost: Tensor  # the slots of those in the pages if the ring lacks them, and else -1
    refilled: Tensor  # and their slots in the rings
    requests: Tensor  # [rows of the step]
    positions: Tensor
    padding: Tensor
    ring_slots: Tensor  # -1 for padding, and for all but a prompt's last tokens
    newest: Tensor  # [requests, undo + 1]: the slots of the tokens after which a request may go on, or -1


class Seats:
    """For `count` requests at once, whose next step may take back `ring.undo` tokens."""

    def __init__(self, count: int, ring: Ring, window: int | None, device: torch.device) -> None:
        self.count, self.ring = count, ring
        self._seen = min(window or ring.latest, ring.latest)
        self._slots = torch.full((count + 1, ring.undo + 1), -1, device=device)
        self._marks = torch.zeros_like(self._slots)
        self._idle_for = torch.zeros(count + 1, dtype=torch.int64, device=device)
        self._back = torch.arange(1, ring.rows + 1, device=device)

    def take(self, batch: Batch, witness: Pages) -> Seating:
        """Before any layer has written the step. `witness` is the last layer's pages."""
        ring, starts, lengths, size = self.ring, batch.query_starts, batch.lengths.long(), witness.page_size
        cached = lengths - starts.diff()
        past = cached[:, None] - self._back[: ring.latest - 1]
        past_slots = _slots_of(batch.table, past, size)
        past_slots[:, max(self._seen - 1, 1) :] = -1  # vLLM frees pages behind a window
        seats, found = self._choose(batch, past_slots[:, :1], witness)
        lost = past_slots.masked_fill(found[:, None], -1)
        refilled = (seats[:, None] * ring.rows + past % ring.rows).masked_fill_(lost < 0, -1)

        rows = torch.arange(len(batch.slots), dtype=starts.dtype, device=starts.device)
        requests = torch.searchsorted(starts[1:-1], rows, right=True)
        from_end = starts[1:][requests] - rows
        positions = lengths[requests] - from_end
        padding = batch.slots < 0
        ring_slots = seats[requests] * ring.rows + positions % ring.rows
        ring_slots.masked_fill_(padding | (from_end > ring.rows), -1)

        last = starts[1:, None] - self._back[: ring.undo + 1]
        newest = batch.slots[last.clamp(min=0)].masked_fill_(last < starts[:-1, None], -1)
        lost, refilled = lost.flatten(), refilled.flatten()
        return Seating(seats.int(), past, lost, refilled, requests, positions, padding, ring_slots, newest)

    def remember(self, seating: Seating, witness: Pages) -> None:
        """After the last layer has written the step."""
        self._slots[seating.seats] = seating.newest
        self._marks[seating.seats] = _marks(witness, seating.newest)

    def _choose(self, batch: Batch, previous: Tensor, witness: Pages) -> tuple[Tensor, Tensor]:
        """Each request's seat, and whether that holds its latest tokens. `previous` is [requests, 1]."""
        self._slots.masked_fill_((self._slots[..., None] == batch.slots).any(-1), -1)
        # vLLM may also copy a block over one that a seat remembers, so the slot's contents must be the same too.
        holds = (self._slots == previous[..., None]) & (self._marks == _marks(witness, previous)[..., None])
        found, seats = (holds.any(-1) & (previous >= 0)).max(1)
        # Requests that share a prefix may have the same previous token, and only one of them gets its seat.
        numbers = torch.arange(len(seats), device=seats.device)
        seats = seats.where(found, self.count)
        found &= torch.zeros_like(self._idle_for).scatter_reduce_(0, seats, numbers, "amax")[seats] == numbers
        self._idle_for.add_(1).index_fill_(0, seats, 0)
        needy = ~found & (batch.lengths > 0)
        vacant = self._idle_for[:-1].argsort(descending=True, stable=True)[needy.cumsum(0) - 1]
        seats = vacant.where(needy, seats.where(found, self.count))
        self._idle_for.index_fill_(0, seats, 0)
        return seats, found


def _slots_of(table: Tensor, positions: Tensor, page_size: int) -> Tensor:
    pages = table.gather(1, (positions // page_size).clamp_(0, table.shape[1] - 1))
    return (positions % page_size).add_(pages, alpha=page_size).masked_fill_(positions < 0, -1)


def _marks(pages: Pages, slots: Tensor) -> Tensor:
    """A checksum of the keys in each slot."""
    return pages.keys.data[slots // pages.page_size, slots % pages.page_size].view(torch.int32).sum((-2, -1))
