"""The steps of wavefront.py on a GPU: a few launches each, however many matrices take part."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch

from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.format.packing import POSITIONS, TILE
from tailbite.trellis.search import search_tiles

if TYPE_CHECKING:
    from tailbite.convert.rounding.wavefront import Rounding

_SHARED_BYTES = 16 * POSITIONS * 4


@functools.cache
def kernels() -> tuple[Kernel, Kernel]:
    program = Program.of("convert/rounding/feedback.cu", SHARED_BYTES=_SHARED_BYTES)
    return Kernel(program, "aim", POSITIONS, _SHARED_BYTES), Kernel(program, "settle", POSITIONS)


@functools.cache
def _stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def find_states(lots: Sequence[Sequence["Rounding"]], codebook: str, prune: bool) -> list[list[torch.Tensor]]:
    """int16 [k/16, n/16, 256] for each matrix. The matrices of a lot have one rate.

    A small model's lot does not fill the card, so each but the first runs on a stream of its own.
    """
    device, fronts = lots[0][0].target.device, [_Front(lot) for lot in lots]
    streams = [_stream(device, number) for number in range(len(lots) - 1)]
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream(device))
    for step in range(max(len(front.steps) for front in fronts)):
        for front, own in zip(fronts, [None, *streams], strict=True):
            if step < len(front.steps):
                with nullcontext() if own is None else torch.cuda.stream(own):
                    front.advance(step, codebook, prune)
    for stream in streams:
        torch.cuda.current_stream(device).wait_stream(stream)
    return [front.states() for front in fronts]


class _Front:
    def __init__(self, matrices: Sequence["Rounding"]) -> None:
        self._matrices, self._device = matrices, matrices[0].target.device
        self._errors = [None if matrix.right is None else matrix.target.T.contiguous() for matrix in matrices]
        table = [  # of feedback.cu's Matrix
            [*(0 if t is None else t.data_ptr() for t in (m.target, errors, m.left, m.right)), *m.target.shape, m.panel]
            for m, errors in zip(matrices, self._errors, strict=True)
        ]
        self._table = torch.tensor(table, device=self._device)
        places, steps = map(torch.cat, zip(*map(_schedule, range(len(matrices)), matrices), strict=True))
        order, counts = steps.argsort(stable=True), steps.bincount().tolist()
        self.steps = list(zip(places[order].split(counts), order.split(counts), strict=True))
        self._states = torch.empty(len(order), POSITIONS, dtype=torch.int16, device=self._device)

    def advance(self, step: int, codebook: str, prune: bool) -> None:
        (places, numbers), (aim, settle) = self.steps[step], kernels()
        targets = torch.empty(len(places), POSITIONS, device=self._device)
        aim.launch(self._device, (len(places),), self._table, places, targets)
        values, chosen = search_tiles(targets, self._matrices[0].bits, codebook, prune=prune)
        settle.launch(self._device, (len(places),), self._table, places, values)
        self._states.index_copy_(0, numbers, chosen)

    def states(self) -> list[torch.Tensor]:
        parts = self._states.split([matrix.target.numel() // POSITIONS for matrix in self._matrices])
        return [part.view(len(m.target) // TILE, -1, POSITIONS) for m, part in zip(self._matrices, parts, strict=True)]


def _schedule(number: int, matrix: "Rounding") -> tuple[torch.Tensor, torch.Tensor]:
    """For each tile: int32 (matrix, first row, first column), and its step."""
    ranges = (
        torch.arange(0, size, TILE, dtype=torch.int32, device=matrix.target.device) for size in matrix.target.shape
    )
    rows, columns = (grid.flatten() for grid in torch.meshgrid(*ranges, indexing="ij"))
    steps = matrix.steps - 1 - (rows + columns % matrix.panel) // TILE
    return torch.stack([torch.full_like(rows, number), rows, columns], 1), steps
