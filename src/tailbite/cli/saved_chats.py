"""The files of `/save` and `/load`: JSON with a chat's messages, and its images in base64."""

import base64
import json
import os
import tempfile
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from tailbite.cli.inputs import parse_json, read_text
from tailbite.cli.session import Message
from tailbite.errors import InputError

_FORMAT = "tailbite chat 1"
_MOST_CHARACTERS = 1 << 28
_KEYS = {"system": set(), "user": set(), "assistant": {"reasoning_content"}}  # beside role and content


def save_chat(file: Path, messages: list[Message], *, replacing: Container[list[Message]]) -> None:
    """A file that exists must hold one of the chats in `replacing`, and a failure leaves it whole."""
    target = Path(os.path.realpath(file))
    if os.path.lexists(target):
        try:
            there = load_chat(target)
        except InputError:
            raise InputError(f"{file} exists and is not a saved chat; choose another name") from None
        if there not in replacing:
            raise InputError(f"{file} holds another chat; choose another name")
        if not os.access(target, os.W_OK):
            raise InputError(f"{file} is read-only; choose another name")
    written = [_with_images(message, lambda image: base64.b64encode(image).decode()) for message in messages]
    text = json.dumps({"format": _FORMAT, "messages": written}, indent=2) + "\n"
    if len(text) > _MOST_CHARACTERS:
        raise InputError(
            f"the chat takes more than the {_MOST_CHARACTERS >> 20} MiB that a file may; /undo some images"
        )
    try:
        _write_whole(target, text)
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}") from None


def _write_whole(file: Path, text: str) -> None:
    """Only its owner can read it."""
    descriptor, temporary = tempfile.mkstemp(dir=file.parent, prefix=".tailbite-")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(descriptor)
        Path(temporary).replace(file)
    finally:
        Path(temporary).unlink(missing_ok=True)


def load_chat(file: Path) -> list[Message]:
    """A system message or none, and then pairs of a user's message and its answer."""
    if os.path.exists(file) and not file.is_file():  # noqa: PTH110  a pipe or a device might never end
        raise InputError(f"{file} is not a saved chat; give a file that /save wrote")
    content = parse_json(read_text(file, _MOST_CHARACTERS), str(file))
    messages = content.get("messages") if isinstance(content, dict) and content.get("format") == _FORMAT else None
    if not isinstance(messages, list):
        raise InputError(f"{file} is not a saved chat; give a file that /save wrote")
    has_system = bool(messages) and isinstance(messages[0], dict) and messages[0].get("role") == "system"
    roles = ["system"] * has_system + ["user", "assistant"] * ((len(messages) - has_system + 1) // 2)
    read = []
    for number, role in enumerate(roles):
        if (message := _read(messages[number], role) if number < len(messages) else None) is None:
            raise InputError(f"message {number + 1} of {file} must be the {role}'s, in the form that /save writes")
        read.append(message)
    return read


def _read(message: Any, role: str) -> Message | None:
    if not isinstance(message, dict) or message.get("role") != role:
        return None
    if message.keys() - _KEYS[role] != {"role", "content"}:
        return None
    if all(isinstance(value, str) for value in message.values()):
        return message
    if role == "user" and isinstance(message["content"], list) and all(map(_is_part, message["content"])):
        with suppress(ValueError):
            return _with_images(message, lambda image: base64.b64decode(image, validate=True))
    return None


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "image") and isinstance(part.get(part["type"]), str)


def _with_images(message: Message, convert: Callable[[Any], Any]) -> Message:
    if isinstance(parts := message["content"], str):
        return message
    return message | {"content": [p | {"image": convert(p["image"])} if p["type"] == "image" else p for p in parts]}
