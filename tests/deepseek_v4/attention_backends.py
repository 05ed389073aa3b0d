"""Runs a test of the indexer or of sparse attention on the CPU's path, on emulated kernels and on a GPU."""

from dataclasses import replace

import pytest
import torch
from attention.backends import interpret
from cuda_emulator import H100, RTX_3090, emulate

from tailbite.deepseek_v4.indexer import cpu as indexer_cpu
from tailbite.deepseek_v4.indexer import gpu as indexer_gpu
from tailbite.deepseek_v4.sparse import cpu as sparse_cpu
from tailbite.deepseek_v4.sparse import gpu as sparse_gpu
from tailbite.runtime.device import card

KERNELS = ["emulated-portable", "emulated-hopper"]
KERNELS += [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda-portable", "cuda-hopper")]

# The oracles, as they are before a fixture puts kernels in their place.
attend_in_torch, quantize_in_torch = sparse_cpu.attend, indexer_cpu.quantize


def use(name, monkeypatch):
    """The device for the test's tensors."""
    if name.startswith("emulated"):
        # With few processors, small cases have both splits and several jobs a block.
        emulate(monkeypatch, replace(H100 if name.endswith("hopper") else RTX_3090, processors=3))
        interpret(monkeypatch)
        monkeypatch.setattr(sparse_cpu, "attend", sparse_gpu.attend)
        monkeypatch.setattr(indexer_cpu, "choose", indexer_gpu.choose)
        monkeypatch.setattr(indexer_cpu, "quantize", indexer_gpu.quantize)
    if not name.startswith("cuda"):
        return torch.device("cpu")
    device = torch.device("cuda", 0)
    facts = card(device)
    if facts.capability != (9, 0) and name.endswith("hopper"):
        pytest.skip("needs sm_90")
    if facts.capability == (9, 0) and name.endswith("portable"):
        for module in indexer_gpu, sparse_gpu:
            monkeypatch.setattr(module, "card", lambda _device: replace(facts, capability=(8, 9)))
    return device


@pytest.fixture(params=["cpu", *KERNELS])
def backend(request, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture(params=KERNELS)
def kernels(request, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture(params=KERNELS[2:])
def gpu(request, monkeypatch):
    return use(request.param, monkeypatch)


def filled(kind, blocks, block_size, device, padding=0, gain=1.0):
    """A cache of Gaussian entries of several sizes, with `padding` bytes of 0xFF after each block."""
    stride = block_size * (kind.VALUE_BYTES + kind.SCALE_BYTES) + padding
    cache = kind(torch.full((blocks, stride), 255, dtype=torch.uint8, device=device), block_size=block_size)
    sizes = gain * 2 ** torch.empty(cache.slots, kind.SIZE // 64, 1, device=device).uniform_(-2, 1)
    rows = torch.randn(cache.slots, kind.SIZE // 64, 64, device=device) * sizes
    cache.insert(rows.flatten(1).bfloat16(), torch.arange(cache.slots, device=device))
    return cache


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def random_ints(low, high, shape, device):
    return torch.randint(low, high, shape, dtype=torch.int32, device=device)
