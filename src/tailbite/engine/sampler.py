"""Choosing the next token of many requests at once, each by its own options."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.engine.sampling import Sampling
from tailbite.errors import InputError
from tailbite.rowwise.choice import cuda
from tailbite.rowwise.choice.records import DRAFT_WORD, ROW_WORDS, Packed, Record, pack, unpack, upload
from tailbite.rowwise.choice.rules import LARGEST_VOCABULARY, Chosen, Draw, Text
from tailbite.runtime.transfer import lend

__all__ = ["Choice", "Chosen", "Draw", "History", "Sampler"]

_KINDS = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}


class History(Text):
    """A request's options and its text, to which the caller appends each token before the next is chosen."""

    sampling: Sampling

    def __init__(self, sampling: Sampling, tokens: "array[int]") -> None:
        seed = int(torch.randint(2**63 - 1, (), device="cpu")) if sampling.seed is None else sampling.seed
        super().__init__(sampling, tokens, len(tokens), seed)


class Choice(NamedTuple):
    """Its tensors are int32 [draws], on the device."""

    tokens: Tensor  # ids of the vocabulary, even with a fault
    faults: Tensor  # not 0 where there is one
    drafts: Tensor  # the last of each draw's, or -1; it has a stride
    wait: Callable[[], list[Chosen]]  # for this choice, and not for what has been queued since


class Sampler:
    """For one thread and one stream. A token depends only on its draw and its row, so a choice can be repeated."""

    def __init__(self, device: torch.device) -> None:
        self._records: dict[Text, Record] = {}
        self._sent: tuple[bytes, Tensor] | None = None
        self._run: Callable[[Tensor, int, Tensor, int, Packed, Tensor], Tensor | None] = cuda.run
        self._device = torch.empty(0, device=device).device  # with its index
        if self._device.type == "cuda":
            for kernel in cuda.kernels(self._device):
                kernel.load(self._device)
        else:
            from tailbite.rowwise.choice import cpu  # numba is slow to import

            self._run = cpu.run

    def choose(self, logits: Tensor, draws: Sequence[Draw]) -> Choice:
        """logits: fp16, bf16 or fp32 [rows, vocabulary], with any stride between rows. The host waits for no GPU."""
        self._check(logits, draws)
        draws, count, known = tuple(draws), len(draws), self._records
        if not count:
            none = logits.new_empty(0, dtype=torch.int32)
            return Choice(none, none, none, list)
        records = [known.get(draw.history) or self._admit(draw.history) for draw in draws]
        packed = pack(draws, records)
        if self._sent is None or self._sent[0] != packed.words:  # greedy rows are the same at every step
            self._sent = packed.words, upload(packed.words, self._device)
        size = count * (2 + packed.report_words)
        results = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=logits.is_cuda)
        kept = self._run(logits, _KINDS[logits.dtype], self._sent[1], count, packed, results)
        kept, fetched = results if kept is None else kept, lend(results, self._device)
        for draw, record in zip(draws, records, strict=True):
            record.stored = len(draw.history.tokens)
        drafts = self._sent[1][DRAFT_WORD : count * ROW_WORDS : ROW_WORDS]
        return Choice(
            kept[:count], kept[count : 2 * count], drafts, lambda: unpack(fetched(), draws, packed.report_words)
        )

    def forget(self, history: Text) -> None:
        """Frees what the device holds for it, if anything."""
        self._records.pop(history, None)

    def _admit(self, history: Text) -> Record:
        record = self._records[history] = Record(history, self._device)
        return record

    def _check(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        if logits.dim() != 2 or logits.dtype not in _KINDS or logits.device != self._device:
            raise InputError(
                f"logits must be fp16, bf16 or fp32 [rows, vocabulary] on {self._device}, "
                f"not {logits.dtype} {list(logits.shape)} on {logits.device}"
            )
        rows, vocabulary = logits.shape
        if not 0 < vocabulary <= LARGEST_VOCABULARY or (vocabulary > 1 and logits.stride(1) != 1):
            raise InputError(f"a row of logits must be 1 to {LARGEST_VOCABULARY} numbers that lie side by side")
        for row, _, _, _, forced, _ in draws:
            if not 0 <= row < rows or not 0 <= (forced or 0) < vocabulary:
                raise InputError(f"row {row} or forced token {forced} is outside logits of {rows} x {vocabulary}")
