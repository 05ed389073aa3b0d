"""From a caller's prompt and options to a request, or to an error that names what is wrong. On the caller's thread."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from tailbite.attention.checks import MAX_LENGTH
from tailbite.engine.chat.forcing import write_grammar
from tailbite.engine.chat.options import ChatOptions
from tailbite.engine.chat.reader import Expected, Reader
from tailbite.engine.chat.template import Template
from tailbite.engine.checks import Configured, count_steps, model_stop_tokens, suppressing, token_ids
from tailbite.engine.grammar import Composition, Constraint, Grammars, only_form
from tailbite.engine.images.placed import PlacedImage
from tailbite.engine.images.prompt import Images
from tailbite.engine.request import Request
from tailbite.engine.sampler import History
from tailbite.engine.sampling import MOST_LOGPROBS, Sampling, switch, whole_number
from tailbite.engine.stop_strings import StopStrings
from tailbite.engine.stream import Writer
from tailbite.engine.text import Detokenizer, Message, encode, encode_text, end_tokens
from tailbite.errors import InputError, TooLongError, blaming
from tailbite.families.lengths import context_length
from tailbite.families.vision import Vision

Prompt: TypeAlias = str | Sequence[int] | Sequence[Message] | Tensor | np.ndarray

MOST_STOP_STRINGS, LONGEST_STOP_STRING = 256, 1024
_MOST_BREAKERS = 64
_LONGEST_TOKEN = 128  # characters; a text that would be too long even in such tokens is not worth tokenizing
_SHORT_TEXT, _SLICE = 1 << 20, 1 << 16  # characters; the first take about a second to tokenize
_SAMPLING = {field.name for field in fields(Sampling)} - {"dry_breakers"}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those of a request that are not its Sampling."""

    max_new_tokens: int | None = 256
    min_new_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_tokens: Iterable[int] | None = None
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | str | bool | None = None
    regex: str | None = None
    grammar: str | None = None
    reason_first: bool = False
    fit_cache: bool = False


_OTHERS = {field.name for field in fields(Options)}
_CHAT = {field.name for field in fields(ChatOptions)}


def _strings(name: str, given: object, most: int, longest: int) -> tuple[str, ...]:
    strings = (given,) if isinstance(given, str) else tuple(given) if isinstance(given, list | tuple | set) else None
    if strings is None or len(strings) > most or not all(isinstance(s, str) and 0 < len(s) <= longest for s in strings):
        message = f"{name} must be at most {most} strings of 1 to {longest} characters, not {given!r:.80}"
        raise InputError(message, field=name)
    return strings


def _present(given: dict[str, Any]) -> dict[str, Any]:
    if unknown := given.keys() - (known := _SAMPLING | _OTHERS | _CHAT):
        message = f"there is no option {min(unknown)!r:.80}; the options are {', '.join(sorted(known))}"
        raise InputError(message, field=min(unknown))
    return {name: value for name, value in given.items() if value is not None or name == "max_new_tokens"}


def _among(given: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: given[name] for name in given.keys() & names}


class Intake:
    def __init__(
        self, model: Configured, tokenizer: Any, cache_tokens: int | None, vision: Callable[[], Vision] | None = None
    ) -> None:
        self._vision = vision and cache(vision)
        self._config, self._tokenizer, self._cache_tokens = model.config, tokenizer, cache_tokens
        self._vocabulary = model.config.get_text_config().vocab_size
        ends = model_stop_tokens(model) if tokenizer is None else end_tokens(tokenizer, model_stop_tokens(model))
        self._stop = () if tokenizer is None else getattr(model.generation_config, "stop_strings", None) or ()
        self.ends = frozenset(token for token in ends if 0 <= token < self._vocabulary)
        self._room = min(context_length(model.config) or MAX_LENGTH, cache_tokens or MAX_LENGTH)
        self._suppressing = partial(suppressing, model)
        self._breakers: dict[tuple[str, ...], frozenset[int]] = {}

    def tokenize(self, prompt: Prompt, given: dict[str, Any]) -> list[int]:
        return self._tokens(prompt, ChatOptions(**_among(_present(given), _CHAT)))[0].tolist()

    def requests(self, prompt: Prompt, given: dict[str, Any], count: int = 1) -> list[tuple[Request, Writer]]:
        """So many choices, which differ in their seeds."""
        given = _present(given)
        options, chat = Options(**_among(given, _OTHERS)), ChatOptions(**_among(given, _CHAT))
        sampling = self._sampling(_among(given, _SAMPLING), options)
        forms = _among(given, {"json_schema", "regex", "grammar"})
        binding = "tool_choice" if chat.is_forced else min(forms, default=None)
        usual_stop = () if binding else self._stop
        stop = _strings(
            "stop", usual_stop if options.stop is None else options.stop, MOST_STOP_STRINGS, LONGEST_STOP_STRING
        )
        ends = self.ends
        if options.stop_tokens is not None:
            with blaming("stop_tokens"):
                ends = frozenset(token_ids("stop_tokens", options.stop_tokens, self._vocabulary))
        scored = options.prompt_logprobs
        scored = None if scored is None else whole_number("prompt_logprobs", scored, 0, MOST_LOGPROBS)
        reasons = switch("reason_first", options.reason_first)
        tokens, expected, images = self._tokens(prompt, chat)
        steps = self._steps(prompt, len(tokens), options)
        most = steps if options.max_new_tokens is None else options.max_new_tokens
        least, constraint = whole_number("min_new_tokens", options.min_new_tokens, 0, most), None
        if binding:
            endings = {"min_new_tokens": least, "stop": stop, "stop_tokens": ends - self.ends}
            if rival := next((name for name, value in endings.items() if value), None):
                message = f"{rival} cannot go with {binding}, which says itself where the answer ends"
                raise InputError(message, field=rival)
            expected = replace(expected, is_bound=True) if reasons or expected.tools else Expected()
            with blaming(binding):
                constraint, ends = self._constraint(forms, chat, expected), self.ends
        elif expected.tools and ends >= self.ends:
            ends |= {self._added[expected.format.stop]} if expected.format.stop in self._added else set()
        with blaming("stop"):
            tokenizer = self._needed("stop") if stop else self._tokenizer

        def choice(number: int) -> tuple[Request, Writer]:
            seeded = (
                sampling
                if not number or sampling.seed is None
                else replace(sampling, seed=(sampling.seed + number) % 2**63)
            )
            detokenizer = None if tokenizer is None else Detokenizer(tokenizer, tokens)
            reader = Reader(expected) if expected.thinking or expected.tools else None
            writer = Writer(len(tokens), detokenizer, StopStrings(stop), reader)
            own = constraint.copy() if constraint and number else constraint
            return Request(History(seeded, tokens[:]), writer, steps, least, ends, own, scored, images), writer

        return list(map(choice, range(count)))

    def _steps(self, prompt: Prompt, length: int, options: Options) -> int:
        most = options.max_new_tokens
        if switch("fit_cache", options.fit_cache) and most is not None and self._cache_tokens is not None:
            most = min(whole_number("max_new_tokens", most, 0), max(self._cache_tokens - length + 1, 1))
        with blaming("messages" if _is_conversation(prompt) else "prompt"):
            return count_steps(self._config, self._cache_tokens, length, most)

    def _constraint(self, forms: dict[str, Any], chat: ChatOptions, expected: Expected) -> Constraint:
        if chat.continue_final_message and expected.start != "reasoning":
            message = "a message that is continued cannot go with a constraint or a forced tool, which would begin anew"
            raise InputError(message, field="continue_final_message")
        if not expected.thinking and not expected.tools:
            return self._grammars.compile(**forms)
        form = only_form(forms) if forms and not chat.is_forced else None

        def write(grammar: Composition) -> str:
            return write_grammar(grammar, expected, chat.callable, form and grammar.form(*form))

        if form and expected.tools:
            self._grammars.compile(**forms)  # so that its faults are not laid to the tools
        return self._grammars.compose(form[0] if form and not expected.tools else "tools", write)

    def _needed(self, what: str) -> Any:
        if self._tokenizer is None:
            raise InputError(f"{what} needs a tokenizer; give the engine one")
        return self._tokenizer

    def _sampling(self, given: dict[str, Any], options: Options) -> Sampling:
        strings = _strings("dry_sequence_breakers", options.dry_sequence_breakers, _MOST_BREAKERS, LONGEST_STOP_STRING)
        if given.get("dry_multiplier") and strings:
            self._needed("DRY with dry_sequence_breakers other than []")
            if (breakers := self._breakers.get(strings)) is None:
                breakers = frozenset(n for n, text in enumerate(self._token_texts) if any(s in text for s in strings))
                self._breakers = {strings: breakers}
            given["dry_breakers"] = breakers
        sampling = Sampling(**given)
        with blaming("logit_bias"):
            token_ids("logit_bias", sampling.logit_bias or (), self._vocabulary)
        return self._suppressing(sampling)

    @cached_property
    def _token_texts(self) -> list[str]:
        tokens = [[token] for token in range(min(len(self._tokenizer), self._vocabulary))]
        return self._tokenizer.backend_tokenizer.decode_batch(tokens, skip_special_tokens=False)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._needed("a schema, regex or grammar"), self._vocabulary, self.ends)

    @cached_property
    def _template(self) -> Template:
        return Template(self._needed("a conversation"))

    @cached_property
    def _added(self) -> dict[str | None, int]:
        return {token.content: number for number, token in self._tokenizer.added_tokens_decoder.items()}

    def _tokens(self, prompt: Any, chat: ChatOptions) -> tuple["array[int]", Expected, list[PlacedImage]]:
        if _is_conversation(prompt):
            with blaming("messages"):
                images = Images(self._vision, self._room) if self._vision else None
                tokens, expected = self._template.encode(prompt, chat, self._check_size, images)
                return self._checked(tokens), expected, images.placed(tokens) if images else []
        if name := next((n for n in ("tools", "template_options", "continue_final_message") if getattr(chat, n)), None):
            raise InputError(f"{name} needs a conversation; give a list of messages as the prompt", field=name)
        with blaming("prompt"):
            if isinstance(prompt, str):
                self._check_size(prompt)
                prompt = encode_text(self._needed("a text"), prompt) if prompt else []
            return self._checked(prompt), Expected(), []

    def _checked(self, prompt: Any) -> "array[int]":
        try:
            tokens = np.asarray(prompt.cpu() if isinstance(prompt, Tensor) else prompt)
        except (ValueError, TypeError):
            tokens = np.asarray(None)
        if tokens.shape == (0,):
            raise InputError("the prompt is empty; give at least one token")
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise InputError(f"a prompt must be a text, a list of token ids or a list of messages, not {prompt!r:.80}")
        token_ids("the prompt", (tokens.min(), tokens.max()), self._vocabulary)
        return array("i", tokens.astype(np.int32).tobytes())

    def _check_size(self, text: str) -> None:
        """Refuses a hopeless text, at a cost that the room bounds. Its count of tokens is then a low estimate."""
        context, count = context_length(self._config), -(-len(text) // _LONGEST_TOKEN)
        is_hopeless = context is not None and count > context
        if not is_hopeless and len(text) > max(_SHORT_TEXT, 8 * self._room):
            slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
            counts = accumulate(len(encode(self._needed("a text"), each)) for each in slices)
            count = next((each for each in counts if each > 2 * self._room), 0)
            is_hopeless = count > 0
        if is_hopeless:
            holder = "the model's context is" if self._room == context else "the cache holds"
            message = f"the prompt has {len(text)} characters, but {holder} {self._room} tokens; shorten it"
            raise TooLongError(message, count, self._room)


def _is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
