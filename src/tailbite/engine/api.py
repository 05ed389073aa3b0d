"""`tailbite.Engine`."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
from transformers import DynamicCache, PreTrainedModel

from tailbite.attention.checks import MAX_LENGTH
from tailbite.cache import Bits
from tailbite.cache.formats import parse_bits
from tailbite.engine.admissions import Admissions
from tailbite.engine.answer import Answer
from tailbite.engine.checks import check_model, sampling_defaults
from tailbite.engine.drafts.choice import Draft, Room, drafts_for
from tailbite.engine.intake import Intake, Prompt
from tailbite.engine.request import Request
from tailbite.engine.runner import FusedRunner, shared_memory
from tailbite.engine.sampler import Sampler
from tailbite.engine.sampling import whole_number
from tailbite.engine.scheduler import Scheduler
from tailbite.engine.stream import Stream, Writer
from tailbite.engine.worker import Worker
from tailbite.errors import InputError, TailbiteError
from tailbite.families.choice import decoder_of
from tailbite.families.lengths import context_length
from tailbite.families.vision import vision_of
from tailbite.hosted.kv_cache import KVCache
from tailbite.hosted.own_code import OwnCode
from tailbite.memory.page_table import PAGE_SIZE

MOST_BATCH, MOST_CHOICES = 1024, 128
_WARMING_TOKENS = 1100  # more than a captured step takes


@dataclass(frozen=True)
class Statistics:
    running: int
    waiting: int
    set_backs: int  # times that a request has given up its pages for older ones
    pages_in_use: int  # by requests; the others are free, or hold prefixes until they are needed
    cache_bytes: int
    captures: int
    drafted: int  # tokens that have been checked
    accepted: int  # of those


class Engine:
    """Runs many requests on one model at once. Any thread may call it, and so may asyncio.

    cache_bits: 2 to 8, "fp8", 16 (the model's own type), or a pair of those for keys and values.
    cache_tokens: the room that all requests share, allocated at once. With none, the cache grows as needed.
    max_batch: the most requests that run together; more wait.
    draft: "lookup", "mtp", a smaller model with the same tokenizer, or "auto" for the better of the first two.

    A model that is not fused runs one request at a time, in a cache that grows up to `cache_tokens`.

    The model must not be moved or changed while the engine is open.
    """

    def __init__(
        self, model: PreTrainedModel, tokenizer: Any = None, *, cache_bits: Bits = 16, cache_tokens: int | None = None,
        max_batch: int = 64, draft: Draft = None,
    ) -> None:  # fmt: skip
        check_model(model)
        if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
            raise InputError(f"tokenizer must be one of transformers, or None, not {type(tokenizer).__name__}")
        cache_tokens = None if cache_tokens is None else whole_number("cache_tokens", cache_tokens, 1, MAX_LENGTH)
        max_batch = whole_number("max_batch", max_batch, 1, MOST_BATCH)
        self.tokenizer, self.sampling_defaults = tokenizer, sampling_defaults(model)
        self._vocabulary = model.config.get_text_config().vocab_size
        self.context_length = min(context_length(model.config) or MAX_LENGTH, cache_tokens or MAX_LENGTH)
        scheduler = _scheduler_for(
            model, Room(parse_bits(cache_bits), cache_tokens, max_batch, self.context_length), draft
        )
        self.device, self.is_fused = scheduler.runner.device, isinstance(scheduler.runner, FusedRunner)
        self._intake = Intake(model, tokenizer, cache_tokens, partial(vision_of, model, tokenizer, self.is_fused))
        self.stop_tokens = self._intake.ends
        self._worker = Worker(scheduler, self.device)
        self._thaw: Callable[[], None] | None = None
        weakref.finalize(self, self._worker.close)

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Starts a request at once. `prompt` is a text to continue, its token ids, or a list of messages."""
        return self._start(self._intake.requests(prompt, options))[0]

    def streams(self, prompts: Iterable[Prompt], n: int = 1, **options: Any) -> list[Stream]:
        """Starts `n` choices of each prompt, or none if any is refused. Choice i has the seed `seed + i`."""
        return self._start(self._requests(prompts, options, whole_number("n", n, 1, MOST_CHOICES)))

    def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        """The tokens with which the request would begin."""
        return self._intake.tokenize(prompt, options)

    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[Answer]:
        """The answers to all prompts, in their order. If any is refused, none is started."""
        with ExitStack() as cancelling:
            streams = [cancelling.enter_context(stream) for stream in self._start(self._requests(prompts, options))]
            return [stream.result() for stream in streams]

    async def agenerate(self, prompts: Iterable[Prompt], **options: Any) -> list[Answer]:
        """`generate` for asyncio."""
        with ExitStack() as cancelling:
            streams = [cancelling.enter_context(stream) for stream in self._start(self._requests(prompts, options))]
            return [await stream.aresult() for stream in streams]

    def warm_up(self) -> None:
        """Compiles the kernels and captures the graphs that requests would otherwise wait for.

        Graphs last until the cache grows, so this is for an engine with `cache_tokens`. Until `close`, Python's
        garbage collector then skips the objects that exist now: a walk through them stops all answers for 0.3 s.
        """
        generator = np.random.default_rng(0)
        for length in (_WARMING_TOKENS if self.device.type == "cuda" else PAGE_SIZE, 2):
            length = max(min(length, self.context_length - 2), 1)
            prompts = generator.integers(self._vocabulary, size=(2, length))
            options = {"max_new_tokens": min(3, self.context_length - length + 1), "stop_tokens": (), "seed": 0}
            for more in ({"temperature": 0}, {"top_p": 0.9, "presence_penalty": 0.1}):
                for answer in self.generate(prompts, **options, **more):
                    str(answer)  # raises its error
        self._worker.call(Scheduler.warm_up).result()
        gc.collect()
        gc.freeze()
        self._thaw = self._thaw or weakref.finalize(self, gc.unfreeze)

    def statistics(self) -> Statistics:
        return self._worker.call(_count).result()

    def close(self) -> None:
        """Cancels all requests, and frees the cache."""
        self._worker.close()
        if self._thaw:
            self._thaw()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _requests(self, prompts: Any, options: dict[str, Any], choices: int = 1) -> list[tuple[Request, Writer]]:
        """One prompt may stand in place of a list of one."""
        if (
            isinstance(prompts, Mapping | bytes)
            or not isinstance(prompts, Iterable)
            or getattr(prompts, "ndim", 1) == 0
        ):
            raise InputError(f"prompts must be a list of texts, of token ids or of conversations, not {prompts!r:.80}")
        listed: list[Any] = (
            [prompts] if isinstance(prompts, str) or getattr(prompts, "ndim", None) == 1 else list(prompts)
        )
        listed = [listed] if listed and isinstance(listed[0], Integral | Mapping) else listed
        options = {name: list(value) if isinstance(value, Iterator) else value for name, value in options.items()}
        requests = []
        for number, prompt in enumerate(listed):
            try:
                requests += self._intake.requests(prompt, options, choices)
            except TailbiteError as error:
                error.args = (f"prompt {number}: {error}",) if len(listed) > 1 else error.args
                raise
        return requests

    def _start(self, requests: list[tuple[Request, Writer]]) -> list[Stream]:
        streams = [Stream(writer, partial(self._cancel, request)) for request, writer in requests]
        self._worker.call(lambda scheduler: scheduler.add(*(request for request, _ in requests)))
        return streams

    def _cancel(self, request: Request) -> None:
        with suppress(InputError):  # closing the engine has ended it
            self._worker.call(lambda scheduler: scheduler.end(request, "cancelled"))


def _scheduler_for(model: PreTrainedModel, room: Room, draft: Draft) -> Scheduler:
    bits, tokens, batch, longest = room
    drafts = drafts_for(model, decoder := decoder_of(model), draft)
    if decoder is None:
        cache = DynamicCache(config=model.config) if bits == (16, 16) else KVCache(model, bits=bits, max_tokens=tokens)
        own_code = OwnCode(model, cache)
        return Scheduler(own_code, Sampler(own_code.device), Admissions(own_code, model.config, 1))
    decoder, most = (drafts.decoder, drafts.most) if drafts else (decoder, 0)
    memory = shared_memory(decoder, bits, tokens, batch, most)
    runner = FusedRunner(decoder, memory, batch=batch, longest=longest, drafts=most)
    drafting = drafts.start(runner, model, room) if drafts else None
    return Scheduler(runner, Sampler(runner.device), Admissions(memory, model.config, batch), drafting)


def _count(scheduler: Scheduler) -> Statistics:
    runner: Any = scheduler.runner
    admissions, memory = scheduler.admissions, runner.memory
    assert admissions is not None
    counts = len(scheduler.running), len(admissions.waiting), admissions.set_backs
    drafts = (drafting.drafted, drafting.accepted) if (drafting := scheduler.drafting) else (0, 0)
    return Statistics(*counts, memory.pages_in_use, memory.nbytes, runner.captures, *drafts)
