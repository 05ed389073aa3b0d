"""Fixtures that run a test of the caches or the compressor on the CPU's path, in the emulator and on a GPU."""

import pytest
import torch
from cuda_emulator import H100, RTX_3090, emulate

from tailbite.deepseek_v4.caches import api as caches
from tailbite.deepseek_v4.caches import cuda as cache_cuda
from tailbite.deepseek_v4.caches import ops as cache_ops
from tailbite.deepseek_v4.compressor import api as compressor

GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-sm_80")]


def select(name, monkeypatch):
    if name.startswith("emulated"):
        emulate(monkeypatch, RTX_3090 if name.endswith("sm_80") else H100)
        monkeypatch.setattr(cache_ops, "implementation", lambda _device: cache_cuda)
    elif name == "cuda-sm_80":
        monkeypatch.setattr(cache_cuda, "card", lambda _device: RTX_3090)
    return torch.device("cuda", 0) if name.startswith("cuda") else torch.device("cpu")


@pytest.fixture(params=["cpu", "emulated", "emulated-sm_80", *GPUS])
def every_backend(request, monkeypatch):
    """With both ways of converting to FP8."""
    return select(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "emulated", GPUS[0]])
def backend(request, monkeypatch):
    return select(request.param, monkeypatch)


@pytest.fixture(params=["emulated", GPUS[0]])
def unchecked(request, monkeypatch):
    """The kernels as a CUDA graph runs them: nothing has looked at the index tensors."""
    for module in cache_ops, caches, compressor:
        monkeypatch.setattr(module, "checks_indices", lambda _device: False)
    monkeypatch.setattr(cache_ops, "run_and_check", lambda run, *_, fits: run())
    return select(request.param, monkeypatch)


def ints(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def guarded(kind, blocks, block_size, device, padding=0, margin=4096):
    """A cache inside a larger buffer of 0xAB, and that buffer."""
    stride = block_size * (kind.VALUE_BYTES + kind.SCALE_BYTES) + padding
    buffer = torch.full((2 * margin + blocks * stride,), 0xAB, dtype=torch.uint8, device=device)
    return kind(buffer[margin:-margin].view(blocks, stride), block_size=block_size), buffer
