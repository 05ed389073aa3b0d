"""Launches of rowwise.cu. Tensors are fp16 or bf16 [rows, width], and MULTIPLE divides their widths and strides."""

import struct
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from tailbite.rowwise.reference import ACTIVATIONS, Activation, Norm
from tailbite.runtime.device import card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program

MULTIPLE = 8
_THREADS = 256


def is_aligned(tensor: Tensor) -> bool:
    """Whether kernels can read it 16 bytes at a time."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and tensor.shape[-1] % MULTIPLE == 0


def activation_constants(activation: str | Activation) -> dict[str, int]:
    """Those of activation.cuh."""
    name, gated, limit, late, sharpness, lift = Activation.of(activation)
    bits = struct.unpack("3i", struct.pack("3f", limit, sharpness, lift))
    numbers = dict(zip(("LIMIT", "SHARPNESS", "LIFT"), bits, strict=True))
    return {"FUNCTION": list(ACTIVATIONS).index(name), "GATED": gated, "LATE": late, **numbers}


@cache
def kernel(name: str, dtype: torch.dtype, activation: str | Activation, overlap: bool) -> Kernel:
    constants = {"BF16": dtype == torch.bfloat16, "THREADS": _THREADS, **activation_constants(activation)}
    return Kernel(Program.of("rowwise/rowwise.cu", **constants), name, _THREADS, _THREADS // 4, overlap)


def _launcher(name: str, x: Tensor, activation: str | Activation = "silu") -> Callable[..., None]:
    return partial(kernel(name, x.dtype, activation, card(x.device).overlaps).launch, x.device)


def rms_norm(x: Tensor, norm: Norm, residual: Tensor | None = None, gain: Tensor | None = None) -> Tensor:
    """(norm(x) + residual) * gain, for a contiguous residual and a gain of one number of x's type."""
    y, launch = x.new_empty(x.shape), _launcher("rms_norm", x)
    launch((len(x),), x, norm.weight, residual, gain, y, x.stride(0), x.shape[1], norm.epsilon, norm.offset)
    return y


def gate(first: Tensor, second: Tensor, activation: str | Activation) -> Tensor:
    """activation(first, second), written over `first`. An activation that has no gate leaves `second` unread."""
    rows, width = first.shape
    grid = rows, -(-width // (MULTIPLE * _THREADS))
    _launcher("gate", first, activation)(grid, first, second, first.stride(0), second.stride(0), width)
    return first


def gate_heads(heads: Tensor, gates: Tensor) -> Tensor:
    """heads * sigmoid(gates), written over `heads`. Here both are [rows, heads, size], and `heads` is contiguous."""
    rows, count, size = heads.shape
    grid = rows, -(-count * size // (MULTIPLE * _THREADS))
    _launcher("gate_heads", heads)(grid, heads, gates, *gates.stride()[:2], count * size, size)
    return heads
