"""Running a model through its own code."""

import inspect
from collections.abc import Sequence as Items

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from tailbite.families.lengths import cache_keyword, rotary_follows_length
from tailbite.hosted import cached_text
from tailbite.hosted.kv_cache import KVCache
from tailbite.memory.sequence import Chunk, Sequence
from tailbite.memory.shared import Admission

# Tokens of all sequences in one pass over prompts. Packed weights are decoded once a pass: at these sizes that is about
# a tenth of the time. An 8B model's activations then take 0.4 GB on a GPU.
CHUNK_ROWS = {"cuda": 4096, "cpu": 1024}
# New tokens that follow a recurrent state one by one. With more, one pass over the whole text is quicker.
_FED_SINGLY = 16


class Forward:
    """A model bound to a cache: new tokens in, logits out. The one place that knows transformers' calling habits."""

    def __init__(self, model: PreTrainedModel, cache: Cache | None = None) -> None:
        keyword, parameters = cache_keyword(model), inspect.signature(model.forward).parameters
        self.model = model
        self.cache = DynamicCache(config=model.config) if cache is None else cache
        self._fixed = {keyword: self.cache, "use_cache": True, "return_dict": True}
        self._trims, self._takes_positions = "logits_to_keep" in parameters, "position_ids" in parameters

    def logits(self, tokens: Tensor, mask: Tensor | None = None, *, last: int = 0) -> Tensor:
        """tokens [batch, new], mask [batch, cached + new] -> [batch, the `last` columns or all, vocabulary]"""
        trimming = {"logits_to_keep": last} if self._trims else {}
        return self.model(input_ids=tokens, **self._positions(tokens, mask), **self._fixed, **trimming).logits[
            :, -last:
        ]

    def _positions(self, tokens: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """Left to themselves, some models (Bamba) start every pass at position 0."""
        if mask is not None:
            return {"attention_mask": mask, "position_ids": (mask.cumsum(1)[:, -tokens.shape[1] :] - 1).clamp_(min=0)}
        if not self._takes_positions:
            return {}
        positions = torch.arange(tokens.shape[1], device=tokens.device) + int(self.cache.get_seq_length())
        return {"position_ids": positions.expand_as(tokens)}


def _restarts(model: PreTrainedModel, cache: Cache) -> bool:
    """Whether it has transformers' recurrent states. Some (Mamba's) start afresh at each pass of several tokens."""
    stateful = getattr(model, "_is_stateful", False) or any(hasattr(layer, "conv_states") for layer in cache.layers)
    return stateful and not isinstance(cache, KVCache)


def rewind(model: PreTrainedModel, cache: Cache, text: Tensor, mask: Tensor | None, longest: int) -> int:
    """Cuts a cache back to the columns that it shares with `text`, less one, and notes that the rest comes next."""
    record, cached = cached_text.marked(model, text, mask, longest), int(cache.get_seq_length())
    shared = min(cached_text.shared_columns(model, cache, record), text.shape[1] - 1)
    if _restarts(model, cache) and text.shape[1] - shared > _FED_SINGLY:
        shared = shared if cached_text.has_embeddings(model, cache, len(text)) else 0
    if isinstance(cache, KVCache) and shared and cache.batch.can_truncate(shared):
        cache.crop(shared - cached)
    elif shared < cached or not shared:  # windowed and recurrent layers cannot go back
        empty(model, cache)
    cached_text.note(model, cache, cached := int(cache.get_seq_length()), record[:, cached:])
    return cached


def empty(model: PreTrainedModel, cache: Cache) -> None:
    if type(cache) is DynamicCache:  # the reset of an older transformers only zeroes what its layers hold
        cache.layers = DynamicCache(config=model.config).layers
    else:
        cache.reset()


class OwnCode:
    """A scheduler's runner and its memory in one: a single cache, whose sequences are the rows of every pass.

    In an engine that is one request at a time, each starting from what it shares with the one before.
    `padded` has the tokens and the mask, each [batch, columns], of prompts that differ in length.
    """

    runs_ahead = is_warm = recurrent = False
    pages_in_use = captures = 0

    def __init__(self, model: PreTrainedModel, cache: Cache, padded: tuple[Tensor, Tensor] | None = None) -> None:
        self._forward, self.device = Forward(model, cache), model.get_input_embeddings().weight.device
        self._prompts = None if padded is None else padded[0]
        self._mask = None if padded is None else padded[1].to(self.device)
        self._whole = rotary_follows_length(model.config) or _restarts(model, cache)

    @property
    def memory(self) -> "OwnCode":
        return self

    @property
    def nbytes(self) -> int:
        if isinstance(cache := self._forward.cache, KVCache):
            return cache.nbytes
        held = (getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values"))
        return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))

    def limits(self, singles: int, prompts: int, deepest: int, scoring: bool) -> tuple[int, int]:
        """A rectangle cannot be cut by sequence, so `forward` cuts it by column."""
        return (
            (1 << 40, 1 << 40)
            if self._whole or singles + prompts > 1
            else (256 if scoring else CHUNK_ROWS[self.device.type], 1)
        )

    def forward(self, chunks: Items[Chunk], chosen: Tensor | None) -> Tensor:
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
            for columns in [range(n, n + 1) for n in range(new)] if cached and _restarts(model, cache) else cuts:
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
