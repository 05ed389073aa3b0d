"""Reads a text that is still being written.

Its methods are generators that yield while they wait for more. Each decides only once no further text could change the
decision, so a parser made of them gives the same result however the text is cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

from tailbite.engine.chat.formats import words

_T = TypeVar("_T")
Reading: TypeAlias = Generator[None, None, _T]
Sink: TypeAlias = Callable[[str], object]

_BLANK = re.compile(r"\s*")


@cache
def _finder(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Finds a marker, as group 1, or the beginning of one at the end of the text."""
    beginnings = sorted({marker[:end] for marker in markers for end in range(1, len(marker))})
    whole, begun = ("|".join(map(re.escape, each)) or "(?!)" for each in (markers, beginnings))
    return re.compile(rf"({whole})|(?:{begun})\Z")


class Cursor:
    def __init__(self) -> None:
        self._text, self._at, self.is_closed = "", 0, False
        self._skipped: list[str] = []
        self.taken = 0  # characters

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def put_back(self, text: str) -> None:
        self._text, self._at = text + self._text[self._at :], 0

    def take(self, count: int) -> str:
        self._at, self.taken = self._at + count, self.taken + count
        return self._text[self._at - count : self._at]

    def skip(self, text: str) -> None:
        """Passes over `text`, which comes next, as syntax."""
        self._skipped.append(self.take(len(text)))

    def note(self, text: str) -> None:
        """Counts as syntax a text that has been taken."""
        self._skipped.append(text)

    def skipped(self) -> str:
        """The syntax since the last call. A parser that finds it was none gives it out as text."""
        text, self._skipped = "".join(self._skipped), []
        return text

    def has_more(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.is_closed:
            yield
        return self._at < len(self._text)

    def peek(self, *markers: str) -> Reading[str | None]:
        """The one that comes next."""
        while (yield from self.has_more()) and (found := _finder(markers).match(self._text, self._at)):
            if found[1] or self.is_closed:
                return found[1]
            yield
        return None

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Skips all characters of a class, given as `[...]*`."""
        parts = []
        while (yield from self.has_more()) and (found := pattern.match(self._text, self._at)) and found[0]:
            parts.append(found[0])
            self.skip(found[0])
        return "".join(parts)

    def ahead(self, *markers: str) -> Reading[str | None]:
        """Skips white space, and peeks."""
        yield from self.run(_BLANK)
        return (yield from self.peek(*markers))

    def accept(self, *markers: str) -> Reading[str | None]:
        """Skips white space, and the marker that follows it."""
        if marker := (yield from self.ahead(*markers)):
            self.skip(marker)
        return marker

    def accept_all(self, syntax: str) -> Reading[bool]:
        """Skips those of its words that come. Says whether any did."""
        found = False
        for word in words(syntax):
            found |= bool((yield from self.accept(word)))
        return found

    def until(self, sink: Sink, *markers: str) -> Reading[str | None]:
        """Gives `sink` all before the first of the markers, which it returns and leaves. None is the text's end."""
        finder = _finder(markers)
        while True:
            found = finder.search(self._text, self._at)
            marker = found[1] if found else None
            end = found.start() if found and (marker or not self.is_closed) else len(self._text)
            if end > self._at:
                sink(self.take(end - self._at))
            if marker or self.is_closed:
                return marker
            yield

    def gather(self, *markers: str) -> Reading[tuple[str, str | None]]:
        parts: list[str] = []
        marker = yield from self.until(parts.append, *markers)
        return "".join(parts), marker
