"""One call of the compressor, checked, as the kernel and its reference take it."""

from typing import NamedTuple

from torch import Tensor

from tailbite.recurrent.log import Log

MAX_LENGTH = 2**24  # RoPE takes positions as float32, which counts no further


class Compression(NamedTuple):
    values: Tensor  # [tokens, series * size], like gates
    gates: Tensor
    bias: Tensor  # float32 [ratio, series * size]
    weight: Tensor  # float32 [size]
    frequencies: Tensor  # float32 [32]
    table: Tensor  # [requests, blocks]
    lengths: Tensor  # [requests], with the new tokens
    starts: Tensor | None  # [requests + 1]
    state_rows: Tensor | None  # [requests]
    state: Tensor  # float32 [rows, series, 3, size]: a running softmax's peak, total weight and weighted sum
    eps: float
    log: Log | None = None  # of one head, whose records start with a token's values and gates

    @property
    def ratio(self) -> int:
        return len(self.bias)

    @property
    def series(self) -> int:
        """How many groups of tokens an entry pools. As many entries are open at a time."""
        return self.state.shape[1]

    def spans(self) -> list[tuple[int, int, int, int]]:
        """Each request's first row, last row + 1, length and row of the state. On a GPU this waits."""
        requests = len(self.lengths)
        share = len(self.values) // requests
        starts = [r * share for r in range(requests + 1)] if self.starts is None else self.starts.tolist()
        rows = range(requests) if self.state_rows is None else self.state_rows.tolist()
        return list(zip(starts, starts[1:], self.lengths.tolist(), rows, strict=False))
