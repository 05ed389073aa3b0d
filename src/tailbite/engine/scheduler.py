"""The loop of an engine: plan a step, queue it, read the tokens of the step before, and queue the choice of the next.

In that order a GPU always has a step to work on while the host reads tokens, makes text and computes grammars' masks.
A step takes its input tokens from the device, so a request that ends has been run one token further, in vain.
After a step with drafts, the device also works out where the next one starts.
"""

import logging
from collections import deque
from collections.abc import Sequence as Items
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor

from tailbite.engine.admissions import Admissions
from tailbite.engine.awaited import Awaited
from tailbite.engine.drafts.drafting import Drafting
from tailbite.engine.planning import Work, plan
from tailbite.engine.request import Request
from tailbite.engine.sampler import Choice, Chosen, Sampler
from tailbite.errors import CapacityError, InputError
from tailbite.memory.sequence import Chunk, Sequence
from tailbite.memory.step import Limits


class Steps(Protocol):
    """What a step needs of a memory."""

    def most_at_once(self, sequence: Sequence) -> int | None: ...
    def extend(self, sequences: Items[Sequence], ends: Items[int]) -> None: ...
    def commit(self, sequences: Items[Sequence], accepted: Items[int]) -> None: ...


class Runner(Protocol):
    device: torch.device

    @property
    def memory(self) -> Steps: ...

    @property
    def runs_ahead(self) -> bool:
        """Whether it can take tokens that the host has not seen."""

    @property
    def is_warm(self) -> bool:
        """Whether queuing a step takes the host next to no time."""

    def limits(self, singles: int, prompts: int, deepest: int, scoring: bool) -> Limits:
        """For the prompts beside so many singles.

        `deepest` is how far the oldest prompt has come, and `scoring` says that all rows may need logits.
        """

    def forward(self, chunks: Items[Chunk], choice: Choice | None) -> Tensor:
        """The logits that the chunks ask for, in their order. They last until the next call."""

    def warm_up(self) -> None: ...


class Scheduler:
    """For one thread. Without `admissions` the requests bring their sequences, and any failure is raised."""

    def __init__(
        self, runner: Runner, sampler: Sampler, admissions: Admissions | None = None, drafting: Drafting | None = None
    ) -> None:
        self.drafting = drafting
        self.running: list[Request] = []
        self.runner, self._sampler, self.admissions = runner, sampler, admissions
        self._awaited = Awaited()
        self._unsettled: deque[tuple[Request, str | None]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self._awaited.requests or (self.admissions and self.admissions.waiting))

    def warm_up(self) -> None:
        self.runner.warm_up()
        if self.drafting is not None:
            self.drafting.drafter.warm_up()

    def add(self, *requests: Request) -> None:
        (self.running if self.admissions is None else self.admissions.waiting).extend(requests)

    def end(self, request: Request, reason: str, error: Exception | None = None) -> None:
        if request.ended:
            return
        request.ended = True
        if request in self.running:
            self.running.remove(request)
        self._sampler.forget(request.history)
        try:
            if self.drafting is not None and self._awaited.drafted and request in self._awaited.requests:
                self.drafting.bar(request)  # nobody will see whether a draft's NaN has reached its last row
            if self.admissions is not None:
                self.admissions.retire(request, failed=error is not None)
            if self.drafting is not None:
                self.drafting.forget(request)
        finally:
            request.listener.end(request, reason, error)

    def end_all(self, reason: str, error: Exception | None = None) -> None:
        self._awaited = Awaited()
        for request in [*self.running, *(self.admissions.waiting if self.admissions else ())]:
            with suppress(Exception):  # its listener has been told in any case
                self.end(request, reason, error)

    def step(self) -> None:
        involved: list[Request] = []
        try:
            if not self.runner.is_warm and any(not request.written for request in self._awaited.requests):
                self._read()  # a first token does not wait for a capture, or for the launches of a prompt
            if self.admissions is not None:
                for request, error in self.admissions.admit(self.running):
                    self.end(request, "error", error)
            if self.drafting is not None and self._step_with_drafts(self.drafting):
                return
            works = self._with_room(plan(self.running, self.runner.limits, self.runner.memory.most_at_once))
            involved = [work.request for work in works]
            logits = self._queue(works) if works else None
            self._settle_all()
            self._read()
            if logits is not None:
                self._awaited = Awaited.queued(works, logits, self._sampler)
            if not self.runner.runs_ahead:
                self._read()
        except Exception as error:
            if self.admissions is None:
                raise
            self._recover(self.admissions, involved, error)

    def _step_with_drafts(self, drafting: Drafting) -> bool:
        """Whether it has taken one, or has read the tokens without which the next step cannot be planned."""
        depth, awaited = drafting.depth(self.running), self._awaited
        if depth < 2 and not awaited.drafted:
            return False
        if depth and (drafting.runs_ahead or not awaited.requests) and drafting.find_room(self.running, depth):
            self._check_drafts(drafting, [request for request in self.running if request.wants_more], depth)
        elif awaited.drafted or (awaited.requests and not drafting.runs_ahead):
            self._read()
        else:
            return False
        return True

    def _check_drafts(self, drafting: Drafting, requests: list[Request], depth: int) -> None:
        """No request fails for the sake of drafts: one whose step fails takes it again without them."""
        try:
            choose = drafting.check(requests, depth, self._awaited.choice)
            self._settle_all()
            self._read()
            self._awaited = choose(self._sampler)
        except Exception as error:
            if self.admissions is None:
                raise
            logging.getLogger("tailbite").warning("drafts have failed, so their requests go on without: %r", error)
            for request in reversed(requests):
                self._give_up_drafts(drafting, request)
        if not drafting.runs_ahead:
            self._read()

    def _give_up_drafts(self, drafting: Drafting, request: Request) -> None:
        if not request.ended:
            drafting.bar(request)
        if self.admissions is not None and request in self.running:
            self.running.remove(request)
            self.admissions.set_back(request, crowded=False)

    def _settle_soon(self, request: Request, reason: str | None) -> None:
        """Waking callers and remembering texts would keep the host from queuing the next step in time."""
        request.allowed = 0 if reason else request.allowed
        if self.runner.is_warm and self.runner.runs_ahead and request.written > 1:
            self._unsettled.append((request, reason))
        else:
            self._settle(request, reason)

    def _settle_all(self) -> None:
        while self._unsettled:
            self._settle(*self._unsettled.popleft())

    def _settle(self, request: Request, reason: str | None) -> None:
        """What remains to be done for a token that has been read."""
        if reason:
            self.end(request, reason)
        else:
            request.listener.announce()

    def _with_room(self, works: list[Work]) -> list[Work]:
        """When pages run out, the youngest requests are set back until the others fit."""
        while works:
            try:
                self.runner.memory.extend([work.chunk.sequence for work in works], [work.end for work in works])
                break
            except CapacityError as error:
                if self.admissions is None:
                    raise
                youngest = self.running[-1]
                if len(self.running) == 1:
                    self.end(youngest, "error", error)
                else:
                    self.admissions.set_back(self.running.pop(), crowded=True)
                works = [work for work in works if work.request is not youngest]
        return works

    def _queue(self, works: list[Work]) -> Tensor:
        chunks = [work.chunk for work in works]
        logits = self.runner.forward(chunks, self._awaited.choice)
        self.runner.memory.commit([chunk.sequence for chunk in chunks], [len(chunk.tokens) for chunk in chunks])
        for work in works if self.admissions is not None else ():
            if work.end in work.request.snapshots:
                self.admissions.remember(work.request)  # type: ignore[union-attr]
        return logits

    def _read(self) -> None:
        found, drafted, self._awaited = self._awaited.read(), self._awaited.drafted, Awaited()
        drafting = self.drafting if drafted else None
        for request, tokens in found:
            request.awaited, request.awaited_drafts, request.suspect = -1, 0, False
            if drafting and tokens[0].fault:  # a wrong draft's NaN may reach the rows before it
                self._give_up_drafts(drafting, request)
                continue
            before = len(request.tokens)
            reason = self._take(request, tokens)
            if drafting and not request.ended:
                drafting.keep(request, drafted, len(tokens) - 1, len(request.tokens) - before - 1)
            if not request.ended:
                self._settle_soon(request, reason)

    def _take(self, request: Request, tokens: list[Chosen]) -> str | None:
        """Adds tokens until one ends the answer, and says why it does. A failure ends the request."""
        try:
            for chosen in () if request.ended else tokens:
                if (reason := self._accept(request, chosen)) or request.forced is not None:
                    return reason
        except Exception as error:
            if self.admissions is None:
                raise
            self.end(request, "error", error)
        return None

    @staticmethod
    def _accept(request: Request, chosen: Chosen) -> str | None:
        """The reason why the answer ends with this token, if it does."""
        if chosen.fault:
            raise InputError(chosen.fault)
        if not request.max_new_tokens:
            return "length"
        request.tokens.append(chosen.token)
        if request.constraint:
            request.constraint.accept(chosen.token)
        if request.listener.take(request, chosen.token, chosen.logprobs) or chosen.token in request.stop_tokens:
            return "stop"
        return "length" if request.written >= request.max_new_tokens else None

    def _recover(self, admissions: Admissions, involved: list[Request], error: Exception) -> None:
        """The step may have left its sequences half written, and nothing says which of them it failed for.

        So each is computed again, alone, and only one that fails alone is given the error.
        """
        involved = [r for r in dict.fromkeys([*involved, *self._awaited.requests]) if not r.ended]
        involved = involved or self.running[:1] or list(admissions.waiting)[:1]
        for request in self._awaited.requests:
            request.awaited, request.awaited_drafts = -1, 0
        self._awaited = Awaited()
        if len(involved) == 1:
            self.end(involved[0], "error", error)
            return
        for request in reversed([request for request in self.running if request in involved]):
            request.suspect = True
            self.running.remove(request)
            admissions.set_back(request, crowded=False)
