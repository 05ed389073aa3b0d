"""A memory that many requests share: it reuses what earlier ones computed, for as long as it has room."""

from collections.abc import Sequence as Items
from typing import NamedTuple

import numpy as np

from tailbite.cache import Bits
from tailbite.errors import CapacityError
from tailbite.memory.needs import Needs
from tailbite.memory.page_table import PAGE_SIZE
from tailbite.memory.prefixes import Prefix, PrefixIndex
from tailbite.memory.sequence import Sequence
from tailbite.memory.sequences import Memory
from tailbite.runtime.device import free_bytes

_MOST_PREFIXES, _LEAST_PREFIXES = 512, 4
_SNAPSHOT_SHARE = 4  # snapshots may take the pages' memory divided by this
_IDLE_SHARE = 8  # pools that can grow do so for prefixes until those take the free memory divided by this
_MARGIN = 1 << 30  # bytes that growing pools leave for a step
_FIRST_PAGES = 32
_GROWING_BANK = 8  # layers
WORTH_A_SNAPSHOT = 4 * PAGE_SIZE  # tokens that a snapshot where two texts part would have saved


class Admission(NamedTuple):
    sequence: Sequence  # its length is what was reused
    branch: int | None  # where it parts from a known text that could not be resumed there


class SharedMemory(Memory):
    """With `tokens` the pools have that size from the start, and no address ever changes. Without, they grow."""

    def __init__(
        self, needs: Items[Needs], *, bits: Bits, tokens: int | None, batch: int, chunk: int, undo: int = 0
    ) -> None:
        """`batch` is the most sequences that run at once, `chunk` the most tokens of a step, and `undo` of drafts."""
        super().__init__(needs, bits=bits, stacked=_GROWING_BANK if tokens is None else len(needs))
        self.prefixes, self._fixed, self._batch = PrefixIndex(), tokens is not None, batch
        self._page_bytes = list(map(self.pools.page_bytes, self.pools.tables))
        self._idle_bytes = min(map(free_bytes, self.pools.devices)) // _IDLE_SHARE
        self.pools.resize_seats(1)
        # With a record for the token before the drafts too, a GPU checks them in one launch and not in six.
        self.allow_undo(self.undo_for(undo) + bool(undo and self.recurrent))
        self._seat_bytes = self.pools.nbytes
        if tokens is not None:
            counts = self._page_counts(tokens, batch, chunk)
            self.pools.grow(counts, counts)
        if self._fixed or not self._seat_bytes:
            self.pools.resize_seats(batch + self._most_prefixes())

    @property
    def nbytes(self) -> int:
        return self.pools.nbytes

    @property
    def pages_in_use(self) -> int:
        """By requests, as opposed to prefixes."""
        return sum(table.held_by(self._running_seats()) for table in self.pools.tables)

    def bytes_if_fixed(self, tokens: int, batch: int, chunk: int) -> int:
        """What a memory of the same layers would take if it were made with these."""
        pages = int(np.dot(self._page_counts(tokens, batch, chunk), self._page_bytes))
        return pages + (batch + self._snapshots_beside(pages)) * self._seat_bytes

    def admit(self, tokens: np.ndarray, key: object, *, reuse: bool = True) -> Admission:
        """A sequence with the longest known prefix of `tokens`, and with pages for the rest and one more token."""
        matches = self.prefixes.matches(tokens[:-1], key) if reuse else []
        options = [(self._resumable(prefix.sequence, shared, len(tokens)), prefix) for prefix, shared in matches]
        (length, _), prefix = max(options, key=lambda option: option[0], default=((0, True), None))
        if self._fixed:
            self._check_room(len(tokens), prefix.sequence if prefix and length else None, length)
        if prefix is not None and length:
            self.prefixes.touch(prefix)
            (sequence,) = self.fork([prefix.sequence])
            self.truncate(sequence, length)
        else:
            (sequence,) = self.open(1)
        try:
            self._extend([sequence], [[length + 1 if table.window else len(tokens)] for table in self.pools.tables])
        except CapacityError:
            self.release(sequence)
            raise
        longest = max((shared for _, shared in matches), default=0)
        return Admission(sequence, longest if longest >= length + WORTH_A_SNAPSHOT else None)

    def remember(self, sequence: Sequence, tokens: np.ndarray, key: object) -> Prefix | None:
        """Keeps a fork of a sequence whose text is `tokens`."""
        if not len(tokens):
            return None
        for prefix, shared in self.prefixes.matches(tokens, key):
            if shared == len(tokens) and self._resumable(prefix.sequence, shared, shared + 1) == (shared, True):
                self.prefixes.touch(prefix)
                return None
            if shared == len(prefix.tokens) and self._resumable(sequence, shared, shared + 1) == (shared, True):
                self.forget(prefix)
        while len(self.prefixes) >= self._most_prefixes():
            self.forget(next(iter(self.prefixes)))
        try:
            prefix = Prefix(tokens, key, *self.fork([sequence]))
        except CapacityError:
            return None
        self.prefixes.touch(prefix)
        return prefix

    def forget(self, prefix: Prefix) -> None:
        if prefix in self.prefixes:
            self.prefixes.remove(prefix)
            self.release(prefix.sequence)

    def _resumable(self, sequence: Sequence, shared: int, whole: int) -> tuple[int, bool]:
        """How much of a text of `whole` tokens can be taken from a sequence that shares so much, and whether exactly.

        If its ring has moved on, that is refilled from the pages, and a ring's worth of tokens are computed anew.
        """
        exact = not self.lost_exact(sequence, shared)
        if self.ring is not None and not exact:
            shared = min(shared, whole - self.ring.latest)
            shared = shared if shared >= self.ring.kept + self.ring.latest else 0
        return (shared, exact) if self.can_truncate(sequence, shared) else (0, True)

    def _running_seats(self) -> list[int]:
        return list(self._seated.keys() - {prefix.sequence.seat for prefix in self.prefixes})

    def _check_room(self, tokens: int, source: Sequence | None, length: int) -> None:
        """Refuses before any prefix is given up in vain. Each running sequence is left a page to grow into."""
        running = self._running_seats()
        for table in self.pools.tables if running else ():
            held = np.zeros(len(table.pool) + 1, bool)
            held[table.entries[running]] = True
            if source is not None:
                held[table.entries[source.seat, : length // table.page_size]] = True
            wanted = table.at_most(tokens) if table.window else table.pages_for(tokens) - length // table.page_size
            if held[:-1].sum() + wanted + len(running) > len(table.pool):
                raise self._full()

    def _full(self) -> CapacityError:
        held = max(len(table.pool) * table.page_size for table in self.pools.tables)
        return CapacityError(f"the cache is full: it holds {held} tokens; raise cache_tokens or shorten the input")

    def _find_room(self, counts: list[int]) -> bool:
        tables = self.pools.tables
        if all(count <= len(table.pool) for count, table in zip(counts, tables, strict=True)):
            return True
        running = self._running_seats()
        idle = sum(
            (table.used - table.held_by(running)) * size for table, size in zip(tables, self._page_bytes, strict=True)
        )
        try:
            if self._fixed or idle > self._idle_bytes:
                raise self._full()
            self.pools.grow(counts, [max(count * 3 // 2, _FIRST_PAGES) for count in counts], _MARGIN)
        except CapacityError:
            if not self.prefixes:
                raise
            self.forget(next(iter(self.prefixes)))
            return False
        return True

    def _add_seats(self, wanted: int) -> None:
        self.pools.resize_seats(max(wanted, min(2 * wanted + 2, self._batch + _MOST_PREFIXES)))

    def _most_prefixes(self) -> int:
        pages = sum(len(table.pool) * size for table, size in zip(self.pools.tables, self._page_bytes, strict=True))
        return self._snapshots_beside(pages if self._fixed else self._idle_bytes)

    def _snapshots_beside(self, page_bytes: int) -> int:
        return min(max(page_bytes // _SNAPSHOT_SHARE // max(self._seat_bytes, 1), _LEAST_PREFIXES), _MOST_PREFIXES)

    def _page_counts(self, tokens: int, batch: int, chunk: int) -> list[int]:
        return [min(t.pages_for(tokens), batch * t.at_most(tokens) + t.pages_for(chunk)) for t in self.pools.tables]
