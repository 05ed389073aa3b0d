"""Attention and the cache's writer and reader: 32 query and 8 key heads of 128, on shuffled pages."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tailbite.attention import ExactTokens, PagedKV, append_and_attend, attend
from tailbite.attention.checks import describe
from tailbite.attention.hopper import launch as hopper
from tailbite.attention.reference import attend_reference
from tailbite.bench.results import Result, Rival, checked, peer
from tailbite.bench.timing import copies, eager, microseconds
from tailbite.cache import Centring, Pages, Rotary, codes
from tailbite.cache.formats import Width
from tailbite.compat import flashinfer as compat
from tailbite.runtime.device import card

HEADS, KEY_HEADS, SIZE, PAGE = 32, 8, 128, 16
MODEL_PAGE = 64
LAYERS = 32
PEER_FORMATS: tuple[Width, ...] = (16, "fp8")

# Recorded on an H100 with FlashInfer 0.7.8 and ExLlamaV3 1.6.5.
FLASHINFER_DECODE = {  # requests x tokens: microseconds with fp16 and with FP8 pages
    (32, 8192): (353.2, 198.7),
    (1, 131072): (184.3, 109.8),
    (128, 1024): (183.8, 118.3),
    (1, 8192): (21.4, 17.8),
}
FLASHINFER_PREFILL = {(4, 1024): (207, 280), (1, 4096): (269, 448), (1, 16384): (348, 523)}  # TFLOP/s: fa2, fa3
EXLLAMA_DECODE = {(32, 8192): {8: 562.8, 4: 415.0, 2: 456.0}, (1, 131072): {8: 292.1, 4: 234.6, 2: 227.6}}
EXLLAMA_COPY = {"write": {4: 1.50, 8: 2.09}, "read": {4: 2.02, 8: 2.30}}  # TB/s


def _random(tokens: int, heads: int, device: torch.device, size: int = SIZE) -> Tensor:
    return torch.randn(
        tokens, heads, size, dtype=torch.float16 if device.type == "cuda" else torch.float32, device=device
    )


def random_cache(
    lengths: list[int], bits: Width, device: torch.device, page_size: int = PAGE, size: int = SIZE
) -> PagedKV:
    counts = [-(-length // page_size) for length in lengths]
    tokens = sum(counts) * page_size
    keys, values = _random(tokens, KEY_HEADS, device, size), _random(tokens, KEY_HEADS, device, size)
    pages = Pages.allocate(sum(counts), page_size, KEY_HEADS, size, bits=bits, dtype=keys.dtype, device=device)
    pages.write(keys, values, torch.arange(tokens, device=device))
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    table = torch.randperm(sum(counts), dtype=torch.int32, device=device)
    return PagedKV(pages, table, ints(lengths), table_starts=ints([0, *accumulate(counts)]))


def model_cache(requests: int, length: int, bits: Width, device: torch.device, queries: int = 1) -> PagedKV:
    """As KVCache lays it out by default: below 16 bits, with 36 exact tokens and centring."""
    kv = random_cache([length] * requests, bits, device, MODEL_PAGE)
    kv, rows = PagedKV(kv.pages, kv.table.view(requests, -1), kv.lengths), 43 + queries
    if bits == 16:
        return kv
    ring = Pages(*(_random(requests * rows, KEY_HEADS, device).unflatten(0, (requests, rows)) for _ in "kv"))
    statistics = torch.rand(3, requests, KEY_HEADS, SIZE, device=device)
    centring = Centring(statistics[0], statistics[1] + 0.5, statistics[2])
    return replace(kv, exact=ExactTokens(ring, first=4, latest=32), centring=centring)


def _error(case: str, q: Tensor, kv: PagedKV, out: Tensor) -> float:
    """Of the first request's last queries: the reference holds all their scores."""
    stop = len(q) // len(kv.lengths)
    rows = slice(max(stop - 16, 0), stop)
    first = replace(
        kv, lengths=kv.lengths[:1], centring=kv.centring and kv.centring.select(slice(1)),
        table=kv.table[:1] if kv.table_starts is None else kv.table,
        table_starts=None if kv.table_starts is None else kv.table_starts[:2],
    )  # fmt: skip
    return checked(case, out[rows], attend_reference(q[rows], first)[0], 2e-3)


def _rotated(kv: PagedKV) -> list[PagedKV]:
    count = copies(kv.pages.nbytes, kv.pages.device)
    return [kv, *(replace(kv, pages=kv.pages.resized(kv.pages.count)) for _ in range(count - 1))]


def _attention(
    case: str, q: Tensor, kv: PagedKV, rivals: tuple[Rival, ...], flops: int = 0,
    calls: Sequence[Callable[[], Tensor]] = (),
) -> Result:  # fmt: skip
    """`calls` attend to copies of kv; by default they are `attend`."""
    calls = list(calls) or [partial(attend, q, view) for view in _rotated(kv)]
    error = _error(case, q, kv, calls[0]())
    time = microseconds(calls * (1 if flops else -(-8 // len(calls))), q.device)
    note = f"{flops / time / 1e6:.3g} TFLOP/s" if flops else f"{kv.pages.nbytes / time / 1e6:.3g} TB/s"
    return Result(case, time, error, kv.pages.nbytes + 2 * q.nbytes, flops, rivals, note, eager(calls, q.device, time))


def wrapped(q: Tensor, kv: PagedKV) -> list[Callable[[], Tensor]]:
    """The same attention through our FlashInfer wrappers, on copies of the cache in their default layout."""
    assert kv.table_starts is not None
    workspace, queries = q.new_empty(0), len(q) // len(kv.lengths)
    layout = (kv.table_starts, kv.table, (kv.lengths - 1) % PAGE + 1, HEADS, KEY_HEADS, SIZE, PAGE)
    types: dict[str, Any] = {"q_data_type": q.dtype, "kv_data_type": kv.pages.keys.data.dtype}
    wrapper: Any
    if queries == 1:
        wrapper = compat.BatchDecodeWithPagedKVCacheWrapper(workspace)
        wrapper.plan(*layout, **types)
    else:
        wrapper = compat.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(torch.arange(0, len(q) + 1, queries), *layout, causal=True, **types)
    count = copies(kv.pages.nbytes, q.device)
    return [partial(wrapper.run, q, torch.stack(kv.pages.tensors, 1).contiguous()) for _ in range(count)]


def _prefill(case: str, q: Tensor, kv: PagedKV, rivals: tuple[Rival, ...], flops: int) -> Result:
    """On a GPU it names the kernel that ran, and times the portable one too if that was another."""
    result = _attention(case, q, kv, rivals, flops)
    if not q.is_cuda:
        return result
    from tailbite.attention.portable import launch as gpu  # Triton is missing where there is no GPU
    from tailbite.attention.portable.unpacking import in_parts

    facts, out = card(q.device), torch.empty_like(q)
    if not isinstance(gpu.choose(*next(in_parts(describe(q, kv), out, None, facts)), facts)[0], hopper.Prefill):
        return replace(result, note=f"{result.note}, portable kernel")

    def portable(view: PagedKV) -> None:
        for part in in_parts(describe(q, view), out, None, replace(facts, capability=(8, 9))):  # it widens no FP8
            for launch in gpu.plan(*part, facts):
                launch.run(q.device, facts)

    rival = Rival("tailbite, portable", microseconds([partial(portable, view) for view in _rotated(kv)], q.device))
    _error(case, q, kv, out)
    return replace(result, note=f"{result.note}, Hopper kernel", rivals=(*rivals, rival))


def _step(length: int, bits: Width, device: torch.device) -> Result:
    """All that a layer does between its projections for one new token. Each of a model's layers has its own pages."""
    case = f"1 x {length} with RoPE and the write, {'not packed' if bits == 16 else f'{bits} bits'}"
    kv, (q, k, v) = model_cache(1, length, bits, device), _random(1, 48, device).split([HEADS, KEY_HEADS, KEY_HEADS], 1)
    angles = _random(1, 1, device)[0, :, : SIZE // 2].repeat(1, 2)
    rotary, slots = Rotary(q, angles.cos(), angles.sin()), (kv.table[:, -1] + 1) * MODEL_PAGE - 1
    call = partial(
        append_and_attend, q, k, v, slots, rotary=rotary, requests=torch.zeros_like(slots),
        exact_slots=None if kv.exact is None else kv.exact.slots(0, kv.lengths - 1),
    )  # fmt: skip
    turned = rotary.apply(q, None)
    error = _error(case, turned, kv, call(kv))
    views = [replace(kv, pages=kv.pages.resized(kv.pages.count)) for _ in range(LAYERS)]
    return Result(case, microseconds([partial(call, view) for view in views], device), error, kv.pages.nbytes)


def _torch(requests: int, queries: int, length: int, device: torch.device, size: int = SIZE) -> Rival:
    """torch's attention on keys that are not paged."""
    q = _random(requests * queries, HEADS, device, size).view(requests, HEADS, queries, size)
    count = copies(2 * requests * length * KEY_HEADS * size * q.itemsize, device)
    inputs = _random(count * 2 * requests * length, KEY_HEADS, device, size).view(count, 2, requests, -1, length, size)
    attention = partial(torch.nn.functional.scaled_dot_product_attention, q, is_causal=queries > 1, enable_gqa=True)
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(order, set_priority=True):
        return Rival("torch sdpa", microseconds([partial(attention, k, v) for k, v in inputs], device))


def _flashinfer(q: Tensor, lengths: list[int], bits: Width, backend: str | None = None) -> float:
    """Its decode, or with a backend its prefill."""
    import flashinfer

    kv = random_cache(lengths, bits, q.device)
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=q.device)
    layout = (kv.table_starts, kv.table, (kv.lengths - 1) % PAGE + 1, HEADS, KEY_HEADS, SIZE, PAGE)
    if backend is None:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
        wrapper.plan(*layout, kv_data_type=kv.pages.keys.data.dtype)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)
        wrapper.plan(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), *layout, causal=True)
    caches = [tuple(tensor.transpose(1, 2) for tensor in view.pages.tensors) for view in _rotated(kv)]
    return microseconds([partial(wrapper.run, q, cache) for cache in caches], q.device)


def decode(device: torch.device) -> Iterator[Result]:
    for shape in FLASHINFER_DECODE if device.type == "cuda" else [(1, 8192)]:
        requests, length = shape
        lengths, q = [length] * requests, _random(requests, HEADS, device)
        fp16, fp8 = (
            peer(f"FlashInfer {name}", "flashinfer", device, partial(_flashinfer, q, lengths, bits), recorded)
            for name, bits, recorded in zip(("fp16", "FP8"), PEER_FORMATS, FLASHINFER_DECODE[shape], strict=True)
        )
        plain = (_torch(requests, 1, length, device), *fp16)
        name = f"{requests} x {length}"
        for form, width, others in zip(("not packed", "FP8"), PEER_FORMATS, (plain, fp8), strict=True):
            kv = random_cache(lengths, width, device)
            yield _attention(f"{name}, {form}", q, kv, others)
            yield _attention(f"{name}, {form}, wrapper", q, kv, others, calls=wrapped(q, kv))
        for bits in range(8, 1, -1) if shape == (32, 8192) else [4]:
            rivals = plain + peer("ExLlamaV3", "exllamav3", device, None, EXLLAMA_DECODE.get(shape, {}).get(bits))
            yield _attention(f"{name}, {bits} bits", q, model_cache(requests, length, bits, device), rivals)
    if device.type == "cuda":
        kv = random_cache([100000] + [500] * 63, 16, device)
        yield _attention("100000 among 63 x 500, not packed", _random(64, HEADS, device), kv, ())
    for length in (256, 2048):
        yield from (_step(length, bits, device) for bits in (16, 4))


def prefill(device: torch.device) -> Iterator[Result]:
    for requests, length in FLASHINFER_PREFILL if device.type == "cuda" else [(1, 1024)]:
        lengths, q = [length] * requests, _random(requests * length, HEADS, device)
        flops = 2 * HEADS * length**2 * SIZE * requests
        rivals: tuple[Rival, ...] = (_torch(requests, length, length, device),)
        for backend, rate in zip(("fa2", "fa3"), FLASHINFER_PREFILL.get((requests, length), ()), strict=False):
            measure = partial(_flashinfer, q, lengths, 16, backend)
            rivals += peer(f"FlashInfer {backend}", "flashinfer", device, measure, flops / rate / 1e6)
        name, kv = f"{requests} x {length}", random_cache(lengths, 16, device)
        yield _prefill(f"{name}, not packed", q, kv, rivals, flops)
        yield _attention(f"{name}, not packed, wrapper", q, kv, rivals, flops, wrapped(q, kv))
        yield _prefill(f"{name}, FP8", q, random_cache(lengths, "fp8", device), (), flops)
    for size in (64, 256) if device.type == "cuda" else ():
        q, kv = _random(8192, HEADS, device, size), random_cache([8192], 16, device, size=size)
        rivals = (_torch(1, 8192, 8192, device, size),)
        yield _prefill(f"1 x 8192, heads of {size}, not packed", q, kv, rivals, 2 * HEADS * 8192**2 * size)

    new, cached = (4096, 28672) if device.type == "cuda" else (128, 896)
    q, flops = _random(new, HEADS, device), 2 * HEADS * SIZE * new * (2 * cached + new)
    plain = _prefill(f"{new} onto {cached}, not packed", q, random_cache([new + cached], 16, device), (), flops)
    yield plain
    kv, rivals = model_cache(1, new + cached, 4, device, new), (Rival("tailbite, not packed", plain.microseconds),)
    yield _prefill(f"{new} onto {cached}, 4 bits", q, kv, rivals, flops)


def cache(device: torch.device) -> Iterator[Result]:
    tokens, page_size = 131072 if device.type == "cuda" else 16384, 256
    rows = _random(tokens, KEY_HEADS, device), _random(tokens, KEY_HEADS, device)
    restored = torch.empty_like(rows[0]), torch.empty_like(rows[1])
    order = torch.randperm(tokens // page_size, dtype=torch.int32, device=device)
    slots = (order[:, None] * page_size + torch.arange(page_size, dtype=torch.int32, device=device)).flatten()
    for bits in (4, 8):
        pages = Pages.allocate(tokens // page_size, page_size, KEY_HEADS, SIZE, bits=bits, device=device)
        calls: dict[str, Callable[[], object]] = {
            "write": partial(pages.write, *rows, slots),
            "read": partial(pages.read, slots, out=restored),
        }
        for call in calls.values():
            call()
        expected = codes.decode(*codes.encode(rows[1][-page_size:], bits), SIZE)
        error = checked(f"the {bits}-bit cache", restored[1][-page_size:], expected, 0.2 / 2**bits)
        moved = pages.nbytes + 2 * rows[0].nbytes
        for name, call in calls.items():
            time = microseconds([call] * 2, device)
            rivals = peer("ExLlamaV3", "exllamav3", device, None, moved / EXLLAMA_COPY[name][bits] / 1e6)
            note = f"{moved / time / 1e6:.3g} TB/s"
            yield Result(f"{name} {tokens} tokens, {bits} bits", time, error, moved, 0, rivals, note)
