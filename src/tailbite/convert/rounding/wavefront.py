"""LDLQ: rounding tile by tile, with each tile's error made up for by the tiles still to come.

The cost of an error E = V - Q is taken to be tr(E' H E G), with H = L D L' for the inputs and G = R F R' for the
outputs; L and R are lower triangular, with 16 x 16 identities on their diagonals. Each tile of Q is the trellis path
nearest to that of V + L' E R - E, which depends only on tiles below it and to its right. That leaves L' E R white.
G is block diagonal, in panels, so all panels of all matrices advance together, one anti-diagonal of tiles a step.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tailbite.convert.rounding import wavefront_cuda
from tailbite.trellis.format.packing import POSITIONS, TILE, from_tiles, pack_states, to_tiles
from tailbite.trellis.search import search_tiles

_PACKED_AT_ONCE = 2**16  # tiles


class Rounding(NamedTuple):
    target: torch.Tensor  # V: fp32 [k, n], which may be overwritten
    left: torch.Tensor  # L: fp32 [k, k]
    right: torch.Tensor | None  # R: fp32 [n / panel, panel, panel], or None for the identity
    bits: float

    @property
    def panel(self) -> int:
        return TILE if self.right is None else self.right.shape[1]

    @property
    def steps(self) -> int:
        return (len(self.target) + self.panel) // TILE - 1


def round_together(matrices: Sequence[Rounding], codebook: str, *, prune: bool) -> list[torch.Tensor]:
    """Each matrix's trellis, int16 [k/16, n/16, 16 * bits]. It does not depend on which others are rounded with it."""
    lots: dict[float, list[Rounding]] = defaultdict(list)
    for matrix in matrices:
        lots[matrix.bits].append(matrix)
    if matrices[0].target.is_cuda:
        found = wavefront_cuda.find_states(list(lots.values()), codebook, prune)
    else:
        found = [_find_states(lot, codebook, prune) for lot in lots.values()]
    states = dict(zip(lots, found, strict=True))
    return [_packed(states[matrix.bits].pop(0), matrix.bits) for matrix in matrices]


def _packed(states: torch.Tensor, bits: float) -> torch.Tensor:
    return torch.cat([pack_states(part, bits) for part in states.split(max(1, _PACKED_AT_ONCE // states.shape[1]))])


def _find_states(matrices: Sequence[Rounding], codebook: str, prune: bool) -> list[torch.Tensor]:
    """For matrices of one rate."""
    bits = matrices[0].bits
    fronts = [_Front(matrix) for matrix in matrices]
    for step in range(max(matrix.steps for matrix in matrices)):
        active = [front for front, matrix in zip(fronts, matrices, strict=True) if step < matrix.steps]
        targets = [front.aim(step) for front in active]
        sizes = [len(target) for target in targets]
        values, states = (found.split(sizes) for found in search_tiles(torch.cat(targets), bits, codebook, prune=prune))
        for front, rounded, chosen in zip(active, values, states, strict=True):
            front.settle(step, rounded, chosen)
    return [_reversed(front.states).permute(1, 2, 0, 3).flatten(1, 2) for front in fronts]


class _Front:
    """One matrix under way in plain torch. A step's tiles lie at the same places in every panel.

    The columns of tiles in a panel are kept from the last to the first. That turns an anti-diagonal into a diagonal,
    which is a view, so a step takes a few batched products however many places it has.
    """

    def __init__(self, matrix: Rounding) -> None:
        (k, n), self._left, self._right = matrix.target.shape, matrix.left, matrix.right
        strips, panels, columns = k // TILE, n // matrix.panel, matrix.panel // TILE
        tiles = matrix.target.view(strips, TILE, panels, columns, TILE)
        # [columns, strips, 16, panels * 16]: V until a tile's turn, and E R after it.
        self._work = _reversed(tiles.permute(3, 0, 1, 2, 4)).contiguous().flatten(3)
        self.states = torch.empty(columns, strips, panels, POSITIONS, dtype=torch.int16)
        if matrix.right is not None:
            self._errors = tiles.transpose(1, 2).flip(3).contiguous()  # [strips, panels, 16, columns, 16]: V, then E
            right = matrix.right.tril(-1).view(panels, columns, TILE, columns, TILE).flip(1, 3)
            self._right = right.permute(3, 0, 1, 2, 4).contiguous().flatten(2, 3)  # R - I: [columns, panels, panel, 16]

    def _places(self, step: int) -> tuple[slice, slice]:
        """The step's columns, and the strip of each."""
        columns, strips = self.states.shape[:2]
        first, stop = max(0, step + 1 - strips), min(columns, step + 1)
        return slice(first, stop), slice(first + strips - 1 - step, stop + strips - 1 - step)

    def aim(self, step: int) -> torch.Tensor:
        columns, strips = self._places(step)
        if self._right is not None:
            beside = self._errors[strips].flatten(3) @ self._right[columns]
            _diagonal(self._work[columns, strips]).add_(beside.transpose(1, 2).flatten(2))
        # Up to a tile's own rows, L has only zeros and then the identity.
        left = self._left[strips.start * TILE :, strips.start * TILE : strips.stop * TILE].T.unflatten(0, (-1, TILE))
        return to_tiles(torch.bmm(left, self._work[columns, strips.start :].flatten(1, 2)).flatten(0, 1)).flatten(0, 1)

    def settle(self, step: int, values: torch.Tensor, states: torch.Tensor) -> None:
        (columns, strips), shape = self._places(step), (-1, *self.states.shape[2:])
        rounded = from_tiles(values.view(shape)).unflatten(0, (-1, TILE))
        _diagonal(self._work[columns, strips]).sub_(rounded)
        if self._right is not None:
            errors = self._errors[strips, :, :, columns].permute(0, 3, 2, 1, 4)
            _diagonal(errors).sub_(rounded.unflatten(2, (-1, TILE)))
        _diagonal(self.states[columns, strips]).copy_(states.view(shape))


def _reversed(columns: torch.Tensor) -> torch.Tensor:
    return columns.flip(0) if len(columns) > 1 else columns  # which spares a head its copy


def _diagonal(square: torch.Tensor) -> torch.Tensor:
    """[n, n, ...] -> a view [n, ...]."""
    return square.diagonal().movedim(-1, 0)
