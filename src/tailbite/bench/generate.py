"""The suite `generate`: whole models through `tailbite.generate`, with every token read back to the host."""

import gc
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel

from tailbite.bench.agreement import error_by_block, error_of_whole
from tailbite.bench.results import Result, Rival, peer
from tailbite.bench.shapes import random_model, shape_config
from tailbite.cache.formats import Width
from tailbite.checkpoint.placement import module_bytes
from tailbite.engine import generate as generation
from tailbite.errors import CapacityError
from tailbite.families.lengths import context_length
from tailbite.hosted.kv_cache import KVCache
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.linear.int8 import cuda as int8

STEPS = 100
_UNTIMED = 4  # tokens: the prompt's, and those around the first step and the capture
_PREFILLS = 3
_DEFAULT_SHAPES = {"cuda": ("llama-3.1-8b", "qwen3-30b-a3b"), "cpu": ("smollm2-135m",)}
_DECODES = {
    "cuda": ((1, 256, 16), (1, 256, 4), (1, 65536, 4), (16, 1024, 16), (16, 4096, 4)),
    "cpu": ((1, 256, 16), (1, 256, 4)),
}
_FULL_BATCHES = {("cuda", "llama-3.1-8b"): ((64, 1024, 4), (256, 1024, 4))}  # as far as they fit
_PROMPTS = {"cuda": 4096, "cpu": 256}
# ExLlamaV3 1.7.4 on an H100 with an fp16 cache, in tokens/s; 1.6.5 at 65536 tokens. Batch 0 stands for the prefill.
_RECORDED = {
    "llama-3.1-8b": {(1, 256): 197, (1, 65536): 116, (16, 1024): 1646, (0, 4096): 23162},
    "qwen3-30b-a3b": {(1, 256): 149, (16, 1024): 1051, (0, 4096): 12033},
}


class Subject(NamedTuple):
    name: str
    model: PreTrainedModel
    error: float  # against the model's own code

    @classmethod
    def of(cls, name: str, device: torch.device) -> "Subject":
        model = random_model(shape_config(name), device)
        by_block = _experts(model) or hasattr(model.get_input_embeddings(), "embed_scale")
        if device.type == "cuda" and not by_block:  # a random model as a whole would magnify the rounding to int8
            error_by_block(name, model, int8.LEAST_ROWS)
        return cls(name, model, (error_by_block if by_block else error_of_whole)(name, model))

    def rivals(self, batch: int, length: int, tokens: int) -> tuple[Rival, ...]:
        speed = _RECORDED.get(self.name, {}).get((batch, length))
        return peer("ExLlamaV3", "exllamav3", self.model.device, None, speed and 1e6 * tokens / speed)


def _prompt(model: PreTrainedModel, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length))


def _greedy(model: PreTrainedModel, prompt: torch.Tensor, cache: Any, tokens: int) -> Iterator[torch.Tensor]:
    return generation.generate(model, prompt, cache=cache, max_new_tokens=tokens, temperature=0, stop_tokens=())


def _experts(model: PreTrainedModel) -> list[TrellisExperts]:
    return [module for module in model.modules() if isinstance(module, TrellisExperts)]


def _bytes_a_step(model: PreTrainedModel) -> int:
    """The weights that a step must read: no embeddings, and at least one token's share of the experts."""
    chosen = getattr(model.config, "num_experts_per_tok", None) or getattr(model.config, "top_k_experts", 0)
    idle = sum(int(module_bytes(each) * (1 - chosen / each.stacks()[0].known)) for each in _experts(model))
    return module_bytes(model) - module_bytes(model.get_input_embeddings()) - idle


def _forget_peak(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()  # the cache of the case before
        torch.cuda.reset_peak_memory_stats(device)


def _peak(model: PreTrainedModel, cache: KVCache) -> str:
    """All that has been allocated on a GPU at one time since `_forget_peak`."""
    if model.device.type != "cuda":
        return ""
    weights, rest = (
        module_bytes(model),
        torch.cuda.max_memory_allocated(model.device) - module_bytes(model) - cache.nbytes,
    )
    return f", GB: weights {weights / 1e9:.2f} + cache {cache.nbytes / 1e9:.2f} + at most {rest / 1e9:.2f}"


class Decode:
    """Making it runs the prompt and the untimed steps."""

    def __init__(self, subject: Subject, batch: int, length: int, bits: Width) -> None:
        self.subject, self.batch, self.length, self.bits = subject, batch, length, bits
        model = subject.model
        _forget_peak(model.device)
        self.cache = KVCache(model, bits=bits)
        self.steps = _greedy(model, _prompt(model, batch, length), self.cache, _UNTIMED + STEPS + 1)
        for _ in islice(self.steps, _UNTIMED):
            pass

    def result(self, rival: Rival | None = None) -> Result:
        next(self.steps)  # on a GPU it was queued before the clock could start
        start = time.perf_counter()
        for _ in self.steps:
            pass
        microseconds = (time.perf_counter() - start) * 1e6 / STEPS
        (name, model, error), batch = self.subject, self.batch
        rivals = (rival,) if rival else self.subject.rivals(batch, self.length, batch)
        moved = _bytes_a_step(model) + self.cache.nbytes * self.length // (self.length + STEPS)
        case = f"{name}, {batch} x {self.length}, {'FP8' if self.bits == 'fp8' else f'{self.bits}-bit'} cache"
        note = f"{1e6 * batch / microseconds:.1f} tokens/s{_peak(model, self.cache)}"
        return Result(case, microseconds, error, moved, 0, rivals, note)


def prefill(subject: Subject, length: int, rival: Rival | None = None) -> Result:
    """From the call of `generate`, with an empty cache, to the first token on the host."""
    name, model, error = subject
    _forget_peak(model.device)
    cache, times = KVCache(model, bits=16), [time.perf_counter()]
    for _ in range(1 + _PREFILLS):
        cache.reset()
        next(_greedy(model, _prompt(model, 1, length), cache, 1))
        times.append(time.perf_counter())
    microseconds = 1e6 * statistics.median(end - start for start, end in pairwise(times[1:]))
    rivals = (rival,) if rival else subject.rivals(0, length, length)
    note = f"{1e6 * length / microseconds:.0f} tokens/s{_peak(model, cache)}"
    return Result(f"{name}, prefill of {length}", microseconds, error, 0, 0, rivals, note)


def _transformers(name: str, length: int) -> tuple[Rival, Rival]:
    """A prefill and a step of the unquantized model on a CPU: its forward pass alone, without `model.generate`."""
    model = random_model(shape_config(name), torch.device("cpu"), packed=False)
    for tokens in 1, 1 + STEPS:
        steps = _greedy(model, _prompt(model, 1, length), DynamicCache(config=model.config), tokens)
        start, first, *others = time.perf_counter(), *(time.perf_counter() for _ in steps)
    return Rival("transformers fp32", 1e6 * (first - start)), Rival(
        "transformers fp32", 1e6 * (others[-1] - first) / STEPS
    )


def _shape(name: str, device: torch.device) -> Iterator[Result]:
    subject, length = Subject.of(name, device), _PROMPTS[device.type]
    their_prefill, their_step = _transformers(name, length) if device.type == "cpu" else (None, None)
    yield prefill(subject, length, their_prefill)
    only_fp8 = KVCache(subject.model, bits=16).bits[0] == "fp8"
    cases: list[tuple[int, int, Width]] = [(n, t, "fp8" if only_fp8 else bits) for n, t, bits in _DECODES[device.type]]
    for batch, length, bits in dict.fromkeys(cases):
        if length < (context_length(subject.model.config) or 0):
            yield Decode(subject, batch, length, bits).result(their_step)
    with suppress(CapacityError):
        for case in _FULL_BATCHES.get((device.type, name), ()):
            yield Decode(subject, *case).result()


def generate(device: torch.device, shapes: Sequence[str] = ()) -> Iterator[Result]:
    """Of the default shapes, what does not fit the device is left out."""
    for name in shapes or _DEFAULT_SHAPES[device.type]:
        try:
            yield from _shape(name, device)
        except CapacityError:
            if shapes:
                raise
