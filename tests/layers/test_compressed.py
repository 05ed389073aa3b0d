"""DeepSeek-V4's mixer on the GPU's kernels, in steps with idle rows as a graph has them, against the CPU's path."""

import pytest
import torch
from deepseek_v4 import attention_backends
from families.test_deepseek_v4 import tiny
from torch.utils._python_dispatch import TorchDispatchMode

from tailbite.deepseek_v4.caches import cuda as cache_cuda
from tailbite.deepseek_v4.caches import ops as cache_ops
from tailbite.deepseek_v4.compressor import api as compressor
from tailbite.families.choice import fused
from tailbite.memory.sequence import Chunk
from tailbite.memory.sequences import Memory
from tailbite.memory.step import Shape

STEPS = [((30, 3), Shape(36, 3, 8, 3, 36, 8, 3)), ((1, 6), Shape(9, 3, 8, 3, 9, 8, 3)), ((1, 1), Shape(3, 3, 8))]


class NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) or (
            func is torch.ops.aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])
        ), func
        return func(*args, **(kwargs or {}))


@torch.inference_mode()
def outputs(decoder, *, idle):
    memory, found = Memory(decoder.needs(trials=0), bits="fp8"), []
    sequences, generator = memory.open(2), torch.Generator().manual_seed(0)
    for counts, shape in STEPS:
        memory.allow_undo(2 if found else 0)
        chunks = [Chunk(s, s.length, bytes(count)) for s, count in zip(sequences, counts, strict=True)]
        memory.extend(sequences, [s.length + count for s, count in zip(sequences, counts, strict=True)])
        step = memory.describe(chunks, shape if idle else Shape.fitting(chunks)).on(decoder.device)
        x = torch.randn(shape.rows, 128, generator=generator)[: step.shape.rows].bfloat16()
        with NoWaiting() if idle else torch.no_grad():
            y = decoder.blocks[0].mixer(x, step, memory.pools.layers[0])
        assert not y[sum(counts) :].any()
        found.append(y[: sum(counts)].float())
        memory.commit(sequences, counts)
    return torch.cat(found)


@pytest.mark.parametrize("kernels", ["emulated-portable", "emulated-hopper"])
def test_the_kernels_skip_idle_rows_and_nothing_waits_for_them(monkeypatch, kernels):
    decoder = fused(tiny(num_hidden_layers=1, compress_ratios=[4], index_topk=4, index_n_heads=64).bfloat16())
    expected = outputs(decoder, idle=False)
    attention_backends.use(kernels, monkeypatch)
    monkeypatch.setattr(cache_ops, "implementation", lambda _device: cache_cuda)
    monkeypatch.setattr(compressor, "checks_indices", lambda _device: False)
    monkeypatch.setattr("tailbite.deepseek_v4.caches.api.checks_indices", lambda _device: False)
    errors = (outputs(decoder, idle=True) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 0.02
