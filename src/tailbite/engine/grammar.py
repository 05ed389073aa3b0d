"""Answers that follow a JSON schema, a regular expression or a grammar, through llguidance."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tailbite.errors import InputError
from tailbite.rowwise.choice.rules import Mask

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

# Past such sizes llguidance takes seconds and gigabytes, or overflows its stack, which ends the process.
LONGEST_SOURCE, LONGEST_REGEX = 1 << 18, 1 << 13  # characters
DEEPEST_SCHEMA = 64  # objects and arrays within each other
LONGEST_CHAIN = 1000  # levels of rules or references; a stack of 8 MB lasts for about 1700
MOST_ITEMS, MOST_PROPERTIES = 10_000, 2000

# Comments, strings and regexes, which hide what is in them; schemas; and what begins a rule or a group.
_LARK_PART = re.compile(r"""(?:#|//).*|"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\\n])*+/?|%json\s*|[:(\[]""")

# At most one space, after a comma or a colon. With more freedom small models write newlines without end, and
# `whitespace_pattern` is no bound in llguidance 1.7, which lets it repeat.
_JSON_OPTIONS: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class _Vocabulary(NamedTuple):
    tokenizer: "LLTokenizer"
    ends: Mask
    specials: Mask


def _mask_of(tokens: Iterable[int], tokenizer: "LLTokenizer") -> Mask:
    allowed = np.zeros(-(-tokenizer.vocab_size // 32) * 32, bool)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


class Constraint:
    """Where one answer stands in its grammar. For one thread at a time."""

    def __init__(self, option: str, matcher: "LLMatcher", vocabulary: _Vocabulary) -> None:
        self._option, self._matcher, self._vocabulary = option, matcher, vocabulary

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token) or self._matcher.is_error():
            raise InputError(f"the answer cannot go on under its {self._option}: {_line(self._matcher.get_error())}")

    def _mended(self, mask: Mask) -> Mask:
        """Where the grammar dictates a text, llguidance allows only the first token that the tokenizer makes of it.

        That is a special token if the text spells one, and the text must then be written in ordinary ones.
        """
        tokenizer, ends, specials = self._vocabulary
        if self._matcher.is_error():
            return ends
        if self._matcher.is_accepting() or not np.count_nonzero(mask & specials):
            return mask
        dictated = self._matcher.compute_ff_bytes()
        if not dictated or dictated[0] == 0xFF:  # a Lark grammar has asked for the special token itself
            return mask
        return _mask_of(tokenizer.greedy_tokenize(dictated.decode(errors="ignore"))[:1], tokenizer)


def masks_of(constraints: Sequence[Constraint]) -> list[Mask]:
    """The tokens that may come next. One that has failed allows the end tokens, and says why when it is given one."""
    if not constraints:
        return []
    masks = np.zeros((len(constraints), len(constraints[0]._vocabulary.ends)), np.int32)
    matchers = [(constraint._matcher, row) for row, constraint in enumerate(constraints)]
    _executor().unsafe_compute_mask_ptr(matchers, masks.ctypes.data, masks.strides[0], len(masks))
    return [constraint._mended(mask) for constraint, mask in zip(constraints, masks, strict=True)]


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
            inner = from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), sorted(end_tokens))
        except ValueError as error:
            raise InputError(f"a schema, regex or grammar cannot go with this tokenizer: {_line(error)}") from None
        specials = filter(inner.is_special_token, range(inner.vocab_size))
        self._vocabulary = _Vocabulary(inner, _mask_of(end_tokens, inner), _mask_of(specials, inner))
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
            definition = _definition(option, forms[option])
            matcher = LLMatcher(self._vocabulary.tokenizer, definition, log_level=0, limits=self._limits)
            matcher.compute_bitmask()  # some faults show only now
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except (ValueError, TypeError) as error:
            raise InputError(f"{option} cannot be used: {_line(error)}") from None
        except RecursionError:
            raise InputError(f"{option} cannot be used: it is nested too deeply") from None
        return Constraint(option, matcher, self._vocabulary)


def _definition(option: str, source: object) -> str:
    from llguidance import LLMatcher, regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if option == "regex":  # with \d for 0 to 9, and not for the digits of every script
        return LLMatcher.grammar_from_regex(regex_to_lark(_text(source, LONGEST_REGEX), "d"))
    if option == "json_schema":
        schema = _schema(source)
        _check_chain(_schema_chain(json.loads(schema)))
        return LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_OPTIONS)
    text = _text(source)
    try:
        lark = any_to_lark(text)
    except RecursionError:
        raise
    except Exception as error:  # the converter raises no narrower class
        raise ValueError(f"it has no Lark rule `start:`, and as GBNF: {error}") from None
    _check_chain(_lark_chain(lark))
    return LLMatcher.grammar_from_lark(lark)


def _text(source: object, longest: int = LONGEST_SOURCE) -> str:
    if not isinstance(source, str):
        raise ValueError(f"it must be a string, not {type(source).__name__}")
    if len(source) > longest:
        raise ValueError(f"it has {len(source)} characters, and the limit is {longest}")
    source.encode()  # refuses half a surrogate pair
    return source


def _schema(source: object) -> str:
    schema = json.loads(_text(source)) if isinstance(source, str) else source
    if schema is False:
        raise ValueError("no value satisfies it")
    if schema is not True and not isinstance(schema, Mapping):
        raise ValueError(f"it must be an object or true, not {type(schema).__name__}")
    # x-guidance holds llguidance's own options, by which a schema could go unenforced.
    schema = {} if schema is True else {key: value for key, value in schema.items() if key != "x-guidance"}
    return _text(json.dumps(schema, allow_nan=False, ensure_ascii=False, separators=(",", ":")))


def _schema_chain(schema: object) -> int:
    """Checks its sizes, and bounds how deep its references can lead: a chain passes each target once."""
    deepest_use: dict[str, int] = {}
    level = [schema]
    for depth in range(1, DEEPEST_SCHEMA + 2):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return depth + sum(deepest_use.values())
        for each in containers:
            if isinstance(each, dict):
                _check_sizes(each)
                if isinstance(each.get("$ref"), str):
                    deepest_use[each["$ref"]] = depth
        level = [value for each in containers for value in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(f"it is nested more than {DEEPEST_SCHEMA} deep")


def _check_sizes(schema: dict[str, Any]) -> None:
    for name in "minItems", "maxItems":
        if isinstance(schema.get(name), int | float) and schema[name] > MOST_ITEMS:
            raise ValueError(f"{name} is {schema[name]}, and the limit is {MOST_ITEMS}")
    for name in "properties", "required", "prefixItems":
        if isinstance(schema.get(name), dict | list) and len(schema[name]) > MOST_PROPERTIES:
            raise ValueError(f"{name} has {len(schema[name])} entries, and the limit is {MOST_PROPERTIES}")


def _lark_chain(lark: str) -> int:
    """Bounds how deep its rules can lead, by their number and that of their brackets."""
    count, deepest_schema, place = 0, 0, 0
    while found := _LARK_PART.search(lark, place):
        place = found.end()
        count += found[0] in (":", "(", "[")
        if found[0].startswith("%json"):
            schema, place = json.JSONDecoder().raw_decode(lark, place)
            deepest_schema = max(deepest_schema, _schema_chain(schema))
    return count + deepest_schema


def _check_chain(length: int) -> None:
    if length > LONGEST_CHAIN:
        raise ValueError(f"its rules or references could lead {length} levels deep, and the limit is {LONGEST_CHAIN}")


def _line(message: object) -> str:
    text = str(message).replace("<non-verbose/>", "").replace("NoExtensionBias", "no text satisfies it")
    return " ".join(text.split())[:300]
