"""What a source of drafts must say of itself, and the count by which each learns how good it is."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tailbite.engine.request import Request

_PRIOR_TRIES = 2
_HALF_LIFE = 48  # tokens; a drafter that is always wrong is then tried about once in twenty


@dataclass
class Tally:
    """The chance that a draft is accepted if those before it were. It drifts back to `prior` as the text grows."""

    prior: float
    hits: float = 0.0
    tries: float = 0.0
    length: int = 0

    def chance(self, length: int) -> float:
        weight = 0.5 ** ((length - self.length) / _HALF_LIFE)
        return (self.hits * weight + self.prior * _PRIOR_TRIES) / (self.tries * weight + _PRIOR_TRIES)

    def add(self, length: int, drafted: int, accepted: int) -> None:
        weight, self.length = 0.5 ** ((length - self.length) / _HALF_LIFE), length
        self.hits, self.tries = self.hits * weight + accepted, self.tries * weight + min(accepted + 1, drafted)


class Drafter:
    """This one leaves it to the decoder's draft layer. `cost` is that of one draft, in plain steps."""

    def __init__(self, most: int, cost: float) -> None:
        self.most, self.cost = most, cost
        self._tallies: dict[Request, Tally] = {}

    def chance(self, request: Request) -> float:
        return self._tally(request).chance(len(request.tokens))

    def propose(self, requests: Sequence[Request], count: int) -> Tensor | None:
        """[requests, count] on the model's device. Any tokens of its vocabulary will do."""
        return None

    def learn(self, request: Request, drafted: int, accepted: int) -> None:
        self._tally(request).add(len(request.tokens), drafted, accepted)

    def forget(self, request: Request) -> None:
        self._tallies.pop(request, None)

    def warm_up(self) -> None:
        pass

    def _tally(self, request: Request) -> Tally:
        return self._tallies.setdefault(request, Tally(prior=0.7))
