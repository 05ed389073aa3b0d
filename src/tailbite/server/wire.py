"""JSON and server-sent events as they are sent."""

import json
import secrets
from typing import Any

# All is escaped to ASCII: some clients would take U+2028 in a model's text for the end of a line.
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

KEEP_ALIVE = ": waiting\n\n"


def data(content: Any) -> str:
    return f"data: {dumps(content)}\n\n"


def event(kind: str, **content: Any) -> str:
    return f"event: {kind}\n{data({'type': kind, **content})}"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
