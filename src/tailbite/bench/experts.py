"""The suite `experts`: one block's norm, router, experts and residual."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from tailbite.bench.random_experts import random_experts
from tailbite.bench.results import Result, checked
from tailbite.bench.timing import microseconds
from tailbite.layers.mlp import Mixture
from tailbite.layers.norm import Norm
from tailbite.trellis.experts import plain as experts_plain
from tailbite.trellis.format.reference import linear_reference

# experts, hidden size, inner size, experts a token
_SHAPES = {"Qwen3-30B-A3B": (128, 2048, 768, 8), "Mixtral-8x7B": (8, 4096, 14336, 2)}
_GPU_ROWS, _CPU_ROWS = (1, 4, 16, 64, 512, 4096), (1, 16)
_BLOCKS = 4  # with a router of its own for each call, so that chosen experts have left the cache before they return
_CALLS = 16


def _error(case: str, mixture: Mixture, x: torch.Tensor, norm: Norm) -> float:
    experts = mixture.experts.stacks()[0]
    row, router, weights = x[-1:].double(), mixture.router.get_parameter("weight"), norm.fusable(x)
    ids, shares = experts_plain.route(row, router, mixture.top_k, True, weights)
    expected = experts_plain.mix(linear_reference, row, ids, shares, experts, weights, None)
    return checked(case, mixture(x, None, norm=norm)[-1:], expected, 3e-3)


def _cases(name: str, device: torch.device) -> Iterator[Result]:
    count, hidden, inner, top_k = _SHAPES[name]
    on_gpu = device.type == "cuda"
    dtype = torch.float16 if on_gpu else torch.float32
    blocks = [random_experts(count, hidden, inner, device=device) for _ in range(_BLOCKS if on_gpu else 1)]
    routers = [nn.Linear(hidden, count, bias=False, device=device, dtype=dtype) for _ in range(_CALLS)]
    mixtures = [Mixture(router, blocks[i % len(blocks)], top_k, True) for i, router in enumerate(routers)]
    norm = Norm(nn.RMSNorm(hidden, device=device, dtype=dtype), (1e-6, 0.0))
    for rows in _GPU_ROWS if on_gpu else _CPU_ROWS:
        case, x = f"{name}, 4 bits, {rows} rows", torch.randn(rows, hidden, device=device, dtype=dtype)
        timed = mixtures if rows <= 4 else mixtures[: len(blocks)]
        error = _error(case, timed[0], x, norm)
        time = microseconds([partial(mixture, x, None, norm=norm, residual=x) for mixture in timed], device)
        busy = [
            len(experts_plain.route(x, each.weight, top_k, True, norm.fusable(x))[0].unique())
            for each in routers[: len(timed)]
        ]
        weights = 3 * hidden * inner
        yield Result(case, time, error, sum(busy) * weights // (2 * len(busy)), 2 * rows * top_k * weights)


def experts(device: torch.device) -> Iterator[Result]:
    for name in _SHAPES if device.type == "cuda" else list(_SHAPES)[:1]:
        yield from _cases(name, device)
