"""The suite `vllm`: the plugin's operators, run as vLLM runs them, beside the native calls. It needs no vLLM."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailbite.attention import PagedKV, attend
from tailbite.bench.random_experts import random_experts
from tailbite.bench.results import Result, Rival, checked
from tailbite.bench.timing import copies, microseconds
from tailbite.cache.pages import Pages
from tailbite.trellis.linear import cuda as linear_cuda
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.vllm_plugin.batch import Batch
from tailbite.vllm_plugin.joined import JoinedShards
from tailbite.vllm_plugin.pages import pages_in, token_bytes
from tailbite.vllm_plugin.shards import Piece
from tailbite.vllm_plugin.step import attend_pages

# Llama-3.1-8B's layers and heads, and Qwen3-30B-A3B's experts
_LAYERS = {"q/k/v": (4096, (4096, 1024, 1024)), "gate/up": (4096, (14336, 14336)), "down": (14336, (4096,))}
_HEADS, _KEY_HEADS, _SIZE = 32, 8, 128
_EXPERTS, _HIDDEN, _INNER, _TOP_K = 128, 2048, 768, 8
_BITS, _PAGE = 4, 64
_GPU_ROWS, _CPU_ROWS = (1, 16, 2048), (1,)
# requests, queries of each, keys of each
_GPU_BATCHES, _CPU_BATCHES = ((1, 1, 4096), (64, 1, 4096), (1, 2048, 8192)), ((1, 1, 1024),)
_MOST_COPIES = 12  # of the smallest weights, three times an H100's L2
_TRACED_ROWS = 2

Call = Callable[..., Tensor]


def _in_turn(calls: Sequence[Call], *inputs: Tensor) -> list[Tensor]:
    return [call(*inputs) for call in calls]


def _compiled(calls: Sequence[Call], *inputs: Tensor) -> Callable[..., list[Tensor]]:
    """Traced once and with no guards, as vLLM does. On a CPU inductor is left out: it needs a C++ compiler."""
    torch.compiler.reset()
    backend = "inductor" if inputs[0].is_cuda else "aot_eager"
    options: Any = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(_in_turn, fullgraph=True, backend=backend, options=options)
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 0)
    compiled(calls, *inputs)
    return partial(compiled, calls)


def _compare(case: str, ours: Callable[..., list[Tensor]], native: Sequence[Call], *inputs: Tensor) -> Result:
    """`ours` makes all the calls that `native` lists, each on weights or pages of its own."""
    error = checked(case, ours(*inputs)[-1], native[-1](*inputs), 1e-3)
    both = partial(ours, *inputs), partial(_in_turn, native, *inputs)
    time, rival = (microseconds([run], inputs[0].device) / len(native) for run in both)
    return Result(case, time, error, rivals=(Rival("the native call", rival),))


def _random_layer(inputs: int, outputs: int, device: torch.device) -> TrellisLinear:
    shape = (inputs // 16, outputs // 16, 16 * _BITS)
    trellis = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device=device)
    suh, svh = torch.randn(inputs, device=device) / inputs**0.5, torch.randn(outputs, device=device)
    return TrellisLinear(trellis, suh.half(), svh.half(), codebook="mul1")


def _native_linear(layers: Sequence[TrellisLinear], x: Tensor) -> Tensor:
    if not x.is_cuda:
        return torch.cat([layer(x) for layer in layers], 1)
    matrices = [linear_cuda.Matrix(each.trellis, each.suh, each.svh, None, each.out_features) for each in layers]
    return linear_cuda.joined(x, matrices, "mul1")


def _linear(device: torch.device, dtype: torch.dtype, all_rows: Sequence[int]) -> Iterator[Result]:
    for name, (inputs, widths) in _LAYERS.items():
        count = min(copies(inputs * sum(widths) * _BITS // 8, device), _MOST_COPIES)
        sets = [[_random_layer(inputs, width, device) for width in widths] for _ in range(count)]
        modules = [JoinedShards([Piece(layer, 0, 0) for layer in layers], dtype) for layers in sets]
        ours = _compiled(modules, torch.ones(_TRACED_ROWS, inputs, device=device, dtype=dtype))
        for rows in all_rows:
            x = torch.randn(rows, inputs, device=device, dtype=dtype)
            yield _compare(f"{name}, {rows} rows", ours, [partial(_native_linear, layers) for layers in sets], x)


def _experts(device: torch.device, dtype: torch.dtype, all_rows: Sequence[int]) -> Iterator[Result]:
    def inputs(rows: int) -> tuple[Tensor, Tensor, Tensor]:
        weights, ids = torch.rand(rows, _EXPERTS, device=device).topk(_TOP_K)
        return torch.randn(rows, _HIDDEN, device=device, dtype=dtype), ids.int(), weights

    blocks = [
        random_experts(_EXPERTS, _HIDDEN, _INNER, device=device) for _ in range(4 if device.type == "cuda" else 1)
    ]
    ours = _compiled([block.mix for block in blocks], *inputs(_TRACED_ROWS))
    for rows in all_rows:
        yield _compare(f"experts, {rows} rows", ours, blocks, *inputs(rows))


def _attention(device: torch.device, dtype: torch.dtype, requests: int, queries: int, length: int) -> Result:
    """A write and attention. vLLM calls both from operators of its own, which the compiler does not open."""
    count, tokens, width = requests * length // _PAGE, requests * queries, token_bytes(_SIZE, _BITS)
    table = torch.randperm(count, device=device).int().view(requests, -1)
    lengths = torch.full((requests,), length, dtype=torch.int32, device=device)
    all_slots = (table[:, :, None].long() * _PAGE + torch.arange(_PAGE, device=device)).flatten(1)
    slots, host_starts = all_slots[:, -queries:].contiguous().view(-1), list(range(0, tokens + 1, queries))
    starts = torch.tensor(host_starts, dtype=torch.int32, device=device)
    batch = Batch(table, lengths, starts, slots, host_starts, length // _PAGE)
    past = torch.randn(2, requests * length, _KEY_HEADS, _SIZE, device=device, dtype=dtype)

    def plugin(pages: Pages, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pages.write(k, v, slots)
        attend_pages(q, pages, batch, out := q.new_empty(q.shape))
        return out

    def native(pages: Pages, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pages.write(k, v, slots)
        return attend(q, PagedKV(pages, table, lengths))

    ours, natives = [], []
    for _ in range(min(copies(count * _PAGE * _KEY_HEADS * width, device), _MOST_COPIES)):
        buffer = torch.zeros(count, _KEY_HEADS, _PAGE, width, dtype=torch.uint8, device=device)
        both = (
            pages_in(buffer, _SIZE),
            Pages.allocate(count, _PAGE, _KEY_HEADS, _SIZE, bits=_BITS, device=device),
        )
        for pages in both:
            pages.write(past[0], past[1], all_slots.flatten())
        ours.append(partial(plugin, both[0]))
        natives.append(partial(native, both[1]))
    merged = torch.randn(tokens, _HEADS + 2 * _KEY_HEADS, _SIZE, device=device, dtype=dtype)
    case = f"attention, {requests} x {queries} onto {length}"
    return _compare(case, partial(_in_turn, ours), natives, *merged.split([_HEADS, _KEY_HEADS, _KEY_HEADS], 1))


def vllm(device: torch.device) -> Iterator[Result]:
    on_gpu = device.type == "cuda"
    dtype, rows = (torch.bfloat16, _GPU_ROWS) if on_gpu else (torch.float32, _CPU_ROWS)
    yield from _linear(device, dtype, rows)
    yield from _experts(device, dtype, rows)
    for batch in _GPU_BATCHES if on_gpu else _CPU_BATCHES:
        yield _attention(device, dtype, *batch)
