"""How a recurrent state takes tokens back: it is stored as it was some tokens ago, beside a record of each token since.

A step goes from the stored state through the records up to its first token, and then through its own tokens. It stores
the state as it was `undo` tokens before its end, unless that is older than the stored one, and records those that
follow. So to take them back is only to start the next step earlier, and the host need not know where that is.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Log(NamedTuple):
    """Contiguous tensors. Each head has its own count, so that none waits for another."""

    records: Tensor  # fp32 [seats, heads, undo, width]: token j has row j % undo
    settled: Tensor  # int32 [seats, heads]: the tokens that the stored state has taken in

    @classmethod
    def empty(cls, lengths: Tensor, heads: int, width: int) -> "Log":
        """With no room, for states that have taken in their sequences' `lengths`."""
        records = torch.zeros(len(lengths), heads, 0, width, dtype=torch.float32, device=lengths.device)
        return cls(records, lengths.int()[:, None].repeat(1, heads))

    @property
    def undo(self) -> int:
        return self.records.shape[2]

    def widened(self, undo: int) -> "Log":
        seats, heads, old, width = self.records.shape
        records = self.records.new_zeros(seats, heads, undo, width)
        if old:
            tokens = (self.settled[..., None] + torch.arange(old, device=records.device))[..., None]
            held = self.records.gather(2, (tokens % old).expand_as(self.records))
            records.scatter_(2, (tokens % undo).expand_as(held), held)
        return Log(records, self.settled)
