"""Gives a step the tokens that the device has chosen and the host has not read.

The host describes the step as if none of the drafts of the step before had stood, and with pages as if all had. The
device counts those that did, and moves each single on by as many tokens.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from tailbite.engine.sampler import Choice
from tailbite.memory.step import Step
from tailbite.runtime.device import card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.runtime.transfer import lend

_WARPS = 32  # of a block, one for each single
_CARRIED_WORDS = 2 * 32 * _WARPS  # a description has an even number


@cache
def kernel(overlap: bool) -> Kernel:
    return Kernel(Program.of("engine/unread.cu"), "take_unread", 32 * _WARPS, 0, overlap)


def deliver(
    described: Tensor, step: Step, count: int, sizes: tuple[int, ...], choice: Choice | None, guesses: Tensor | None
) -> None:
    """Fills a step from a `staged` buffer, and moves its first `count` singles on. Its pages have these `sizes`.

    A single's drafts are its row of `guesses`, if there are any, less as many at the start as it has been moved on.
    """
    if step.ids.is_cuda:
        deliver_on_gpu(described, step, count, sizes, choice, guesses)
    else:
        step.buffer.copy_(described)
        _take_on_cpu(step, count, sizes, choice, guesses)


def deliver_on_gpu(
    described: Tensor, step: Step, count: int, sizes: tuple[int, ...], choice: Choice | None, guesses: Tensor | None
) -> None:
    """The kernel reads a small description from the host itself, which takes the card less time than a copy does."""
    shape, singles, ring, device = step.shape, step.singles, step.ring, step.ids.device
    carries = 0 < count <= _WARPS and len(described) <= _CARRIED_WORDS
    if not carries:
        step.buffer.copy_(described, non_blocking=True)
    if not count:
        return
    kernel(card(device).overlaps).launch(
        device, (-(-count // _WARPS),), described, step.buffer, carries * len(described) // 2, count,
        step.ids, step.positions, step.horizons, step.ring_slots, step.slots, singles.lengths,
        singles.seats, singles.sources, singles.tables, _listed(sizes, device),
        shape.rows, shape.singles, shape.width, shape.depth, len(sizes), (ring.first, ring.rows) if ring else (0, 0),
        (*choice[:3], len(choice.tokens), choice.drafts.stride(0)) if choice else [0] * 5,
        guesses, 0 if guesses is None else guesses.stride(0),
    )  # fmt: skip
    if carries:
        lend(described, device)


@cache
def _listed(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(sizes, dtype=torch.int32, device=device)


def _take_on_cpu(step: Step, count: int, sizes: tuple[int, ...], choice: Choice | None, guesses: Tensor | None) -> None:
    step, depth = Step.over(step.buffer.numpy(), step.shape, step.ring, len(sizes)), step.shape.depth
    for single, source in enumerate(step.singles.sources[:count].tolist()):
        rows, stood = slice(single * depth, (single + 1) * depth), 0
        if choice and source >= 0:
            tokens, faults, drafts = (each[source:].tolist() for each in (choice.tokens, choice.faults, choice.drafts))
            while drafts[stood + 1 : stood + 2] == [tokens[stood]] and not any(faults[stood : stood + 2]):
                stood += 1
            step.ids[rows.start] = tokens[stood]
        if guesses is not None:
            step.ids[rows][1:] = guesses[single, stood : stood + depth - 1].numpy()
        if stood:
            for moving in step.positions[rows], step.horizons[rows], step.singles.lengths[single : single + 1]:
                moving += stood
            positions = step.singles.lengths[single] + np.arange(-depth, 0)
            if step.ring:
                step.ring_slots[rows] = step.ring.slots(step.seats[rows], positions)
            for slots, table, size in zip(step.slots, step.singles.tables, sizes, strict=True):
                slots[rows] = table[single, positions // size] * size + positions % size
