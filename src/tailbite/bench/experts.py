"""The suite `experts`: one block's norm, router, experts, shared expert and residual."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from tailbite.bench.random_experts import random_experts
from tailbite.bench.results import Result, checked
from tailbite.bench.timing import microseconds
from tailbite.bench.trellis import random_layer
from tailbite.layers.linear import Linear
from tailbite.layers.mlp import GatedMlp, Mixture
from tailbite.layers.norm import Norm
from tailbite.runtime.device import card
from tailbite.trellis.experts import plain as experts_plain
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.plain import Router, Rule, Shared
from tailbite.trellis.format.reference import linear_reference
from tailbite.trellis.linear.int8 import cuda as int8


class _Shape(NamedTuple):
    experts: int
    hidden: int
    inner: int
    top_k: int
    shared: int = 0  # the inner size of a shared expert
    sigmoid: bool = False  # such a router is in fp32, and its shared expert has no gate


_SHAPES = {
    "Qwen3-30B-A3B": _Shape(128, 2048, 768, 8),
    "Mixtral-8x7B": _Shape(8, 4096, 14336, 2),
    "Qwen3.5-35B-A3B": _Shape(256, 2048, 512, 8, 512),
    "GLM-4.7-Flash": _Shape(64, 2048, 1536, 4, 1536, True),
}
_GPU_ROWS, _CPU_ROWS = (1, 4, 16, 64, 512, 4096), (1, 16)
_BLOCKS = 4  # with a router of its own for each call, so that chosen experts have left the cache before they return
_CALLS = 16


def _error(case: str, mixture: Mixture, x: torch.Tensor, norm: Norm) -> float:
    row, weights, shared = x[-1:].double(), norm.fusable(x), None
    ids, shares, gates = experts_plain.route(row, mixture.router, weights)
    if mixture.shared:
        gate, up, down = (*mixture.shared.inputs.layers, *mixture.shared.output.layers)
        normed, in_int8 = norm(x[-1:]), x.is_cuda and len(x) in int8.served_rows(card(x.device))
        shared = Shared(mixture.shared(x, None, norm=norm)[-1:], gates)  # or int8's rounding would hide the experts'
        plain = down(nn.functional.silu(gate(normed)) * up(normed))
        checked(f"the shared expert of {case}", shared.outputs, plain, 0.04 if in_int8 else 3e-3)
    expected = experts_plain.mix(linear_reference, row, ids, shares, mixture.experts.stacks()[0], weights, None, shared)
    return checked(case, mixture(x, None, norm=norm)[-1:], expected, 3e-3)


def _mixture(shape: _Shape, experts: TrellisExperts, device: torch.device, dtype: torch.dtype) -> Mixture:
    weight = torch.randn(shape.experts + 1, shape.hidden, device=device) / shape.hidden**0.5
    weight = weight if shape.sigmoid else weight.to(dtype)
    rule = Rule("sigmoid", torch.randn(shape.experts, device=device) / 100, 1.8) if shape.sigmoid else Rule()
    router = Router(weight[1:], shape.top_k, True, rule, weight[:1] if shape.shared and not shape.sigmoid else None)
    if not shape.shared:
        return Mixture(router, experts)
    sizes = (shape.hidden, shape.shared), (shape.hidden, shape.shared), (shape.shared, shape.hidden)
    gate, up, down = (random_layer(k, n, 4, "mul1", device) for k, n in sizes)
    return Mixture(router, experts, GatedMlp(Linear([gate, up]), Linear([down], "silu")))


def _cases(name: str, device: torch.device) -> Iterator[Result]:
    count, hidden, inner, top_k, shared, _ = shape = _SHAPES[name]
    on_gpu = device.type == "cuda"
    dtype = torch.float16 if on_gpu else torch.float32
    blocks = [random_experts(count, hidden, inner, device=device) for _ in range(_BLOCKS if on_gpu else 1)]
    mixtures = [_mixture(shape, blocks[i % len(blocks)], device, dtype) for i in range(_CALLS)]
    norm = Norm(nn.RMSNorm(hidden, device=device, dtype=dtype), (1e-6, 0.0))
    for rows in _GPU_ROWS if on_gpu else _CPU_ROWS:
        case, x = f"{name}, 4 bits, {rows} rows", torch.randn(rows, hidden, device=device, dtype=dtype)
        timed = mixtures if rows <= 4 else mixtures[: len(blocks)]
        error = _error(case, timed[0], x, norm)
        time = microseconds([partial(mixture, x, None, norm=norm, residual=x) for mixture in timed], device)
        busy = [len(experts_plain.route(x, each.router, norm.fusable(x))[0].unique()) for each in timed]
        read, used = 3 * hidden * (sum(busy) * inner // len(busy) + shared), 3 * hidden * (top_k * inner + shared)
        yield Result(case, time, error, read // 2, 2 * rows * used)


def experts(device: torch.device) -> Iterator[Result]:
    for name in _SHAPES if device.type == "cuda" else list(_SHAPES)[:1]:
        yield from _cases(name, device)
