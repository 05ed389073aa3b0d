"""The suite `drafts`: a warm Engine with each kind of drafter, against the same engine with none.

Random weights say nothing of acceptance, so it is constructed: a bias makes the model always give one token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from tailbite.bench.generate import Subject
from tailbite.bench.results import Result, Rival
from tailbite.bench.shapes import random_model, shape_config, with_random_weights
from tailbite.checkpoint.draft_layer import empty_draft_layer
from tailbite.engine.answer import Answer
from tailbite.engine.api import Engine
from tailbite.engine.drafts.costs import Costs
from tailbite.engine.drafts.drafter import Drafter
from tailbite.engine.drafts.drafting import Drafting
from tailbite.engine.request import Request
from tailbite.engine.runner import FusedRunner
from tailbite.families.draft_layer import draft_layers
from tailbite.layers.draft import DraftLayer
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step


class Load(NamedTuple):
    shape: str
    hybrid: str | None  # which has a draft layer
    streams: int
    tokens: int


LOADS = {"cuda": Load("llama-3.1-8b", "qwen3.5-9b", 64, 480), "cpu": Load("smollm2-135m", None, 8, 160)}
_PROMPT, _TOKEN = 256, 7
_COMMON = 32768  # the first tokens of a vocabulary, of which most English is made
# A steady case needs few tokens. One in which the engine learns that drafts do not pay is timed from its first.
_Kind = Literal["steady", "right", "learning"]
_ONE_TOKEN = {"temperature": 0, "logit_bias": {_TOKEN: 1000}}
_ANY_TOKEN = {"temperature": 100}


class _Wrong(Drafter):
    def __init__(self, most: int, device: torch.device) -> None:
        super().__init__(most, cost=0.0)
        self._drafts = torch.zeros(1, 2 * most, dtype=torch.int32, device=device)

    def chance(self, request: Request) -> float:
        return 1.0

    def propose(self, requests: Sequence[Request], count: int) -> Tensor:
        return self._drafts


@dataclass(eq=False)
class _ScriptedLayer(DraftLayer):
    """It does all its work, and then puts `drafts` in place of its own."""

    drafts: Tensor

    def write(self, embedding: nn.Embedding, step: Step, state: LayerState) -> None:
        super().write(embedding, step, state)
        step.ids.view(-1, step.shape.depth)[:, 1:] = self.drafts[: step.shape.depth - 1]


class _Free(Costs):
    def of_step(self, requests: int, depth: int, draft: float, waits: bool = True) -> float:
        return 1.0


def _scheduled(engine: Engine) -> tuple[Drafting, FusedRunner]:
    """They may be changed while the engine is idle."""
    scheduler = engine._worker.call(lambda scheduler: scheduler).result()
    return cast(Drafting, scheduler.drafting), cast(FusedRunner, scheduler.runner)


def _check_all(engine: Engine, drafter: Drafter | None = None) -> None:
    """From now on each step has as many drafts as the drafter can give."""
    drafting, _ = _scheduled(engine)
    drafting.drafter = drafter or drafting.drafter
    drafting.costs = _Free(0, 0)


class _Cases:
    """Making it times the model with no drafts."""

    def __init__(self, subject: Subject, tokens: int, streams: int = 1) -> None:
        self._subject, self._tokens, self._streams, self._generator = subject, tokens, streams, np.random.default_rng(0)
        with self.engine(None) as engine:
            self._plain, _ = self._token_seconds(engine, _ONE_TOKEN, tokens // 3)

    def engine(self, draft: Any, script: Tensor | None = None) -> Engine:
        room = self._streams * (_PROMPT + self._tokens + 128)
        engine = Engine(self._subject.model, cache_bits=4, cache_tokens=room, max_batch=self._streams, draft=draft)
        if script is not None:
            decoder = _scheduled(engine)[1].decoder
            decoder.draft = _ScriptedLayer(**vars(decoder.draft), drafts=script)
        engine.warm_up()
        return engine

    def _token_seconds(
        self, engine: Engine, options: dict[str, Any], tokens: int, *, whole: bool = False
    ) -> tuple[float, Answer]:
        """Of the stream that starts last, in the second of two runs; and its answer."""
        for count in tokens // 8, tokens:
            shape = self._streams, _PROMPT
            prompts = self._generator.integers(8, min(self._subject.model.config.vocab_size, _COMMON), shape)
            answers = engine.generate(prompts, max_new_tokens=count, stop_tokens=(), **options)
        list(map(str, answers))  # raises any error
        last = max(answers, key=lambda answer: answer.seconds[0])
        seconds = last.seconds if whole else last.seconds[tokens // 8 : tokens * 7 // 8 + 1]
        return (seconds[-1] - seconds[0]) / (len(seconds) - 1), last

    def result(self, case: str, engine: Engine, options: dict[str, Any], kind: _Kind = "steady") -> Result:
        tokens = self._tokens // 3 if kind == "steady" else self._tokens
        seconds, last = self._token_seconds(engine, options, tokens, whole=kind == "learning")
        per_step, rivals = tokens / (steps := tokens - last.accepted), (Rival("plain", 1e6 * self._plain),)
        cost = ((last.seconds[-1] - last.seconds[0]) / (steps - 1) if last.accepted else seconds) / self._plain
        note = f"{self._streams / seconds:.0f} tokens/s, {per_step:.2f} in a step that costs {cost:.2f} plain ones"
        return Result(case, 1e6 * seconds, self._subject.error, rivals=rivals, note=note)


def _dense(load: Load, device: torch.device) -> Iterator[Result]:
    cases = _Cases(subject := Subject.of(load.shape, device), load.tokens)
    with cases.engine("lookup") as engine:
        yield cases.result(f"{load.shape}: nothing to look up", engine, _ANY_TOKEN)
        yield cases.result("lookup, always right by construction", engine, _ONE_TOKEN, "right")
        for depth in 4, 16:
            _check_all(engine, _Wrong(depth - 1, device))
            yield cases.result(f"steps that check {depth} tokens, in vain", engine, _ONE_TOKEN)
    small = shape_config("smollm2-135m")
    small.num_hidden_layers, small.vocab_size = 2, subject.model.config.vocab_size
    with cases.engine(random_model(small, device)) as engine:
        yield cases.result("a drafter of two blocks that is always wrong", engine, {"temperature": 0}, "learning")
    yield from _crowd(subject, load, "nothing to look up")


def _crowd(subject: Subject, load: Load, drafter: str) -> Iterator[Result]:
    cases = _Cases(subject, load.tokens, load.streams)
    with cases.engine("auto") as engine:
        yield cases.result(f"{load.streams} streams, auto, with {drafter}", engine, _ANY_TOKEN)


def with_draft_layer(shape: str, load: Load, device: torch.device) -> Iterator[Result]:
    cases = _Cases(subject := Subject.of(shape, device), load.tokens)
    model, script = subject.model, torch.zeros(4, dtype=torch.int32, device=device)
    draft_layers[model] = with_random_weights(empty_draft_layer(model.config, model.dtype), device)
    with cases.engine("mtp", script) as engine:
        yield cases.result(f"{shape}: a draft layer that is always wrong", engine, _ONE_TOKEN, "learning")
        script[:2] = _TOKEN
        _check_all(engine)
        yield cases.result("4 drafts, 2 accepted by construction", engine, _ONE_TOKEN, "right")
    yield from _crowd(subject, load, "a draft layer")


def drafts(device: torch.device) -> Iterator[Result]:
    yield from _dense(load := LOADS[device.type], device)
    yield from with_draft_layer(load.hybrid, load, device) if load.hybrid else ()
