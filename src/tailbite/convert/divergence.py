"""How far one model's predictions are from another's, summed over pieces of text."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Divergence:
    kl: float  # KL(reference || model) in nats, the mean over all positions that count
    top1_agreement: float
    perplexity: float  # over the positions that have a next token in their row
    reference_perplexity: float
    tokens: int
    cache_bytes: int | None = None  # with one row in it; None without a paged cache


class Tally:
    def __init__(self, device: torch.device) -> None:
        self._totals = torch.zeros(4, dtype=torch.float64, device=device)
        self._counted = self._predicted = 0

    def add(self, logits: torch.Tensor, reference: torch.Tensor, following: torch.Tensor) -> None:
        """Logits [rows, positions, vocabulary], and the next tokens, which are one fewer at the end of a row."""
        log_q, log_p = (each.log_softmax(-1, dtype=torch.float32) for each in (logits, reference))
        following = following.to(log_q.device)[..., None]
        per_position = (
            (log_p - log_q).mul_(log_p.exp()).sum(-1),
            log_p.argmax(-1) == log_q.argmax(-1),
            -log_q.gather(2, following),
            -log_p.gather(2, following),
        )
        self._totals += torch.stack([values.sum(dtype=torch.float64) for values in per_position])
        self._counted += logits.shape[:2].numel()
        self._predicted += following.numel()

    def result(self) -> Divergence | None:
        """None if any logit was not finite."""
        if not self._totals.isfinite().all():
            return None
        kl, agreeing, *losses = self._totals.tolist()
        own, reference = (math.exp(min(loss / self._predicted, 700)) for loss in losses)  # a double ends at e^709
        return Divergence(kl / self._counted, agreeing / self._counted, own, reference, self._counted)
