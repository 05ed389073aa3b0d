"""What the three chat protocols translate their messages and tools into: the shapes that the engine takes."""

import base64
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any, TypeAlias

from tailbite.engine.chat.history import MOST_MESSAGES
from tailbite.server.fields import Fields

Message: TypeAlias = dict[str, Any]
Part: TypeAlias = dict[str, Any]
PartReaders: TypeAlias = Mapping[str, Callable[[Fields], Part]]  # by the type of the part


def messages_in(body: Fields, key: str) -> list[Fields]:
    if not 0 < len(body.need(key, list)) <= MOST_MESSAGES:
        raise body.refusal(key, f"must have from 1 to {MOST_MESSAGES} entries")
    return body.objects(key)


def content_of(source: Fields, key: str, readers: PartReaders) -> list[Part]:
    if isinstance(text := source.get(key, str, list), str):
        return [text_part(text)]
    return [readers[part.one_of("type", readers)](part) for part in source.objects(key)]


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def text_in(key: str) -> Callable[[Fields], Part]:
    return lambda part: text_part(part.need(key, str))


def image_at(source: Fields, key: str) -> Part:
    head, _, encoded = source.need(key, str).partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise source.refusal(key, "must be a data URL such as data:image/png;base64,...; the server fetches nothing")
    return image_in(encoded, source, key)


def image_in(encoded: str, source: Fields, key: str) -> Part:
    try:
        return {"type": "image", "image": base64.b64decode("".join(encoded.split()), validate=True)}
    except ValueError:
        raise source.refusal(key, "is not valid base64") from None


def call(identifier: str | None, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(given: Fields, parameters: dict[str, Any] | None, **changed: str) -> dict[str, Any]:
    function = {
        "name": given.need("name", str), "description": given.get("description", str), "parameters": parameters,
        "strict": given.get("strict", bool) or None, **changed,
    }  # fmt: skip
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def forcing(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def for_engine(messages: list[Message]) -> list[Message]:
    """Templates show only a user's images, so those in the results of tools follow as a user's message."""
    moved = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        images = []
        for message in run:
            if are_results:
                images += [part for part in message["content"] if part["type"] == "image"]
                message = {**message, "content": [part for part in message["content"] if part["type"] != "image"]}
            moved.append(message)
        moved += [{"role": "user", "content": images}] if images else []
    return moved
