"""Answers that follow a JSON schema, a regular expression or a grammar, through llguidance."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tailbite.errors import InputError
from tailbite.rowwise.choice.rules import Mask

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

# Past such sizes llguidance takes seconds and gigabytes, or overflows its stack, which ends the process.
LONGEST_SOURCE, LONGEST_REGEX = 1 << 18, 1 << 13  # characters
LONGEST_COMPOSITION = 1 << 21  # characters, for all tools that may be called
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

    def copy(self) -> "Constraint":
        return Constraint(self._option, self._matcher.deep_copy(), self._vocabulary)

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token) or self._matcher.is_error():
            raise InputError(f"the answer cannot go on under its {self._option}: {_line(self._matcher.get_error())}")

    def along(self, drafts: Sequence[int]) -> list[Mask]:
        """The mask of the next token, and then that after each draft for as long as the drafts obey."""
        masks, ahead = masks_of([self]), self.copy()
        for token in drafts:
            if not masks[-1][token >> 5] >> (token & 31) & 1 or not ahead._matcher.consume_token(token):
                break
            masks += masks_of([ahead])
        return masks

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
        texts = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
        self._specials = {text: number for text, number in texts.items() if inner.is_special_token(number)}
        self._limits = LLParserLimits(verbose_errors=False)

    def compile(self, **forms: object) -> Constraint:
        """Of exactly one: `json_schema` as a dictionary, JSON text or bool; `regex`; or `grammar` in Lark or GBNF."""
        option, source = only_form(forms)
        return self._compiled(option, lambda: _definition(option, source))

    def compose(self, option: str, write: Callable[["Composition"], str]) -> Constraint:
        """`write` gives the start rule. Faults are laid to `option`."""

        def definition() -> str:
            composition = Composition(self._specials)
            return composition.definition(write(composition))

        return self._compiled(option, definition)

    def _compiled(self, option: str, definition: Callable[[], str]) -> Constraint:
        from llguidance import LLMatcher

        try:
            matcher = LLMatcher(self._vocabulary.tokenizer, definition(), log_level=0, limits=self._limits)
            matcher.compute_bitmask()  # some faults show only now
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except (ValueError, TypeError) as error:
            raise InputError(f"{option} cannot be used: {_line(error)}", field=option) from None
        except RecursionError:
            raise InputError(f"{option} cannot be used: it is nested too deeply", field=option) from None
        return Constraint(option, matcher, self._vocabulary)


def only_form(forms: Mapping[str, object]) -> tuple[str, object]:
    given = [option for option, source in forms.items() if source is not None]
    if len(given) != 1:
        message = f"give one of json_schema, regex and grammar, not {' and '.join(given) or 'none'}"
        raise InputError(message, field=given[-1] if given else None)
    return given[0], forms[given[0]]


class Composition:
    """A grammar in Lark that is put together from parts. Each method gives what stands for its part in a rule."""

    def __init__(self, specials: Mapping[str, int]) -> None:
        self._specials = specials
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(specials, key=len, reverse=True))) or '(?!)'})")
        self._names: dict[str, str] = {}  # of the rules, by their bodies
        self._lines: list[str] = []
        self._parts: list[dict[str, Any]] = []
        self._size = 0

    def _named(self, body: str, define: Callable[[str], object]) -> str:
        self._size += len(body)
        if self._size > LONGEST_COMPOSITION:
            raise ValueError(f"its grammar has more than {LONGEST_COMPOSITION} characters")
        if body not in self._names:
            self._names[body] = f"part{len(self._names)}"
            define(self._names[body])
        return self._names[body]

    def rule(self, alternatives: Iterable[str], attribute: str = "") -> str:
        if not (body := " | ".join(each.strip() or '""' for each in alternatives)):
            raise ValueError("no value satisfies it")
        return self._named(attribute + body, lambda name: self._lines.append(f"{name}{attribute}: {body}"))

    def form(self, option: str, source: object) -> str:
        definition = _definition(option, source)
        (part,) = json.loads(definition)["grammars"] if definition.startswith("{") else [{"lark_grammar": definition}]
        return "@" + self._named(definition, lambda name: self._parts.append({**part, "name": name}))

    def check_schema(self, schema: object) -> None:
        _check_chain(_schema_chain(json.loads(_schema(schema))))

    def json(self, schema: Mapping[str, Any], *, lenient: bool) -> str:
        """A lenient one passes over the keywords that cannot be enforced."""
        options = {**_JSON_OPTIONS, "lenient": lenient, "coerce_one_of": lenient}
        return self.rule([f"%json {json.dumps({**schema, 'x-guidance': options})}"])

    def text(self, text: str) -> str:
        """With the special tokens that it spells."""
        return " ".join(
            f"<[{self._specials[part]}]>" if number % 2 else json.dumps(part, ensure_ascii=False)
            for number, part in enumerate(self._special.split(text))
            if part
        )

    def text_until(self, closing: str, shapes: Sequence[str] = ()) -> str:
        """Any text that meets all of the regular expressions `shapes`, and then `closing`."""
        from llguidance import regex_to_lark

        first, special, *_ = [*self._special.split(closing), ""]
        first = first if special else first.rstrip()
        spelled = regex_to_lark(re.escape(special if special and not first else closing.strip()).replace("\\ ", " "))
        demands = [f"/{regex_to_lark(_text(shape, LONGEST_REGEX), 'd')}/" for shape in shapes] or ["/(?s:.*)/"]
        body = f"({' & '.join(demands)} & ~/(?s:.*){spelled}(?s:.*)/) {json.dumps(first, ensure_ascii=False)}"
        terminal = self._named(body, lambda name: self._lines.append(f"{name.upper()}: {body}")).upper()
        return f"{terminal if special else self.rule([terminal], '[lazy]')} {self.text(closing[len(first) :])}"

    def definition(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts]})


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
