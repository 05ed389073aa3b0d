"""Comparing two models' predictions, position by position."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tailbite.errors import InputError
from tailbite.hosted.own_code import Forward

# Logits held at once for each model: 64 MB, or 512 MB on a GPU, where every piece decodes the packed layers anew.
_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}


@dataclass(frozen=True)
class Divergence:
    kl: float  # KL(reference || model) in nats, the mean over all positions that count
    top1_agreement: float
    perplexity: float  # over the positions that have a next token in their row
    reference_perplexity: float
    tokens: int
    cache_bytes: int | None  # with one row in it; None without a paged cache


@torch.no_grad()
def compare(
    model: Any, reference: Any, rows: torch.Tensor, *, cache: Any = None, last: int | None = None,
    advance: Callable[[int], None] | None = None,
) -> Divergence:  # fmt: skip
    """Each of `rows` [rows, length] is its own context. `model` runs on `cache`; `advance` is told of tokens done.
    Only the `last` positions of a row count, by default all.

    What a query reads from a KVCache depends on its position alone, so a row in pieces gives what decoding would.
    """
    piece = max(_LOGITS[model.device.type] // reference.config.get_text_config().vocab_size, 128)
    skipped = rows.shape[1] - (last or rows.shape[1])
    totals = torch.zeros(4, dtype=torch.float64, device=model.device)
    for row in rows.to(model.device):
        if cache is not None:
            cache.reset()
        tested, original = Forward(model, cache), Forward(reference)
        for tokens in row[None, :skipped].split(piece, 1) if skipped else ():
            tested.logits(tokens, last=1)
            original.logits(tokens, last=1)
            if advance:
                advance(tokens.shape[1])
        for start in range(skipped, len(row), piece):
            tokens = row[None, start : start + piece]
            log_q = tested.logits(tokens)[0].float().log_softmax(-1)
            log_p = original.logits(tokens)[0].float().log_softmax(-1)
            totals += _sums(log_p, log_q, row[start + 1 : start + piece + 1])
            if advance:
                advance(tokens.shape[1])
    if not totals.isfinite().all():
        cause = "" if cache is None else ", or keys or values pass fp16's range; try without the cache"
        raise InputError(f"the logits of the model or of the reference are not finite: the weights are damaged{cause}")
    kl, agreeing, loss, reference_loss = totals.tolist()
    counted = rows[:, skipped:].numel()
    predicted = counted - len(rows)
    return Divergence(
        kl / counted,
        agreeing / counted,
        math.exp(min(loss / predicted, 700)),  # a double overflows past e^709
        math.exp(min(reference_loss / predicted, 700)),
        counted,
        getattr(cache, "nbytes", None),
    )


def _sums(log_p: torch.Tensor, log_q: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    per_position = (
        (log_p - log_q).mul_(log_p.exp()).sum(-1),
        log_p.argmax(-1) == log_q.argmax(-1),
        -log_q.gather(1, following[:, None]),
        -log_p.gather(1, following[:, None]),
    )
    return torch.stack([values.sum(dtype=torch.float64) for values in per_position])
