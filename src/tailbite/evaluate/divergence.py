"""Comparing two models' predictions, position by position."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tailbite.convert.divergence import Divergence, Tally
from tailbite.convert.source.driver import LOGITS_AT_ONCE
from tailbite.errors import InputError
from tailbite.evaluate.reference import Recorded
from tailbite.hosted.forward import Forward


@torch.no_grad()
def compare(
    model: Any, reference: Any, rows: torch.Tensor, *, cache: Any = None, last: int | None = None,
    advance: Callable[[float], None] | None = None,
) -> Divergence:  # fmt: skip
    """Each of `rows` [rows, length] is its own context. `model` runs on `cache`; `advance` is told of tokens done.
    The reference is a model, or is `Recorded` on these rows. Only the `last` positions of a row count, by default all.

    What a query reads from a KVCache depends on its position alone, so a row in pieces gives what decoding would.
    """
    piece = max(LOGITS_AT_ONCE[model.device.type] // model.config.get_text_config().vocab_size, 128)
    skipped, tally = rows.shape[1] - (last or rows.shape[1]), Tally(model.device)
    for number, row in enumerate(rows.to(model.device).split(1)):
        if cache is not None:
            cache.reset()
        tested, original = Forward(model, cache), None if isinstance(reference, Recorded) else Forward(reference)
        for tokens in row[:, :skipped].split(piece, 1) if skipped else ():
            for forward in filter(None, (tested, original)):
                forward.logits(tokens, last=1)
            if advance:
                advance(tokens.shape[1])
        for start in range(skipped, row.shape[1], piece):
            columns = slice(start, start + piece)
            wanted = original.logits(row[:, columns]) if original else reference.logits(number, columns)
            tally.add(tested.logits(row[:, columns]), wanted, row[:, 1:][:, columns])
            if advance:
                advance(wanted.shape[1])
    if (result := tally.result()) is None:
        cause = "" if cache is None else ", or keys or values pass fp16's range; try without the cache"
        raise InputError(f"the logits of the model or of the reference are not finite: the weights are damaged{cause}")
    return replace(result, cache_bytes=getattr(cache, "nbytes", None))
