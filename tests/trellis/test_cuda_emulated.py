"""The CUDA kernels without a GPU: they compile, and their logic is right in the emulator."""

from dataclasses import replace

import pytest
import torch
from cuda_emulator import H100, RTX_3090, emulate
from hypothesis import given, settings
from hypothesis import strategies as st
from trellis_cases import assert_matches_reference, operands, random_layer, random_trellis

from tailbite.runtime.nvrtc import compile_program
from tailbite.trellis.format.codebooks import decode_states
from tailbite.trellis.format.packing import allowed_rates, pack_states, unpack_states
from tailbite.trellis.linear import cuda as linear_cuda
from tailbite.trellis.linear.plan import FUSED_ROWS, Format, dense_kernel, fused_plan, group_rows
from tailbite.trellis.search import cuda as search_cuda

A100 = replace(H100, capability=(8, 0), processors=108, shared_bytes=163 << 10)


@pytest.mark.parametrize(
    ("card", "codebook", "bits", "rows", "dtype"),
    [
        (H100, "mul1", 4, 1, torch.float16),
        (H100, "mul1", 2.5, 3, torch.bfloat16),
        (RTX_3090, "mcg", 3, 2, torch.float16),
        (H100, "mul1", 6, 13, torch.bfloat16),
        (RTX_3090, "3inst", 1, 70, torch.float16),
        (H100, "mcg", 5, 40, torch.bfloat16),
        (RTX_3090, "mul1", 3.5, FUSED_ROWS + 1, torch.float16),
        (RTX_3090, "mcg", 8, FUSED_ROWS + 1, torch.bfloat16),
    ],
)
def test_linear(monkeypatch, card, codebook, bits, rows, dtype):
    emulate(monkeypatch, replace(card, processors=rows % 7 + 4))
    monkeypatch.setattr(linear_cuda, "_SCRATCH_BYTES", 1 << 18)
    layer = random_layer(890, 260, bits, codebook, bias=True)
    x = torch.randn(rows, 890).to(dtype)
    assert_matches_reference(linear_cuda.linear(x, *operands(layer)), x, layer)


@pytest.mark.parametrize(("codebook", "bits", "limit"), [("mul1", 1.5, 0.16), ("mul1", 4, 0.0055), ("3inst", 7, 2e-4)])
def test_search(monkeypatch, codebook, bits, limit):
    emulate(monkeypatch, RTX_3090)
    exact = decode_states(unpack_states(random_trellis(16, 16, bits)), codebook).float().flatten()
    tiles = torch.stack([exact, torch.randn(256).clamp(-2.5, 2.5)])
    states = search_cuda.search(tiles, bits, codebook, True)
    assert torch.equal(unpack_states(pack_states(states, bits)), states)
    error = (decode_states(states, codebook) - tiles).square().mean(1)
    assert error[0] == 0
    assert error[1] < limit


@pytest.mark.parametrize("card", [A100, H100], ids=["sm_80", "sm_90"])
def test_kernels_compile(card, tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("TAILBITE_CACHE", str(tmp_path))
    forms = Format(4, "mul1", False), Format(3, "mcg", True, "norm"), Format(2.5, "mul1", True, "silu", True)
    kernels = [search_cuda.kernels(bits, codebook)[0] for bits, codebook in [(1.5, "mul1"), (7, "3inst")]]
    kernels += [dense_kernel(form, card) for form in forms[:2]]
    for form, rows, n in zip(forms, (1, 4, 16), (4096, 65536, 4096), strict=True):
        kernels.append(fused_plan(rows, 1, 1024, (n,), form, card).product)
    kernels.append(fused_plan(group_rows(256, card), 1, 1024, (4096,), forms[0], card).product)
    for kernel in kernels:
        assert compile_program(kernel.program, card.capability).startswith(b"\x7fELF")


@settings(max_examples=300)
@given(
    st.integers(0, 9).flatmap(lambda power: st.integers(1, 2**power)),
    st.integers(1, 2048),
    st.lists(st.integers(1, 2048), min_size=1, max_size=3),
    st.sampled_from(allowed_rates("mul1")),
    st.sampled_from([H100, A100, RTX_3090]),
)
def test_every_plan_fits_its_card_and_covers_its_matrices(rows, k_units, panels, bits, card):
    rows = group_rows(rows, card)
    plan = fused_plan(rows, 1, 128 * k_units, tuple(128 * n for n in panels), Format(bits, "mul1", False), card)
    assert plan.product.shared_bytes <= card.shared_bytes
    start = 0
    for n, (end, units) in zip(panels, plan.shares, strict=True):
        assert (end - start) * units >= n * k_units
        assert plan.prepare or plan.tiling.rounds * plan.tiling.warps >= min(k_units, units)
        start = end
    assert start % card.processors == 0
