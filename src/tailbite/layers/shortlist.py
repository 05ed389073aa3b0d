"""The part of a model's head that a draft layer chooses from. The whole head would cost it more than its block does.

A packed head can be cut only between its panels of 128 tokens. The list starts with the first ones, since a tokenizer
learns its commonest tokens first. It then follows the texts, whatever their language: the panel of each token that they
hold takes the place of the one that has been out of use for longest. While it misses many of their tokens, as it does
at the start of a text in Russian or Japanese, the whole head serves.
"""

import numpy as np
import torch
from torch import Tensor

from tailbite.layers.linear import Linear, joined
from tailbite.memory.step import send
from tailbite.rowwise.drafts import write_likeliest
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.module import TrellisLinear

PANELS = 256
_MOST_MISSES = 0.18  # of the latest tokens; about there, the drafts that are lost cost as much as the whole head
_HALF_LIFE = 64  # tokens


class Shortlist:
    """`is_whole` always holds of a head that is small, or is not one packed matrix."""

    def __init__(self, head: Linear, device: torch.device) -> None:
        self.is_whole = True
        self._heads = {True: (head, torch.arange(head.out_features, dtype=torch.int32, device=device))}
        self._copies: list[tuple[Tensor, Tensor]] = []  # views [any, panels, any] of its own tensors and the head's
        whole, *others = head.layers
        if others or type(whole) is not TrellisLinear or whole.bias is not None or len(whole.svh) < 2 * PANELS * BLOCK:
            return
        tokens = torch.arange(len(whole.svh), dtype=torch.int32, device=device).clamp_(max=head.out_features - 1)
        count, sources = len(tokens) // BLOCK, (whole.trellis, whole.svh[None], tokens[None])
        trellis, svh, listed = own = [each[:, : each.shape[1] // count * PANELS].clone() for each in sources]
        part = TrellisLinear(trellis, whole.suh, svh[0], codebook=whole.codebook, in_features=whole.in_features)
        self.is_whole, self._heads[False] = False, (Linear([part]), listed[0])
        self._copies = [
            (to.view(len(to), PANELS, -1), source.view(len(source), count, -1))
            for to, source in zip(own, sources, strict=True)
        ]
        self._held, self._is_held = np.arange(PANELS), np.arange(count) < PANELS
        self._last_use, self._clock = -np.arange(1, count + 1), 0
        self._misses, self._uses = 0.0, float(_HALF_LIFE)

    @property
    def share(self) -> float:
        """Of the head's weights."""
        return 1.0 if self.is_whole else PANELS / len(self._is_held)

    def follow(self, tokens: np.ndarray) -> None:
        """These have been added to the texts, in this order. No address changes."""
        if not self._copies:
            return
        panels = tokens // BLOCK
        np.maximum.at(self._last_use, panels, self._clock + np.arange(len(panels)))
        self._clock += len(panels)
        missed, weight = 0 if self._is_held[panels].all() else self._take_latest(), 0.5 ** (len(panels) / _HALF_LIFE)
        self._misses, self._uses = self._misses * weight + missed, self._uses * weight + len(panels)
        self.is_whole = self._misses > _MOST_MISSES * self._uses

    def _take_latest(self) -> int:
        """How many panels that has brought in."""
        wanted = np.argpartition(self._last_use, -PANELS)[-PANELS:]
        coming = wanted[~self._is_held[wanted]]
        self._is_held[:] = False
        self._is_held[wanted] = True
        places = np.flatnonzero(~self._is_held[self._held])
        self._held[places] = coming
        targets, sources = send(np.stack([places, coming]), self._copies[0][0].device)
        for to, source in self._copies:
            to.index_copy_(1, targets, source.index_select(1, sources))
        return len(coming)

    def write_likeliest(self, states: Tensor, chosen: Tensor) -> None:
        head, tokens = self._heads[self.is_whole]
        write_likeliest(joined(head([states])), tokens, chosen)
