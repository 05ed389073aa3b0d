"""Turns the arguments of a call into JSON as they come. Arguments that are cut off give JSON that is cut off."""

import json
from typing import NoReturn

from tailbite.engine.chat.cursor import Cursor, Reading, Sink
from tailbite.engine.chat.formats import GEMMA_QUOTE, Tags, to_json, words
from tailbite.engine.chat.schemas import Schema, argument_types, type_of

_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # some templates print values as Python does


def _escaped(text: str) -> str:
    return to_json(text)[1:-1]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _cast(text: str, types: set[str]) -> str:
    """As JSON of one of the types, of any if there are none, and else as a string."""
    value = _PYTHONS.get(text.strip(), text.strip())
    try:
        kind = type_of(json.loads(value, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return to_json(text)
    return value if (kind in types if "string" in types else True) and kind != "string" else to_json(text)


def json_string(cursor: Cursor, sink: Sink) -> Reading[None]:
    """From its opening quote, which comes next."""
    sink(cursor.take(1))
    while marker := (yield from cursor.until(sink, '"', "\\")):
        sink(cursor.take(1))
        if marker == '"':
            return
        if (yield from cursor.has_more()):
            sink(cursor.take(1))


def json_value(cursor: Cursor, sink: Sink, closers: tuple[str, ...]) -> Reading[None]:
    """One value as it stands. Outside its strings, one of `closers` ends it even if brackets are open."""
    depth = 0
    while marker := (yield from cursor.until(sink, *closers, *'"{}[]', *("" if depth else ","))):
        if marker == '"':
            yield from json_string(cursor, sink)
        elif marker in ("{", "[") or (depth and marker in ("}", "]")):
            depth += 1 if marker in ("{", "[") else -1
            sink(cursor.take(1))
        else:
            return
        if not depth:
            return


def tagged(cursor: Cursor, sink: Sink, tags: Tags, closers: tuple[str, ...], parameters: Schema) -> Reading[None]:
    """Arguments that each stand between tags, where only the schema tells a number from a string."""
    opening, comma = words(tags.opening)[0], ""
    middles = tuple(dict.fromkeys(words(each)[0] for each in (tags.text, tags.other)))
    sink("{")
    while (marker := (yield from cursor.ahead(opening, *closers))) == opening:
        cursor.skip(opening)
        key, middle = yield from cursor.gather(*middles, *closers)
        cursor.note(key)
        if middle not in middles:
            return
        yield from cursor.accept_all(tags.text if middle == middles[0] else tags.other)
        if tags.text.endswith("\n") and (yield from cursor.peek("\n")):
            cursor.skip("\n")
        cursor.skipped()
        types = argument_types(parameters, key.strip())
        if len(middles) > 1:  # the model has said whether it is a string
            said = {"string"} if middle == middles[0] else types - {"string"}
            types = said if not types or said & types else types
        sink(f"{comma}{to_json(key.strip())}: ")
        comma = ", "
        if not (yield from _tagged_value(cursor, sink, tags.closing, (opening, *closers), types)):
            return
    if marker:
        sink("}")


def _tagged_value(
    cursor: Cursor, sink: Sink, closing: str, followers: tuple[str, ...], types: set[str]
) -> Reading[bool]:
    """A closing tag counts only before another tag, so that a value can quote it. Says whether it came."""
    parts: list[str] = []
    is_text = types == {"string"}
    take: Sink = (lambda text: sink(_escaped(text))) if is_text else parts.append
    sink('"' if is_text else "")
    while marker := (yield from cursor.until(take, closing.rstrip(), closing.strip())):
        cursor.skip(marker)
        is_closed = (yield from cursor.ahead(*followers)) or not (yield from cursor.has_more())
        passed = cursor.skipped()
        if is_closed:
            sink('"' if is_text else _cast("".join(parts), types))
            return True
        take(passed)
    sink("".join(parts) if types and "string" not in types else "" if is_text else '"' + _escaped("".join(parts)))
    return False


def gemma(cursor: Cursor, sink: Sink, closers: tuple[str, ...]) -> Reading[None]:
    """JSON with bare keys, whose strings stand unescaped between a token of their own."""
    brackets: list[str] = []
    is_key = False
    while (marker := (yield from cursor.ahead(*closers, GEMMA_QUOTE, *'"{}[],:'))) not in closers:
        cursor.skipped()
        if marker == GEMMA_QUOTE:
            cursor.take(len(marker))
            sink('"')
            if not (yield from cursor.until(lambda text: sink(_escaped(text)), GEMMA_QUOTE)):
                return
            cursor.take(len(marker))
            sink('"')
        elif marker == '"':
            yield from json_string(cursor, sink)
        elif marker:
            cursor.take(1)
            sink(marker + " " * (marker in ",:"))
            if marker in "{[":
                brackets.append(marker)
            elif marker in "}]":
                brackets.pop()
            if not brackets:
                return
            is_key = marker in "{," and brackets[-1] == "{"
        else:
            word, end = yield from cursor.gather(*closers, *",}]", *(":" if is_key else ""))
            sink(word if not end else to_json(word.strip()) if is_key else _cast(word.strip(), set()))
            if not end:
                return
