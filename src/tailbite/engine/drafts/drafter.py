"""What a source of drafts must say of itself, and the count by which each learns how good it is."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tailbite.engine.request import Request

_PRIOR_TRIES = 2
_HALF_LIFE = 48  # tokens
_MOST_DOUBLINGS = 3  # of the half-life; a drafter that is always wrong is then tried about once in a hundred tokens


@dataclass
class Tally:
    """The chance that a draft is accepted if those before it were. It drifts back to `prior` as the text grows."""

    prior: float
    hits: float = 0.0
    tries: float = 0.0
    length: int = 0
    half_life: int = _HALF_LIFE

    def chance(self, length: int) -> float:
        weight = 0.5 ** ((length - self.length) / self.half_life)
        return (self.hits * weight + self.prior * _PRIOR_TRIES) / (self.tries * weight + _PRIOR_TRIES)

    def add(self, length: int, drafted: int, accepted: int) -> None:
        weight, self.length = 0.5 ** ((length - self.length) / self.half_life), length
        self.hits, self.tries = self.hits * weight + accepted, self.tries * weight + min(accepted + 1, drafted)


class Drafter:
    """`cost` is that of one draft, in plain steps."""

    runs_ahead = True  # it can guess before the host has read the tokens that are awaited

    def __init__(self, most: int, cost: float) -> None:
        self.most, self.cost = most, cost
        self._tallies: dict[Request, Tally] = {}

    def chance(self, request: Request) -> float:
        return self._tally(request).chance(len(request.tokens))

    def propose(self, requests: Sequence[Request], count: int) -> Tensor | None:
        """int32 on the model's device: for each request, what follows its text and the one token that is awaited.

        A row has `count` tokens, and one more for each draft that is awaited. Any of the vocabulary will do.
        None leaves it to the decoder's draft layer.
        """
        return None

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        """Each try costs time, so one that fails is remembered for longer if the one before has failed too."""
        tally = self._tally(request)
        tally.add(len(request.tokens), drafted, accepted)
        tally.half_life = _HALF_LIFE if accepted else min(2 * tally.half_life, _HALF_LIFE << _MOST_DOUBLINGS)

    def forget(self, request: Request) -> None:
        self._tallies.pop(request, None)

    def warm_up(self) -> None:
        pass

    def _tally(self, request: Request) -> Tally:
        return self._tallies.setdefault(request, Tally(prior=0.7))
