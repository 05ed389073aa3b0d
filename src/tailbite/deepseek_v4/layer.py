"""A whole attention layer of DeepSeek-V4, over the weights of transformers' module."""

from collections.abc import Sequence
from itertools import accumulate
from numbers import Integral
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor

from tailbite.deepseek_v4.caches import codes
from tailbite.deepseek_v4.compressor.api import Compressor
from tailbite.deepseek_v4.indexer.api import choose_entries, quantize_queries
from tailbite.deepseek_v4.layer_cache import LayerCache, Step
from tailbite.deepseek_v4.rotary import rope_frequencies, rotate_in_place, rotated
from tailbite.deepseek_v4.sparse.api import sparse_attend
from tailbite.deepseek_v4.sparse.keys import Keys
from tailbite.errors import InputError, UnsupportedError
from tailbite.runtime.checks import FLOATS, check_count, check_tensor

_PARTS = "config", "q_a_proj", "q_a_norm", "q_b_proj", "kv_proj", "kv_norm", "o_a_proj", "o_b_proj", "sinks"


def _frequencies(config: Any, compressing: bool) -> Tensor:
    rope = config.rope_parameters["compress" if compressing else "main"]
    if rope["rope_type"] == "default":
        return rope_frequencies(rope["rope_theta"])
    if rope["rope_type"] != "yarn" or rope.get("attention_factor") != 1 or not rope.get("truncate", True):
        raise UnsupportedError(f"RoPE must be plain, or truncated YaRN with an attention_factor of 1, not {rope}")
    return rope_frequencies(
        rope["rope_theta"],
        factor=rope["factor"],
        original_length=rope["original_max_position_embeddings"],
        beta_fast=rope.get("beta_fast") or 32,
        beta_slow=rope.get("beta_slow") or 1,
    )


def _dtype_of(projection: Any) -> torch.dtype | None:
    """None for a quantized projection, which has no dtype to hold its input to."""
    weight = getattr(projection, "weight", None)
    return weight.dtype if isinstance(weight, Tensor) and weight.dtype in FLOATS else None


def _projected(projection: Any, hidden: Tensor) -> Tensor:
    """In a float16 model, transformers loads the compressors' and the scorer's projections as float32."""
    return projection(hidden.to(_dtype_of(projection) or hidden.dtype))


class AttentionLayer:
    """Runs a `DeepseekV4Attention` of transformers, such as `model.layers[2].self_attn`, on FP8 caches.

    The module's projections are called as they are, so they may be quantized. Its norms' weights, biases and sinks are
    copied: load the module and move it to its device first.
    """

    def __init__(self, module: Any) -> None:
        if missing := [name for name in (*_PARTS, "compressor") if not hasattr(module, name)]:
            raise InputError(f"{type(module).__name__} has no {missing[0]}: pass a DeepseekV4Attention")
        self._module = module
        config, compressor = module.config, module.compressor
        self._indexer = getattr(compressor, "indexer", None)
        sizes = config.head_dim, config.qk_rope_head_dim, config.index_head_dim if self._indexer else codes.INDEXER_SIZE
        if sizes != (codes.KEY_SIZE, codes.ROPE_SIZE, codes.INDEXER_SIZE):
            raise UnsupportedError(f"head_dim, qk_rope_head_dim and index_head_dim must be 512, 64, 128, not {sizes}")
        self.device: torch.device = module.sinks.device
        if self.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(f"the module is on {self.device}: load it on cpu or cuda first")
        self._dtypes = [dtype] if (dtype := _dtype_of(module.q_a_proj)) else list(FLOATS)
        self._identity = uuid4()  # a copy of a cache keeps it
        self._eps = float(config.rms_norm_eps)
        self._frequencies = _frequencies(config, compressor is not None).to(self.device)
        self._backwards = -self._frequencies
        self._sinks, self._key_weight = (
            tensor.detach().to(torch.float32, copy=True) for tensor in (module.sinks, module.kv_norm.weight)
        )
        self._sources = [source for source in (compressor, self._indexer) if source is not None]
        self._compressors = [
            Compressor(source.position_bias, source.kv_norm.weight, frequencies=self._frequencies, eps=self._eps)
            for source in self._sources
        ]
        self.ratio = self._compressors[0].ratio if self._compressors else 0

    def new_cache(self, sequences: int, max_tokens: int, *, chunk_tokens: int = 2048) -> LayerCache:
        """Room for `max_tokens` in each sequence. A longer input than `chunk_tokens` a sequence runs in pieces."""
        window = self._module.config.sliding_window
        return LayerCache(self._identity, self._compressors, window, sequences, max_tokens, chunk_tokens, self.device)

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
        module, frequencies = self._module, self._frequencies
        low_rank = module.q_a_norm(module.q_a_proj(hidden)).to(hidden.dtype)
        q, key = module.q_b_proj(low_rank).unflatten(1, (-1, codes.KEY_SIZE)), module.kv_proj(hidden)[:, None]
        step = cache.advance(counts)
        q = rotated(q, step.positions, frequencies, eps=self._eps)
        key = rotated(key, step.positions, frequencies, weight=self._key_weight, eps=self._eps)
        cache.window.insert(key[:, 0], step.window_slots[:, -1])
        for source, compress, (pool, state) in zip(self._sources, self._compressors, cache.streams, strict=True):
            values, gates = _projected(source.kv_proj, hidden), _projected(source.gate_proj, hidden)
            compress(values, gates, state, pool, step.table, step.lengths, query_starts=step.starts)
        entries = self._entries(hidden, low_rank, cache, step)
        out = sparse_attend(q, Keys(cache.window, step.window_slots), entries, sinks=self._sinks)
        rotate_in_place(out, step.positions, self._backwards)
        grouped = out.to(hidden.dtype).view(len(out), module.config.o_groups, -1)
        out = module.o_b_proj(module.o_a_proj(grouped).flatten(1))
        return out if step.overflowed is None else out.masked_fill(step.overflowed[:, None], torch.nan)

    def _entries(self, hidden: Tensor, low_rank: Tensor, cache: LayerCache, step: Step) -> Keys | None:
        """The compressed entries that each token attends to."""
        most = step.longest // self.ratio if self.ratio else 0
        if not most:
            return None
        assert cache.entries is not None
        visible, indexer = (step.positions + 1) // self.ratio, self._indexer
        if indexer is None or most <= indexer.index_topk:
            every = cache.numbers[:most].expand(len(hidden), most)
            return Keys(cache.entries, every, lengths=visible, block_table=step.table, requests=step.sequences)
        assert cache.indexer_keys is not None
        q = rotated(
            indexer.q_b_proj(low_rank).unflatten(1, (-1, codes.INDEXER_SIZE)), step.positions, self._frequencies
        )
        queries = quantize_queries(q, _projected(indexer.scorer.weights_proj, hidden))
        chosen = choose_entries(
            *queries, cache.indexer_keys, step.table, visible, top_k=indexer.index_topk, query_starts=step.starts
        )
        return Keys(cache.entries, chosen, lengths=visible, block_table=step.table, requests=step.sequences)


def _checked(counts: Sequence[int], sequences: int, rows: int) -> list[int]:
    if not isinstance(counts, Sequence) or len(counts) != sequences:
        raise InputError(f"counts must be a list with a number for each of the cache's {sequences} sequences")
    counts = [int(count) if isinstance(count, Integral) else count for count in counts]  # numpy's, too
    for count in counts:
        check_count("each of counts", count, 0, rows)
    if sum(counts) != rows:
        raise InputError(f"counts add up to {sum(counts)}, but hidden has {rows} rows")
    return counts
