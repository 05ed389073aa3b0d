"""Drafts by a smaller model. It has a memory of its own, and reads a request's text only when it is to draft."""

from collections.abc import Sequence as Items
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from tailbite.engine.drafts.drafter import Drafter
from tailbite.engine.request import Request
from tailbite.engine.runner import FusedRunner
from tailbite.engine.sampler import Sampler
from tailbite.errors import CapacityError
from tailbite.memory.sequence import Chunk, Sequence
from tailbite.memory.shared import SharedMemory
from tailbite.memory.step import CHUNK_ROWS
from tailbite.rowwise.choice.rules import Draw, Rules, Text


class SmallerModel(Drafter):
    """The two models' vocabularies may be padded otherwise. `vocabulary` is the size of the one that both have."""

    runs_ahead = False

    def __init__(
        self, runner: FusedRunner, memory: SharedMemory, *, most: int, cost: float, context: int, vocabulary: int
    ) -> None:
        super().__init__(most, cost)
        self._runner, self._memory, self._context, self._vocabulary = runner, memory, context, vocabulary
        self._sequences: dict[Request, Sequence] = {}
        self._sampler = Sampler(runner.device)
        self._choosers: dict[Request, Text] = {}
        self._computed: set[Request] = set()  # in the latest proposal

    def chance(self, request: Request) -> float:
        return super().chance(request) if len(request.tokens) + self.most <= self._context else 0.0

    def propose(self, requests: Items[Request], count: int) -> Tensor:
        """A request for which it has no room gets zeros, which are soon seen not to pay."""
        drafts = torch.zeros(len(requests), count, dtype=torch.int32, device=self._runner.device)
        self._computed = set()
        for request in requests:
            if self.chance(request):
                with suppress(CapacityError):
                    self._catch_up(request, count)
                    self._computed.add(request)
        own = [request for request in requests if request in self._computed]
        if own:
            found = iter(self._drafts(own, count))
            drafts = torch.stack(
                [next(found) if r in self._computed else row for r, row in zip(requests, drafts, strict=True)]
            )
        return drafts

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        super().learn(request, drafted, accepted)
        if request in self._computed:  # its last draft has not been through it
            sequence = self._sequences[request]
            self._memory.commit([sequence], [len(request.tokens) - 1 - (accepted == drafted) - sequence.length])

    def forget(self, request: Request) -> None:
        super().forget(request)
        self._computed.discard(request)
        if (sequence := self._sequences.pop(request, None)) is not None:
            self._sampler.forget(self._choosers.pop(request))
            try:
                self._memory.remember(sequence, self._text(request, 0, sequence.length), None)
            finally:
                self._memory.release(sequence)

    def warm_up(self) -> None:
        self._runner.warm_up()

    def _text(self, request: Request, start: int, stop: int) -> np.ndarray:
        return np.array(request.tokens[start:stop], np.int64).clip(None, self._vocabulary - 1)

    def _catch_up(self, request: Request, count: int) -> None:
        """Up to the last two tokens, with room for those and the drafts."""
        memory, length = self._memory, len(request.tokens)
        if request not in self._sequences:
            self._sequences[request] = memory.admit(self._text(request, 0, length - 1), None).sequence
            self._choosers[request] = self._chooser(request.history)
        sequence = self._sequences[request]
        while (start := sequence.length) < length - 2:
            stop = min(length - 2, start + (memory.most_at_once(sequence) or CHUNK_ROWS[self._runner.device.type]))
            memory.extend([sequence], [stop])
            logits = int(stop - start == 1)
            self._runner.forward(
                [Chunk(sequence, start, self._text(request, start, stop).tolist(), logits, length)], None
            )
            memory.commit([sequence], [stop - start])
        memory.extend([sequence], [length + count - 1])

    def _drafts(self, requests: list[Request], count: int) -> Tensor:
        texts = [(self._sequences[request], len(request.tokens), request) for request in requests]
        depth = max(length - sequence.length for sequence, length, _ in texts)
        chunks = [Chunk(s, n - depth, self._text(r, n - depth, n).tolist(), depth, n - depth + 1) for s, n, r in texts]
        logits, chosen = self._runner.forward(chunks, None, depth)[depth - 1 :: depth], []
        for step in range(count):
            draws = [Draw(row, self._choosers[request], drafts=[-1] * step) for row, request in enumerate(requests)]
            chosen.append(self._sampler.choose(logits[:, : self._vocabulary], draws))
            if step < count - 1:
                chunks = [Chunk(s, n + step, (0,), 1, n + step + 1, place) for place, (s, n, _) in enumerate(texts)]
                logits = self._runner.forward(chunks, chosen[-1])
        return torch.stack([choice.tokens for choice in chosen], 1)

    def _chooser(self, text: Text) -> Text:
        """With the request's own noise, the two models draw the same token about as often as their odds overlap.

        It leaves out the penalties, which would need drafts that the host has not seen.
        """
        own = text.sampling
        biases = {token: bias for token, bias in (own.logit_bias or {}).items() if token < self._vocabulary}
        rules = Rules(temperature=own.temperature, top_k=own.top_k, top_p=own.top_p, min_p=own.min_p, logit_bias=biases)
        return Text(rules, text.tokens, text.prompt_length, text.seed)
