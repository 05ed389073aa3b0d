"""The indexer: scores every visible entry for each token, in FP8, and chooses the best."""

import torch
from torch import Tensor

from tailbite.deepseek_v4.caches.api import IndexerCache
from tailbite.deepseek_v4.caches.codes import INDEXER_SIZE
from tailbite.deepseek_v4.indexer import cpu as indexer_cpu
from tailbite.deepseek_v4.indexer import gpu as indexer_gpu
from tailbite.deepseek_v4.indexer.cpu import Queries
from tailbite.errors import InputError, UnsupportedError
from tailbite.runtime.checks import FLOATS, check_count, check_tensor

MAX_HEADS = 128
MAX_TOP_K = 1 << 16
MAX_ENTRIES = 1 << 24  # of one request: 64 million tokens


def quantize_queries(q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """q: bf16 [tokens, heads, 128], after RoPE; weights: [tokens, heads]. Returns e4m3 codes and float32 weights.

    The returned weights include each head's FP8 scale, 128^-1/2 and heads^-1/2.
    """
    device = q.device if isinstance(q, Tensor) else torch.device("cpu")
    check_tensor("q", q, [torch.bfloat16], ("tokens", "heads", INDEXER_SIZE), device)
    check_tensor("weights", weights, FLOATS, q.shape[:2], device)
    check_count("the number of indexer heads", q.shape[1], 1, MAX_HEADS)
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"tailbite has no kernels for {device.type}: move q to cpu or cuda")
    codes = q.new_empty(q.shape, dtype=torch.float8_e4m3fn)
    folded = q.new_empty(q.shape[:2], dtype=torch.float32)
    (_quantize_operator if torch.compiler.is_compiling() else _quantize)(q.detach(), weights.detach(), codes, folded)
    return codes, folded


def choose_entries(
    codes: Tensor,
    weights: Tensor,
    cache: IndexerCache,
    block_table: Tensor,
    visible: Tensor,
    *,
    top_k: int,
    query_starts: Tensor | None = None,
) -> Tensor:
    """Each token's best `top_k` entries of its request: int32 [tokens, top_k], in ascending order and then -1.

    codes, weights: from `quantize_queries`. An entry scores the sum over heads of weight * max(0, q . k).
    block_table: int32 [requests, blocks]. A block that is not in the cache reads as zeros.
    visible: int32 [tokens]; a token sees the entries below this, and none past the table.
    query_starts: int32 [requests + 1]; request r owns these tokens, and one that none owns chooses nothing.
        By default the tokens divide evenly.

    Of equal scores the earlier entry wins. Input that is not finite gives some choice of visible entries.
    """
    if not isinstance(cache, IndexerCache):
        raise InputError(f"cache must be an IndexerCache, with 132 bytes a token, not {type(cache).__name__}")
    check_tensor("codes", codes, [torch.float8_e4m3fn], ("tokens", "heads", INDEXER_SIZE), cache.device)
    check_count("the number of indexer heads", codes.shape[1], 1, MAX_HEADS)
    check_tensor("weights", weights, [torch.float32], codes.shape[:2], cache.device)
    check_tensor("block_table", block_table, [torch.int32], ("requests", "blocks"), cache.device)
    check_tensor("visible", visible, [torch.int32], codes.shape[:1], cache.device)
    check_count("top_k", top_k, 1, MAX_TOP_K)
    tokens, (requests, width) = codes.shape[0], block_table.shape
    if width * cache.block_size > MAX_ENTRIES:
        raise InputError(f"block_table covers {width * cache.block_size} entries: pass one of {MAX_ENTRIES} at most")
    if query_starts is not None:
        check_tensor("query_starts", query_starts, [torch.int32], (requests + 1,), cache.device)
    elif tokens and (not requests or tokens % requests):
        raise InputError(f"{tokens} tokens do not divide evenly among {requests} requests: pass query_starts")
    chosen = visible.new_empty(tokens, top_k)
    if torch.compiler.is_compiling():
        _choose_operator(codes, weights, cache.storage, cache.block_size, block_table, visible, query_starts, chosen)
    else:
        _choose(Queries(codes, weights.detach(), cache, block_table, visible, query_starts), chosen)
    return chosen


def _quantize(q: Tensor, weights: Tensor, codes: Tensor, folded: Tensor) -> None:
    factor = (INDEXER_SIZE * q.shape[1]) ** -0.5
    if q.numel():
        (indexer_gpu.quantize if q.is_cuda else indexer_cpu.quantize)(q, weights, factor, codes, folded)


def _choose(queries: Queries, chosen: Tensor) -> None:
    if chosen.numel() and queries.table.numel():
        (indexer_gpu.choose if chosen.is_cuda else indexer_cpu.choose)(queries, chosen)
    else:
        chosen.fill_(-1)


_quantize_operator = torch.library.custom_op("tailbite::quantize_queries", _quantize, mutates_args=("codes", "folded"))


@torch.library.custom_op("tailbite::choose_entries", mutates_args=("chosen",))
def _choose_operator(
    codes: Tensor, weights: Tensor, storage: Tensor, block_size: int, table: Tensor, visible: Tensor,
    starts: Tensor | None, chosen: Tensor,
) -> None:  # fmt: skip
    _choose(Queries(codes, weights, IndexerCache(storage, block_size=block_size), table, visible, starts), chosen)
