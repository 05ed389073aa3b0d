"""One record of a JSON Lines or Parquet file: a text or a conversation, under any of the usual names."""

import json
from dataclasses import dataclass
from typing import Any

from tailbite.errors import InputError

FIELDS = ("messages", "conversations", "conversation", "text", "content")
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
_FORMS = '{"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}'
ONE_A_LINE = f"give one whole record a line, not one list of them, each like {_FORMS}"


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, str]]
    place: str  # for messages to the user


Passage = str | Conversation


def parse_line(line: str, place: str) -> Passage:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not JSON; {ONE_A_LINE}") from error
    if isinstance(record, list) and not any(type(x) is dict and _field(x, "role", "from") for x in record):
        raise InputError(f"{place} is a list, but not of messages; {ONE_A_LINE}")
    return parse_record(record, place)


def parse_record(record: Any, place: str) -> Passage:
    if isinstance(record, dict):
        record = _field(record, *FIELDS)
    if isinstance(record, str):
        return _whole_characters(record)
    if not isinstance(record, list) or not record:
        raise InputError(f"{place} has no text; each must be like {_FORMS}")
    return Conversation([_message(turn, place) for turn in record], place)


def _message(turn: Any, place: str) -> dict[str, str]:
    role, content = (_field(turn, "role", "from"), _field(turn, "content", "value")) if type(turn) is dict else (0, 0)
    if isinstance(content, list):  # parts, of which some may be images
        parts = (part.get("text") for part in content if isinstance(part, dict))
        content = "".join(part for part in parts if isinstance(part, str))
    elif content is None and turn.get("tool_calls"):
        content = json.dumps(turn["tool_calls"], default=str)
    if not isinstance(role, str) or not isinstance(content, str):
        raise InputError(f"{place} has a message without a role or a content; each must be like {_FORMS}")
    role = _whole_characters(role).strip().lower()
    return {"role": _ROLES.get(role, role), "content": _whole_characters(content)}


def _field(record: dict[str, Any], *names: str) -> Any:
    fields = {key.strip().lower(): value for key, value in record.items()}
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _whole_characters(text: str) -> str:
    return text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair, which tokenizers refuse
