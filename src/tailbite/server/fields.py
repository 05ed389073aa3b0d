"""A request's JSON, read so that each refusal names its field. Unknown fields are ignored, and null means absent."""

import json
import math
import re
from collections.abc import Collection
from typing import Any

from tailbite.server.limits import DEEPEST_BODY
from tailbite.server.refusal import Refusal

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Fields:
    def __init__(self, content: dict[str, Any], path: str = "") -> None:
        self.content, self.path = content, path

    def __contains__(self, key: str) -> bool:
        return self.content.get(key) is not None

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def refusal(self, key: str, why: str) -> Refusal:
        return Refusal(f"{self.name(key)} {why}", param=self.name(key))

    def get(self, key: str, *kinds: type) -> Any:
        value = self.content.get(key)
        if value is None or type(value) in kinds or (type(value) is int and float in kinds):
            return value
        if type(value) is float and int in kinds and value.is_integer():
            return int(value)
        raise self.refusal(key, f"must be {' or '.join(map(_KINDS.__getitem__, kinds))}, not {_KINDS[type(value)]}")

    def need(self, key: str, *kinds: type) -> Any:
        if key not in self:
            raise self.refusal(key, f"is missing; give {' or '.join(map(_KINDS.__getitem__, kinds))}")
        return self.get(key, *kinds)

    def count(self, key: str, least: int, most: int | None = None) -> int | None:
        value = self.get(key, int)
        if value is not None and not least <= value <= (math.inf if most is None else most):
            raise self.refusal(key, f"must be {least} or more" if most is None else f"must be from {least} to {most}")
        return value

    def one_of(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.get(key, str) if key in self else default
        if value is None or value not in choices:
            given = "" if value is None else f", not {value!r:.80}"
            raise self.refusal(key, f"must be one of {', '.join(choices)}{given}")
        return value

    def items(self, key: str, kind: type) -> list[Any]:
        items = self.get(key, list) or []
        if not set(map(type, items)) <= {kind}:
            number = next(number for number, item in enumerate(items) if type(item) is not kind)
            raise self.refusal(f"{key}[{number}]", f"must be {_KINDS[kind]}")
        return items

    def object(self, key: str) -> "Fields":
        return Fields(self.get(key, dict) or {}, self.name(key))

    def objects(self, key: str) -> list["Fields"]:
        return [Fields(item, f"{self.name(key)}[{number}]") for number, item in enumerate(self.items(key, dict))]

    def forbid(self, key: str, why: str) -> None:
        """For a field that asks for what the server cannot do, so that ignoring it would give a wrong answer."""
        if self.content.get(key):
            raise self.refusal(key, f"is not supported: {why}")


def parse(body: bytes | bytearray) -> Fields:
    try:
        content = json.loads(body.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise Refusal("the body is not UTF-8") from None
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise Refusal(f"the body is not JSON: {str(error).partition(';')[0]}") from None
    if not isinstance(content, dict):
        raise Refusal("the body must be a JSON object")
    _check(content)
    return Fields(content)


def _check(content: dict[str, Any]) -> None:
    """Refuses what Python's parser lets through, but a tokenizer or a client's parser would not."""
    level: list[Any] = [content]
    for _ in range(DEEPEST_BODY + 1):
        inner: list[Any] = []
        for value in level:
            if (kind := type(value)) is dict:
                inner += [*value, *value.values()]
            elif kind is list:
                inner += value
            elif kind is float and not math.isfinite(value):
                raise Refusal("the body has a number that is not finite")
            elif kind is str and not value.isascii() and _SURROGATE.search(value):
                raise Refusal("the body has half of a surrogate pair; cut strings only between characters")
        if not (level := inner):
            return
    raise _too_deep()


def _too_deep() -> Refusal:
    return Refusal(f"the body is nested more than {DEEPEST_BODY} deep")
