"""Which tokens of a sequence are kept unrounded, and in which rows of its ring they lie."""

from dataclasses import dataclass, replace

import numpy as np

from tailbite.attention.views import ring_slots
from tailbite.errors import InputError

MOST_EXACT = 36
UNDO = 8  # with 44 rows and the statistics, a 2-bit cache of 8192 tokens is 3.7% larger than its pages
_MOST_FIRST = 4
_LEAST_SAMPLE = 8


@dataclass(frozen=True)
class Ring:
    """The rows of `attention.ExactTokens`: one for each of the `first` tokens, and a cycle that later tokens go round.

    The cycle has `undo` more rows than the `latest` tokens that a query reads, so that many can be taken back.
    """

    first: int
    latest: int
    undo: int = UNDO

    @classmethod
    def keeping(cls, count: int | None) -> "Ring | None":
        count = MOST_EXACT if count is None else count
        if type(count) is not int or not 0 <= count <= MOST_EXACT:
            raise InputError(f"exact_tokens must be a whole number from 0 to {MOST_EXACT}, or None, not {count!r}")
        first = min(count // 4, _MOST_FIRST)
        return cls(first, count - first) if count else None

    @property
    def kept(self) -> int:
        """Until a sequence is longer than this, nothing is read from its pages. Its ring is then the sample for its
        statistics, which therefore depend on no later token and not on how the text was cut into steps."""
        return self.first + self.latest

    @property
    def centres(self) -> bool:
        return self.latest >= _LEAST_SAMPLE

    @property
    def rows(self) -> int:
        return self.kept + self.undo

    @property
    def cycle(self) -> int:
        return self.latest + self.undo

    def widened(self, more: int) -> "Ring":
        return replace(self, undo=self.undo + more)

    def slots(self, seats: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return ring_slots(seats, positions, first=self.first, rows=self.rows)

    def slots_in(self, wider: "Ring", lengths: np.ndarray) -> np.ndarray:
        """For each row of this ring, when the sequences have `lengths`, the slot of the same token in `wider`."""
        rows, newest = np.arange(self.rows), lengths[:, None] - 1 - self.first
        positions = newest - (newest - (rows - self.first)) % self.cycle
        rows = np.where(rows < self.first, rows, self.first + positions % wider.cycle)
        return (np.arange(len(lengths))[:, None] * wider.rows + rows).ravel()
