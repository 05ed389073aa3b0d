"""The suite `generate`: whole models through `tailbite.generate`, with every token read back to the host."""

import statistics
import time
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel

from tailbite.bench.results import Result, Rival, checked, peer
from tailbite.bench.shapes import random_model, shape_config
from tailbite.engine import generate as generation
from tailbite.engine.runner import FusedRunner
from tailbite.errors import CapacityError
from tailbite.families.choice import fused
from tailbite.families.lengths import context_length
from tailbite.hosted.kv_cache import KVCache
from tailbite.hosted.own_code import Forward
from tailbite.memory.sequence import Chunk
from tailbite.memory.sequences import Memory

STEPS = 100
_UNTIMED = 4  # tokens: the prompt's, and those around the first step and the capture
_PREFILLS = 3
_DEFAULT_SHAPES = {"cuda": ("llama-3.1-8b", "qwen3-30b-a3b"), "cpu": ("smollm2-135m",)}
_DECODES = {
    "cuda": ((1, 256, 16), (1, 256, 4), (1, 65536, 4), (16, 1024, 16), (16, 4096, 4)),
    "cpu": ((1, 256, 16), (1, 256, 4)),
}
_PROMPTS = {"cuda": 4096, "cpu": 256}
# ExLlamaV3 1.7.4 on an H100 with an fp16 cache, in tokens/s; 1.6.5 at 65536 tokens. Batch 0 stands for the prefill.
_RECORDED = {
    "llama-3.1-8b": {(1, 256): 197, (1, 65536): 116, (16, 1024): 1646, (0, 4096): 23162},
    "qwen3-30b-a3b": {(1, 256): 149, (16, 1024): 1051, (0, 4096): 12033},
}


class Subject(NamedTuple):
    name: str
    model: PreTrainedModel
    error: float  # of its logits, against the model's own code

    @classmethod
    def of(cls, name: str, device: torch.device) -> "Subject":
        model = random_model(shape_config(name), device)
        return cls(name, model, cls.check(name, model))

    @staticmethod
    def check(name: str, model: PreTrainedModel) -> float:
        tokens = _prompt(model, 1, 140).to(model.device)
        decoder, own_code = fused(model), Forward(model)
        memory = Memory(decoder.needs(packed=False), bits=16)
        runner, (sequence,) = FusedRunner(decoder, memory, batch=1, longest=140), memory.open(1)
        ours, theirs = [], []
        for piece in tokens[0].split([136, 1, 1, 1, 1]):
            memory.extend([sequence], [end := sequence.length + len(piece)])
            ours.append(runner.forward([Chunk(sequence, sequence.length, piece.tolist(), 1, end)], None).clone())
            memory.commit([sequence], [len(piece)])
            theirs.append(own_code.logits(piece[None], last=1)[0])
        # Rounding sends some tokens of a mixture to another expert; a real fault gives an error of 1 or more.
        limit = 0.3 if hasattr(model.config, "num_experts_per_tok") else 0.03
        return checked(name, torch.cat(ours), torch.cat(theirs), limit)

    def rivals(self, batch: int, length: int, tokens: int) -> tuple[Rival, ...]:
        speed = _RECORDED.get(self.name, {}).get((batch, length))
        return peer("ExLlamaV3", "exllamav3", self.model.device, None, speed and 1e6 * tokens / speed)


def _prompt(model: PreTrainedModel, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length))


def _greedy(model: PreTrainedModel, prompt: torch.Tensor, cache: Any, tokens: int) -> Iterator[torch.Tensor]:
    return generation.generate(model, prompt, cache=cache, max_new_tokens=tokens, temperature=0, stop_tokens=())


def _bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _bytes_a_step(model: PreTrainedModel) -> int:
    """The weights that a step must read: no embeddings, and at least one token's share of the experts."""
    experts = [module for path, module in model.named_modules() if path.endswith(".experts")]
    count = getattr(model.config, "num_local_experts", None) or getattr(model.config, "num_experts", 1)
    idle = 1 - model.config.num_experts_per_tok / count if experts else 0
    return _bytes(model) - _bytes(model.get_input_embeddings()) - int(idle * sum(map(_bytes, experts)))


class Decode:
    """Making it runs the prompt and the untimed steps."""

    def __init__(self, subject: Subject, batch: int, length: int, bits: int) -> None:
        self.subject, self.batch, self.length, self.bits = subject, batch, length, bits
        model, self.spare = subject.model, ""
        if on_gpu := model.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(model.device)
            before = torch.cuda.memory_allocated(model.device)
        self.cache = KVCache(model, bits=bits)
        self.steps = _greedy(model, _prompt(model, batch, length), self.cache, _UNTIMED + STEPS + 1)
        for _ in islice(self.steps, _UNTIMED):
            pass
        if on_gpu:
            spare = torch.cuda.max_memory_allocated(model.device) - before - self.cache.nbytes
            self.spare = f", GB: weights {_bytes(model) / 1e9:.2f} + cache {self.cache.nbytes / 1e9:.2f}"
            self.spare += f" + at most {spare / 1e9:.2f}"

    def result(self, rival: Rival | None = None) -> Result:
        next(self.steps)  # on a GPU it was queued before the clock could start
        start = time.perf_counter()
        for _ in self.steps:
            pass
        microseconds = (time.perf_counter() - start) * 1e6 / STEPS
        (name, model, error), batch = self.subject, self.batch
        rivals = (rival,) if rival else self.subject.rivals(batch, self.length, batch)
        moved = _bytes_a_step(model) + self.cache.nbytes * self.length // (self.length + STEPS)
        case = f"{name}, {batch} x {self.length}, {self.bits}-bit cache"
        return Result(
            case, microseconds, error, moved, 0, rivals, f"{1e6 * batch / microseconds:.1f} tokens/s{self.spare}"
        )


def prefill(subject: Subject, length: int, rival: Rival | None = None) -> Result:
    """From the call of `generate`, with an empty cache, to the first token on the host."""
    name, model, error = subject
    cache, times = KVCache(model, bits=16), [time.perf_counter()]
    for _ in range(1 + _PREFILLS):
        cache.reset()
        next(_greedy(model, _prompt(model, 1, length), cache, 1))
        times.append(time.perf_counter())
    microseconds = 1e6 * statistics.median(end - start for start, end in pairwise(times[1:]))
    rivals = (rival,) if rival else subject.rivals(0, length, length)
    note = f"{1e6 * length / microseconds:.0f} tokens/s"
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
    for batch, length, bits in _DECODES[device.type]:
        if length < (context_length(subject.model.config) or 0):
            yield Decode(subject, batch, length, bits).result(their_step)


def generate(device: torch.device, shapes: Sequence[str] = ()) -> Iterator[Result]:
    """Of the default shapes, what does not fit the device is left out."""
    for name in shapes or _DEFAULT_SHAPES[device.type]:
        try:
            yield from _shape(name, device)
        except CapacityError:
            if shapes:
                raise
