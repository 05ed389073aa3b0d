"""Where the tokens of one call lie, for a layer's own cache and for the engine's memory alike."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

PAGE_TOKENS = 256  # as in vLLM. At ratio 4 that is a block of 64 entries, which Hopper's indexer needs


@dataclass(frozen=True, eq=False, kw_only=True)
class Rows:
    """The tensors are int32. An idle row has a request and slots of -1. Layers share what is derived here."""

    positions: Tensor  # this and the next: [rows]
    requests: Tensor
    latest: Tensor  # [rows, window]: the slots of the keys that each sees, its own last; -1 before its text's start
    starts: Tensor | None  # [requests + 1]; None when all have equally many rows
    lengths: Tensor  # [requests], with the new tokens
    seats: Tensor | None  # [requests]: their rows of the compressors' states, or -1; None for their own numbers
    longest: int  # no length is greater
    table: Tensor  # [requests, pages of PAGE_TOKENS], in which the entries and the indexer's keys lie
    _entries: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    def entries(self, ratio: int) -> tuple[Tensor, Tensor]:
        """How many entries each row sees, and [rows, entries] with the numbers of all that any row could."""
        if ratio not in self._entries:
            every = self._range(0, self.longest // ratio).expand(len(self.positions), -1)
            self._entries[ratio] = (self.positions + 1) // ratio, every
        return self._entries[ratio]

    def starts_in(self, piece: slice) -> Tensor | None:
        """`starts` for a call that takes only these rows."""
        rows, requests = len(self.positions), len(self.lengths)
        if piece.stop - piece.start == rows:
            return self.starts
        starts = self._range(0, requests + 1) * (rows // requests) if self.starts is None else self.starts
        return starts.clamp(piece.start, piece.stop).sub_(piece.start)

    def _range(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, dtype=torch.int32, device=self.positions.device)
