"""DeepSeek-V4's indexer and sparse attention, on shuffled blocks of 64. A CPU takes smaller cases."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from tailbite.bench.results import Result, Rival, checked, peer
from tailbite.bench.timing import copies, microseconds
from tailbite.deepseek_v4 import IndexerCache, KeyCache
from tailbite.deepseek_v4.indexer import cpu as indexer_cpu
from tailbite.deepseek_v4.indexer import gpu as indexer_gpu
from tailbite.deepseek_v4.indexer.api import choose_entries, quantize_queries
from tailbite.deepseek_v4.indexer.cpu import Queries
from tailbite.deepseek_v4.sparse import cpu as sparse_cpu
from tailbite.deepseek_v4.sparse import gpu as sparse_gpu
from tailbite.deepseek_v4.sparse.api import Keys, sparse_attend
from tailbite.runtime.device import card

BLOCK, WINDOW, TOP_K = 64, 128, 512

# Recorded on an H100 with vLLM 0.35.0's FlashMLA: microseconds by batch, heads and top-k.
FLASHMLA_DECODE = {(1, 64, 512): 14.0, (32, 64, 512): 28.5, (128, 64, 512): 48.5, (128, 128, 1024): 120.4}

Cache = TypeVar("Cache", KeyCache, IndexerCache)


def _normal(*shape: int, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def random_cache(kind: type[Cache], slots: int, device: torch.device) -> Cache:
    cache = kind.allocate(slots // BLOCK, BLOCK, device=device)
    for some in torch.arange(slots, device=device).split(1 << 17):
        cache.insert(_normal(len(some), kind.SIZE, device=device), some)
    return cache


def _shuffled_table(requests: int, entries: int, device: torch.device) -> Tensor:
    return torch.randperm(requests * entries // BLOCK, dtype=torch.int32, device=device).view(requests, -1)


def _kernel(hopper: bool) -> str:
    return ", Hopper kernel" if hopper else ", portable kernel"


def random_queries(requests: int, tokens_each: int, entries: int, device: torch.device) -> Queries:
    """Each request's last tokens."""
    tokens = requests * tokens_each
    codes, weights = quantize_queries(_normal(tokens, 64, 128, device=device), _normal(tokens, 64, device=device))
    lengths = torch.arange(4 * entries - tokens_each, 4 * entries, dtype=torch.int32, device=device) + 1
    cache, table = random_cache(IndexerCache, requests * entries, device), _shuffled_table(requests, entries, device)
    return Queries(codes, weights, cache, table, (lengths // 4).repeat(requests), None)


def _choose(queries: Queries) -> Tensor:
    return choose_entries(*queries[:5], top_k=TOP_K)


def _choice_error(case: str, queries: Queries) -> float:
    """Between the exact scores of the chosen entries and the best ones, for the first request's last token."""
    token = len(queries.codes) // len(queries.table) - 1
    exact = indexer_cpu.score(queries, 0, slice(token, token + 1), int(queries.visible[token]), torch.float64)[0]
    chosen = exact[_choose(queries)[token].long()]
    return checked(case, chosen.sort(descending=True).values, exact.topk(TOP_K).values, 1e-4)


def _indexer(case: str, queries: Queries, decode: bool) -> Result:
    device, storage = queries.cache.device, queries.cache.storage
    error = _choice_error(case, queries)
    count = copies(storage.nbytes, device) if decode else 1
    caches = [IndexerCache(storage.clone(), block_size=BLOCK) for _ in range(count)]
    time = microseconds([partial(_choose, queries._replace(cache=cache)) for cache in caches], device)
    flops = 2 * 64 * 128 * int(queries.visible.sum())
    note = f"{storage.nbytes / time / 1e6:.3g} TB/s" if decode else f"{flops / time / 1e6:.4g} TFLOP/s"
    if device.type == "cuda":
        note += _kernel(indexer_gpu.uses_hopper(queries, card(device)))
    return Result(case, time, error, storage.nbytes + queries.codes.nbytes, flops, note=note)


def indexer(device: torch.device) -> Iterator[Result]:
    tokens, batch, entries = (4096, 32, 32768) if device.type == "cuda" else (64, 4, 8192)
    yield _indexer(f"last {tokens} queries over {entries} entries", random_queries(1, tokens, entries, device), False)
    yield _indexer(f"decode, {batch} x {entries} entries", random_queries(batch, 1, entries, device), True)


def decode_keys(cache: KeyCache, batch: int, top_k: int) -> list[Keys]:
    slots = partial(torch.randint, cache.slots, dtype=torch.int32, device=cache.device)
    return [Keys(cache, slots((batch, WINDOW))), Keys(cache, slots((batch, top_k)))]


def prefill_keys(tokens: int, entries: int, device: torch.device) -> list[Keys]:
    """Sliding windows, and random entries through a block table."""
    window = torch.arange(tokens + WINDOW - 1, dtype=torch.int32, device=device).unfold(0, WINDOW, 1).contiguous()
    chosen = torch.randint(entries, (tokens, TOP_K), dtype=torch.int32, device=device).sort().values
    return [
        Keys(random_cache(KeyCache, tokens + WINDOW, device), window),
        Keys(random_cache(KeyCache, entries, device), chosen, block_table=_shuffled_table(1, entries, device)),
    ]


def _sparse(case: str, heads: int, inputs: list[list[Keys]], rivals: tuple[Rival, ...] = ()) -> Result:
    sets, device = inputs[0], inputs[0][0].cache.device
    q, sinks = _normal(len(sets[0].indices), heads, 512, device=device), torch.randn(heads, device=device)
    exact, last_sets = q[-4:].double(), [replace(keys, indices=keys.indices[-4:]) for keys in sets]
    sparse_cpu.attend(q[-4:].double(), last_sets, sinks, 512**-0.5, exact, None)
    out = sparse_attend(q, *sets, sinks=sinks)
    error = checked(case, out[-4:], exact, 4e-3)
    time = microseconds([partial(sparse_attend, q, *some, sinks=sinks, out=out) for some in inputs], device)
    flops = 4 * 512 * heads * sum(keys.indices.numel() for keys in sets)
    read = 584 * sum(len(keys.indices.unique()) for keys in sets)
    note = f"{flops / time / 1e6:.3g} TFLOP/s"
    if device.type == "cuda":
        note += _kernel(sparse_gpu.uses_hopper(sets, card(device)))
    return Result(case, time, error, read + 2 * q.nbytes, flops, rivals, note)


def sparse(device: torch.device) -> Iterator[Result]:
    gpu = device.type == "cuda"
    cache = random_cache(KeyCache, 1 << 20 if gpu else 1 << 15, device)
    for (batch, heads, top_k), recorded in list(FLASHMLA_DECODE.items())[: None if gpu else 2]:
        count = copies(584 * batch * (WINDOW + top_k), device) if gpu else 2
        rivals = peer("FlashMLA", "vllm", device, None, recorded)
        case = f"decode, batch {batch}, {heads} heads, {WINDOW} + {top_k} keys"
        yield _sparse(case, heads, [decode_keys(cache, batch, top_k) for _ in range(count)], rivals)
    tokens, entries = (4096, 32768) if gpu else (64, 8192)
    case = f"prefill, {tokens} queries, 64 heads, {WINDOW} + {TOP_K} keys"
    yield _sparse(case, 64, [prefill_keys(tokens, entries, device)] * 2)
