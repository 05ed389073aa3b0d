"""What the schema of a tool says about one argument."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

_MOST_STEPS = 1024  # references may lead in circles
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def variants(schema: object, root: Schema) -> list[Schema]:
    """Schemas of which a value meets one, each with at most one `type`. References and unions are opened."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_STEPS):
        if not waiting:
            return found
        each = waiting.pop()
        if not isinstance(each, Mapping):
            found += [] if each is False else [{}]
        elif key := next((k for k in ("$ref", "anyOf", "oneOf", "allOf", "type") if _opens(k, each.get(k))), None):
            rest = {name: value for name, value in each.items() if name != key}
            inner = [_target(each[key], root)] if key == "$ref" else each[key][:_MOST_STEPS]
            inner = [{"type": str(kind)} for kind in inner] if key == "type" else inner
            waiting += [{**rest, **one} if isinstance(one, Mapping) else one and rest for one in reversed(inner)]
        else:
            found.append(each)
    return [schema] if isinstance(schema, Mapping) else found


def _opens(key: str, value: object) -> bool:
    return isinstance(value, str) if key == "$ref" else isinstance(value, list) and (key != "allOf" or len(value) == 1)


def _target(reference: str, root: Schema) -> object:
    target: object = root
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~"), {}) if isinstance(target, Mapping) else {}
    return target


def listed(variant: Schema) -> list[Any] | None:
    """Its only values, if it names them."""
    values = [variant["const"]] if "const" in variant else variant.get("enum")
    return values if isinstance(values, list) else None


def properties(schema: Schema) -> Schema:
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def argument_types(parameters: Schema, key: str) -> set[str]:
    """The types of JSON that the argument may have, with "number" for integers too. None, if the schema is silent."""
    types: set[str] = set()
    for whole in variants(parameters, parameters):
        for variant in variants(properties(whole).get(key, False), parameters):
            kind = variant.get("type")
            if isinstance(kind, str):
                types.add("number" if kind == "integer" else kind)
            else:
                types.update(map(type_of, listed(variant) or ()))
    return types
