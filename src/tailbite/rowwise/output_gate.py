"""Attention's result times the sigmoid of a gate, on either device."""

import torch
from torch import Tensor

from tailbite.rowwise import kernels


def gate_heads(heads: Tensor, gates: Tensor) -> Tensor:
    """Written over `heads`, which is contiguous. Both are [rows, heads, size], with a dense last axis."""
    sizes = gates.shape[2], *gates.stride()[:2], gates.storage_offset()
    if heads.dtype == gates.dtype:
        if heads.is_cuda and heads.itemsize == 2 and not any(size % kernels.MULTIPLE for size in sizes):
            return kernels.gate_heads(heads, gates)
        if heads.is_cpu and heads.dtype == torch.float32:
            from tailbite.rowwise import cpu  # numba is slow to import

            return cpu.gate_heads(heads, gates)
    return heads.mul_(gates.sigmoid())
