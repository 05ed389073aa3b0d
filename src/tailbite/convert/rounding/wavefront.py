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
        turns = [(front, *place) for front in fronts for place in front.places(step)]
        targets = [front.aim(strip, column) for front, strip, column in turns]
        sizes = [len(target) for target in targets]
        values, states = (found.split(sizes) for found in search_tiles(torch.cat(targets), bits, codebook, prune=prune))
        for (front, strip, column), rounded, chosen in zip(turns, values, states, strict=True):
            front.settle(strip, column, rounded, chosen)
    return [front.states.flatten(1, 2) for front in fronts]


class _Front:
    """One matrix under way in plain torch. A call handles the tile at one place of every panel."""

    def __init__(self, matrix: Rounding) -> None:
        (k, n), self._left, self._right = matrix.target.shape, matrix.left, matrix.right
        panels, columns = n // matrix.panel, matrix.panel // TILE
        # [columns, k, panels * 16]: V until a tile's turn, and E R after it.
        self._work = matrix.target.view(k, panels, columns, TILE).permute(2, 0, 1, 3).reshape(columns, k, -1)
        self._errors = None if matrix.right is None else matrix.target.view(k, panels, -1).clone()  # V, then E
        self.states = torch.empty(k // TILE, panels, columns, POSITIONS, dtype=torch.int16)

    def places(self, step: int) -> list[tuple[int, int]]:
        strips, _, columns, _ = self.states.shape
        total = strips + columns - 2 - step
        return [(total - column, column) for column in range(max(0, total - strips + 1), min(columns, total + 1))]

    def aim(self, strip: int, column: int) -> torch.Tensor:
        rows, below, after = slice(strip * TILE, (strip + 1) * TILE), (strip + 1) * TILE, (column + 1) * TILE
        work = self._work[column]
        if self._errors is not None and self._right is not None:
            beside = self._errors[rows, :, after:].transpose(0, 1) @ self._right[:, after:, after - TILE : after]
            work[rows] += beside.transpose(0, 1).flatten(1)
        return to_tiles(torch.addmm(work[rows], self._left[below:, rows].T, work[below:]))[0]

    def settle(self, strip: int, column: int, values: torch.Tensor, states: torch.Tensor) -> None:
        rows, rounded = slice(strip * TILE, (strip + 1) * TILE), from_tiles(values[None])
        self._work[column, rows] -= rounded
        if self._errors is not None:
            self._errors[rows, :, column * TILE : (column + 1) * TILE] -= rounded.view(TILE, -1, TILE)
        self.states[strip, :, column] = states
