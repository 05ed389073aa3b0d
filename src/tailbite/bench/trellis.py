"""The suites `linear` and `search`."""

import copy
from collections.abc import Iterator
from functools import partial

import torch

from tailbite.bench.results import Result, Rival, checked, peer
from tailbite.bench.timing import copies, eager, microseconds
from tailbite.trellis.format.codebooks import decode_states
from tailbite.trellis.format.packing import POSITIONS, TILE, pack_states, unpack_states
from tailbite.trellis.format.reference import linear_reference
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.search import search_tiles

_SHAPES = (4096, 4096), (4096, 14336), (14336, 4096), (8192, 28672)
_ODD_SHAPE = 5120, 3456  # no power of two on either side
_CPU_SHAPES = (2048, 2048), (2048, 8192)

# ExLlamaV3 1.6.5 on an H100. (codebook, bits, rows): microseconds at each of _SHAPES.
_RECORDED_LINEAR = {
    ("mul1", 4, 1): (15.6, 27.0, 33.9, 70.3),
    ("mcg", 4, 1): (16.8, 32.1, 37.0, 110.1),
    ("mul1", 2, 1): (16.8, 29.0, 33.6, 73.3),
    ("mul1", 3, 1): (14.9, 26.7, 31.4, 70.4),
    ("mul1", 6, 1): (17.1, 30.5, 33.7, 115.0),
    ("mul1", 4, 4): (),
    ("mul1", 4, 16): (22.9, 39.6, 49.6, 109.2),
    ("mul1", 4, 64): (36.9, 71.7, 79.5, 247.1),
    ("mul1", 4, 256): (52.4, 141.1, 148.3, 481.7),
    ("mul1", 4, 2048): (120.7, 412.8, 403.1, 1621.8),
}
# Millions of weights a second at 1 to 8 bits, with 8448 tiles a call.
_RECORDED_SEARCH = 7.9, 18.8, 21.1, 23.4, 24.0, 24.6, 24.8, 21.5
_CHECKED_COLUMNS = 256


def random_layer(k: int, n: int, bits: float, codebook: str, device: torch.device) -> TrellisLinear:
    """Any bits are a valid trellis. The factors keep the outputs at the inputs' size."""
    shape = k // TILE, n // TILE, int(bits * TILE)
    trellis = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device=device)
    suh, svh = torch.randn(k, device=device) / k**0.5, torch.randn(n, device=device)
    return TrellisLinear(trellis, suh.half(), svh.half(), codebook=codebook)


def _linear_error(case: str, layer: TrellisLinear, x: torch.Tensor) -> float:
    y, errors = layer(x), []
    for start in 0, layer.out_features - _CHECKED_COLUMNS:
        stop = start + _CHECKED_COLUMNS
        trellis, svh = layer.trellis[:, start // TILE : stop // TILE], layer.svh[start:stop]
        expected = linear_reference(x, trellis, layer.suh, svh, None, layer.codebook, _CHECKED_COLUMNS)
        errors.append(checked(case, y[:, start:stop], expected, 2e-3))
    return max(errors)


def _torch_dense(x: torch.Tensor, n: int) -> Rival:
    weights = [x.new_empty(n, x.shape[1]).uniform_(-0.03, 0.03) for _ in range(copies(n * x[0].nbytes, x.device))]
    time = microseconds([partial(torch.nn.functional.linear, x, weight) for weight in weights], x.device)
    return Rival("torch fp16" if x.is_cuda else "torch fp32", time)


def _torch_int4(x: torch.Tensor, n: int) -> Rival:
    k, group = x.shape[1], 128
    packed = torch._convert_weight_to_int4pack(torch.randint(256, (n, k // 2), dtype=torch.uint8, device=x.device), 8)
    scales, x = torch.rand(k // group, n, 2, dtype=torch.bfloat16, device=x.device), x.bfloat16()
    count = copies(k * n // 2, x.device)
    calls = [partial(torch._weight_int4pack_mm, x, packed.clone(), group, scales.clone()) for _ in range(count)]
    return Rival("torch int4", microseconds(calls, x.device))


def _exllamav3_linear(layers: list[TrellisLinear], x: torch.Tensor) -> float:
    from exllamav3.modules.quant.exl3 import LinearEXL3

    theirs = [LinearEXL3(None, ours.in_features, ours.out_features, **dict(ours.named_buffers())) for ours in layers]
    return microseconds([partial(layer.forward, x, {}) for layer in theirs], x.device)


def _linear_case(codebook: str, bits: int, rows: int, k: int, n: int, device: torch.device) -> Result:
    case = f"{codebook} {bits} bits, {rows} x {k} -> {n}"
    layer = random_layer(k, n, bits, codebook, device)
    x = torch.randn(rows, k, device=device, dtype=torch.float16 if device.type == "cuda" else torch.float32)
    error = _linear_error(case, layer, x)
    layers = [copy.deepcopy(layer) for _ in range(copies(layer.trellis.nbytes, device) if rows <= 64 else 2)]
    calls = [partial(each, x) for each in layers]
    time = microseconds(calls, device)
    outside = eager(calls, device, time)
    recorded = dict(zip(_SHAPES, _RECORDED_LINEAR[codebook, bits, rows], strict=False)).get((k, n))
    rivals = [_torch_dense(x, n), *([_torch_int4(x, n)] if x.is_cuda and bits == 4 and rows <= 16 else [])]
    rivals += peer("ExLlamaV3", "exllamav3", device, partial(_exllamav3_linear, layers, x), recorded)
    moved = layer.trellis.nbytes + rows * (k + n) * x.element_size()
    return Result(case, time, error, moved, 2 * rows * k * n, tuple(rivals), eager=outside)


def linear(device: torch.device) -> Iterator[Result]:
    on_gpu = device.type == "cuda"
    for codebook, bits, rows in _RECORDED_LINEAR:
        if on_gpu or rows <= 256:
            for k, n in (*_SHAPES, _ODD_SHAPE) if on_gpu else _CPU_SHAPES:
                yield _linear_case(codebook, bits, rows, k, n, device)


def _exllamav3_search(tiles: torch.Tensor, bits: int) -> float:
    from exllamav3.modules.quant.exl3_lib.quantize import quantize_tiles

    return microseconds([partial(quantize_tiles, tiles, {"K": bits, "mul1": True})], tiles.device)


def search(device: torch.device) -> Iterator[Result]:
    tiles = torch.randn(8448 if device.type == "cuda" else 128, POSITIONS, device=device)
    for bits, prune in [*((bits, False) for bits in range(1, 9)), (4, True)]:
        case = f"mul1 {bits} bits, {len(tiles)} tiles{', pruned' if prune else ''}"
        call = partial(search_tiles, tiles, bits, "mul1", prune=prune)
        stored = decode_states(unpack_states(pack_states(call()[1], bits)), "mul1")
        error = checked(case, stored, tiles, 1.2 * 2.0**-bits + 0.02) ** 2  # near the bound, and clipped at 3.4
        time, recorded = microseconds([call], device), tiles.numel() / _RECORDED_SEARCH[bits - 1]
        rivals = peer("ExLlamaV3", "exllamav3", device, partial(_exllamav3_search, tiles, bits), recorded)
        yield Result(case, time, error, rivals=rivals, note=f"{tiles.numel() / time:.1f} M weights/s")
