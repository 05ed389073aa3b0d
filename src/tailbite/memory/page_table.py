"""Which pages hold which tokens of each seat. Kept on the host, and shared by all layers that have the same window."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from tailbite.memory.pool import PagePool

PAGE_SIZE = 64
BEHIND_WINDOW = 64  # tokens that outlive a window, so that so many can always be taken back

Moves = list[tuple[int, int]]  # pages whose contents must be copied, and where to


def pages_for(tokens: int, page_size: int = PAGE_SIZE) -> int:
    return -(-tokens // page_size)


class PageTable:
    """`entries[seat, j // page_size]` is the page of token j, or -1 if it has none yet or none any more."""

    def __init__(self, window: int | None, page_size: int = PAGE_SIZE) -> None:
        self.window, self.page_size = window, page_size
        self.pool = PagePool(0, page_size)
        self.entries = np.full((0, 1), -1, np.int32)
        self._held: list[range] = []  # the entries of each seat that name pages

    @property
    def used(self) -> int:
        return len(self.pool) - self.pool.free

    def pages_for(self, tokens: int) -> int:
        return pages_for(tokens, self.page_size)

    def resize_seats(self, seats: int) -> None:
        """Those that go must be empty."""
        more = max(seats - len(self._held), 0)
        self.entries = np.pad(self.entries[:seats], ((0, more), (0, 0)), constant_values=-1)
        self._held = self._held[:seats] + [range(0)] * more

    def slots(self, seats: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Negative where there is no page."""
        return self.entries[seats, positions // self.page_size] * self.page_size + positions % self.page_size

    def room(self, seat: int) -> int:
        return self._held[seat].stop * self.page_size

    def is_whole(self, seat: int) -> bool:
        """Whether no page has been freed behind the window."""
        return not self._held[seat].start

    def held_by(self, seats: Sequence[int]) -> int:
        """The number of pages that these seats hold, each counted once."""
        held = np.zeros(len(self.pool) + 1, bool)
        held[self.entries[list(seats)]] = True
        return int(held[:-1].sum())

    def at_most(self, tokens: int) -> int:
        """The pages that a sequence holds at once on its way to `tokens` by short steps."""
        seen = tokens if self.window is None else self.window + BEHIND_WINDOW + 2 * self.page_size
        return self.pages_for(min(tokens, seen))

    def lacking(self, plans: Iterable[tuple[int, int, int | None]]) -> int:
        """The free pages that `extend` takes for each (seat, end, borrowed). The last owner of a page keeps it."""
        count, borrowed_pages = 0, Counter[int]()
        for seat, end, borrowed in plans:
            count += max(self.pages_for(end) - self._held[seat].stop, 0)
            if borrowed is not None:
                borrowed_pages[int(self.entries[seat, borrowed])] += 1
        return count + sum(min(takers, self.pool.owners(page) - 1) for page, takers in borrowed_pages.items())

    def extend(self, seat: int, end: int, borrowed: int | None) -> Moves:
        """Pages for the tokens up to `end`. The entry `borrowed` is replaced by a copy if its page has other owners."""
        moves: Moves = []
        if borrowed is not None and self.pool.owners(page := int(self.entries[seat, borrowed])) > 1:
            moves.append((page, *self.pool.take(1)))  # type: ignore[arg-type]
            self.pool.release([page])
            self.entries[seat, borrowed] = moves[0][1]
        held, stop = self._held[seat], self.pages_for(end)
        if stop > self.entries.shape[1]:
            more = (1 << (stop - 1).bit_length()) - self.entries.shape[1]
            self.entries = np.pad(self.entries, ((0, 0), (0, more)), constant_values=-1)
        if stop > held.stop:
            self.entries[seat, held.stop : stop] = self.pool.take(stop - held.stop)
            self._held[seat] = range(held.start, stop)
        return moves

    def share(self, source: int, target: int, length: int) -> None:
        """Gives the empty seat `target` the pages of the first `length` tokens of `source`."""
        stop = self.pages_for(length)
        held = self._held[target] = range(min(self._held[source].start, stop), stop)
        pages = self.entries[target, held.start : held.stop] = self.entries[source, held.start : held.stop]
        self.pool.share(pages.tolist())

    def reaches(self, seat: int, length: int) -> bool:
        """Whether all pages that a query at `length` sees are still here."""
        return not length or self._first_seen(length) >= self._held[seat].start

    def free_behind(self, seat: int, length: int) -> None:
        held, start = self._held[seat], self._first_seen(length - BEHIND_WINDOW)
        if start > held.start:
            self._release(seat, held.start, start)
            self._held[seat] = range(start, held.stop)

    def truncate(self, seat: int, length: int) -> None:
        held, stop = self._held[seat], self.pages_for(length)
        if stop < held.stop:
            self._release(seat, max(stop, held.start), held.stop)
            self._held[seat] = range(min(held.start, stop), stop)

    def shrink(self, count: int) -> Moves:
        """Renumber the pages in use so that all lie below `count`, and give up the others."""
        used = np.unique(self.entries[self.entries >= 0])
        sources = used[used >= count]
        targets = np.setdiff1d(np.arange(count), used)[: len(sources)]
        numbers = np.append(np.arange(len(self.pool), dtype=np.int32), np.int32(-1))
        numbers[sources] = targets
        self.entries, self.pool = numbers[self.entries], PagePool(count, self.page_size)
        everything = self.pool.take(count)
        self.pool.share(self.entries[self.entries >= 0].tolist())
        self.pool.release(everything)
        return list(zip(sources.tolist(), targets.tolist(), strict=True))

    def _first_seen(self, length: int) -> int:
        return 0 if self.window is None else max(length + 1 - self.window, 0) // self.page_size

    def _release(self, seat: int, start: int, stop: int) -> None:
        self.pool.release(self.entries[seat, start:stop].tolist())
        self.entries[seat, start:stop] = -1
