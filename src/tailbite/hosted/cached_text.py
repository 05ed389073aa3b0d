"""Which tokens a cache holds, so that no text is ever continued on the keys of another.

A record is kept on the cache, of any kind. It has a number for each column: the token, marked if LongRoPE turned its
key by the long frequencies, or UNKNOWN if a pass was given no tokens or was not seen.
"""

import inspect
from typing import Any

import numpy as np
from torch import Tensor

from tailbite.errors import InputError
from tailbite.hosted.own_code import cache_keyword, rotary_switch

UNKNOWN, _LONG = -1, 1 << 40
_RECORD = "_tailbite_text"


def marked(tokens: Tensor, config: Any, longest: int) -> np.ndarray:
    """The record of `tokens` [batch, columns] in a pass whose longest text has `longest` tokens."""
    switch = rotary_switch(config)
    return tokens.cpu().numpy().astype(np.int64) + _LONG * (switch is not None and longest > switch)


def held(cache: Any, batch: int) -> np.ndarray:
    """[batch, cached columns]"""
    columns, record = int(cache.get_seq_length()), getattr(cache, _RECORD, None)
    found = np.full((batch, columns), UNKNOWN, np.int64)
    if record is not None and len(record) == batch:
        found[:, : record.shape[1]] = record[:, :columns]
    return found


def note(cache: Any, record: np.ndarray) -> None:
    """The record may run past the cache, as long as those are the columns that come next."""
    setattr(cache, _RECORD, record)


def select(cache: Any, rows: list[int]) -> None:
    if (record := getattr(cache, _RECORD, None)) is not None:
        note(cache, record[rows] if max(rows) < len(record) else record[:0])


def shared_columns(cache: Any, text: np.ndarray) -> int:
    """The cached columns before the first that is known to differ from the `marked` text."""
    record = held(cache, len(text))[:, : text.shape[1]]
    differs = ((record != text[:, : record.shape[1]]) & (record != UNKNOWN)).any(0)
    return int(differs.argmax()) if differs.any() else record.shape[1]


def watch(model: Any) -> None:
    """Keep the record of a KVCache through the model's own `forward` and `generate`."""
    if _note_pass not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_note_pass, with_kwargs=True)
        if hasattr(model, "prepare_inputs_for_generation") and "prepare_inputs_for_generation" not in vars(model):
            model.prepare_inputs_for_generation = _StepInputs(model)


def _paged(arguments: dict[str, Any]) -> Any:
    cache = arguments.get("cache", arguments.get("past_key_values"))
    return cache if hasattr(cache, "core") else None


def _note_pass(model: Any, given: tuple[Any, ...], arguments: dict[str, Any]) -> None:
    if (cache := _paged(arguments)) is None:
        return
    tokens, mask = given[0] if given else arguments.get("input_ids"), arguments.get("attention_mask")
    if not isinstance(tokens, Tensor) or tokens.dim() != 2:
        note(cache, held(cache, max(cache.batch_size, 1)))
        return
    longest = (
        int(mask.sum(1).max()) if mask is not None and mask.dim() == 2 else cache.get_seq_length() + tokens.shape[1]
    )
    note(cache, np.concatenate([held(cache, len(tokens)), marked(tokens, model.config, longest)], 1))


class _StepInputs:
    """Stands in for a model's `prepare_inputs_for_generation`, which some settings make misuse a given cache."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._usual)

    @property
    def _usual(self) -> Any:
        return type(self._model).prepare_inputs_for_generation.__get__(self._model)

    def __call__(self, input_ids: Tensor, *given: Any, **arguments: Any) -> dict[str, Any]:
        if (cache := _paged(arguments)) is None:
            return self._usual(input_ids, *given, **arguments)
        keyword, (batch, columns), cached = cache_keyword(self._model), input_ids.shape, cache.get_seq_length()
        if arguments.get("use_cache") is False:  # every step would feed the whole text again
            arguments |= {
                "use_cache": True,
                "next_sequence_length": arguments.get("next_sequence_length") or columns - cached,
            }
        new = arguments.get("next_sequence_length")
        if cached and new is not None and cached + new == columns and arguments.get("is_first_iteration"):
            record = held(cache, batch)
            if new < 1 or ((record % _LONG != input_ids[:, :cached].cpu().numpy()) & (record != UNKNOWN)).any():
                raise InputError("the KVCache holds another text than the start of input_ids; crop it or reset it")
        inputs = self._usual(input_ids, *given, **arguments)
        if inputs.get(keyword) is not cache:  # Phi-3 drops its cache where LongRoPE switches, to compute all anew
            cache.reset()
            inputs = self._usual(input_ids, *given, **arguments | {keyword: None, "next_sequence_length": None})
        return inputs | {keyword: cache}
