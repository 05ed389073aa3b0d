"""The one-launch product for 5 to 16 rows, whose blocks share slices of k and send each other their sums."""

from dataclasses import replace

import pytest
import torch
from cuda_emulator import H100, RTX_3090, emulate
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from trellis_cases import TOLERANCE, assert_matches_reference, operands, random_layer

from tailbite.rowwise.reference import Norm
from tailbite.runtime.nvrtc import compile_program
from tailbite.trellis.format.packing import allowed_rates
from tailbite.trellis.format.reference import linear_reference
from tailbite.trellis.linear import cuda
from tailbite.trellis.linear.plan import Format
from tailbite.trellis.linear.sliced import SLICED_ROWS, sliced_plan


def matrices(layer):
    return [cuda.Matrix(layer.trellis, layer.suh, layer.svh, layer.bias, layer.out_features)]


def constants(plan):
    return dict(plan.product.program.constants)


@pytest.mark.parametrize(
    ("rows", "k", "n", "processors", "codebook", "bits", "slices"),
    [
        (16, 1144, 600, 2, "mul1", 4, 2),  # the slices overlap, and the teams take three rounds
        (5, 2176, 100, 17, "mcg", 3, 17),  # more letters than are looked at together
    ],
)
def test_blocks_add_up_their_slices_and_leave_no_stamp(monkeypatch, rows, k, n, processors, codebook, bits, slices):
    card = replace(RTX_3090, processors=processors)
    emulate(monkeypatch, card)
    layer, weight = random_layer(k, n, bits, codebook, bias=True), torch.randn(k).bfloat16()
    plan = sliced_plan(-(-rows // 8) * 8, len(layer.suh), (len(layer.svh),), Format(bits, codebook, True, "norm"), card)
    assert constants(plan)["SLICES"] == slices
    scratch = []
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda x, *a, **k: scratch.append(x.new_zeros(*a, **k)) or scratch[-1]
    )
    x = torch.randn(rows, k).bfloat16()
    x[0, 7], x[1], x[2] = torch.nan, x[1] * 1e-9, x[2] * 1e9
    y = cuda.fused(x, matrices(layer), codebook, norm=Norm(weight, 1e-30, 0.0), plan=plan)
    assert y[0].isnan().all()
    normed = functional.rms_norm(x[1:].double(), [k], weight.double(), 1e-30)
    expected = linear_reference(normed, *operands(layer))
    assert ((y[1:] - expected).norm(dim=1) < TOLERANCE[x.dtype] * expected.norm(dim=1)).all()
    assert [each.any() for each in scratch if each.dtype == torch.float32] == [False]


def test_a_lone_stamp_in_old_memory_is_no_letter(monkeypatch):
    def with_decoys(x, *given, **named):
        memory = x.new_ones(*given, **named)
        if memory.dtype == torch.float32:
            memory.view(torch.uint32)[3::8] = 0xFF9D71B5
        return memory

    emulate(monkeypatch, card := replace(RTX_3090, processors=2))
    layer, weight, x = random_layer(1144, 600, 4, "mul1", bias=True), torch.randn(1144), torch.randn(16, 1144)
    plan = sliced_plan(16, len(layer.suh), (len(layer.svh),), Format(4, "mul1", True, "norm"), card)
    given, named = (x.bfloat16(), matrices(layer), "mul1"), {"norm": Norm(weight.bfloat16(), 1e-5, 0.0), "plan": plan}
    clean = cuda.fused(*given, **named)
    monkeypatch.setattr(torch.Tensor, "new_empty", with_decoys)
    assert torch.equal(cuda.fused(*given, **named), clean)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [5, 16])
def test_letters_in_flight_are_never_read_in_part(rows):
    layers = [random_layer(4096, n, 4, "mul1").cuda() for n in (4096, 1024, 1024)]
    parts, norm = [matrices(layer)[0] for layer in layers], Norm(torch.randn(4096, device="cuda").half(), 1e-5, 0.0)
    x = torch.randn(rows, 4096, device="cuda").half()
    first, *others = (cuda.fused(x, parts, "mul1", norm=norm) for _ in range(200))
    assert all(torch.equal(y, first) for y in others)
    normed = functional.rms_norm(x.double(), [4096], norm[0].double(), 1e-5)
    expected = torch.cat([linear_reference(normed, *operands(layer)) for layer in layers], 1)
    assert ((first - expected).norm(dim=1) < TOLERANCE[x.dtype] * expected.norm(dim=1)).all()


def test_inputs_that_are_aligned_to_eight_bytes_alone(monkeypatch):
    emulate(monkeypatch, replace(H100, processors=3))
    layer, x = random_layer(256, 128, 4, "mul1"), torch.randn(6, 260).half()[:, 4:]
    assert_matches_reference(cuda.fused(x, matrices(layer), "mul1"), x, layer)
    assert torch.equal(cuda.linear(x, *operands(layer)), cuda.linear(x.contiguous(), *operands(layer)))


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (12, 0)])
def test_it_compiles(capability, tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("TAILBITE_CACHE", str(tmp_path))
    plan = sliced_plan(16, 4096, (4096,), Format(4, "mul1", False, "norm"), replace(H100, capability=capability))
    assert compile_program(plan.product.program, capability).startswith(b"\x7fELF")


@settings(max_examples=200)
@given(
    st.sampled_from(SLICED_ROWS),
    st.integers(1, 300),
    st.lists(st.integers(0, 11).flatmap(lambda power: st.integers(1, 2**power)), min_size=1, max_size=3),
    st.sampled_from(allowed_rates("mul1")),
    st.sampled_from([H100, RTX_3090]),
)
def test_every_plan_covers_its_matrices_with_blocks_that_run_together(rows, depth, panels, bits, card):
    plan = sliced_plan(rows, 128 * depth, tuple(128 * n for n in panels), Format(bits, "mul1", False), card)
    if plan is None:
        assert depth > 32 or max(panels) > 8 or (bits > 6 and card is RTX_3090)
        return
    units, slices, start = constants(plan)["UNITS"], constants(plan)["SLICES"], 0
    assert units <= depth and (slices - 1) * units < depth <= slices * units
    for n, (end, each) in zip(panels, plan.shares, strict=True):
        assert end - start == slices * -(-n // each)
        start = end
    assert start <= card.processors
    assert plan.product.shared_bytes <= card.shared_bytes
