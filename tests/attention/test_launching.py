"""What a call compiles, waits for and allocates."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from attention.batches import check, ints, paged_batch
from cuda_emulator import H100
from torch.utils._python_dispatch import TorchDispatchMode

from tailbite.attention import Rope, attend, precompile
from tailbite.attention.checks import describe
from tailbite.attention.reference import attend_reference
from tailbite.cache import Rotary


@pytest.mark.parametrize("capability", ["8.0", "9.0", "10.0", "12.0"])
def test_kernels_compile_and_fit_the_card(capability):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    subprocess.run([sys.executable, script, capability], env=environment, check=True)


def test_a_step_compiles_as_one_graph(device):
    q, kv, _ = paged_batch(device, [1, 1], [70, 9], bits=(4, 4), exact=(4, 32), centred=True, page_size=64)
    k, slots = torch.randn(2, 2, 128).to(q), kv.table[:, 0] * 64 + 5
    options = {"sinks": torch.randn(8, device=device), "window": 50, "rope": Rope()} if device.type == "cpu" else {}

    def step(q, k):
        q, copy = q.clone(), (kv.exact.pages, ints([1, 38], device))
        rotary = Rotary(q, k[:, 0], k[:, 1], key_norm=k[0, 0])
        kv.pages.write(k, -k, slots, centring=kv.centring, requests=ints([0, 1], device), copy=copy, rotary=rotary)
        return attend(q, kv, return_lse=True, **options)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")(q, k)
    for actual, expected in zip(compiled, step(q, k), strict=True):
        assert torch.equal(actual, expected)


def test_memory_on_a_cpu_does_not_grow_with_queries_times_keys():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    x = torch.randn(4096, 1, 8)
    with Largest() as largest:
        out = attend(x, (x, x))
    assert largest.elements <= 4096 * 4096 // 64
    torch.testing.assert_close(out[-300:], attend_reference(x[-300:], (x, x))[0].float())


def test_the_rows_of_exact_tokens_pick_no_binary():
    pytest.importorskip("triton")
    from tailbite.attention.portable import launch as gpu
    from tailbite.runtime.triton_launch import _bind

    binaries = set()
    for queries in (33, 46, 93):
        q, kv, _ = paged_batch("cpu", [queries], [99], bits=(4, 4), exact=(4, 32))
        launches = gpu.plan(describe(q, kv), q, None, H100)
        binaries.add(tuple((launch.settings, _bind(launch.arguments)[0]) for launch in launches))
    assert len(binaries) == 1


@pytest.mark.gpu
def test_a_captured_call_follows_new_lengths():
    q, kv, _ = paged_batch("cuda", [1, 1, 1], [5000, 5000, 5000], bits=(4, 4))
    precompile(q, kv)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(q, kv)
    for lengths in ([5000, 1, 0], [17, 3000, 4999], [1, 1, 1]):
        kv.lengths.copy_(ints(lengths, "cuda"))
        graph.replay()
        assert torch.equal(out, attend(q, kv))
        torch.testing.assert_close(out.double(), attend_reference(q, kv)[0], atol=3e-3, rtol=2e-3)


@pytest.mark.gpu
def test_after_precompiling_no_length_compiles(monkeypatch):
    import triton

    q, kv, _ = paged_batch("cuda", [1], [1], bits=(4, 4))
    precompile(q, kv, return_lse=True)
    monkeypatch.setattr(triton, "compile", None)
    monkeypatch.setattr("tailbite.runtime.launch.compile_program", None)
    for queries, lengths in [
        ([1] * 16, [16] * 16),
        ([1] * 200, [9] * 200),
        ([1], [9000]),
        ([3, 3], [5, 700]),
        ([100], [3000]),
        ([700], [900]),
    ]:
        q, kv, _ = paged_batch("cuda", queries, lengths, bits=(4, 4))
        check(q, kv)
