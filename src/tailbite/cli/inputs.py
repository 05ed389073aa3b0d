"""Reading what a user gives a command: text, JSON and images."""

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TextIO

from tailbite.errors import InputError

MOST_CHARACTERS = 1 << 23  # of a text; no model's context holds more
STANDARD_INPUT = "-"

# A byte that is not UTF-8 becomes half a surrogate pair, so that `checked_text` can name the line that has it.
_DECODING: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "surrogateescape", "newline": None}


def path_of(name: str) -> Path:
    """A chat and a batch have no shell to expand `~` for them."""
    if not name or "\0" in name:
        raise InputError(f"{name!r:.80} is not a file's name")
    return Path(os.path.expanduser(name))  # noqa: PTH111  pathlib raises on an unknown user


def shown(source: str | Path) -> str:
    return "standard input" if source == STANDARD_INPUT else str(source)


@contextmanager
def opened(source: str | Path) -> Iterator[TextIO]:
    """The text of a file, or of standard input for `-`."""
    if source != STANDARD_INPUT:
        with _open(source, "r", **_DECODING) as stream:
            yield stream
    elif sys.stdin is None:
        raise InputError("standard input is closed; give a file in place of -")
    else:
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(**_DECODING)
        yield sys.stdin


def _open(source: str | Path, mode: str, **options: Any) -> Any:
    try:
        return path_of(str(source)).open(mode, **options)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{source!s:.300} cannot be read: {getattr(error, 'strerror', error)}") from None


def checked_text(text: str, what: str, most: int = MOST_CHARACTERS) -> str:
    if len(text) > most:
        raise InputError(f"{what} has more than {most} characters; shorten it")
    try:
        if b"\0" not in text.encode():  # UTF-16 is full of zeros
            return text
    except UnicodeEncodeError:
        pass
    raise InputError(f"{what} is not valid text; save or send UTF-8")


def read_text(source: str | Path, most: int = MOST_CHARACTERS) -> str:
    with opened(source) as stream:
        return checked_text(stream.read(most + 1), shown(source), most)


def parse_json(text: str, what: str) -> Any:
    def refuse(word: str) -> NoReturn:
        raise ValueError(f"it has {word}")

    try:
        return json.loads(text, parse_constant=refuse)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        raise InputError(f"{what} is not valid JSON ({error.msg}: {place})") from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else f"{error!s:.60}"
        raise InputError(f"{what} is not valid JSON ({cause})") from None


def read_image_file(name: str) -> bytes:
    """Its bytes, once they are known to hold an image."""
    from tailbite.engine.images.reading import MOST_IMAGE_BYTES, read_image

    with _open(name, "rb") as stream:
        content = stream.read(MOST_IMAGE_BYTES + 1)
    try:
        read_image(content)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return content
