"""Answers that follow a JSON schema, a regular expression or a grammar, through llguidance."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tailbite.errors import InputError
from tailbite.rowwise.choice.rules import Mask

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

LONGEST_SOURCE = 1 << 18  # characters of a schema, regex or grammar
DEEPEST_SCHEMA = 64  # objects and arrays within each other
LONGEST_WHITESPACE = 40  # characters between two parts of a JSON value; with no limit, small models never stop

_WHITESPACE = rf"[\x20\x09]|\x0D?\x0A[\x20\x09]{{0,{LONGEST_WHITESPACE - 2}}}"


class Constraint:
    """Where one answer stands in its grammar. For one thread at a time."""

    def __init__(self, option: str, matcher: "LLMatcher", ends: Mask) -> None:
        self._option, self._matcher, self._ends = option, matcher, ends

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token) or self._matcher.is_error():
            raise InputError(f"the answer cannot go on under its {self._option}: {_line(self._matcher.get_error())}")


def masks_of(constraints: Sequence[Constraint]) -> list[Mask]:
    """The tokens that may come next. One that has failed allows the end tokens, and says why when it is given one."""
    if not constraints:
        return []
    masks = np.zeros((len(constraints), len(constraints[0]._ends)), np.int32)
    matchers = [(constraint._matcher, row) for row, constraint in enumerate(constraints)]
    _executor().unsafe_compute_mask_ptr(matchers, masks.ctypes.data, masks.strides[0], len(masks))
    return [c._ends if c._matcher.is_error() else mask for c, mask in zip(constraints, masks, strict=True)]


@cache
def _executor() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor(max(1, min((os.cpu_count() or 1) - 1, 16)))


class Grammars:
    """Compiles constraints for one tokenizer, from any thread."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: Collection[int]) -> None:
        from llguidance import LLParserLimits
        from llguidance.hf import from_tokenizer

        if not end_tokens:
            raise InputError("a schema, regex or grammar needs an end token, and this model and tokenizer name none")
        try:
            self._tokenizer = from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), sorted(end_tokens))
        except ValueError as error:
            raise InputError(f"a schema, regex or grammar cannot go with this tokenizer: {_line(error)}") from None
        ends = np.zeros(-(-self._tokenizer.vocab_size // 32) * 32, bool)
        ends[list(end_tokens)] = True
        self._ends = np.packbits(ends, bitorder="little").view(np.int32)
        self._limits = LLParserLimits(verbose_errors=False)

    def compile(self, *, json_schema: object = None, regex: object = None, grammar: object = None) -> Constraint:
        """Of exactly one: a schema as a dictionary, JSON text or bool; a regex; or a grammar in Lark or GBNF."""
        from llguidance import LLMatcher

        forms = {"json_schema": json_schema, "regex": regex, "grammar": grammar}
        given = [option for option, source in forms.items() if source is not None]
        if len(given) != 1:
            raise InputError(f"give one of json_schema, regex and grammar, not {' and '.join(given) or 'none'}")
        (option,) = given
        try:
            matcher = LLMatcher(self._tokenizer, _definition(option, forms[option]), log_level=0, limits=self._limits)
            matcher.compute_bitmask()  # some faults show only now
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except (ValueError, TypeError) as error:
            raise InputError(f"{option} cannot be used: {_line(error)}") from None
        except RecursionError:
            raise InputError(f"{option} cannot be used: it is nested too deeply") from None
        return Constraint(option, matcher, self._ends)


def _definition(option: str, source: object) -> str:
    from llguidance import LLMatcher, grammar_from

    if option == "json_schema":
        return LLMatcher.grammar_from_json_schema(_schema(source), overrides={"whitespace_pattern": _WHITESPACE})
    return grammar_from("regex" if option == "regex" else "grammar", _text(source))


def _text(source: object) -> str:
    if not isinstance(source, str):
        raise ValueError(f"it must be a string, not {type(source).__name__}")
    if len(source) > LONGEST_SOURCE:
        raise ValueError(f"it has {len(source)} characters, and the limit is {LONGEST_SOURCE}")
    return source


def _schema(source: object) -> str:
    schema = json.loads(_text(source)) if isinstance(source, str) else source
    if schema is False:
        raise ValueError("no value satisfies it")
    if schema is not True and not isinstance(schema, Mapping):
        raise ValueError(f"it must be an object or true, not {type(schema).__name__}")
    # x-guidance holds llguidance's own options, by which a schema could lift the limits or go unenforced.
    schema = {} if schema is True else {key: value for key, value in schema.items() if key != "x-guidance"}
    text = _text(json.dumps(schema, allow_nan=False, ensure_ascii=False, separators=(",", ":")))
    level = [json.loads(text)]
    for _ in range(DEEPEST_SCHEMA):
        inner = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise ValueError(f"it is nested more than {DEEPEST_SCHEMA} deep")
    return text


def _line(message: object) -> str:
    return re.sub(r"\s+", " ", str(message).replace("<non-verbose/>", "")).strip()[:300]
