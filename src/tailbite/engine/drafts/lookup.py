"""Drafts with no weights: what followed the last time that the text ended as it does now."""

from array import array
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from tailbite.engine.drafts.drafter import Drafter, Tally
from tailbite.engine.request import Request
from tailbite.memory.step import send

_LONGEST = 16  # tokens of a match that are compared
_PRIORS = {12: 0.95, 6: 0.8, 4: 0.65, 3: 0.5, 2: 0.18, 1: 0.1}  # by the least length of a match


def longest_match(tokens: "array[int]") -> tuple[int, int]:
    """Where the latest of the longest earlier copies of the text's end stops, and its length."""
    text = np.frombuffer(tokens, np.int32)
    ends, best = np.flatnonzero(text[:-1] == text[-1]) + 1, (0, 0)
    for length in range(1, _LONGEST + 1):
        if not len(ends):
            break
        best, ends = (int(ends[-1]), length), ends[ends > length]
        ends = ends[text[ends - length - 1] == text[-length - 1]]
    return best


class _Search:
    """It sees whether each guess came true, so it needs no step to find out whether drafts would pay."""

    def __init__(self, tokens: "array[int]") -> None:
        self._tokens, self._seen, self._source, self._matched = tokens, 0, 0, 0
        self._tallies = {least: Tally(prior) for least, prior in _PRIORS.items()}

    def chance(self) -> float:
        self._catch_up()
        return tally.chance(self._seen) if (tally := self._tally()) else 0.0

    def guess(self, count: int) -> list[int]:
        """A copy that reaches the text's end goes on with itself."""
        self._catch_up()
        return list(islice(cycle(self._tokens[self._source : self._source + count]), count))

    def _tally(self) -> Tally | None:
        return next((tally for least, tally in self._tallies.items() if self._matched >= least), None)

    def _catch_up(self) -> None:
        tokens, new = self._tokens, len(self._tokens) - self._seen
        if not new:
            return
        right = 0
        while self._matched and right < new and tokens[self._source + right] == tokens[self._seen + right]:
            right += 1
        if tally := self._tally():
            tally.add(len(tokens), new, right)
        if right == new and self._matched + new >= _LONGEST:
            self._source, self._matched = self._source + new, _LONGEST
        else:
            self._source, self._matched = longest_match(tokens)
        self._seen = len(tokens)


class Lookup(Drafter):
    def __init__(self, most: int, device: torch.device) -> None:
        super().__init__(most, cost=0.0)
        self._device = device
        self._searches: dict[Request, _Search] = {}

    def chance(self, request: Request) -> float:
        return self._search(request).chance()

    def propose(self, requests: Sequence[Request], count: int) -> Tensor:
        """The copy is taken to go on through the tokens that are awaited."""
        count += max(request.awaited_drafts for request in requests)
        guesses = [self._search(request).guess(count + (request.awaited >= 0))[-count:] for request in requests]
        return send(np.array(guesses, np.int32), self._device)

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        """A search reads that from the text."""

    def forget(self, request: Request) -> None:
        self._searches.pop(request, None)

    def _search(self, request: Request) -> _Search:
        if request not in self._searches:
            self._searches[request] = _Search(request.tokens)
        return self._searches[request]
