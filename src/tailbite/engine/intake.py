"""From a caller's prompt and options to a request, or to an error that names what is wrong. On the caller's thread."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from tailbite.engine.checks import count_steps, model_stop_tokens, token_ids
from tailbite.engine.grammar import Grammars
from tailbite.engine.request import Request
from tailbite.engine.sampler import History
from tailbite.engine.sampling import MOST_LOGPROBS, Sampling, whole_number
from tailbite.engine.stop_strings import StopStrings
from tailbite.engine.stream import Writer
from tailbite.engine.text import Detokenizer, Message, encode_chat, encode_text, end_tokens
from tailbite.errors import CapacityError, InputError
from tailbite.families.lengths import context_length

Prompt: TypeAlias = str | Sequence[int] | Sequence[Message] | Tensor | np.ndarray

MOST_STOP_STRINGS, LONGEST_STOP_STRING = 256, 1024
_MOST_BREAKERS = 64
_LONGEST_TOKEN = 128  # characters; a text that would be too long even in such tokens is not worth tokenizing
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


_OTHERS = {field.name for field in fields(Options)}


def _strings(name: str, given: object, most: int, longest: int) -> tuple[str, ...]:
    strings = (given,) if isinstance(given, str) else tuple(given) if isinstance(given, list | tuple | set) else None
    if strings is None or len(strings) > most or not all(isinstance(s, str) and 0 < len(s) <= longest for s in strings):
        raise InputError(f"{name} must be at most {most} strings of 1 to {longest} characters, not {given!r:.80}")
    return strings


class Intake:
    def __init__(self, model: PreTrainedModel, tokenizer: Any, cache_tokens: int | None) -> None:
        self._config, self._tokenizer, self._cache_tokens = model.config, tokenizer, cache_tokens
        self._vocabulary = model.config.get_text_config().vocab_size
        ends = model_stop_tokens(model) if tokenizer is None else end_tokens(tokenizer, model_stop_tokens(model))
        self._stop = () if tokenizer is None else getattr(model.generation_config, "stop_strings", None) or ()
        self._ends = frozenset(token for token in ends if 0 <= token < self._vocabulary)
        self._breakers: dict[tuple[str, ...], frozenset[int]] = {}

    def request(self, prompt: Prompt, given: dict[str, Any]) -> tuple[Request, Writer]:
        if unknown := given.keys() - _SAMPLING - _OTHERS:
            raise InputError(
                f"there is no option {min(unknown)!r:.80}; the options are {', '.join(sorted(_SAMPLING | _OTHERS))}"
            )
        given = {name: value for name, value in given.items() if value is not None or name == "max_new_tokens"}
        options = Options(**{name: given[name] for name in given.keys() & _OTHERS})
        sampling = self._sampling({name: given[name] for name in given.keys() & _SAMPLING}, options)
        forms = {name: given[name] for name in ("json_schema", "regex", "grammar") if name in given}
        usual_stop = () if forms else self._stop
        stop = _strings(
            "stop", usual_stop if options.stop is None else options.stop, MOST_STOP_STRINGS, LONGEST_STOP_STRING
        )
        ends = self._ends
        if options.stop_tokens is not None:
            ends = frozenset(token_ids("stop_tokens", options.stop_tokens, self._vocabulary))
        scored = options.prompt_logprobs
        scored = None if scored is None else whole_number("prompt_logprobs", scored, 0, MOST_LOGPROBS)
        tokens = self._tokens(prompt)
        steps = count_steps(self._config, self._cache_tokens, len(tokens), options.max_new_tokens)
        most = steps if options.max_new_tokens is None else options.max_new_tokens
        least, constraint = whole_number("min_new_tokens", options.min_new_tokens, 0, most), None
        if forms:
            endings = {"min_new_tokens": least, "stop": stop, "stop_tokens": ends - self._ends}
            if rival := next((name for name, value in endings.items() if value), None):
                raise InputError(f"{rival} cannot go with {min(forms)}, which says itself where the answer ends")
            constraint, ends = self._grammars.compile(**forms), self._ends
        tokenizer = self._needed("stop") if stop else self._tokenizer
        writer = Writer(len(tokens), None if tokenizer is None else Detokenizer(tokenizer, tokens), StopStrings(stop))
        return Request(History(sampling, tokens), writer, steps, least, ends, constraint, scored), writer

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
        token_ids("logit_bias", sampling.logit_bias or (), self._vocabulary)
        return sampling

    @cached_property
    def _token_texts(self) -> list[str]:
        tokens = [[token] for token in range(min(len(self._tokenizer), self._vocabulary))]
        return self._tokenizer.backend_tokenizer.decode_batch(tokens, skip_special_tokens=False)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._needed("a schema, regex or grammar"), self._vocabulary, self._ends)

    def _tokens(self, prompt: Any) -> "array[int]":
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            prompt = encode_text(self._needed("a text"), prompt) if prompt else []
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            if not all(isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in prompt):
                raise InputError("each message of a conversation must be a dictionary with a role")
            if not all(isinstance(each.get("content"), str | list | tuple | None) for each in prompt):
                raise InputError("the content of a message must be a text or a list of parts")
            self._check_characters(sum(len(str(each.get("content"))) for each in prompt))
            prompt = encode_chat(self._needed("a conversation"), prompt)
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

    def _check_characters(self, count: int) -> None:
        if (context := context_length(self._config)) is not None and count > context * _LONGEST_TOKEN:
            raise CapacityError(
                f"the prompt has {count} characters, but the model's context is {context} tokens; shorten it"
            )
