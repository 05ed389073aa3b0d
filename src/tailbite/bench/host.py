"""The suite `host`: how long a call outside a CUDA graph keeps Python busy, beside torch's `nn.Linear`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from tailbite.attention import attend
from tailbite.bench.attention import HEADS, SIZE, model_cache, random_cache, wrapped
from tailbite.bench.results import Result, Rival, checked
from tailbite.bench.timing import eager
from tailbite.bench.trellis import random_layer

WIDTH, LENGTH, PROMPT = 4096, 8192, 1024
_SHORT = 1.0  # microseconds, so that as many calls as possible are timed


def _calls(device: torch.device) -> Iterator[tuple[str, Callable[[], torch.Tensor]]]:
    random = partial(torch.randn, dtype=torch.float16, device=device)
    layer, one, many = (
        random_layer(WIDTH, WIDTH, 4, "mul1", device),
        random(1, HEADS, SIZE),
        random(PROMPT, HEADS, SIZE),
    )
    for rows in 1, 16, 256:
        yield f"TrellisLinear, {rows} x {WIDTH} -> {WIDTH}", partial(layer, random(rows, WIDTH))
    yield f"attend, 1 x {LENGTH}, 4 bits", partial(attend, one, model_cache(1, LENGTH, 4, device))
    for name, q, length in ("decode", one, LENGTH), ("prefill", many, PROMPT):
        kv = random_cache([length], 16, device)
        yield f"attend, {name} of {length}", partial(attend, q, kv)
        yield f"wrapper, {name} of {length}", wrapped(q, kv)[0]


def host(device: torch.device) -> Iterator[Result]:
    """The error is that of a replayed call against the first, which checks and chooses."""
    if device.type != "cuda":
        return
    dense = torch.nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.float16, device=device).requires_grad_(False)
    x = torch.randn(1, WIDTH, dtype=torch.float16, device=device)
    for case, call in _calls(device):
        first, _, third = call(), call(), call()
        error = checked(case, third, first, 1e-9)
        theirs, ours = eager([partial(dense, x)], device, _SHORT), eager([call], device, _SHORT)
        assert theirs and ours
        yield Result(case, ours.host, error, rivals=(Rival("torch nn.Linear", theirs.host),), eager=ours)
