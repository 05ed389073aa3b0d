"""The grammar of an answer that may reason first, and then must call tools or follow a constraint."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tailbite.engine.chat.formats import CHANNELS, GEMMA_QUOTE, Tags, to_json
from tailbite.engine.chat.reader import Expected
from tailbite.engine.chat.schemas import Schema, listed, properties, variants
from tailbite.engine.grammar import Composition
from tailbite.errors import InputError

_ANY = "(?s:.)"
_JOINS = {"$ref", "anyOf", "oneOf", "allOf", "patternProperties"}
_NOTES = {"type", "title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_OF_OBJECTS, _OF_ARRAYS = {"properties", "required", "additionalProperties"}, {"items", "minItems", "maxItems"}
_DEEPEST_OWN = 6  # levels of Gemma's own notation, below which a value is written as JSON


def write_grammar(grammar: Composition, expected: Expected, functions: Mapping[str, Schema], value: str | None) -> str:
    """The start rule. The answer calls `functions`, or else is `value`, a part of `grammar`."""
    thinking, form, text = expected.thinking, expected.format, grammar.text
    gap = "" if thinking is CHANNELS else r"/\n{1,2}/?"
    values = [] if value is None else [f"{text(thinking.answering if thinking else '')} {value}"]
    calls = []
    if functions:
        call = grammar.rule(_Call(grammar, expected, name, function).rule() for name, function in functions.items())
        more = "" if expected.one_call or form.between is None else f"({text(form.between)} {call})*"
        calls.append(f"{text(form.opening)} {call} {more} {text(form.ending)}")
    at_once = " | ".join([*values, *(f"{gap} {each}" for each in calls)])
    if thinking is None:
        return at_once
    opening = "" if expected.start == "reasoning" else f"{gap} {text(thinking.opening)}"
    reasoned = f"{opening} {grammar.text_until(thinking.closing)} {gap} {grammar.rule(values + calls)}"
    return reasoned if expected.start == "reasoning" else f"{reasoned} | {at_once}"


class _Call:
    def __init__(self, grammar: Composition, expected: Expected, name: str, function: Schema) -> None:
        self._grammar, self._format, self._name = grammar, expected.format, name
        self._root, self._is_strict = function.get("parameters", {"properties": {}}), function.get("strict") is True

    def rule(self) -> str:
        grammar, style = self._grammar, self._format.arguments
        before, after = self._format.around(self._name)
        grammar.check_schema(self._root)
        wholes = [_closed(each) for each in variants(self._root, self._root) if each.get("type", "object") == "object"]
        if not wholes:
            raise InputError(f"the parameters of the tool {self._name} must be a JSON schema of an object")
        if style == "json":
            return f"{grammar.text(before)} {self._json(_closed(self._root))} {grammar.text(after)}"
        if isinstance(style, Tags):
            arguments = grammar.rule(self._tagged(whole, style) for whole in wholes)
        else:
            arguments = grammar.rule(self._gemma(whole, 0) for whole in wholes)
        return f"{grammar.text(before)} {arguments} {grammar.text(after)}"

    def _json(self, schema: Schema) -> str:
        """Its references still lead into the tool's whole schema."""
        text = to_json(schema)
        if '"$ref": "#' in text:
            text = to_json({**schema, "$defs": {"whole": self._root}}).replace('"$ref": "#', '"$ref": "#/$defs/whole')
        return self._grammar.json(json.loads(text), lenient=not self._is_strict)

    def _tagged(self, schema: Schema, tags: Tags) -> str:
        grammar = self._grammar
        if _JOINS & schema.keys() - {"patternProperties"}:
            raise InputError(f"the tool {self._name} cannot be forced in this model's format; list its properties")

        def argument(key: str, value: object) -> str:
            ways = (
                f"{grammar.text(tags.text)} {self._string(each, tags.closing)}"
                if _is_string(each)
                else f"{grammar.text(tags.other)} {self._json(each)} {grammar.text(tags.closing)}"
                for each in self._variants(value)
            )
            return f"{key} {grammar.rule(ways)}"

        parts = [
            f"({argument(grammar.text(tags.opening + key), value)}){'' if is_required else '?'}"
            for key, value, is_required in _members(schema)
        ]
        if not parts and (others := schema.get("additionalProperties", True)) is not False:
            parts = [f"({argument(grammar.text(tags.opening) + ' /[A-Za-z0-9_.-]{1,128}/', others)})*"]
        return " ".join(parts)

    def _variants(self, schema: object) -> list[Schema]:
        """With the strings that it lists apart from the other values, and any string apart from any value."""
        found: list[Schema] = []
        for each in variants(schema, self._root):
            if (values := listed(each)) is not None:
                kinds = [[v for v in values if isinstance(v, str) == is_text] for is_text in (True, False)]
                found += [{"enum": kind} for kind in kinds if kind]
            elif each.keys() <= _NOTES - {"type"}:
                found += [{"type": "string"}, {"type": ["number", "boolean", "null", "array", "object"]}]
            else:
                found.append(each)
        return found

    def _string(self, schema: Schema, closing: str) -> str:
        """As it stands, with no quotes and no escapes."""
        if values := listed(schema):
            return self._grammar.rule(self._grammar.text(value + closing) for value in values)
        shapes = []
        if "minLength" in schema or "maxLength" in schema:
            shapes.append(f"{_ANY}{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}")
        if isinstance(pattern := schema.get("pattern"), str):
            inner = re.sub(r"\A\^|(?<!\\)\$\Z", "", pattern)
            before, after = pattern.startswith("^"), inner != pattern.removeprefix("^")
            shapes.append(f"{'' if before else _ANY + '*'}(?:{inner}){'' if after else _ANY + '*'}")
        return self._grammar.text_until(closing, shapes)

    def _gemma(self, schema: Schema, depth: int) -> str:
        """What its notation cannot be held to is written as JSON, which the reader takes too."""
        grammar, kind, keys = self._grammar, schema.get("type"), schema.keys() - _NOTES

        def value(inner: object) -> str:
            return grammar.rule(self._gemma(each, depth + 1) for each in self._variants(inner))

        if _is_string(schema):
            return f"{grammar.text(GEMMA_QUOTE)} {self._string(schema, GEMMA_QUOTE)}"
        if depth < _DEEPEST_OWN and kind == "array" and keys <= _OF_ARRAYS:
            item, least, most = value(schema.get("items", True)), schema.get("minItems", 0), schema.get("maxItems")
            if isinstance(least, int) and (most is None or (isinstance(most, int) and most > 1)):
                count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
                return f'"[" ({item} ("," {item}){count}){"" if least else "?"} "]"'
        members = _members(schema) if kind == "object" and keys <= _OF_OBJECTS else []
        if depth >= _DEEPEST_OWN or not members or not all(re.fullmatch(r"[\w.$-]+", key) for key, *_ in members):
            return self._json(schema)
        later, first = "", ""  # the members from one on: each after a comma, and with no comma before the first
        for key, inner, is_required in sorted(members, key=lambda member: member[0].lower(), reverse=True):
            member = f"{grammar.text(key + ':')} {value(inner)}"
            first = grammar.rule([f"{member} {later}", *([] if is_required else [first])])
            later = grammar.rule([f'("," {member}){"" if is_required else "?"} {later}'])
        return f'"{{" {first} "}}"'


def _is_string(variant: Schema) -> bool:
    return isinstance(values[0], str) if (values := listed(variant)) else variant.get("type") == "string"


def _required(schema: Schema) -> Iterable[str]:
    required = schema.get("required")
    return [key for key in required if isinstance(key, str)] if isinstance(required, list) else []


def _members(schema: Schema) -> list[tuple[str, Any, bool]]:
    """Each property's key and schema, and whether it is required."""
    required = dict.fromkeys(_required(schema))
    known = {**properties(schema), **{key: True for key in required if key not in properties(schema)}}
    return [(key, value, key in required) for key, value in known.items() if value is not False]


def _closed(schema: Schema) -> Schema:
    """An object, with no other properties than it lists unless it says so. Models invent them without end."""
    is_open = (
        "properties" not in schema or _JOINS & schema.keys() or not properties(schema).keys() >= {*_required(schema)}
    )
    return {"type": "object", **({} if is_open else {"additionalProperties": False}), **schema}
