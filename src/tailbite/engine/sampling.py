"""Choosing the next token from logits."""

import math
from dataclasses import dataclass

import torch

from tailbite.errors import InputError
from tailbite.rowwise import kernels as rowwise


@dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, then top-p. A temperature of 0 takes the likeliest token."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k must be 1 or more, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.seed is not None and not 0 <= self.seed < 2**63:
            raise InputError(f"seed must be between 0 and 2^63 - 1, not {self.seed}")

    def generator(self, device: torch.device) -> torch.Generator | None:
        return None if self.seed is None else torch.Generator(device).manual_seed(self.seed)

    def choose(self, logits: torch.Tensor, generator: torch.Generator | None) -> tuple[torch.Tensor, torch.Tensor]:
        """logits [batch, vocabulary] -> tokens [batch], and each row's largest logit. The host waits for no GPU."""
        if self.temperature == 0:
            quick = logits.is_cuda and logits.itemsize == 2 and rowwise.in_reach(logits)
            peaks, tokens = rowwise.largest(logits) if quick else logits.max(-1)
            return tokens, peaks
        order = total = None
        if self.top_k is not None and self.top_k < logits.shape[1]:
            logits, order = logits.topk(self.top_k)
        elif self.top_p < 1 and logits.is_cuda:
            logits, order = logits.sort(descending=True)
        elif self.top_p < 1:  # a CPU would sort for milliseconds, and tokens this rare cannot add up to 1 - top_p
            weights = self._weights(logits, logits.amax(-1, keepdim=True))
            total = weights.sum(-1, keepdim=True, dtype=torch.float64)
            candidates = (weights >= total * (1 - self.top_p) / logits.shape[1]).sum(-1)
            logits, order = logits.topk(max(int(candidates.max()), 1))
        peaks = logits.amax(-1, keepdim=True) if order is None else logits[:, :1]
        running = self._weights(logits, peaks).cumsum(-1, dtype=torch.float64)
        kept = running[:, -1:]
        if self.top_p < 1:
            kept = running.gather(-1, _first_reaching(running, (kept if total is None else total) * self.top_p))
        share = 1 - torch.rand(kept.shape, generator=generator, dtype=kept.dtype, device=kept.device)
        drawn = _first_reaching(running, share * kept)
        return (drawn if order is None else order.gather(-1, drawn))[:, 0], peaks[:, 0]

    def _weights(self, logits: torch.Tensor, peaks: torch.Tensor) -> torch.Tensor:
        return (logits.float() - peaks).div_(max(self.temperature, torch.finfo(torch.float32).tiny)).exp_()


def _first_reaching(running: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    """[batch, 1]: a column in each row, even if the row is not finite."""
    return torch.searchsorted(running, amounts).clamp_(max=running.shape[1] - 1)
