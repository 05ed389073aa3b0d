"""The suite `offload`: a mixture in 8 GB of a GPU with its experts on the host, beside whole blocks on the CPU."""

import gc
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from tailbite.bench.agreement import error_by_block
from tailbite.bench.random_experts import random_like
from tailbite.bench.results import Result, Rival
from tailbite.bench.shapes import BITS, CODEBOOK, shape_config, with_random_weights
from tailbite.checkpoint.experts import form_of
from tailbite.checkpoint.naming import block_paths
from tailbite.checkpoint.offloading import HOST, plan_offload
from tailbite.checkpoint.placement import Placement, check_fits, module_bytes, share_blocks
from tailbite.checkpoint.skeleton import empty_model
from tailbite.engine.generate import generate
from tailbite.errors import CapacityError
from tailbite.hosted.kv_cache import KVCache
from tailbite.runtime.device import free_bytes
from tailbite.trellis.experts.offload.bank import usage

FREE_BYTES = 7_500_000_000  # of a card of 8 GB, once CUDA has started
# Requests, their prompts' length, and the timed steps; with none, the prompt is timed.
CASES = (1, 32, 32), (8, 32, 5), (1, 1024, 0), (1, 4096, 0)
_LONGEST_ON_CPU = 1024  # tokens of a prompt, which then takes seconds
_UNTIMED = 5  # tokens: the prompt's, and those around the first step and the capture
_TOKEN_SCALE = 200  # of the embeddings, which so outweigh what the blocks add


class Subject:
    """A model with random weights, whose experts wait on the host until it is placed."""

    def __init__(self, config: Any, device: torch.device, free: int = FREE_BYTES) -> None:
        self.model, self.free = empty_model(config, torch.float16), {device: free, HOST: free_bytes(HOST)}
        forms = {path: form for path, module in self.model.named_modules() if (form := form_of(module))}
        hollow = {path: random_like(form, BITS, CODEBOOK, torch.device("meta")) for path, form in forms.items()}
        check_fits("the random experts", sum(map(module_bytes, hollow.values())), HOST)
        check_fits("the card's share of the weights", free, device)
        self.experts = {path: random_like(form, BITS, CODEBOOK, device).to(HOST) for path, form in forms.items()}
        for path in forms:
            self.model.set_submodule(path, torch.nn.Identity())
        with_random_weights(self.model, device)
        for path, module in self.experts.items():
            self.model.set_submodule(path, module.eval())
        self.blocks = {path: module_bytes(self.model.get_submodule(path)) for path in block_paths(self.model)}
        self.rest = module_bytes(self.model) - sum(self.blocks.values())
        self.device = device

    def spread_blocks(self) -> None:
        Placement(self.device, share_blocks(self.blocks, self.rest, self.free)).apply(self.model)

    def offload(self) -> None:
        if (plan := plan_offload({"": self.rest, **self.blocks}, self.experts, self.free)) is None:
            raise CapacityError(f"this shape is no mixture that needs the host in {FREE_BYTES / 1e9:g} GB, and fits so")
        plan.apply(self.model)

    def route_uniformly(self) -> None:
        """Each router then sees little but the token's own random embedding."""
        self.model.get_input_embeddings().weight.mul_(_TOKEN_SCALE)


class Timing(NamedTuple):
    microseconds: float  # of a step, or of the prompt
    fetched: int  # bytes, meanwhile


class Case:
    """Making it runs all that is not timed. Tokens are drawn so hot that no text repeats itself."""

    def __init__(self, model: Any, batch: int, length: int, steps: int) -> None:
        self.model, self.steps = model, steps
        untimed, count = (_UNTIMED, _UNTIMED + steps + 2) if steps else (0, 1)
        prompt, cache = torch.randint(model.config.vocab_size, (batch, length)), KVCache(model, bits=16)
        options: dict[str, Any] = {"temperature": 100.0, "seed": 0, "stop_tokens": ()}
        if not steps:
            next(generate(model, prompt.flip(1), cache=cache, max_new_tokens=1, **options))
            cache.reset()
        self.tokens = generate(model, prompt, cache=cache, max_new_tokens=count, **options)
        for _ in islice(self.tokens, untimed):
            pass

    def time(self) -> Timing:
        """A step is queued before the token of the one before it is read, so the first and the last are left out."""
        before = usage(self.model).fetched
        times = [time.perf_counter(), *(time.perf_counter() for _ in self.tokens)]
        fetched = (usage(self.model).fetched - before) // (self.steps + 1)
        return Timing(1e6 * ((times[-2] - times[1]) / self.steps if self.steps else times[1] - times[0]), fetched)


def _shape(name: str, device: torch.device) -> Iterator[Result]:
    subject = Subject(shape_config(name), device)
    subject.spread_blocks()
    theirs = {case: Case(subject.model, *case).time().microseconds for case in CASES if case[1] <= _LONGEST_ON_CPU}
    del subject
    gc.collect()
    subject = Subject(shape_config(name), device)
    subject.offload()
    error = error_by_block(name, subject.model)
    subject.route_uniformly()
    for batch, length, steps in CASES:
        torch.cuda.reset_peak_memory_stats(device)
        microseconds, fetched = Case(subject.model, batch, length, steps).time()
        note = (
            f"{1e6 * (batch if steps else length) / microseconds:.1f} tokens/s, {fetched / 1e9:.2f} GB fetched at "
            f"{fetched / microseconds / 1e3:.0f} GB/s, at most {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB"
        )
        case = f"{name}, {batch} x {length}" if steps else f"{name}, prefill of {length}"
        rival = theirs.get((batch, length, steps))
        yield Result(case, microseconds, error, 0, 0, (Rival("blocks on the CPU", rival),) if rival else (), note)


def offload(device: torch.device, shapes: Sequence[str] = ()) -> Iterator[Result]:
    """Only on a GPU. The default shape is left out if it does not fit."""
    for name in shapes or ("qwen3-30b-a3b",) if device.type == "cuda" else ():
        try:
            yield from _shape(name, device)
        except CapacityError:
            if shapes:
                raise
