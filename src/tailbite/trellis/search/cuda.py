"""Launches the tile search of search.cu."""

import functools

import torch

from tailbite.runtime.device import card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.format.codebooks import CODEBOOKS
from tailbite.trellis.format.packing import POSITIONS

# The walk is bound by latency, and takes as long for one tile a processor as for eight, so tiles go in large batches.
_HISTORY_BYTES = 1100 << 20
_WALK_SHARED_BYTES = 4 * POSITIONS + 64

# Positions round the seam that the first pass looks at.
_SEAM_WINDOW, _PRUNED_SEAM_WINDOW = POSITIONS, 64


def _hop(bits: float) -> int:
    """Positions between two recorded sets of costs: as many as have 256 continuations at most."""
    return max(hop for hop in (1, 2, 4, 8) if hop * bits <= 8)


def _nodes(bits: float) -> int:
    return 1 << 16 - int(bits)


@functools.cache
def kernels(bits: float, codebook: str) -> tuple[Kernel, Kernel]:
    shared = (1 if bits < 2 else 2) * _nodes(bits) * 9 // 4 + 4 * POSITIONS + 64
    program = Program.of(
        "trellis/search/search.cu",
        HALF_BITS=int(2 * bits),
        CODEBOOK=CODEBOOKS.index(codebook),
        HOP=_hop(bits),
        SHARED_BYTES=shared,
    )
    return Kernel(program, "sweep", 512, shared), Kernel(
        program, "walk", 1 << int(_hop(bits) * bits), _WALK_SHARED_BYTES
    )


def search(tiles: torch.Tensor, bits: float, codebook: str, prune: bool) -> torch.Tensor:
    """fp32 [N, 256], contiguous -> their int16 states."""
    device, processors = tiles.device, card(tiles.device).processors
    entries = (POSITIONS // _hop(bits) + 1) * _nodes(bits)
    batch = max(1, _HISTORY_BYTES // (2 * entries * processors)) * processors
    history = torch.empty(min(batch, len(tiles)), entries, dtype=torch.float16, device=device)
    seams = torch.empty(len(history), dtype=torch.int32, device=device)
    states = torch.empty_like(tiles, dtype=torch.int16)
    window = _PRUNED_SEAM_WINDOW if prune else _SEAM_WINDOW
    for start in range(0, len(tiles), batch):
        part = tiles[start : start + batch]
        for found, first, steps in (None, POSITIONS - window // 2, window), (states[start:], 0, POSITIONS):
            for kernel in kernels(bits, codebook):
                kernel.launch(device, (len(part),), part, history, seams, found, first, steps)
    return states
