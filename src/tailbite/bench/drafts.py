"""The suite `drafts`: a warm Engine with each kind of drafter, against the same engine with none.

Random weights say nothing of acceptance, so it is constructed: a bias makes the model always give one token.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailbite.bench.generate import Subject
from tailbite.bench.results import Result, Rival
from tailbite.bench.shapes import random_model, shape_config, with_random_weights
from tailbite.checkpoint.draft_layer import empty_draft_layer
from tailbite.engine.api import Engine
from tailbite.engine.drafts.costs import Costs
from tailbite.engine.drafts.drafter import Drafter
from tailbite.engine.request import Request
from tailbite.engine.scheduler import Scheduler
from tailbite.families.draft_layer import draft_layers


class Load(NamedTuple):
    shape: str
    hybrid: str | None  # which has a draft layer
    streams: int
    tokens: int


LOADS = {"cuda": Load("llama-3.1-8b", "qwen3.5-9b", 64, 480), "cpu": Load("smollm2-135m", None, 8, 160)}
_PROMPT, _TOKEN = 256, 7
_ONE_TOKEN = {"temperature": 0, "logit_bias": {_TOKEN: 1000}}
_ANY_TOKEN = {"temperature": 100}


class _Scripted(Drafter):
    """Gives `most` drafts, of which the first are right. A draft layer still does its work."""

    def __init__(self, most: int, right: int, device: torch.device) -> None:
        super().__init__(most, cost=0.0)
        self.drafts = torch.tensor([[_TOKEN] * right + [0] * (most - right)], dtype=torch.int32, device=device)

    def chance(self, request: Request) -> float:
        return 1.0

    def propose(self, requests: Sequence[Request], count: int) -> Tensor:
        return self.drafts[:, :count]


def _script(depth: int, right: int) -> Callable[[Scheduler], None]:
    def install(scheduler: Scheduler) -> None:
        drafting, runner = scheduler.drafting, scheduler.runner
        assert drafting is not None
        drafting.drafter, drafting.costs = _Scripted(depth - 1, right, runner.device), Costs(0, 0)

    return install


class _Cases:
    def __init__(self, shape: str, load: Load, device: torch.device) -> None:
        self.subject, self.load, self._generator = Subject.of(shape, device), load, np.random.default_rng(0)
        self._plain: dict[int, float] = {}

    def engine(self, draft: Any, streams: int = 1) -> Engine:
        room = streams * (_PROMPT + self.load.tokens + 128)
        engine = Engine(self.subject.model, cache_bits=4, cache_tokens=room, max_batch=streams, draft=draft)
        engine.warm_up()
        return engine

    def _token_seconds(self, engine: Engine, streams: int, options: dict[str, Any]) -> tuple[float, float]:
        """Of the stream that starts last, in the second of two runs; and its tokens in a step."""
        tokens, first = self.load.tokens, self.load.tokens // 8
        for count in first, tokens:
            prompts = self._generator.integers(8, self.subject.model.config.vocab_size, (streams, _PROMPT))
            answers = engine.generate(prompts, max_new_tokens=count, stop_tokens=(), **options)
        list(map(str, answers))  # raises any error
        last, span = max(answers, key=lambda answer: answer.seconds[0]), tokens * 3 // 4
        return (last.seconds[first + span] - last.seconds[first]) / span, tokens / (tokens - last.accepted)

    def result(self, case: str, engine: Engine, options: dict[str, Any], streams: int = 1) -> Result:
        if streams not in self._plain:
            with self.engine(None, streams) as plain:
                self._plain[streams] = self._token_seconds(plain, streams, _ONE_TOKEN)[0]
        seconds, per_step = self._token_seconds(engine, streams, options)
        cost = seconds * per_step / self._plain[streams]
        note = f"{streams / seconds:.0f} tokens/s, {per_step:.2f} in a step that costs {cost:.2f} plain ones"
        return Result(
            case, 1e6 * seconds, self.subject.error, rivals=(Rival("plain", 1e6 * self._plain[streams]),), note=note
        )


def _dense(load: Load, device: torch.device) -> Iterator[Result]:
    cases = _Cases(load.shape, load, device)
    with cases.engine("lookup") as engine:
        yield cases.result(f"{load.shape}: nothing to look up", engine, _ANY_TOKEN)
        yield cases.result("lookup, always right by construction", engine, _ONE_TOKEN)
        for depth in 4, 16:
            engine._worker.call(_script(depth, 0)).result()
            yield cases.result(f"steps that check {depth} tokens, in vain", engine, _ONE_TOKEN)
    with cases.engine("lookup", load.streams) as engine:
        yield cases.result(f"{load.streams} streams, nothing to look up", engine, _ANY_TOKEN, load.streams)
    small = shape_config("smollm2-135m")
    small.num_hidden_layers, small.vocab_size = 2, cases.subject.model.config.vocab_size
    with cases.engine(random_model(small, device)) as engine:
        yield cases.result("a drafter of two blocks that is always wrong", engine, {"temperature": 0})


def with_draft_layer(shape: str, load: Load, device: torch.device) -> Iterator[Result]:
    cases = _Cases(shape, load, device)
    model = cases.subject.model
    draft_layers[model] = with_random_weights(empty_draft_layer(model.config, model.dtype), device)
    with cases.engine("mtp") as engine:
        yield cases.result(f"{shape}: a draft layer that is always wrong", engine, _ONE_TOKEN)
        engine._worker.call(_script(5, 2)).result()
        yield cases.result("4 drafts, 2 accepted by construction", engine, _ONE_TOKEN)


def drafts(device: torch.device) -> Iterator[Result]:
    yield from _dense(load := LOADS[device.type], device)
    yield from with_draft_layer(load.hybrid, load, device) if load.hybrid else ()
