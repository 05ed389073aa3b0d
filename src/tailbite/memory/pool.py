"""Which page numbers are in use. One pool serves all layers that share a page table."""

from collections import Counter
from collections.abc import Iterable

from tailbite.errors import CapacityError, InputError


class PagePool:
    """Hands out page numbers and counts their owners, so that beams and common prefixes can share pages."""

    def __init__(self, pages: int, page_size: int) -> None:
        if pages < 0 or page_size < 1:
            raise InputError(f"a pool needs pages >= 0 and page_size >= 1, not {pages} and {page_size}")
        self.page_size = page_size
        self._owners: list[int] = []
        self._free: list[int] = []
        self.grow(pages)

    def __len__(self) -> int:
        return len(self._owners)

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, pages: int) -> None:
        """Raises the number of pages to `pages`."""
        self._free[:0] = reversed(range(len(self), pages))
        self._owners += [0] * (pages - len(self))

    def take(self, count: int) -> list[int]:
        """`count` free pages, each with one owner. A pool that has too few is left as it was."""
        if count > self.free:
            raise CapacityError(
                f"the cache is full: it holds {len(self) * self.page_size} tokens and needs room for "
                f"{(count - self.free) * self.page_size} more; raise max_tokens or shorten the input"
            )
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._owners[page] = 1
        return pages

    def owners(self, page: int) -> int:
        return self._owners[page] if 0 <= page < len(self) else 0

    def share(self, pages: Iterable[int]) -> None:
        """Adds an owner to each page."""
        counts = Counter(pages)
        for page in counts:
            if not self.owners(page):
                raise InputError(f"page {page} cannot be shared: it is not in use")
        for page, count in counts.items():
            self._owners[page] += count

    def release(self, pages: Iterable[int]) -> None:
        """Takes an owner from each page, and frees those that have none left."""
        counts = Counter(pages)
        for page, count in counts.items():
            if self.owners(page) < count:
                raise InputError(f"page {page} is released more often than it was taken")
        for page, count in counts.items():
            self._owners[page] -= count
            if not self._owners[page]:
                self._free.append(page)
