"""The loop of `tailbite.generate`: a batch that keeps in step, on a cache that is the caller's."""

from array import array
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from tailbite.engine.drafts.choice import Drafts, Room
from tailbite.engine.drafts.drafting import Drafting
from tailbite.engine.request import Request
from tailbite.engine.runner import FusedRunner
from tailbite.engine.sampler import History, Sampler
from tailbite.engine.sampling import Logprobs, Sampling
from tailbite.engine.scheduler import Scheduler
from tailbite.errors import InputError
from tailbite.families.lengths import rotary_switch
from tailbite.hosted import cached_text
from tailbite.hosted.kv_cache import KVCache
from tailbite.hosted.own_code import OwnCode
from tailbite.hosted.rewinding import rewind
from tailbite.layers.decoder import Decoder
from tailbite.memory.sequence import Sequence
from tailbite.memory.sequences import Memory

_RESERVED_STEPS = 1024  # growing the cache moves it, and the step must then be captured again


class Lockstep:
    """A sequence may be ahead of the caller by accepted drafts and one more step. The cache counts only what was given.

    `keeps_cache` says that the cache outlives the loop, so that a step run ahead may have to be taken back.
    """

    def __init__(
        self, model: PreTrainedModel, decoder: Decoder | None, cache: Cache, input_ids: Tensor, mask: Tensor | None,
        sampling: Sampling, stop: Collection[int], *, drafts: Drafts | None, keeps_cache: bool,
    ) -> None:  # fmt: skip
        self._model, self._cache, self._stop, self._keeps_cache = model, cache, stop, keeps_cache
        self._drafts = drafts
        self._decoder, self._most_drafts = (drafts.decoder, drafts.most) if drafts else (decoder, 0)
        self._prompts, self._mask, self._home = input_ids.cpu(), mask, input_ids.device
        rows = self._prompts if mask is None else [row[real] for row, real in zip(self._prompts, mask, strict=True)]
        seeds = [
            None if sampling.seed is None else (sampling.seed + row * 0x9E3779B97F4A7C15) % 2**63
            for row in range(len(rows))
        ]
        self._histories = [
            History(replace(sampling, seed=seed), array("i", row.int().numpy().tobytes()))
            for row, seed in zip(rows, seeds, strict=True)
        ]
        self._fillers: dict[History, int] = {}  # what each sequence that has ended gives from now on
        self._needed = 0  # the steps until those have all ended

    def take(self, request: Request, token: int, logprobs: Logprobs | None) -> bool:
        if token in self._stop and request.forced is None:  # the cache must hold what the caller sees, so it goes on
            pad, vocabulary = (
                self._model.generation_config.pad_token_id,
                self._model.config.get_text_config().vocab_size,
            )
            request.forced = self._fillers[request.history] = (
                pad if pad is not None and 0 <= pad < vocabulary else token
            )
            self._needed = max(self._needed, request.written)
        return False

    def before_end(self, drafts: list[int]) -> list[int]:
        return drafts

    def end(self, request: Request, reason: str, error: Exception | None) -> None:
        pass

    def announce(self) -> None:
        pass

    def run(self, longest: int, steps: int) -> Iterator[Tensor]:
        """Where LongRoPE switches, the whole text is computed again."""
        switch = rotary_switch(self._model.config)
        middle = min(switch - longest + 1, steps) if switch and longest <= switch else 0
        for first, last in (0, middle), (middle, steps):
            for given, tokens in enumerate(
                self._stretch(longest, range(first, last)) if first < last else (), first + 1
            ):
                yield torch.tensor(tokens).to(self._home, non_blocking=True)
                if len(self._fillers) == len(self._histories) and given >= self._needed:
                    return

    def _stretch(self, longest: int, steps: range) -> Iterator[list[int]]:
        model, cache, histories = self._model, self._cache, self._histories
        written = [history.tokens[history.prompt_length :].tolist() for history in histories]
        text = torch.cat([self._prompts, torch.tensor(written, dtype=self._prompts.dtype)], 1)
        mask = None if self._mask is None else torch.nn.functional.pad(self._mask, (0, steps.start), value=True)
        with torch.inference_mode():  # not around the yield, where it would hold for the caller's code too
            cached = rewind(self._model, cache, text, mask, longest + steps.start)
            scheduler, requests, drafting = self._start(text, mask, cached, longest, steps)
        batch = cache.batch if self._decoder and isinstance(cache, KVCache) else None
        new, runs_ahead = text.shape[1] - cached, scheduler.runner.runs_ahead
        real, state = batch.padding.real_among(new, mask) if batch else None, None
        for step in steps:
            if state not in (None, (int(cache.get_seq_length()), cached_text.record_of(cache), batch and batch.uses)):
                raise InputError("the cache was changed between two tokens; call generate again with the whole text")
            with torch.inference_mode():
                if batch and step == steps.start + 1:  # the prompt needs no log, and so can have no drafts
                    batch.memory.allow_undo(self._undo(batch.memory, runs_ahead))
                    scheduler.drafting = drafting
                if batch and step > steps.start and (step - steps.start) % _RESERVED_STEPS == 0:
                    self._reserve(requests, steps.stop - step)
                for request in requests:  # the first token does not wait for a capture
                    request.allowed = step + 1 + (step > steps.start and runs_ahead)
                self._advance(scheduler, requests, step)
            if batch:
                batch.padding.extend(new, real)
                if step > steps.start:
                    fed = torch.tensor([[history.tokens[history.prompt_length + step - 1]] for history in histories])
                    cached_text.note(
                        model, cache, batch.columns - 1, cached_text.marked(model, fed, None, longest + step)
                    )
            new, real, state = (
                1,
                None,
                (int(cache.get_seq_length()), cached_text.record_of(cache), batch and batch.uses),
            )
            yield [history.tokens[history.prompt_length + step] for history in histories]

    def _undo(self, memory: Memory, runs_ahead: bool) -> int:
        """The tokens that a sequence may have to take back: a step's rows, and those of one that ran ahead."""
        if not self._drafts:
            return int(runs_ahead and self._keeps_cache)
        return memory.undo_for(self._most_drafts) + 1 + runs_ahead * (self._most_drafts + 1)

    def _advance(self, scheduler: Scheduler, requests: list[Request], step: int) -> None:
        try:
            while any(request.written <= step for request in requests):
                scheduler.step()
        except BaseException:
            if isinstance(self._cache, KVCache) and self._cache.batch.memory.recurrent:  # some layers have gone on
                self._cache.reset()
            raise

    def _start(
        self, text: Tensor, mask: Tensor | None, cached: int, longest: int, steps: range
    ) -> tuple[Scheduler, list[Request], Drafting | None]:
        cache, histories = self._cache, self._histories
        requests = [
            Request(history, self, steps.stop, forced=self._fillers.get(history), lead=longest - history.prompt_length)
            for history in histories
        ]
        runner: FusedRunner | OwnCode
        drafting = None
        if self._decoder and isinstance(cache, KVCache):
            cache.batch.ready(len(requests))
            sequences = cache.batch.sequences
            memory, room = cache.batch.memory, Room(cache.bits, None, len(requests), longest + steps.stop)
            if self._decoder.draft and not memory.pools.layers[-1].drafts:
                memory.pools.add_draft_layer(self._decoder.needs(trials=int(memory.ring is not None))[-1])
            runner = FusedRunner(
                self._decoder, memory, batch=room.batch, longest=room.longest, drafts=self._most_drafts
            )
            drafting = self._drafts.start(runner, self._model, room) if self._drafts else None
        else:
            lengths = [cached] * len(requests) if mask is None else mask[:, :cached].sum(1).tolist()
            sequences = [Sequence(*each) for each in enumerate(lengths)]
            runner = OwnCode(self._model, cache, None if mask is None else (text, mask))
        scheduler = Scheduler(runner, Sampler(runner.device))
        for request, sequence in zip(requests, sequences, strict=True):
            request.sequence = sequence
            scheduler.add(request)
        if isinstance(runner, FusedRunner):
            self._reserve(requests, len(steps) - 1)
        return scheduler, requests, drafting

    def _reserve(self, requests: list[Request], steps: int) -> None:
        """So a job that does not fit is refused before any work."""
        batch = self._cache.batch
        batch.memory.reserve(batch.sequences, [request.length + min(steps, _RESERVED_STEPS) for request in requests])
