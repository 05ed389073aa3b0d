"""How many tokens each sequence of a batch has, and which of transformers' columns they are."""

from collections.abc import Sequence

import numpy as np
import torch

from tailbite.errors import InputError


class Padding:
    """transformers counts columns, padding included; pages hold real tokens only, so `lengths` may be less."""

    def __init__(self, batch: int) -> None:
        self.columns = 0
        self.lengths = np.zeros(batch, np.int64)
        self._real = np.zeros((batch, 0), bool)  # which columns are real; those past its end all are

    def __len__(self) -> int:
        return len(self.lengths)

    def real_among(self, new: int, mask: torch.Tensor | None) -> np.ndarray | None:
        """Which of the new columns are not padding, bool [batch, new]; None if all are."""
        if mask is None:
            return None
        if mask.shape != (len(self), self.columns + new):
            raise InputError(
                f"attention_mask has shape {tuple(mask.shape)}, but must cover the {self.columns} cached and "
                f"{new} new tokens of {len(self)} sequences; reset the cache before a new prompt"
            )
        real = mask.bool().cpu().numpy()
        if not np.array_equal(real[:, : self.columns], self._history()):
            raise InputError("attention_mask differs from the one that filled the cache; reset the cache first")
        return None if real[:, self.columns :].all() else real[:, self.columns :].copy()

    def extend(self, new: int, real: np.ndarray | None) -> None:
        history = self._real if real is None else np.concatenate([self._history(), real], 1)
        lengths = self.lengths + (new if real is None else real.sum(1))
        self._real, self.lengths, self.columns = history, lengths, self.columns + new

    def lengths_at(self, columns: int) -> np.ndarray:
        return self._real[:, :columns].sum(1) + max(columns - self._real.shape[1], 0)

    def truncate(self, columns: int) -> None:
        self._real, self.lengths, self.columns = self._real[:, :columns], self.lengths_at(columns), columns

    def select(self, rows: Sequence[int]) -> None:
        self.lengths, self._real = self.lengths[list(rows)], self._real[list(rows)]

    def _history(self) -> np.ndarray:
        history = np.ones((len(self), self.columns), bool)
        history[:, : self._real.shape[1]] = self._real
        return history
