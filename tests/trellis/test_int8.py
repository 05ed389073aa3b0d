"""Products of many rows in int8: against their own arithmetic in plain torch, and against exact products."""

from contextvars import copy_context
from dataclasses import replace

import pytest
import torch
from cuda_emulator import H100, RTX_3090, emulate
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from trellis_cases import TOLERANCE, operands, random_layer

from tailbite.errors import InputError
from tailbite.layers.linear import Linear, in_batch, joined
from tailbite.layers.norm import Norm as NormLayer
from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime.device import card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import compile_program
from tailbite.trellis.format.packing import allowed_rates
from tailbite.trellis.format.reference import decode_inner, linear_reference
from tailbite.trellis.linear.cuda import Matrix
from tailbite.trellis.linear.int8 import cuda as int8
from tailbite.trellis.linear.int8 import plan
from tailbite.trellis.linear.int8.reference import rounded_product, wide_steps
from tailbite.trellis.linear.plan import Format

RATES = [bits for bits in allowed_rates("mul1") if bits <= int8.MOST_BITS]


@pytest.fixture(params=[H100, RTX_3090], ids=["hopper", "portable"])
def where(request, device, monkeypatch):
    """With three processors, even small products have both whole patches and cut ones."""
    if device.type == "cpu":
        emulate(monkeypatch, request.param)
    elif request.param.is_hopper and not card(device).is_hopper:
        pytest.skip("it needs sm_90")
    monkeypatch.setattr(int8, "card", lambda _: replace(request.param, processors=3))
    monkeypatch.setattr(plan, "_CUTTING_STEPS", 0)
    monkeypatch.setattr(plan, "_LEAST_RUN", 1)
    return device


def matrices(layers):
    return [Matrix(layer.trellis, layer.suh, layer.svh, layer.bias, layer.out_features) for layer in layers]


def rounded(x, layers):
    def one(layer):
        y = rounded_product(x.double(), decode_inner(layer.trellis, "mul1"), layer.suh, layer.svh)
        return (y if layer.bias is None else y + layer.bias)[:, : layer.out_features]

    return torch.cat([one(layer) for layer in layers], 1)


def exact(x, layers):
    return torch.cat([linear_reference(x, *operands(layer)) for layer in layers], 1)


def errors(y, expected):
    return (y - expected).norm(dim=1) / expected.norm(dim=1)


def assert_near(y, expected):
    """An input that lies between two bytes may go to either, which the worst row shows and the median does not."""
    assert y.shape == expected.shape
    assert errors(y, expected).median() < TOLERANCE[y.dtype]
    assert errors(y, expected).max() < 3 * TOLERANCE[y.dtype]


def plant(x, layer, inputs, size):
    x[:, inputs] = (size * layer.suh.float().std() / layer.suh[inputs]).clamp(-6e4, 6e4).to(x.dtype)


def test_two_matrices_behind_a_norm_with_an_outlier_a_bias_and_padding(where):
    layers = [random_layer(376, n, 4, "mul1", bias=n == 200).to(where) for n in (200, 136)]
    x, weight = torch.randn(150, 384, device=where).half()[:, 8:], (torch.rand(376, device=where) - 0.5).half()
    plant(x, layers[0], [130], 100)
    normed = functional.rms_norm(x.double(), [376], weight.double() + 1, 1e-5)
    assert wide_steps(normed * layers[0].suh[:376]).tolist() == [False, True, False]
    assert_near(int8.product(x, matrices(layers), norm=Norm(weight, 1e-5, 1.0)), rounded(normed, layers))


def test_a_gate_a_residual_and_rows_of_any_magnitude_in_turns(where, monkeypatch):
    monkeypatch.setattr(int8, "_MOST_ROWS", 256)
    layer = random_layer(256, 128, 2.5, "mul1").to(where)
    x, residual = torch.randn(460, 513, device=where).bfloat16()[:, 1:], torch.randn(460, 128, device=where).bfloat16()
    for row, size in (0, 1e-25), (8, 1e30), (17, 0):  # the first of the sampled rows is 8
        x[row, 256:] *= size
        residual[row] *= size
    x[24, 3], x[40, 300], x[459, 0] = torch.nan, torch.inf, torch.nan
    y = int8.product(x, matrices([layer]), gate=Activation("silu"), residual=residual)
    gated = functional.silu(x[:, :256].double()) * x[:, 256:]
    expected = torch.cat([rounded(turn, [layer]) for turn in gated.split(256)]) + residual
    finite = gated.isfinite().all(1)
    assert not y[~finite].isfinite().any() and not y[17].any()
    finite[17] = False
    assert_near(y[finite], expected[finite])


def test_an_interrupted_call_leaves_no_votes_in_its_scratch(where, monkeypatch):
    launch, left = Kernel.launch, []

    def interrupted(kernel, device, grid, job):
        if kernel.name == "prepare":
            return launch(kernel, device, grid, job)
        left.append(votes := job[7])
        assert votes.any()
        raise KeyboardInterrupt

    monkeypatch.setattr(Kernel, "launch", interrupted)
    layer = random_layer(896, 512, 4, "mul1").to(where)
    with pytest.raises(KeyboardInterrupt):
        int8.product(torch.randn(49, 896, device=where).half(), matrices([layer]))
    assert not left[0].any()


@pytest.mark.parametrize("rows", [49, pytest.param(100, marks=pytest.mark.gpu)])
def test_a_batch_with_outliers_in_the_first_and_in_later_steps(rows, where):
    layer, x = random_layer(896, 512, 4, "mul1").to(where), torch.randn(rows, 896, device=where).half()
    for inputs in [], [1, 700, 895]:  # the second call may get the first one's scratch, and must find no votes in it
        plant(x, layer, inputs, 100)
        assert wide_steps(x.double() * layer.suh).nonzero().flatten().tolist() == [at // 128 for at in inputs]
        assert_near(int8.product(x, matrices([layer])), rounded(x.double(), [layer]))


def test_the_tail_of_a_wide_distribution_is_no_outlier():
    scaled = torch.ones(64, 4096)
    scaled[:, 3::8], scaled[:, 0], scaled[:, 4000] = 30, 60, 600  # the mean is 5, and the RMS of the rest 11
    assert wide_steps(scaled).nonzero().flatten().tolist() == [31]


def test_the_rows_that_pad_a_captured_step_have_no_vote(where):
    layer, x = random_layer(256, 128, 4, "mul1").to(where), torch.randn(256, 256, device=where).half()
    plant(x[:100], layer, [130], 100)
    x[129:] = 0
    assert wide_steps(x.double() * layer.suh).tolist() == [False, True]
    assert_near(int8.product(x, matrices([layer]))[:129], rounded(x.double(), [layer])[:129])


@pytest.mark.parametrize("size", [0, 30, 1000])
def test_rounding_costs_a_hundredth_of_what_is_no_outlier(size):
    layer, x = random_layer(1024, 256, 4, "mul1"), torch.randn(64, 1024)
    usual = exact(x, [layer]).norm()
    plant(x, layer, [5, 700], size)
    assert (rounded(x, [layer]) - exact(x, [layer])).norm() < 0.012 * usual


@given(st.integers(1, 5000), st.integers(1, 256), st.integers(1, 200))
def test_the_blocks_have_all_steps_between_them(patches, steps, processors):
    blocks, whole, run = plan.divide(patches, steps, processors)
    assert 0 < blocks <= processors and whole <= patches <= whole + blocks * run // steps
    assert not run or whole % blocks == 0


def test_only_coarse_weights_are_served():
    def serves(*arguments):
        return int8.serves([random_layer(*arguments)])

    assert serves(1024, 1024, 4, "mul1") and serves(1000, 1200, 1.5, "mul1")
    assert not any([serves(1024, 1024, 5, "mul1"), serves(1024, 1024, 4, "mcg"), serves(1024, 1028, 4, "mul1")])
    assert not serves(plan.MOST_INPUTS + 8, 128, 4, "mul1")


@pytest.mark.parametrize(
    ("setting", "on_hopper", "elsewhere"), [("", [256, 4096], [256]), ("0", [], []), ("1", [256, 4096], [256, 4096])]
)
def test_the_switch_and_the_card_choose_the_rows(monkeypatch, setting, on_hopper, elsewhere):
    monkeypatch.setenv("TAILBITE_INT8", setting)
    for target, expected in (H100, on_hopper), (RTX_3090, elsewhere):
        assert [rows for rows in (1, 128, 256, 4096) if rows in int8.served_rows(target)] == expected


def test_only_large_layers_on_hopper_take_smaller_batches(monkeypatch):
    large, small = ([random_layer(4096, n, 1, "mul1")] for n in (4096, 1024))
    assert 128 in int8.served_batches(H100, [large]) and 16 not in int8.served_batches(H100, [large])
    assert not int8.served_batches(H100, [large, small]) and not int8.served_batches(RTX_3090, [large])
    monkeypatch.setenv("TAILBITE_INT8", "0")
    assert not int8.served_batches(H100, [large])


def test_any_other_setting_is_refused(monkeypatch):
    monkeypatch.setenv("TAILBITE_INT8", "off")
    with pytest.raises(InputError, match="TAILBITE_INT8 is 'off': use 0"):
        int8.served_rows(H100)


def test_the_hopper_kernels_compile_and_fit():
    pytest.importorskip("cuda.bindings")
    form = Format(3.5, "mul1", True, "norm")
    for kernel in plan.kernels(256, plan.MOST_INPUTS // 128, 3, form, plan.Ending(True, True), H100):
        assert kernel.shared_bytes <= H100.shared_bytes
        assert compile_program(kernel.program, (9, 0)).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("bits", RATES)
def test_every_rate(bits):
    layer, x = random_layer(1152, 1024, bits, "mul1").cuda(), torch.randn(700, 1152, device="cuda").half()
    plant(x, layer, [0, 1151], 50)
    assert_near(int8.product(x, matrices([layer])), rounded(x, [layer]))


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "n", "rows"), [(32768, 128, 200), (128, 40000, 257), (5120, 1160, 4500)])
def test_extreme_shapes(k, n, rows):
    layer, x = random_layer(k, n, 4, "mul1").cuda(), torch.randn(rows, k, device="cuda").half()
    plant(x, layer, list(range(100, k, 1000)), 100)
    assert_near(int8.product(x, matrices([layer])), rounded(x, [layer]))


@pytest.mark.gpu
def test_as_many_rows_of_a_prompt_keep_16_bits_where_a_batch_does_not():
    layers, x = [random_layer(4096, 4096, 4, "mul1").cuda()], torch.randn(100, 4096, device="cuda").half()
    linear, context = Linear(layers), copy_context()
    context.run(in_batch.set, True)
    assert_near(joined(linear([x])), exact(x, layers))
    assert_near(joined(context.run(linear, [x])), (rounded if card(x.device).is_hopper else exact)(x, layers))


@pytest.mark.gpu
def test_a_block_takes_int8_for_many_rows_also_in_a_graph_unless_it_is_switched_off(monkeypatch):
    layers = [random_layer(1024, 1024, bits, "mul1").cuda() for bits in (4, 4, 3)]
    norm = NormLayer(nn.RMSNorm(1024, 1e-5, device="cuda", dtype=torch.float16).requires_grad_(False), (1e-5, 0.0))
    x, linear, graph = torch.randn(180, 1024, device="cuda").half(), Linear(layers), torch.cuda.CUDAGraph()
    linear([x], norm=norm)
    with torch.cuda.graph(graph):
        y = joined(linear([x], norm=norm))
    normed = functional.rms_norm(x.normal_().double(), [1024], eps=1e-5)
    graph.replay()
    assert_near(y, rounded(normed, layers))
    assert torch.equal(y, joined(linear([x], norm=norm)))
    assert_near(joined(linear([x[:100]], norm=norm)), exact(normed[:100], layers))
    monkeypatch.setenv("TAILBITE_INT8", "0")
    assert_near(joined(Linear(layers)([x], norm=norm)), exact(normed, layers))
