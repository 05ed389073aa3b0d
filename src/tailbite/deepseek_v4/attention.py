"""DeepSeek-V4's attention between its projections: the one route of `AttentionLayer` and of the engine."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailbite.deepseek_v4.caches.api import IndexerCache, KeyCache
from tailbite.deepseek_v4.caches.codes import INDEXER_SIZE, KEY_GROUP, KEY_SIZE, ROPE_SIZE
from tailbite.deepseek_v4.compressor.api import Compressor
from tailbite.deepseek_v4.indexer.api import choose_entries, quantize_queries
from tailbite.deepseek_v4.rotary import rope_frequencies, rotate_in_place, rotated
from tailbite.deepseek_v4.rows import Rows
from tailbite.deepseek_v4.sparse.api import sparse_attend
from tailbite.deepseek_v4.sparse.keys import Keys
from tailbite.errors import UnsupportedError
from tailbite.recurrent.log import Log
from tailbite.runtime.checks import FLOATS

PIECE_ROWS = 2048  # whose queries exist at once: with 64 heads they take 128 MB, and so does their result
PIECE_SCORES = 1 << 26  # of the indexer, which take 256 MB


class Projections(NamedTuple):
    """The layer's large weights, as functions of rows."""

    inputs: Callable[[Tensor], Sequence[Tensor]]  # hidden -> what the modules of `input_modules` give
    queries: Callable[[Tensor], Tensor]  # the first of those -> its norm -> [rows, heads * size]
    indexer_queries: Callable[[Tensor], Tensor]  # the same for the indexer
    indexer_weights: Callable[[Tensor], Tensor]  # hidden -> [rows, its heads]
    output: Callable[[Tensor], Tensor]  # [rows, groups, inputs of a group] -> [rows, hidden]


class Compressed(NamedTuple):
    """What one compressor keeps."""

    cache: KeyCache | IndexerCache
    state: Tensor
    log: Log | None = None


def compressing_modules(module: Any) -> list[Any]:
    """Of a `DeepseekV4Attention`: its compressor and its indexer, as far as it has them."""
    return [each for each in (module.compressor, getattr(module.compressor, "indexer", None)) if each is not None]


def input_modules(module: Any) -> list[Any]:
    pairs = ((each.kv_proj, each.gate_proj) for each in compressing_modules(module))
    return [module.q_a_proj, module.kv_proj, *(projection for pair in pairs for projection in pair)]


def dtype_of(projection: Any) -> torch.dtype | None:
    """None for a quantized projection. In a float16 model, transformers loads some of the others as float32."""
    weight = getattr(projection, "weight", None)
    return weight.dtype if isinstance(weight, Tensor) and weight.dtype in FLOATS else None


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


def _widened(x: Tensor, size: int) -> Tensor:
    """Zeros in front of each run of `size` channels make it one of 512."""
    return x if size == KEY_SIZE else functional.pad(x.unflatten(-1, (-1, size)), (KEY_SIZE - size, 0)).flatten(-2)


class Attention:
    """Has copies of the small weights of a `DeepseekV4Attention`.

    The kernels know heads of 512, so a smaller one is filled up with zeros. Its mean square then shrinks by its share
    of the channels, and so does the epsilon of its norm. The keys' weights undo that; the scale of 512^-1/2 does so for
    the queries.
    """

    def __init__(self, module: Any) -> None:
        config, sources = module.config, compressing_modules(module)
        self._size, self._groups, self.window = config.head_dim, config.o_groups, config.sliding_window
        self._top_k = sources[1].index_topk if sources[1:] else None
        sizes = self._size, config.qk_rope_head_dim, config.index_head_dim if sources[1:] else INDEXER_SIZE
        if self._size not in range(ROPE_SIZE, KEY_SIZE + 1, KEY_GROUP) or sizes[1:] != (ROPE_SIZE, INDEXER_SIZE):
            raise UnsupportedError(
                "head_dim must be a multiple of 64 up to 512, qk_rope_head_dim 64 and index_head_dim 128, "
                f"but they are {sizes}"
            )
        self.device: torch.device = module.sinks.device
        if self.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(f"the module is on {self.device}: load it on cpu or cuda first")
        share, eps = self._size / KEY_SIZE, float(config.rms_norm_eps)

        def weight_of(norm: Any) -> Tensor:
            return _widened(norm.weight.detach().float() * share**0.5, self._size)

        self._eps, self._key_weight = eps * share, weight_of(module.kv_norm)
        self._sinks = module.sinks.detach().to(torch.float32, copy=True)
        frequencies = self._frequencies = _frequencies(config, bool(sources)).to(self.device)
        self._backwards = -frequencies
        self.compressors: list[Compressor] = []
        for each in sources[:1]:
            bias = _widened(each.position_bias.detach(), self._size)
            self.compressors += [Compressor(bias, weight_of(each.kv_norm), frequencies=frequencies, eps=self._eps)]
        for each in sources[1:]:
            self.compressors += [Compressor(each.position_bias, each.kv_norm.weight, frequencies=frequencies, eps=eps)]
        self.ratio = self.compressors[0].ratio if sources else 0

    def __call__(
        self, hidden: Tensor, project: Projections, rows: Rows, window: KeyCache, compressed: Sequence[Compressed]
    ) -> Tensor:
        """Stores the keys of hidden [rows, width] and the entries that they complete, and then attends."""
        low_rank, key, *pooled = project.inputs(hidden)
        key = _widened(key, self._size)[:, None]
        key = rotated(key, rows.positions, self._frequencies, weight=self._key_weight, eps=self._eps)
        window.insert(key[:, 0], rows.latest[:, -1])
        pooled[:2] = (_widened(each, self._size) for each in pooled[:2])
        for compress, (cache, state, log) in zip(self.compressors, compressed, strict=True):
            compress(
                pooled.pop(0), pooled.pop(0), state, cache, rows.table, rows.lengths, query_starts=rows.starts,
                state_rows=rows.seats, log=log,
            )  # fmt: skip
        results, scored = [], rows.longest // self.ratio if self._top_k else 0
        most = min(PIECE_ROWS, PIECE_SCORES // max(scored, 1))
        for start in range(0, len(hidden), most):
            piece = slice(start, min(start + most, len(hidden)))
            latest = Keys(window, rows.latest[piece])
            entries = self._entries(hidden[piece], low_rank[piece], project, rows, piece, compressed)
            heads = self._attend(low_rank[piece], project, rows.positions[piece], latest, entries).to(hidden.dtype)
            results.append(project.output(heads.reshape(len(heads), self._groups, -1)))
            del heads  # before the next piece's scores
        return results[0] if len(results) == 1 else torch.cat(results)

    def _attend(
        self, low_rank: Tensor, project: Projections, positions: Tensor, latest: Keys, entries: Keys | None
    ) -> Tensor:
        q = _widened(project.queries(low_rank), self._size).unflatten(1, (-1, KEY_SIZE))
        q = rotated(q, positions, self._frequencies, eps=self._eps)
        out = sparse_attend(q, latest, entries, sinks=self._sinks)
        rotate_in_place(out, positions, self._backwards)
        return out[..., -self._size :]

    def _entries(
        self, hidden: Tensor, low_rank: Tensor, project: Projections, rows: Rows, piece: slice,
        compressed: Sequence[Compressed],
    ) -> Keys | None:  # fmt: skip
        """The compressed entries that each row of a piece attends to."""
        if not self.ratio or rows.longest < self.ratio:
            return None
        visible, chosen = (each[piece] for each in rows.entries(self.ratio))
        entries, keys = compressed[0].cache, compressed[-1].cache
        assert isinstance(entries, KeyCache)
        if isinstance(keys, IndexerCache) and self._top_k is not None and chosen.shape[1] > self._top_k:
            q = project.indexer_queries(low_rank).unflatten(1, (-1, INDEXER_SIZE))
            q = rotated(q, rows.positions[piece], self._frequencies)
            queries, starts = quantize_queries(q, project.indexer_weights(hidden)), rows.starts_in(piece)
            chosen = choose_entries(*queries, keys, rows.table, visible, top_k=self._top_k, query_starts=starts)
        return Keys(entries, chosen, lengths=visible, block_table=rows.table, requests=rows.requests[piece])
