"""Which pages hold which tokens of a batch. Kept on the host, and shared by all layers that have the same window."""

from collections.abc import Sequence

import numpy as np

from tailbite.memory.pool import PagePool

PAGE_SIZE = 64
_LEAST_WIDTH = 4

Moves = tuple[list[int], list[int]]  # pages whose contents must be copied, and where to


def pages_for(tokens: np.ndarray) -> np.ndarray:
    return -(-tokens // PAGE_SIZE)


class PageTable:
    """`entries[s, j // PAGE_SIZE]` is the page of token j of sequence s, or -1 if it has none yet or none any more."""

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.pool = PagePool(0, PAGE_SIZE)
        self.entries = np.full((0, _LEAST_WIDTH), -1, np.int32)
        self.version = 0  # rises whenever `entries` changes
        self._starts, self._stops = np.zeros((2, 0), np.int64)  # the entries of each sequence that hold pages
        self._shares = False  # whether a page that is about to be written may have several owners

    @property
    def used(self) -> int:
        return len(self.pool) - self.pool.free

    @property
    def whole(self) -> bool:
        """Whether no page has been freed behind the window."""
        return not self._starts.any()

    def open(self, batch: int) -> None:
        """Start again, with empty sequences."""
        self._release(self.entries)
        self.entries = np.full((batch, _LEAST_WIDTH), -1, np.int32)
        self._starts, self._stops = np.zeros((2, batch), np.int64)

    def slots(self, sequences: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Negative where there is no page."""
        return self.entries[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    def is_ready(self, ends: np.ndarray) -> bool:
        """Whether the sequences can be written up to `ends` with no change here."""
        return not self._shares and not (ends > self._stops * PAGE_SIZE).any()

    def lacking(self, lengths: np.ndarray, ends: np.ndarray) -> int:
        """The number of pages that `extend` takes."""
        return len(self._shared(lengths)) + int((pages_for(ends) - self._stops).clip(0).sum())

    def widen(self, tokens: int) -> None:
        width = self.entries.shape[1]
        if tokens > width * PAGE_SIZE:
            more = (1 << ((tokens - 1) // PAGE_SIZE).bit_length()) - width
            self.entries = np.pad(self.entries, ((0, 0), (0, more)), constant_values=-1)
            self.version += 1

    def unshare(self, lengths: np.ndarray) -> Moves:
        """Give each sequence its own page for the tokens from `lengths` on."""
        places = self._shared(lengths)
        sources, targets = [int(self.entries[place]) for place in places], self.pool.take(len(places))
        for place, target in zip(places, targets, strict=True):
            self.entries[place] = target
        self.pool.release(sources)
        self._shares, self.version = False, self.version + 1
        return sources, targets

    def extend(self, ends: np.ndarray) -> None:
        self.widen(int(ends.max()))
        stops = pages_for(ends)
        for row in np.flatnonzero(stops > self._stops):
            self.entries[row, self._stops[row] : stops[row]] = self.pool.take(int(stops[row] - self._stops[row]))
            self._stops[row] = stops[row]
        self.version += 1

    def free_behind(self, lengths: np.ndarray) -> None:
        """Free the pages that no query at `lengths` or later sees."""
        starts = self._first_seen(lengths)
        for row in np.flatnonzero(starts > self._starts):
            self._release(self.entries[row, self._starts[row] : starts[row]])
            self._starts[row] = starts[row]

    def reaches(self, lengths: np.ndarray) -> bool:
        """Whether all pages that a query at `lengths` sees are still here."""
        return bool(((self._first_seen(lengths) >= self._starts) | (lengths == 0)).all())

    def truncate(self, lengths: np.ndarray) -> None:
        stops = pages_for(lengths)
        for row in np.flatnonzero(stops < self._stops):
            self._release(self.entries[row, stops[row] :])
        self._stops = np.minimum(self._stops, stops)
        self._starts, self._shares = np.minimum(self._starts, stops), True

    def select(self, rows: Sequence[int]) -> None:
        """Keep these sequences, in this order. One that is named twice shares its pages."""
        chosen = self.entries[list(rows)]
        self.pool.share(chosen[chosen >= 0].tolist())
        self._release(self.entries)
        self.entries, self._starts, self._stops = chosen, self._starts[list(rows)], self._stops[list(rows)]
        self._shares = True

    def shrink(self, count: int) -> Moves:
        """Renumber the pages in use so that all lie below `count`, and give up the others."""
        used = np.unique(self.entries[self.entries >= 0])
        sources = used[used >= count]
        targets = np.setdiff1d(np.arange(count), used)[: len(sources)]
        numbers = np.append(np.arange(len(self.pool), dtype=np.int32), np.int32(-1))
        numbers[sources] = targets
        self.entries, self.pool = numbers[self.entries], PagePool(count, PAGE_SIZE)
        everything = self.pool.take(count)
        self.pool.share(self.entries[self.entries >= 0].tolist())
        self.pool.release(everything)
        self.version += 1
        return sources.tolist(), targets.tolist()

    def _first_seen(self, lengths: np.ndarray) -> np.ndarray:
        return lengths * 0 if self.window is None else np.maximum(lengths + 1 - self.window, 0) // PAGE_SIZE

    def _release(self, entries: np.ndarray) -> None:
        self.pool.release(entries[entries >= 0].tolist())
        entries[...] = -1
        self.version += 1

    def _shared(self, lengths: np.ndarray) -> list[tuple[int, int]]:
        """The entries from `lengths` on that need a page of their own. The last of a page's owners keeps it."""
        owners: dict[int, int] = {}
        places = []
        for row, length in enumerate(lengths.tolist() if self._shares else ()):
            for index in range(length // PAGE_SIZE, self._stops[row]):
                page = int(self.entries[row, index])
                if owners.setdefault(page, self.pool.owners(page)) > 1:
                    owners[page] -= 1
                    places.append((row, index))
        return places
