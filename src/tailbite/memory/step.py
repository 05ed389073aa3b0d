"""The indices of one step of a cache, as its layers see them on one device."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailbite.memory.exact_tokens import Ring


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """A host tensor from which `device` can copy while the host goes on."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def send(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


class Sample(NamedTuple):
    """The sequences whose statistics are due."""

    sequences: Tensor  # [due]
    ring_slots: Tensor  # [due * latest]: their samples
    requests: Tensor  # [due * latest]
    slots: list[Tensor]  # the same tokens in each page table


class Wide(NamedTuple):
    """A step with more tokens than the rings have room for borrows a wider one."""

    ring: Ring
    before: Tensor  # where the rows of the usual rings go
    after: Tensor  # and where they come back from


class Ragged(NamedTuple):
    rows: Tensor  # those that are not padding
    starts: Tensor  # [batch + 1], into them


@dataclass(eq=False)
class Indices:
    """int32 views of one buffer, which is refilled while the steps keep their shape. Padding has slots of -1."""

    buffer: Tensor
    lengths: Tensor  # [batch], the new tokens included
    positions: Tensor  # this and the next three: [batch * new]
    requests: Tensor
    ring_slots: Tensor
    slots: list[Tensor]  # for each page table
    tables: list[Tensor]
    ragged: Ragged | None = None
    wide: Wide | None = None
    sample: Sample | None = None
    early_rows: Tensor | None = None  # those of the new tokens that a sample takes

    @classmethod
    @torch.inference_mode(False)
    def allocate(cls, batch: int, new: int, tables: list[Tensor], device: torch.device) -> "Indices":
        spans = sections(batch, new, len(tables))
        buffer = torch.empty(spans[-1].stop, dtype=torch.int32, device=device)
        lengths, positions, requests, ring_slots, *slots = (buffer[span] for span in spans)
        return cls(buffer, lengths, positions, requests, ring_slots, slots, tables)


def sections(batch: int, new: int, tables: int) -> list[slice]:
    """Where the views lie in the buffer."""
    return [slice(*span) for span in pairwise(accumulate([0, batch] + [batch * new] * (3 + tables)))]
