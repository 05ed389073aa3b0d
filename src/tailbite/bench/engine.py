"""The suite `engine`: a warm Engine with a 4-bit cache, under loads that a server meets."""

import itertools
import math
import statistics
import string
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.profiler import ProfilerActivity, profile
from transformers import PreTrainedTokenizerFast

from tailbite.bench.generate import Subject
from tailbite.bench.results import Result, Rival
from tailbite.engine.api import Engine


class Load(NamedTuple):
    shape: str
    streams: int
    sampled_streams: int
    prompt: int
    long_prompt: int
    steps: int
    arrivals: int


LOADS = {
    "cuda": Load("llama-3.1-8b", 64, 16, 1024, 32768, 100, 256),
    "cpu": Load("smollm2-135m", 4, 2, 128, 1024, 20, 8),
}
_UNTIMED, _NEW_TOKENS, _REPEATS = 8, 100, 5
_SAMPLING = {
    "temperature": 0.7,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.2,
    "frequency_penalty": 0.2,
}


def _schema(**limits: int) -> dict[str, Any]:
    """A long list of records. Near a limit on a string's length, a mask takes thirty times as long."""
    fields = {"name": {"type": "string", **limits}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "minItems": 100, "items": record}


def random_tokenizer(vocabulary: int) -> PreTrainedTokenizerFast:
    """Bytes and random words, so that text and a grammar's masks cost about what they do with a real one."""
    generator, letters = np.random.default_rng(0), np.array(list(string.ascii_lowercase))
    symbols = dict.fromkeys(["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
    while len(symbols) < vocabulary:
        for word, length in zip(
            generator.choice(letters, (vocabulary, 10)), generator.integers(2, 11, vocabulary), strict=True
        ):
            symbols.setdefault("Ġ" * (length % 2) + "".join(word[:length]))
    backend = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(itertools.islice(symbols, vocabulary))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


class _Cases:
    def __init__(self, load: Load, device: torch.device) -> None:
        self.load, self.subject, self._generator = load, Subject.of(load.shape, device), np.random.default_rng(0)
        self._vocabulary = self.subject.model.config.vocab_size
        room = 2 * load.streams * load.prompt + 2 * load.long_prompt
        tokenizer = random_tokenizer(self._vocabulary)
        self.subject.model.generation_config.eos_token_id = tokenizer.eos_token_id
        # Random weights would never end a string. With this bias one has about eight tokens.
        quote = {tokenizer.convert_tokens_to_ids('"'): math.log(self._vocabulary / 5)}
        self.closing_strings = {"temperature": 1.0, "logit_bias": quote}
        self.engine = Engine(self.subject.model, tokenizer, cache_bits=4, cache_tokens=room, max_batch=load.streams)

    def _prompt(self, length: int) -> np.ndarray:
        return self._generator.integers(self._vocabulary, size=length)

    def _result(self, case: str, seconds: float, note: str, *rivals: Rival) -> Result:
        return Result(case, 1e6 * seconds, self.subject.error, rivals=rivals, note=note)

    def warm_up(self) -> Result:
        start = time.perf_counter()
        self.engine.warm_up()
        graphs = self.engine.statistics().captures
        return self._result(f"{self.load.shape}: warming up", time.perf_counter() - start, f"{graphs} graphs")

    def streams(self, count: int, kind: str, *rivals: Rival, **options: Any) -> Result:
        """The steps in which all are answering: those of the last to start, before the first has ended."""
        load = self.load
        tokens = _UNTIMED + load.steps + 2 * count + _UNTIMED
        prompts = [self._prompt(load.prompt) for _ in range(count)]
        answers = self.engine.generate(
            prompts, **{"max_new_tokens": tokens, "temperature": 0, "stop_tokens": (), **options}
        )
        list(map(str, answers))  # raises any error
        seconds = max((answer.seconds for answer in answers), key=lambda seconds: seconds[0])
        assert min(answer.seconds[-1] for answer in answers) > seconds[_UNTIMED + load.steps], (
            "a stream has ended early"
        )
        step = (seconds[_UNTIMED + load.steps] - seconds[_UNTIMED]) / load.steps
        return self._result(f"{count} x {load.prompt}, {kind}", step, f"{count / step:.0f} tokens/s", *rivals)

    def arrivals(self) -> Result:
        """As many clients as the batch holds, each asking again when it has its answer."""
        load, engine, before = self.load, self.engine, self.engine.statistics().captures
        lengths = self._generator.integers((16, 8), (2 * load.prompt, load.prompt // 4), (load.arrivals, 2)).tolist()
        jobs = [(self._prompt(prompt), new) for prompt, new in lengths]

        def ask(job: tuple[np.ndarray, int]) -> int:
            return len(list(engine.stream(job[0], max_new_tokens=job[1], temperature=0, stop_tokens=())))

        with ThreadPoolExecutor(load.streams) as clients:
            start = time.perf_counter()
            list(clients.map(ask, jobs))
            seconds = time.perf_counter() - start
            read, written = np.sum(lengths, 0) / seconds
            note = f"{written:.0f} tokens/s out, {read:.0f} in"
            if engine.device.type == "cuda":  # apart, since the profiler slows the host
                again = clients.map(ask, [(self._prompt(len(prompt)), new) for prompt, new in jobs[: 2 * load.streams]])
                next(again)
                note += f", the card busy {_busy_share(1.0):.1%}"
                list(again)
        return self._result(
            f"{load.arrivals} requests come and go",
            seconds,
            f"{note}, {engine.statistics().captures - before} captures",
        )

    def pause(self) -> Result:
        with self.engine.stream(
            self._prompt(self.load.prompt), max_new_tokens=None, temperature=0, stop_tokens=()
        ) as stream:
            pieces = iter(stream)
            list(itertools.islice(pieces, _UNTIMED))
            (long,) = self.engine.generate([self._prompt(self.load.long_prompt)], max_new_tokens=1)
            longest = float(np.diff(stream.answer.seconds[_UNTIMED - 1 :]).max())
        return self._result(
            f"longest pause beside a prompt of {self.load.long_prompt}", longest, f"which took {long.seconds[0]:.2f} s"
        )

    def first_token(self, *, after_its_end: bool) -> Result:
        """From the call to the first piece. The cached text ends where the new tokens start, or goes on otherwise."""
        load, times = self.load, []
        known = self._prompt(load.long_prompt - _NEW_TOKENS * after_its_end)
        self.engine.generate([known], max_new_tokens=1)
        for _ in range(_REPEATS):
            prompt = [*known[: load.long_prompt - _NEW_TOKENS].tolist(), *self._prompt(_NEW_TOKENS).tolist()]
            start = time.perf_counter()
            next(iter(stream := self.engine.stream(prompt, max_new_tokens=1)))
            times.append(time.perf_counter() - start)
        case = f"first token of {load.long_prompt}, {'a next turn' if after_its_end else 'a changed end'}"
        return self._result(case, statistics.median(times), f"{stream.answer.cached_tokens} cached")


def _busy_share(seconds: float) -> float:
    """Of the coming time, the share in which the card runs a kernel or a copy."""
    with warnings.catch_warnings(action="ignore"), profile(activities=[ProfilerActivity.CUDA]) as profiler:
        time.sleep(seconds)
    events = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    spans = sorted((e.start_ns(), e.start_ns() + e.duration_ns()) for e in events if e.device_type().name == "CUDA")
    starts, ends = np.array(spans).T
    ends = np.maximum.accumulate(ends)
    return 1 - (starts[1:] - ends[:-1]).clip(0).sum() / (ends[-1] - starts[0])


def engine(device: torch.device) -> Iterator[Result]:
    cases = _Cases(load := LOADS[device.type], device)
    with cases.engine:
        yield cases.warm_up()
        yield cases.streams(1, "greedy")
        yield cases.streams(load.streams, "greedy")
        yield (greedy := cases.streams(load.sampled_streams, "greedy"))
        rival = Rival("greedy", greedy.microseconds)
        yield cases.streams(load.sampled_streams, "top-p and penalties", rival, **_SAMPLING)
        for kind, schema in (("a JSON schema", _schema()), ("the same with a maxLength", _schema(maxLength=40))):
            yield cases.streams(load.sampled_streams, kind, rival, json_schema=schema, **cases.closing_strings)
        yield cases.pause()
        yield cases.first_token(after_its_end=True)
        yield cases.first_token(after_its_end=False)
        yield cases.arrivals()
