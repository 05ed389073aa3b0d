"""Which requests have a sequence in the memory, which wait for one, and what is remembered of them."""

from collections import deque
from typing import Any, Protocol

import numpy as np

from tailbite.engine.request import Request
from tailbite.errors import CapacityError
from tailbite.families.lengths import rotary_key, rotary_switch
from tailbite.memory.page_table import PAGE_SIZE
from tailbite.memory.prefixes import shared_length
from tailbite.memory.sequence import Sequence
from tailbite.memory.shared import WORTH_A_SNAPSHOT, Admission

_REWRITTEN = 16  # last tokens of a prompt that a next turn may lack, such as those that begin the thinking
_MOST_PROMPTS = 48  # that are being read at once; admitting many more would only keep the next step waiting


class Seats(Protocol):
    """What admissions need of a memory."""

    @property
    def recurrent(self) -> bool: ...
    def admit(self, tokens: np.ndarray, key: object, *, reuse: bool) -> Admission: ...
    def remember(self, sequence: Sequence, tokens: np.ndarray, key: object) -> object: ...
    def forget(self, prefix: Any) -> None: ...
    def release(self, sequence: Sequence) -> None: ...


class Admissions:
    """Requests are admitted in their order of arrival, and one that is set back goes to the front."""

    def __init__(self, memory: Seats, config: Any, max_batch: int) -> None:
        self.waiting: deque[Request] = deque()
        self.set_backs = 0
        self._memory, self._config, self._max_batch = memory, config, max_batch
        self._switch = rotary_switch(config)
        self._is_full = False  # until a request leaves

    def admit(self, running: list[Request]) -> list[tuple[Request, Exception]]:
        """Moves requests into `running`. Gives those that cannot run even alone."""
        for request in running[:] if self._switch else ():
            if request.key != rotary_key(self._config, request.length):  # LongRoPE now turns all its keys otherwise
                running.remove(request)
                self.set_back(request, crowded=False)
        if not self.waiting or len(running) == self._max_batch:
            return []
        reading = [request for request in running if not request.written]
        for request in list(self.waiting):
            if len(running) == self._max_batch or (self._is_full and running) or request.awaited >= 0:
                break
            if len(reading) >= _MOST_PROMPTS:
                break
            tokens = request.text()
            if self._follows_another(request, tokens, reading):
                continue
            try:
                self._seat(request, tokens)
            except CapacityError as error:
                self._is_full = True
                return [] if running else [(request, error)]
            self.waiting.remove(request)
            running.append(request)
            reading += [] if request.written else [request]
        return []

    def _seat(self, request: Request, tokens: np.ndarray) -> None:
        request.key = rotary_key(self._config, len(tokens))
        request.sequence, branch = self._memory.admit(tokens, request.key, reuse=not request.is_scoring)
        if request.cached_tokens is None:
            request.cached_tokens = request.sequence.length
            last = len(tokens)
            if self._memory.recurrent:  # its state cannot go back
                last = max(min((last - 1) // PAGE_SIZE * PAGE_SIZE, last - _REWRITTEN), 0)
            request.snapshots = sorted(length for length in {branch, last} if length)

    def _follows_another(self, request: Request, tokens: np.ndarray, reading: list[Request]) -> bool:
        """Whether a running request is about to compute much of this one's prompt. It is then told to keep that."""
        key = rotary_key(self._config, len(tokens))
        for other in () if request.is_scoring else reading:
            if other.sequence and other.key == key and other.tokens[0] == request.tokens[0]:
                shared = min(shared_length(tokens[:-1], other.text()), len(other.tokens) - 1)
                if shared > other.sequence.length and (
                    shared in other.snapshots or shared - other.sequence.length >= WORTH_A_SNAPSHOT
                ):
                    other.snapshots = sorted({*other.snapshots, shared})
                    return True
        return False

    def remember(self, request: Request) -> None:
        assert request.sequence is not None
        tokens = request.text()[: request.sequence.length]
        if len(tokens) == request.sequence.length:  # or else its last token has not been read yet
            prefix = self._memory.remember(request.sequence, tokens, request.key)
            request.remembered += [] if prefix is None else [prefix]

    def set_back(self, request: Request, *, crowded: bool) -> None:
        """It keeps its tokens, and computes them again when there is room."""
        self._release(request)
        self._is_full, self.set_backs = self._is_full or crowded, self.set_backs + crowded
        self.waiting.appendleft(request)

    def retire(self, request: Request, *, failed: bool) -> None:
        """What a failed request has computed may hold NaN."""
        self._is_full = False
        if request.sequence is None and request in self.waiting:
            self.waiting.remove(request)
        try:
            for prefix in request.remembered if failed else ():
                self._memory.forget(prefix)
            if request.sequence is not None and not failed:
                self.remember(request)
        finally:
            self._release(request)
            request.remembered = []

    def _release(self, request: Request) -> None:
        if request.sequence is not None:
            self._memory.release(request.sequence)
            request.sequence = None
