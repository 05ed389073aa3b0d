import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from trellis_cases import FORMATS, assert_matches_reference, operands, random_layer, random_trellis

from tailbite.runtime import cpu
from tailbite.trellis.format import reference
from tailbite.trellis.format.codebooks import codebook_values, decode_states
from tailbite.trellis.format.packing import pack_states, unpack_states
from tailbite.trellis.format.rotation import rotate
from tailbite.trellis.linear import cpu as linear_cpu
from tailbite.trellis.search import search_tiles

# Each format is a compilation. Reading the bits depends only on the rate, and the arithmetic only on the codebook.
SOME_FORMATS = [form for form in FORMATS if form[0] == "mul1"] + [("3inst", 3), ("mcg", 4)]


@pytest.mark.parametrize(("codebook", "bits"), SOME_FORMATS)
def test_decoding_is_exact(codebook, bits, monkeypatch):
    monkeypatch.setattr(linear_cpu, "_SLAB_WEIGHTS", 1024 * 256)
    trellis = random_trellis(1024, 1152, bits)  # Five slabs, the last one short; nearly every state occurs.
    decoded = torch.cat([slab.half() for _, slab in linear_cpu._slabs(trellis.contiguous(), codebook)], 1)
    assert torch.equal(decoded, reference.decode_inner(trellis, codebook))


@pytest.mark.parametrize(("codebook", "bits"), SOME_FORMATS)
def test_the_packed_product_matches_the_reference(codebook, bits):
    layer, x = random_layer(300, 200, bits, codebook, bias=True), torch.randn(2, 300)
    assert_matches_reference(layer(x), x, layer)


@given(
    st.integers(1, 12),
    st.integers(1, 400),
    st.integers(64, 400),
    st.sampled_from(["mul1", "mcg"]),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_any_shape_and_stride(rows, in_features, out_features, codebook, dtype):
    layer = random_layer(in_features, out_features, 4, codebook)
    x = torch.randn(2 * in_features, rows + 1).to(dtype)[::2, 1:].T
    assert_matches_reference(layer(x), x, layer)
    assert torch.equal(layer(x), layer(x.contiguous()))


@pytest.mark.parametrize("state", [0, 0xFFFF])
def test_the_largest_integer_sums_do_not_overflow(state):
    """State 0 has the least byte sum there is, and a single spike rotates into 128 inputs at full scale."""
    layer = random_layer(256, 128, 4, "mul1")
    layer.trellis.fill_(-bool(state))
    layer.suh.fill_(1)
    x = torch.zeros(2, 256)
    x[0, 0], x[1, 128] = 1, -1
    expected = rotate(rotate(x).sum(1, keepdim=True) * codebook_values("mul1")[state].float().expand(128)) * layer.svh
    torch.testing.assert_close(layer(x), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("codebook", ["mul1", "mcg"])
def test_the_largest_weights_do_not_overflow_either(codebook):
    """At 8 bits a ring of one byte has 256 equal states, and some of those have values near the codebook's ends."""
    layer, x = random_layer(128, 16 * 256, 8, codebook), torch.eye(128)[:1]
    layer.suh.fill_(1)
    layer.trellis[:] = (torch.arange(256) * 0x0101).short()[:, None]
    expected = reference.linear_reference(x, *operands(layer))
    assert (layer(x) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("codebook", ["mul1", "mcg"])
def test_a_row_has_the_same_bits_beside_any_others(codebook):
    layer, x = random_layer(300, 200, 4, codebook, bias=True), torch.randn(15, 300)
    x[1], x[2], x[3, 7], x[4, 200], x[5] = x[1] * 1e30, x[2] * 1e-28, torch.nan, -torch.inf, 0
    y = layer(x)
    assert y.isfinite().any(1).tolist() == y.isfinite().all(1).tolist() == [row not in (3, 4) for row in range(15)]
    torch.testing.assert_close(y, torch.cat([layer(row[None]) for row in x]), rtol=0, atol=0, equal_nan=True)
    layer.bias.zero_()
    assert_matches_reference(layer(x[:3]), x[:3], layer)


@pytest.mark.parametrize("codebook", ["mul1", "mcg"])
def test_outliers_leave_the_other_inputs_their_share(codebook):
    """A block with an input of a thousand times the usual size, and one with no such input."""
    layer, x = random_layer(256, 256, 4, codebook), torch.randn(4, 256)
    layer.suh.copy_(layer.suh.sign())
    outliers = torch.zeros_like(x).index_fill_(1, torch.tensor([9]), 1000)
    expected = layer(x)
    assert (layer(x + outliers) - layer(outliers) - expected).norm() < 0.02 * expected.norm()  # 4 bits lose 0.07


@pytest.mark.parametrize("most_rows", [1000, 16])
@pytest.mark.parametrize(("codebook", "bits"), [("mul1", 4), ("3inst", 3)])
def test_several_groups_of_rows_and_slabs(codebook, bits, most_rows, monkeypatch):
    monkeypatch.setattr(linear_cpu, "MOST_ROWS", most_rows)
    layer, x = random_layer(200, 130, bits, codebook, bias=True), torch.randn(515, 200)
    assert_matches_reference(layer(x), x, layer)


def test_subnormal_and_zero_scales():
    layer, x = random_layer(128, 128, 4, "mul1"), torch.randn(1, 128)
    layer.suh.mul_(1e-5)
    layer.svh[:64] = 0
    assert_matches_reference(layer(x), x, layer)
    assert not layer(x)[:, :64].any()
    assert not layer(0 * x).any()


def test_autocast_does_not_reach_the_slab_product(monkeypatch):
    monkeypatch.setattr(linear_cpu, "MOST_ROWS", 16)
    layer, x = random_layer(128, 128, 4, "mul1"), torch.randn(20, 128)
    expected = layer(x)
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_threads_do_not_change_the_bits(rows, openmp, monkeypatch):
    layer, x = random_layer(640, 1536, 4, "mul1"), torch.randn(rows, 640)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = layer(x)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    if not openmp:
        monkeypatch.setattr(cpu, "_openmp_parallel", lambda: None)
        monkeypatch.setattr(cpu, "_WORTH_NEW_THREADS", 0)
    assert torch.equal(layer(x), alone)


PLAIN_PROCESSOR = """
import sys, torch
from safetensors.torch import load_file, save_file
from tailbite.trellis.linear import cpu as linear_cpu
from tailbite.trellis.search import cpu as search_cpu
case = load_file(sys.argv[1])
operands = case["x"], case["trellis"], case["suh"], case["svh"], None
results = {codebook: linear_cpu.linear(*operands, codebook, 128) for codebook in ("mul1", "mcg")}
save_file({**results, "states": search_cpu.search(case["tiles"], 4.0, "mul1", True)}, sys.argv[2])
"""


def test_code_for_a_processor_without_avx2_agrees(tmp_path):
    """This takes the plain twins of the AVX2 instructions, which are what Arm runs."""
    layer, x, tiles = random_layer(256, 128, 4, "mul1"), torch.randn(11, 256), torch.randn(16, 256)
    save_file({"x": x, "tiles": tiles, **layer.state_dict()}, tmp_path / "case")
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    command = [sys.executable, "-c", PLAIN_PROCESSOR, tmp_path / "case", tmp_path / "result"]
    subprocess.run(command, env=environment, check=True)
    result = load_file(tmp_path / "result")
    for layer.codebook in "mul1", "mcg":
        assert_matches_reference(result[layer.codebook], x, layer)
    assert torch.equal(unpack_states(pack_states(result["states"], 4)).short(), result["states"])
    plain, native = decode_states(result["states"], "mul1"), search_tiles(tiles, 4, "mul1", prune=True)[0]
    assert (plain - tiles).square().mean() < 1.03 * (native - tiles).square().mean()
