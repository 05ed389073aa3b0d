"""What lies between the products of a draft layer. On a GPU each is one launch of drafts.cu, in place of many."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.rowwise.kernels import is_aligned
from tailbite.rowwise.reference import Norm
from tailbite.runtime.device import card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program

_THREADS = 1024


class Kept(NamedTuple):
    """The latest states of each sequence, and where a step's rows belong. The last three are int32 [rows]."""

    states: Tensor  # [seats, cycle + 1, width]: that of position p is row p % cycle, and the last row is spare
    seats: Tensor
    positions: Tensor
    remaining: Tensor  # how many rows of its sequence follow; -1 if it is idle


@cache
def kernel(name: str, dtype: torch.dtype, overlap: bool) -> Kernel:
    program = Program.of("rowwise/drafts.cu", BF16=dtype == torch.bfloat16, THREADS=_THREADS)
    return Kernel(program, name, _THREADS, _THREADS // 4, overlap)


def fits_kernels(x: Tensor) -> bool:
    return x.is_cuda and x.itemsize == 2 and is_aligned(x)


def states_before(states: Tensor | None, kept: Kept | None) -> Tensor:
    """Given one of the two, its states. Given both, each row gets that of the token before, and `kept` moves on."""
    if kept is None:
        assert states is not None
        return states
    cycle = kept.states.shape[1] - 1
    before = kept.states[kept.seats, (kept.positions - 1) % cycle]
    if states is None:
        return before
    kept.states[kept.seats, (kept.positions % cycle).where(kept.remaining // cycle == 0, cycle)] = states
    return before.where(kept.remaining.roll(1)[:, None] <= 0, states.roll(1, 0))


def join(embeddings: Tensor, states: Tensor | None, kept: Kept | None, norms: list[Norm]) -> Tensor:
    """[norm(embeddings) | norm(states_before(states, kept))], by the kernel."""
    (rows, width), device = embeddings.shape, embeddings.device
    joined, (held, *indices) = embeddings.new_empty(rows, 2 * width), kept or (None,) * 4
    kernel("join", embeddings.dtype, card(device).overlaps).launch(
        device, (rows, 2), embeddings, states, held, joined, indices, width, 0 if held is None else held.shape[1] - 1,
        [(norm.weight, float(norm.epsilon), float(norm.offset)) for norm in norms],
    )  # fmt: skip
    return joined


def write_likeliest(logits: Tensor, tokens: Tensor, chosen: Tensor) -> None:
    """For each row, the token of its best column. `tokens` and `chosen` are int32, and the latter may have a stride."""
    if not fits_kernels(logits):
        chosen.copy_(tokens[logits.argmax(1)])
        return
    kernel("likeliest", logits.dtype, card(logits.device).overlaps).launch(
        logits.device, (len(logits),), logits, tokens, chosen, logits.shape[1], chosen.stride(0)
    )
