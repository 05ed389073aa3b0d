"""DeepSeek-V4's caches and compressor, on shuffled blocks."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from tailbite.bench.results import Result, Rival, checked, peer
from tailbite.bench.timing import copies, microseconds
from tailbite.deepseek_v4 import Compressor, IndexerCache, KeyCache, reference
from tailbite.deepseek_v4.caches import codes
from tailbite.deepseek_v4.compressor.api import SERIES

REQUESTS, BLOCK, SAMPLE = 8, 64, 256
VLLM = {  # call: its module, and its microseconds as recorded on an H100 with vLLM 0.35.0
    "quantize_and_insert_k_cache": ("vllm.models.deepseek_v4.common.ops", 846),
    "dequantize_and_gather_k_cache": ("vllm.models.deepseek_v4.common.ops", 1079),
    "indexer_k_quant_and_cache": ("vllm._custom_ops", 637),
    "cp_gather_indexer_k_quant_cache": ("vllm._custom_ops", 108),
}
Kind = type[KeyCache] | type[IndexerCache]


def _result(case: str, time: float, error: float, moved: int, rivals: tuple[Rival, ...] = ()) -> Result:
    return Result(case, time, error, moved, 0, rivals, f"{moved / time / 1e6:.3g} TB/s")


def _vllm(device: torch.device, name: str, *arguments: object) -> tuple[Rival, ...]:
    module, recorded = VLLM[name]

    def measure() -> float:
        return microseconds([partial(getattr(import_module(module), name), *arguments)] * 4, device)

    return peer("vLLM", "vllm", device, measure, recorded)


def _copies(kind: Kind, tokens: int, device: torch.device) -> Iterator[Result]:
    cache, record = kind.allocate(tokens // BLOCK, BLOCK, device=device), kind.VALUE_BYTES + kind.SCALE_BYTES
    storage = cache.storage.unflatten(1, (BLOCK, record))
    rows = torch.randn(tokens, kind.SIZE, dtype=torch.bfloat16, device=device)
    table = torch.randperm(cache.blocks, dtype=torch.int32, device=device).view(REQUESTS, -1)
    slots = (table[..., None] * BLOCK + torch.arange(BLOCK, device=device)).flatten()
    starts = torch.arange(0, tokens + 1, tokens // REQUESTS, dtype=torch.int32, device=device)
    insert = partial(cache.insert, rows, slots)
    insert()
    gather: Callable[[], None]
    if isinstance(cache, KeyCache):
        out, lengths = torch.empty_like(rows).view(REQUESTS, -1, kind.SIZE), starts.diff()
        (gather := partial(cache.gather, out, table, lengths))()
        found, expected = out[-1, -SAMPLE:].clone(), codes.decode_keys(*codes.encode_keys(rows[-SAMPLE:]))
        gathered = out.nbytes
        inserter = _vllm(device, "quantize_and_insert_k_cache", rows, cache.storage, slots, BLOCK)
        gatherer = _vllm(device, "dequantize_and_gather_k_cache", out, storage, lengths, None, table, BLOCK, 0)
    else:
        out, scales = (torch.empty(tokens, width, dtype=torch.uint8, device=device) for width in (kind.SIZE, 4))
        (gather := partial(cache.gather, out, scales, table, starts))()
        found = codes.decode_indexer_keys(out[-SAMPLE:], scales[-SAMPLE:])
        expected, gathered = codes.decode_indexer_keys(*codes.encode_indexer_keys(rows[-SAMPLE:])), tokens * record
        inserter = _vllm(device, "indexer_k_quant_and_cache", rows, storage, slots, kind.SIZE, "ue8m0")
        gatherer = _vllm(device, "cp_gather_indexer_k_quant_cache", storage, out, scales, table, starts)
    error = checked(f"the {record}-byte cache", found, expected, 1e-9)
    for name, call, moved, rivals in ("insert", insert, rows.nbytes, inserter), ("gather", gather, gathered, gatherer):
        time = microseconds([call] * 4, device)
        yield _result(f"{name} {tokens} tokens, {record} bytes", time, error, moved + tokens * record, rivals)


def caches(device: torch.device) -> Iterator[Result]:
    tokens = 262144 if device.type == "cuda" else 8192
    yield from _copies(KeyCache, tokens, device)
    yield from _copies(IndexerCache, 4 * tokens, device)


def _first_entries(values: Tensor, gates: Tensor, bias: Tensor, size: int) -> Tensor:
    """The dimensions that RoPE leaves alone, from a plain softmax over each entry's members."""
    values, gates = (rows[:SAMPLE].float().unflatten(0, (-1, len(bias))) for rows in (values, gates))
    gates = gates + bias
    if SERIES[len(bias)] == 2:
        values, gates = (torch.cat([t[..., :size].roll(1, 0), t[..., size:]], 1) for t in (values, gates))
        gates[0, : len(bias)] = -torch.inf
    pooled = (gates.softmax(1) * values).sum(1)
    return torch.nn.functional.rms_norm(pooled, [size], eps=1e-6)[:, : -codes.ROPE_SIZE]


def _compression(kind: Kind, ratio: int, tokens: int, dtype: torch.dtype, device: torch.device) -> Result:
    width, record = SERIES[ratio] * kind.SIZE, kind.VALUE_BYTES + kind.SCALE_BYTES
    bias = torch.randn(ratio, width, device=device)
    compressor = Compressor(bias, torch.ones(kind.SIZE, device=device))
    cache, state = kind.allocate(tokens // 256, 256 // ratio, device=device), compressor.new_state(1)
    table = torch.randperm(cache.blocks, dtype=torch.int32, device=device)[None]
    lengths = torch.tensor([tokens], dtype=torch.int32, device=device)
    size = 2 * tokens * width * dtype.itemsize
    inputs = [
        torch.randn(tokens, 2 * width, dtype=dtype, device=device).chunk(2, 1) for _ in range(copies(size, device))
    ]
    time = microseconds([partial(compressor, v, z, state, cache, table, lengths) for v, z in inputs] * 2, device)
    case = f"ratio {ratio}, {record} bytes, {tokens} x {str(dtype).removeprefix('torch.')}"
    expected = _first_entries(inputs[-1][0], inputs[-1][1], bias, kind.SIZE)
    found = cache.read(reference.table_slots(cache, table, 0, torch.arange(len(expected), device=device)))
    error = checked(case, found[:, : -codes.ROPE_SIZE], expected, 0.035)  # FP8 alone is 0.027
    return _result(case, time, error, size + tokens // ratio * record)


def compressor(device: torch.device) -> Iterator[Result]:
    forms: list[tuple[Kind, int]] = [(KeyCache, 4), (KeyCache, 128), (IndexerCache, 4)]
    for dtype in (torch.float32, torch.bfloat16) if device.type == "cuda" else [torch.float32]:
        for kind, ratio in forms:
            yield _compression(kind, ratio, 65536 if device.type == "cuda" else 4096, dtype, device)
