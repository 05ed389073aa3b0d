"""What a step needs before its first block. torch would take four launches, and look a few rows up one by one."""

from functools import cache

import torch
from torch import Tensor, nn

from tailbite.rowwise.kernels import is_aligned
from tailbite.runtime.device import card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program

_THREADS = 256


@cache
def kernel(name: str, overlap: bool) -> Kernel:
    return Kernel(Program.of("rowwise/inputs.cu", THREADS=_THREADS), name, _THREADS, 0, overlap)


def embed(embedding: nn.Module, ids: Tensor) -> Tensor:
    """`ids` is int32 [rows]. Its launch never overlaps, so all earlier work has ended before a step's layers start."""
    if type(embedding) is nn.Embedding and embedding.max_norm is None and ids.is_cuda and is_aligned(embedding.weight):
        return embed_on_gpu(embedding.weight, ids)
    return embedding(ids)


def embed_on_gpu(table: Tensor, ids: Tensor) -> Tensor:
    rows, width = table.new_empty(len(ids), table.shape[1]), table.shape[1] * table.itemsize // 16
    kernel("embed", False).launch(table.device, (len(ids),), table, ids, rows, len(table), width, ids.stride(0))
    return rows


def turn(positions: Tensor, rates: Tensor, gain: float) -> tuple[Tensor, Tensor]:
    """`gain` times the cos and the sin of positions [rows, 1 or n] times fp32 rates [n] or [rows, n]."""
    if positions.is_cuda and positions.dtype == torch.int32 and positions.shape[1] == rates.ndim == 1:
        return turn_on_gpu(positions.contiguous(), rates, gain)
    angles = positions * rates
    cos, sin = angles.cos(), angles.sin_()
    return (cos, sin) if gain == 1 else (cos.mul_(gain), sin.mul_(gain))


def turn_on_gpu(positions: Tensor, rates: Tensor, gain: float) -> tuple[Tensor, Tensor]:
    cos, sin = (rates.new_empty(len(positions), len(rates)) for _ in range(2))
    kernel("turn", card(rates.device).overlaps).launch(
        rates.device, (len(positions),), positions, rates, cos, sin, len(rates), float(gain)
    )
    return cos, sin
