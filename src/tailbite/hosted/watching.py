"""Following a KVCache through a model's own `forward` and `generate`."""

import inspect
import weakref
from typing import Any

import numpy as np
from torch import Tensor
from transformers import Cache, PreTrainedModel

from tailbite.errors import InputError
from tailbite.families.lengths import cache_keyword
from tailbite.hosted import cached_text
from tailbite.hosted.batch import Batch

_ANOTHER_TEXT = "the KVCache holds another text than the start of the input; crop it or reset it"


def watch(model: PreTrainedModel) -> None:
    if _note_pass not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_note_pass, with_kwargs=True)
        if hasattr(model, "prepare_inputs_for_generation") and "prepare_inputs_for_generation" not in vars(model):
            model.prepare_inputs_for_generation = _StepInputs(model)


def paged_cache(arguments: dict[str, Any]) -> Cache | None:
    cache = arguments.get("cache", arguments.get("past_key_values"))
    return cache if isinstance(getattr(cache, "batch", None), Batch) else None


def _note_pass(model: PreTrainedModel, given: tuple[Any, ...], arguments: dict[str, Any]) -> None:
    if (cache := paged_cache(arguments)) is None:
        return
    tokens, embedded = given[0] if given else arguments.get("input_ids"), arguments.get("inputs_embeds")
    cached, mask = cache.get_seq_length(), arguments.get("attention_mask")
    if isinstance(tokens, Tensor) and tokens.dim() == 2:
        mask = mask if isinstance(mask, Tensor) and mask.shape == (len(tokens), cached + tokens.shape[1]) else None
        longest = cached + tokens.shape[1] if mask is None else int(mask.sum(1).max())
        columns = cached_text.marked(model, tokens, mask, longest)
    elif isinstance(embedded, Tensor) and embedded.dim() == 3:
        columns = np.full(embedded.shape[:2], cached_text.EMBEDDED)
    else:
        return
    if not cached or len(columns) == cache.batch_size:  # or else the pass is refused
        cached_text.note(model, cache, cached, columns)


class _StepInputs:
    """Stands in for a model's `prepare_inputs_for_generation`, which some settings make misuse a given cache."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = weakref.ref(model)  # or deleting a model would not free it at once

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._usual)

    @property
    def _usual(self) -> Any:
        model: PreTrainedModel = self._model()
        return type(model).prepare_inputs_for_generation.__get__(model)

    def __call__(self, input_ids: Tensor, *given: Any, **arguments: Any) -> dict[str, Any]:
        if (cache := paged_cache(arguments)) is None:
            return self._usual(input_ids, *given, **arguments)
        model, columns, cached = self._model(), input_ids.shape[1], cache.get_seq_length()
        new, keyword = arguments.get("next_sequence_length"), cache_keyword(model)
        if arguments.get("use_cache") is False:  # every step would feed the whole text again
            arguments |= {"use_cache": True, "next_sequence_length": (new := new or columns - cached)}
        is_whole = cached and new is not None and cached + new == columns and arguments.get("is_first_iteration")
        if is_whole and (cached >= columns or cached_text.contradicts(model, cache, input_ids[:, :cached])):
            raise InputError(_ANOTHER_TEXT)
        inputs = self._usual(input_ids, *given, **arguments)
        if inputs.get(keyword) is not cache:  # Phi-3 drops its cache where LongRoPE switches, to compute all anew
            cache.reset()
            inputs = self._usual(input_ids, *given, **arguments | {keyword: None, "next_sequence_length": None})
        return inputs | {keyword: cache}
