"""Writing to the terminal. Whatever comes from a user, a file or a model is shown as text, never obeyed."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

# C0 and C1 controls but for tab and newline, and the marks that reorder what follows them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _CONTROLS.sub("", text)


def say(text: str = "", *, end: str = "\n") -> None:
    """A result, to standard output."""
    print(printable(text), end=end, flush=True)


def note(text: str = "", *, end: str = "\n") -> None:
    """Progress or a remark, to standard error."""
    print(printable(text), end=end, file=sys.stderr, flush=True)


def note_error(error: Exception | str) -> None:
    note(f"tailbite: {' '.join(str(error).splitlines())}")


def say_json(content: Any) -> None:
    print(json.dumps(content, indent=2))  # escapes everything outside printable ASCII


def table(rows: Sequence[Sequence[str]], *, numbers: bool = False) -> list[str]:
    """The lines of aligned columns. With `numbers`, all but the first are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    align = str.rjust if numbers else str.ljust
    return ["  ".join([row[0].ljust(widths[0]), *map(align, row[1:], widths[1:])]).rstrip() for row in rows]


def say_table(rows: Sequence[Sequence[str]], *, numbers: bool = False) -> None:
    say("\n".join(table(rows, numbers=numbers)))


def size(count: float) -> str:
    """A number of bytes, in decimal units."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count:.0f} B"
