"""Ends a text at the first of some strings, however its pieces cut them."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, strings: Sequence[str]) -> None:
        self.strings, self._held = strings, ""
        self.found: str | None = None

    def push(self, piece: str, *, armed: bool = True) -> tuple[str, bool]:
        """The text that can be shown, without what may be the start of a stop string, and whether one is complete."""
        if not self.strings:
            return piece, False
        seen, text = len(self._held), self._held + piece
        starts = [(at, each) for each in self.strings if (at := text.find(each, max(seen - len(each) + 1, 0))) >= 0]
        if starts and armed:
            self._held, (start, self.found) = "", min(starts)
            return text[:start], True
        cut = min(_unfinished(text, each) for each in self.strings)
        self._held = text[cut:]
        return text[:cut], False

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _unfinished(text: str, string: str) -> int:
    """Where the longest end of `text` starts that is a beginning of `string`."""
    at = text.find(string[0], max(len(text) - len(string) + 1, 0))
    while at >= 0 and not string.startswith(text[at:]):
        at = text.find(string[0], at + 1)
    return len(text) if at < 0 else at
