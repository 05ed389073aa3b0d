"""Runs the steps of a Decoder, and replays those of a shape that it has seen before."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import torch
from torch import Tensor

from tailbite.cache import Bits
from tailbite.engine.buckets import MIXED_PROMPTS, MIXED_ROWS, Buckets
from tailbite.engine.images.placed import inputs_with_images
from tailbite.engine.sampler import Choice
from tailbite.engine.unread import deliver
from tailbite.layers.decoder import Decoder
from tailbite.layers.draft import DraftLayer
from tailbite.memory.page_table import pages_for
from tailbite.memory.reach import trials_for
from tailbite.memory.sequence import Chunk
from tailbite.memory.sequences import Memory
from tailbite.memory.shared import SharedMemory
from tailbite.memory.step import CHUNK_ROWS, Limits, Shape, Step, staged
from tailbite.runtime import capture
from tailbite.runtime.recording import record, whole
from tailbite.runtime.transfer import fetch

_SCORED_ROWS = 256  # whose logits are all held at once
_CPU_MIXED_ROWS = 128
_RECORDED_ROWS = 32  # of a step on a CPU; beyond this Python takes a negligible share of the time
_DEEP = 8192  # tokens into a prompt from which its attention would lengthen the other requests' pause
_SEEN_BEFORE_CAPTURE = 2  # times, for a step with prompts, which may never come again


@contextmanager
def _without_autocast() -> Iterator[None]:
    """Under it a model's own modules would answer in another type than the one that the kernels read."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@dataclass
class _Bucket:
    step: Step  # whose buffer is filled anew for each run
    replay: Callable[[], Tensor] | None = None
    drafts: dict[bool, Callable[[], None]] = field(default_factory=dict)  # by whether they use the whole head
    replayable: bool | None = None  # None until it is known


class FusedRunner:
    """For at most `batch` sequences of at most `longest` tokens, with at most `drafts` each."""

    def __init__(self, decoder: Decoder, memory: Memory, *, batch: int, longest: int, drafts: int = 0) -> None:
        self.decoder, self.memory, self.device = decoder, memory, decoder.device
        self.runs_ahead, self.is_warm, self.captures = self.device.type == "cuda", False, 0
        self._shapes = Buckets(batch, longest, drafts, on_gpu=self.runs_ahead)
        self._has_run = self._has_drafted = False
        self._undivided = set(decoder.devices) == {self.device}
        self._buckets: dict[Shape, _Bucket] = {}
        self._seen: Counter[Shape] = Counter()
        self._version = memory.pools.version
        self._logits: Tensor | None = None  # all graphs write here, so that none holds memory of its own

    def limits(self, singles: int, prompts: int, deepest: int, scoring: bool) -> Limits:
        """Prompts alone take the chunks that are quickest. Beside answers they take those that keep the pause short.

        Many prompts that wait take the quickest too: until they answer, each step is short of that many answers.
        """
        if scoring:
            return Limits(_SCORED_ROWS, MIXED_PROMPTS, has_all_rings=singles > 0)
        if not singles:
            return Limits(CHUNK_ROWS[self.device.type], prompts)
        if not self.runs_ahead:
            return Limits(_CPU_MIXED_ROWS, MIXED_PROMPTS, has_all_rings=True)
        if deepest < _DEEP and prompts > MIXED_PROMPTS:
            return Limits(CHUNK_ROWS["cuda"] - singles, prompts)
        rows = MIXED_ROWS if deepest < _DEEP else MIXED_ROWS // 2
        return Limits(max(rows - singles, rows // 2), MIXED_PROMPTS, has_all_rings=True)

    @_without_autocast()
    def forward(self, chunks: Sequence[Chunk], choice: Choice | None, depth: int = 1) -> Tensor:
        """With a `depth`, all chunks have so many tokens."""
        has_images = any(chunk.images for chunk in chunks)
        step, bucket = self._described(chunks, Shape.fitting(chunks, depth), choice, None, replayed=not has_images)
        if has_images:
            return self._decode(*inputs_with_images(self.decoder, step, chunks))
        return self._run(step) if bucket is None else self._replay(bucket)

    @_without_autocast()
    def check(
        self, chunks: Sequence[Chunk], choice: Choice | None, guesses: Tensor | None, furthest: int
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """Runs chunks of one length, whose tokens after the first are drafts: of `guesses`, or else the draft layer's.

        The device moves them on, as `deliver` says, and none then ends past `furthest`. Gives the logits of all
        rows, and a wait for the rows' tokens that does not wait for the logits.
        """
        depth = len(chunks[0].tokens)
        shape = Shape.fitting(chunks, depth)._replace(width=pages_for(furthest))
        step, bucket = self._described(chunks, shape, choice, guesses)
        if self.decoder.draft and depth > 1:
            self._draft(step, bucket)
        fetched = fetch(step.ids.view(-1, depth)[: len(chunks)])
        return self._run(step) if bucket is None else self._replay(bucket), fetched

    @_without_autocast()
    def warm_up(self) -> None:
        """Captures every bucket, on a step that has no tokens."""
        for shape in self._shapes if self._undivided else ():
            bucket, drafts = self._bucket(shape), shape.depth > 1 and self.decoder.draft is not None
            for _ in range(2 if bucket.replayable is None or (drafts and not self._has_drafted) else 1):
                if drafts:
                    self._draft(bucket.step, bucket)
                self._replay(bucket)
        self.is_warm = True

    def _described(
        self, chunks: Sequence[Chunk], shape: Shape, choice: Choice | None, guesses: Tensor | None, *,
        replayed: bool = True,
    ) -> tuple[Step, _Bucket | None]:  # fmt: skip
        bucket = self._bucket_for(shape) if replayed else None
        described = self.memory.describe(chunks, bucket.step.shape if bucket else shape)
        step = bucket.step if bucket else described.like(self.device)
        unread = (number for number, chunk in enumerate(chunks, 1) if chunk.source >= 0 or guesses is not None)
        sizes = tuple(table.page_size for table in self.memory.pools.tables)
        deliver(staged(described.buffer, self.device), step, max(unread, default=0), sizes, choice, guesses)
        return step, bucket

    def _draft(self, step: Step, bucket: _Bucket | None) -> None:
        work = partial(self.decoder.write_drafts, step, self.memory.pools.layers)
        if bucket is None or not (self.runs_ahead and bucket.replayable and self._has_drafted):
            self._has_drafted = True  # no other step runs the draft layer's MLP, which makes its constants at first use
            return work()
        if (whole_head := cast(DraftLayer, self.decoder.draft).shortlist.is_whole) not in bucket.drafts:
            bucket.drafts[whole_head], self.captures = capture.capture(work, self.device), self.captures + 1
        return bucket.drafts[whole_head]()

    def _bucket_for(self, shape: Shape) -> _Bucket | None:
        holding = self._shapes.holding(shape) if self._undivided else None
        if holding is None or (not self.runs_ahead and (shape.rows > _RECORDED_ROWS or self.decoder.is_opaque)):
            return None
        self._seen[holding] += 1
        if shape.prompts and self._seen[holding] <= _SEEN_BEFORE_CAPTURE and holding not in self._buckets:
            return None
        bucket = self._bucket(holding)
        return None if bucket.replayable is False else bucket

    def _bucket(self, shape: Shape) -> _Bucket:
        if self._version != self.memory.pools.version:  # a pool has moved
            self._buckets, self._version, self.is_warm = {}, self.memory.pools.version, False
            self._seen.clear()
        if shape not in self._buckets:
            # Layers make their constants at first use. Within a capture those would lie in other graphs' scratch.
            known = True if self.runs_ahead and self._has_run and not self.decoder.is_opaque else None
            self._buckets[shape] = _Bucket(self.memory.describe([], shape).on(self.device), replayable=known)
        return self._buckets[shape]

    def _run(self, step: Step) -> Tensor:
        return self._decode(self.decoder.inputs(step), step)

    def _decode(self, inputs: Sequence[Tensor], step: Step) -> Tensor:
        self._has_run = True
        return self.decoder.capped(self.decoder(inputs, step, self.memory.pools.layers))

    def _replay(self, bucket: _Bucket) -> Tensor:
        if bucket.replay is not None:
            return bucket.replay()
        if not self.runs_ahead:
            return self._record(bucket) if self._has_run else self._run(bucket.step)
        if not bucket.replayable:  # code of unknown workings must first be seen to run without waiting for the card
            logits, waited = capture.run_and_watch(lambda: self._run(bucket.step))
            bucket.replayable = not waited
            return logits
        if self._logits is None:
            self._logits = self.decoder.embedding.weight.new_empty(self._shapes.most_logits, self.decoder.vocabulary)
        logits = self._logits[: bucket.step.shape.logits]
        graph = capture.capture(lambda: logits.copy_(self._run(bucket.step)), self.device)
        self.captures += 1

        def replay() -> Tensor:
            graph()
            return logits

        bucket.replay = replay
        return replay()

    def _record(self, bucket: _Bucket) -> Tensor:
        """The oldest recordings make room for it."""
        logits, again = record(lambda: self._decode(whole(partial(self.decoder.inputs, bucket.step)), bucket.step))

        def replay() -> Tensor:
            assert again is not None
            again()
            return logits

        kept = [shape for shape, each in self._buckets.items() if each.replay]
        while sum(shape.rows for shape in kept) + bucket.step.shape.rows > 2 * _RECORDED_ROWS:
            del self._buckets[kept.pop(0)]
        bucket.replayable, bucket.replay = again is not None, again and replay
        self.captures += again is not None
        return logits


def shared_memory(decoder: Decoder, bits: Bits, tokens: int | None, batch: int, undo: int = 0) -> SharedMemory:
    with torch.inference_mode():
        needs = decoder.needs(trials=trials_for(bits))
    return SharedMemory(needs, bits=bits, tokens=tokens, batch=batch, chunk=CHUNK_ROWS[decoder.device.type], undo=undo)
