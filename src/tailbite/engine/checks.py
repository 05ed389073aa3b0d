"""What both an engine and `generate` check of a request before any work."""

import operator
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedModel

from tailbite.engine.sampling import whole_number
from tailbite.errors import CapacityError, InputError
from tailbite.families.lengths import context_length

_ENDLESS = 1 << 20  # new tokens, for a model that states no context


def check_model(model: object) -> None:
    if not hasattr(model, "generation_config") or not hasattr(model, "get_decoder"):
        raise InputError(f"model must be one as tailbite.load gives it, not {type(model).__name__}")


def model_stop_tokens(model: PreTrainedModel) -> set[int]:
    """`load` gathers them from all of a checkpoint's files. Other loaders may leave them in the configuration alone."""
    places = model.generation_config, model.config, model.config.get_text_config()
    stop = next((stop for place in places if (stop := getattr(place, "eos_token_id", None)) is not None), ())
    return {stop} if isinstance(stop, int) else set(stop)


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
    if (context := context_length(config)) is not None:
        if longest > context:
            raise CapacityError(f"the prompt has {longest} tokens, but the model's context is {context}; shorten it")
        steps = min(steps, context - longest + 1)
    needed = longest + max(steps - 1, 0)  # the last token is never fed back
    if limit is not None and needed > limit:
        raise CapacityError(
            f"the cache holds {limit} tokens, but a prompt of {longest} and {steps} new tokens need {needed}; "
            "make it larger or ask for fewer"
        )
    return steps
