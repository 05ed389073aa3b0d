"""Picks the kernels by the device. Streams are contiguous [rows, 4, hidden]; 8 divides `hidden`."""

from types import ModuleType

import torch
from torch import Tensor

from tailbite.rowwise.streams import cuda
from tailbite.rowwise.streams.reference import MIX, Gates, Update


def _kernels(streams: Tensor) -> ModuleType:
    if streams.is_cuda:
        return cuda
    from tailbite.rowwise.streams import cpu  # brings in numba

    return cpu


def merge(streams: Tensor, update: Update) -> Tensor:
    """Written over the streams."""
    _kernels(streams).merge(streams, update)
    return streams


def read(streams: Tensor, gates: Gates, update: Update | None = None) -> tuple[Tensor, Tensor]:
    """After merging `update`: the input [rows, hidden] of a block's next half, and the mix for its result."""
    x, mix = (
        streams.new_empty(len(streams), streams.shape[2]),
        streams.new_empty(len(streams), MIX, dtype=torch.float32),
    )
    _kernels(streams).read(streams, update, gates, x, mix)
    return x, mix
