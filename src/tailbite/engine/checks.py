"""What both an engine and `generate` check of a request before any work."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from tailbite.engine.sampling import LARGEST_BIAS, Sampling, whole_number
from tailbite.errors import CapacityError, InputError, TooLongError
from tailbite.families.lengths import context_length

_ENDLESS = 1 << 20  # new tokens, for a model that states no context


class Configured(Protocol):
    """A model, or as much of one as a request is checked against."""

    config: Any
    generation_config: Any


def check_model(model: object) -> None:
    if not hasattr(model, "generation_config") or not hasattr(model, "get_decoder"):
        raise InputError(f"model must be one as tailbite.load gives it, not {type(model).__name__}")


def model_stop_tokens(model: Configured) -> set[int]:
    """`load` gathers them from all of a checkpoint's files. Other loaders may leave them in the configuration alone."""
    places = model.generation_config, model.config, model.config.get_text_config()
    stop = next((stop for place in places if (stop := getattr(place, "eos_token_id", None)) is not None), ())
    return {stop} if isinstance(stop, int) else set(stop)


def suppressing(model: Configured, sampling: Sampling) -> Sampling:
    """Rules out the model's `suppress_tokens`, as Gemma 4 12B needs, but for those that have a bias already."""
    if not (listed := getattr(model.generation_config, "suppress_tokens", None)):
        return sampling
    tokens = token_ids("suppress_tokens in generation_config.json", listed, model.config.get_text_config().vocab_size)
    return replace(sampling, logit_bias=dict.fromkeys(tokens, -LARGEST_BIAS) | dict(sampling.logit_bias or {}))


def sampling_defaults(model: Configured) -> dict[str, Any]:
    """What its generation_config.json sets, as far as these are values that a request could have."""
    defaults = {}
    for name in "temperature", "top_k", "top_p", "min_p", "repetition_penalty":
        if (value := getattr(model.generation_config, name, None)) is not None:
            with suppress(InputError):  # such as a top_k of 0, which is off
                defaults[name] = getattr(Sampling(**{name: value}), name)
    return defaults


def token_ids(name: str, given: Iterable[Any], vocabulary: int | None = None) -> set[int]:
    try:
        items: Iterable[Any] = [given] if isinstance(given, bytes) else given
        tokens = set(map(operator.index, items))
    except TypeError as error:
        raise InputError(f"{name} must be a list of token ids, not {given!r:.80}; use convert_tokens_to_ids") from error
    if vocabulary is not None and (outside := [token for token in tokens if not 0 <= token < vocabulary]):
        raise InputError(f"{name} has the token {outside[0]}, outside the model's 0..{vocabulary - 1}")
    return tokens


def count_steps(config: Any, limit: int | None, longest: int, max_new_tokens: int | None) -> int:
    """The tokens that can follow a prompt of `longest`. Refuses what the context or a cache of `limit` cannot hold.

    With no `max_new_tokens` they are as many as both have room for.
    """
    if max_new_tokens is None:
        steps = _ENDLESS if limit is None else max(limit - longest + 1, 1)
    else:
        steps = whole_number("max_new_tokens", max_new_tokens, 0)
    context = context_length(config)
    most = min(context or longest, limit or longest)
    if context is not None:
        if longest > context:
            message = f"the prompt has {longest} tokens, but the model's context is {context}; shorten it"
            raise TooLongError(message, longest, most)
        steps = min(steps, context - longest + 1)
    needed = longest + max(steps - 1, 0)  # the last token is never fed back
    if limit is not None and needed > limit:
        message = (
            f"the cache holds {limit} tokens, but a prompt of {longest} and {steps} new tokens need {needed}; "
            "make it larger or ask for fewer"
        )
        raise (
            TooLongError(message, longest, most) if longest > limit else CapacityError(message, field="max_new_tokens")
        )
    return steps
