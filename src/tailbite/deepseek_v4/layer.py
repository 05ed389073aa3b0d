"""A whole attention layer of DeepSeek-V4, over the weights of transformers' module."""

from collections.abc import Sequence
from itertools import accumulate
from numbers import Integral
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor

from tailbite.deepseek_v4.attention import Attention, Projections, dtype_of, input_modules
from tailbite.deepseek_v4.layer_cache import LayerCache
from tailbite.errors import InputError
from tailbite.runtime.checks import FLOATS, check_count, check_tensor

_PARTS = "config", "q_a_proj", "q_a_norm", "q_b_proj", "kv_proj", "kv_norm", "o_a_proj", "o_b_proj", "sinks"


def _projected(projection: Any, hidden: Tensor) -> Tensor:
    return projection(hidden.to(dtype_of(projection) or hidden.dtype))


def _projections(module: Any) -> Projections:
    def inputs(hidden: Tensor) -> list[Tensor]:
        low_rank, *others = (_projected(each, hidden) for each in input_modules(module))
        return [module.q_a_norm(low_rank).to(hidden.dtype), *others]

    return Projections(
        inputs,
        module.q_b_proj,
        lambda low_rank: module.compressor.indexer.q_b_proj(low_rank),
        lambda hidden: _projected(module.compressor.indexer.scorer.weights_proj, hidden),
        lambda groups: module.o_b_proj(module.o_a_proj(groups).flatten(1)),
    )


class AttentionLayer:
    """Runs a `DeepseekV4Attention` of transformers, such as `model.layers[2].self_attn`, on FP8 caches.

    The module's projections are called as they are, so they may be quantized. Its norms' weights, biases and sinks are
    copied: load the module and move it to its device first.
    """

    def __init__(self, module: Any) -> None:
        if missing := [name for name in (*_PARTS, "compressor") if not hasattr(module, name)]:
            raise InputError(f"{type(module).__name__} has no {missing[0]}: pass a DeepseekV4Attention")
        self._module, self._attention = module, Attention(module)
        self.device, self.ratio = self._attention.device, self._attention.ratio
        self._dtypes = [dtype] if (dtype := dtype_of(module.q_a_proj)) else list(FLOATS)
        self._identity = uuid4()  # a copy of a cache keeps it

    def new_cache(self, sequences: int, max_tokens: int, *, chunk_tokens: int = 2048) -> LayerCache:
        """Room for `max_tokens` in each sequence. A longer input than `chunk_tokens` a sequence runs in pieces."""
        return LayerCache(self._identity, self._attention, sequences, max_tokens, chunk_tokens)

    @torch.compiler.disable
    @torch.no_grad()
    def __call__(self, hidden: Tensor, cache: LayerCache, *, counts: Sequence[int] | None = None) -> Tensor:
        """The layer's output for each sequence's next tokens, which the cache takes in.

        hidden is [sequences, tokens, width]; or [tokens, width], with counts[s] rows for sequence s, one after another.
        """
        if not isinstance(cache, LayerCache) or cache.owner != self._identity:
            raise InputError("cache must come from this layer's new_cache: each layer has a cache of its own")
        leading: list[int | str] = [cache.sequences, "tokens"] if counts is None else ["tokens"]
        check_tensor("hidden", hidden, self._dtypes, [*leading, self._module.config.hidden_size], self.device)
        rows = hidden.flatten(0, -2)
        counts = [hidden.shape[1]] * cache.sequences if counts is None else _checked(counts, cache.sequences, len(rows))
        cache.check_room(counts)
        if not len(rows):
            return torch.empty_like(hidden)
        with torch.autocast(self.device.type, enabled=False):  # it would lower the precision of a CPU's attention
            out = (self._run if max(counts) <= cache.chunk_tokens else self._run_in_pieces)(rows, cache, counts)
        cache.commit(counts)
        return out.view(hidden.shape)

    def _run_in_pieces(self, hidden: Tensor, cache: LayerCache, counts: list[int]) -> Tensor:
        out, starts = torch.empty_like(hidden), [0, *accumulate(counts)]
        for done in range(0, max(counts), cache.chunk_tokens):
            now = [min(max(count - done, 0), cache.chunk_tokens) for count in counts]
            pieces = [slice(start + done, start + done + count) for start, count in zip(starts, now, strict=False)]
            results = self._run(torch.cat([hidden[piece] for piece in pieces]), cache, now)
            for piece, result in zip(pieces, results.split(now), strict=True):
                out[piece] = result
        return out

    def _run(self, hidden: Tensor, cache: LayerCache, counts: list[int]) -> Tensor:
        rows = cache.advance(counts)
        out = self._attention(hidden, _projections(self._module), rows, cache.window, cache.compressed)
        # In a CUDA graph nothing can raise.
        return out.masked_fill(rows.positions[:, None] >= cache.max_tokens, torch.nan) if cache.is_capturing() else out


def _checked(counts: Sequence[int], sequences: int, rows: int) -> list[int]:
    if not isinstance(counts, Sequence) or len(counts) != sequences:
        raise InputError(f"counts must be a list with a number for each of the cache's {sequences} sequences")
    counts = [int(count) if isinstance(count, Integral) else count for count in counts]  # numpy's, too
    for count in counts:
        check_count("each of counts", count, 0, rows)
    if sum(counts) != rows:
        raise InputError(f"counts add up to {sum(counts)}, but hidden has {rows} rows")
    return counts
