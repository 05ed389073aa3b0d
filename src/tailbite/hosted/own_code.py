"""The runner of a model that is not fused."""

from collections.abc import Sequence as Items

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from tailbite.checkpoint.narrow_embedding import weight_like
from tailbite.families.lengths import rotary_follows_length
from tailbite.hosted import cached_text
from tailbite.hosted.forward import Forward
from tailbite.hosted.kv_cache import KVCache
from tailbite.hosted.rewinding import empty, restarts, rewind
from tailbite.memory.sequence import Chunk, Sequence
from tailbite.memory.shared import Admission
from tailbite.memory.step import CHUNK_ROWS, Limits


class OwnCode:
    """A scheduler's runner and its memory in one: a single cache, whose sequences are the rows of every pass.

    In an engine that is one request at a time, each starting from what it shares with the one before.
    `padded` has the tokens and the mask, each [batch, columns], of prompts that differ in length.
    """

    runs_ahead = is_warm = recurrent = False
    pages_in_use = captures = 0

    def __init__(self, model: PreTrainedModel, cache: Cache, padded: tuple[Tensor, Tensor] | None = None) -> None:
        self._forward, self.device = Forward(model, cache), weight_like(model.get_input_embeddings()).device
        self._prompts = None if padded is None else padded[0]
        self._mask = None if padded is None else padded[1].to(self.device)
        self._whole = rotary_follows_length(model.config) or restarts(model, cache)

    @property
    def memory(self) -> "OwnCode":
        return self

    @property
    def nbytes(self) -> int:
        if isinstance(cache := self._forward.cache, KVCache):
            return cache.nbytes
        held = (getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values"))
        return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))

    def limits(self, singles: int, prompts: int, deepest: int, scoring: bool) -> Limits:
        """A rectangle cannot be cut by sequence, so `forward` cuts it by column."""
        if self._whole or singles + prompts > 1:
            return Limits(1 << 40, 1 << 40)
        return Limits(256 if scoring else CHUNK_ROWS[self.device.type], 1)

    def forward(self, chunks: Items[Chunk], choice: object) -> Tensor:
        model, cache, wanted = self._forward.model, self._forward.cache, max(chunk.logits for chunk in chunks)
        cached, seats = int(cache.get_seq_length()), [chunk.sequence.seat for chunk in chunks]
        tokens, self._prompts = None if self._prompts is None else self._prompts[:, cached:], None
        if tokens is None:
            tokens = torch.tensor(
                [list(chunk.tokens) for chunk in sorted(chunks, key=lambda chunk: chunk.sequence.seat)]
            )
            self._mask = None if self._mask is None else torch.nn.functional.pad(self._mask, (0, 1), value=True)
        ids, new = tokens.to(self.device, torch.int64), tokens.shape[1]
        cuts = [range(new)] if self._whole or wanted > 1 else _cuts(len(chunks), new, self.device)
        try:
            for columns in [range(n, n + 1) for n in range(new)] if cached and restarts(model, cache) else cuts:
                seen = None if self._mask is None else self._mask[:, : cached + columns.stop]
                logits = self._forward.logits(ids[:, columns.start : columns.stop], seen, last=max(wanted, 1))
        except BaseException:
            if not isinstance(cache, KVCache):  # its layers may now differ in length
                cached_text.keep(cache, columns=0)
            raise
        longest = max(chunk.horizon for chunk in chunks)
        cached_text.note(model, cache, cached, cached_text.marked(model, tokens, self._mask, longest))
        return logits[seats].flatten(0, 1)

    def warm_up(self) -> None:
        """It captures nothing."""

    def admit(self, tokens: np.ndarray, key: object, *, reuse: bool = True) -> Admission:
        model, cache = self._forward.model, self._forward.cache
        if not reuse:
            empty(model, cache)
        return Admission(Sequence(0, rewind(model, cache, torch.from_numpy(tokens)[None], None, len(tokens))), None)

    def most_at_once(self, sequence: Sequence) -> None:
        return None

    def extend(self, sequences: Items[Sequence], ends: Items[int]) -> None:
        """The cache grows as it is written."""

    def commit(self, sequences: Items[Sequence], accepted: Items[int]) -> None:
        for sequence, count in zip(sequences, accepted, strict=True):
            sequence.length += count

    def remember(self, sequence: Sequence, tokens: np.ndarray, key: object) -> object:
        """The cache holds the last text, and no other."""
        return self._forward.cache

    def forget(self, prefix: object) -> None:
        cached_text.keep(self._forward.cache, columns=0)

    def release(self, sequence: Sequence) -> None:
        """What it holds serves the next request."""


def _cuts(batch: int, length: int, device: torch.device) -> list[range]:
    """Cuts a prompt's columns into runs of about equal length."""
    rows = CHUNK_ROWS[device.type]
    # Each run costs a CPU some time for every sequence, so with ever narrower ones a batch would cost its square.
    count = -(-length // max(rows // batch, rows // 16 if device.type == "cpu" else 1))
    return [range(length * i // count, length * (i + 1) // count) for i in range(count)]
