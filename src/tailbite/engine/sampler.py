"""Choosing the next token of many requests at once, each by its own options."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.engine.sampling import Sampling
from tailbite.rowwise.choice import cpu
from tailbite.rowwise.choice.rules import Chosen, Draw, Text

__all__ = ["Choice", "Chosen", "Draw", "History", "Sampler"]


class History(Text):
    """A request's options and its text, to which the caller appends each token before the next is chosen."""

    sampling: Sampling

    def __init__(self, sampling: Sampling, tokens: "array[int]") -> None:
        seed = int(torch.randint(2**63 - 1, (), device="cpu")) if sampling.seed is None else sampling.seed
        super().__init__(sampling, tokens, len(tokens), seed)


class Choice(NamedTuple):
    tokens: Tensor  # int32 [draws] on the device; an id of the vocabulary even with a fault
    wait: Callable[[], list[Chosen]]  # for this choice, and not for what has been queued since


class Sampler:
    """For one thread. A token depends only on the seed, the text and the row of logits, so a choice can be repeated."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def choose(self, logits: Tensor, draws: Sequence[Draw]) -> Choice:
        """logits: fp16, bf16 or fp32 [rows, vocabulary]. The host waits for no GPU."""
        chosen = [cpu.choose(logits, draw) for draw in draws]
        return Choice(torch.tensor([each.token for each in chosen], dtype=torch.int32), lambda: chosen)

    def forget(self, history: History) -> None:
        """Frees what the device holds for it, if anything."""
