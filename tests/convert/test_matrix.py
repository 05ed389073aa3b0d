from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tailbite.convert.rounding import factors
from tailbite.convert.rounding.hessian import Hessian, OutputHessian
from tailbite.convert.rounding.matrix import DAMPING, RoundingProblem, quantize_matrix, sensitivity, solve
from tailbite.convert.rounding.scales import GAINS
from tailbite.trellis.format.codebooks import SPREAD
from tailbite.trellis.format.packing import allowed_rates
from tailbite.trellis.format.rotation import rotate
from tailbite.trellis.search import search_tiles


def moment(x):
    return x.T @ x / len(x)


def correlated(tokens, size, device="cpu"):
    return (torch.randn(tokens, size) / torch.arange(1, size + 1) ** 0.7 @ torch.randn(size, size)).to(device)


def convert(weight, hessian, bits=4, codebook="mul1"):
    result = quantize_matrix(weight, hessian, bits, codebook, prune=True)
    return result, result.layer().weight_matrix()


def output_error(x, weight, decoded):
    difference = decoded[: weight.shape[0], : weight.shape[1]].double() - weight.double()
    return float((x.double() @ difference).square().sum() / (x.double() @ weight.double()).square().sum())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_hessian_is_the_second_moment(device, dtype):
    x = (torch.randn(3, 50, 600, device=device) * 3000).to(dtype)
    hessian = Hessian(600, device)
    for batch in x:
        hessian.add(batch)
    torch.testing.assert_close(hessian.mean().double(), moment(x.flatten(0, 1).double()), rtol=1e-4, atol=100)


@pytest.mark.parametrize("widest", [1, 128, 512])
def test_output_hessian_is_the_diagonal_blocks(device, widest):
    g = torch.randn(2, 50, 200, device=device).bfloat16()
    hessian = OutputHessian(200, widest, device)
    for batch in g:
        hessian.add(batch)
    whole = torch.nn.functional.pad(moment(g.flatten(0, 1).double()) * 100, (0, 56, 0, 56))
    width = min(widest, 256)
    expected = torch.stack([whole[i : i + width, i : i + width] for i in range(0, 256, width)])
    torch.testing.assert_close(hessian.sums, expected, rtol=1e-4, atol=1e-3)


def test_sums_do_not_depend_on_the_order_of_the_batches(device):
    x = torch.randn(40, 8, 300, device=device) * torch.randn(40, 1, 1, device=device).exp()
    hessians = Hessian(300, device), Hessian(300, device)
    for one, other in zip(x, x.flip(0), strict=True):
        hessians[0].add(one)
        hessians[1].add(other)
    assert torch.equal(hessians[0].mean(), hessians[1].mean())


def test_feedback_makes_the_rotated_hessian_block_diagonal(device, monkeypatch):
    monkeypatch.setattr(factors, "_PANEL", 96)
    hessians = torch.stack([moment(correlated(600, 256, device)) for _ in range(2)])
    scales, identity = torch.rand(2, 256, device=device) + 0.5, torch.eye(256, device=device)
    found = factors.factor(hessians, torch.ones_like(scales), scales, 0.1, torch.zeros_like(scales))
    seen = rotate(rotate(scales[:, :, None] * (hessians + 0.1 * identity) * scales[:, None], 1))
    inverse = torch.linalg.inv(found.lower.double())
    middle, within = inverse @ seen.double() @ inverse.mT, torch.block_diag(*[torch.ones(16, 16, device=device)] * 16)
    assert found.ridge == 0.1
    assert (middle * (1 - within)).abs().max() < 1e-3
    torch.testing.assert_close((found.lower * within).mean(0), identity, atol=1e-4, rtol=0)
    undamped = rotate(rotate(scales[:, :, None] * hessians * scales[:, None], 1)).double()
    assert float(found.cost) == pytest.approx(float((inverse @ undamped * inverse).sum()), rel=0.05)
    assert float(found.growth) == pytest.approx(float(inverse.square().sum()) / 512, rel=0.05)


def losses(device, widest, seed):
    """Of one random matrix: the loss with the output Hessian, that without it, and its sensitivity."""
    x, weight = correlated(2048, 128, device), torch.randn(128, 256, device=device)
    g = (correlated(2048, 256, device) + torch.randn(2048, 256, device=device)) * torch.randn(256, device=device).exp()
    sums = OutputHessian(256, widest, device)
    sums.add(g)
    outputs = sums.sums.float() / len(g)

    def loss(problem):
        error = solve([problem], "mul1", prune=True)[0].to(device).layer().weight_matrix() - weight
        return float((moment(x) @ error * (error @ torch.block_diag(*outputs))).sum()) / 2

    informed = RoundingProblem(weight, moment(x), outputs, 4, seed)
    return loss(informed), loss(replace(informed, output_hessian=None)), float(sensitivity(informed, "mul1"))


@pytest.mark.parametrize("widest", [1, 256])
def test_the_output_hessian_pays_and_the_cost_is_foreseen(device, widest):
    """The sensitivity is an expectation. A few directions hold most of one draw's loss, which so varies by a tenth."""
    informed, blind, foreseen = torch.tensor([losses(device, widest, seed) for seed in range(16)]).T
    assert (informed / blind).mean() < 0.6
    searched = (1.25 if device.type == "cpu" else 1.13) * 4.0**-4  # pruning costs a CPU a tenth, and a GPU a hundredth
    assert float((informed / foreseen).mean()) == pytest.approx(searched, rel=0.15)


def test_no_error_is_steered_into_padding(device):
    weight, outputs = torch.randn(128, 64, device=device), torch.eye(128, device=device)[None].clone()
    outputs[:, 64:] = 0
    problems = [RoundingProblem(weight, torch.eye(128, device=device), each, 4, 0) for each in (outputs, None)]
    informed, blind = solve(problems, "mul1", prune=True)
    whole = convert(torch.randn(128, 128, device=device), torch.eye(128, device=device))[0]
    assert [informed.error, blind.error] == pytest.approx([whole.error] * 2, rel=0.06)


@pytest.mark.parametrize(
    ("bits", "codebook"), [*((bits, "mul1") for bits in allowed_rates("mul1")), (2, "mcg"), (5, "3inst")]
)
def test_error_is_that_of_the_search_and_is_reported_truly(device, bits, codebook):
    x, weight = torch.randn(2048, 128, device=device), torch.randn(128, 256, device=device) * 0.02
    result, decoded = convert(weight, moment(x), bits, codebook)
    assert result.trellis.shape == (8, 16, 16 * bits)
    assert result.error == pytest.approx(output_error(x, weight, decoded), rel=0.01)
    tiles = torch.randn(128, 256, device=device) * GAINS[bits] * SPREAD[codebook]
    searched = (search_tiles(tiles, bits, codebook, prune=True)[0] - tiles).square().sum() / tiles.square().sum()
    assert result.error < 1.1 * searched


@pytest.mark.parametrize("bits", [2, 4, 6])
def test_the_gain_is_near_its_best(device, bits):
    tiles = torch.randn(512, 256).to(device)  # enough to hold the rare values that are clipped

    def error(gain):
        gain *= GAINS[bits] * SPREAD["mul1"]
        return (search_tiles(tiles * gain, bits, "mul1", prune=True)[0] / gain - tiles).square().mean()

    assert error(1) < min(error(0.85), error(1.15))


@pytest.mark.parametrize("bits", [6, 7, 8])
def test_high_rates_stay_near_the_bound(device, bits):
    tiles = torch.randn(192, 256).to(device)
    error = (search_tiles(tiles * GAINS[bits], bits, "mul1")[0] / GAINS[bits] - tiles).square().mean()
    assert error < 1.5 * 4.0**-bits


def test_the_hessian_pays(device):
    x, weight = correlated(2048, 256, device), torch.randn(256, 128, device=device)
    blind = convert(weight, torch.eye(256, device=device))[1]
    assert output_error(x, weight, convert(weight, moment(x))[1]) < 0.4 * output_error(x, weight, blind)


@given(st.integers(16, 200), st.integers(64, 200), st.sampled_from([1e-6, 0.02, 1e5]))
def test_padding_and_size_cost_no_accuracy(inputs, outputs, size):
    weight = torch.randn(inputs, outputs, generator=torch.Generator().manual_seed(0)) * size
    result, decoded = convert(weight, torch.eye(inputs))
    assert result.error < 1.6 * 4.0**-4  # whole blocks give 1.35
    assert not decoded[inputs:].any()
    assert not decoded[:, outputs:].any()


def test_dead_channels_stay_exactly_zero(device):
    x, weight = torch.randn(512, 256, device=device), torch.randn(256, 256, device=device)
    weight[5], weight[:, 7], weight[:, 128:] = 0, 0, 0
    result, decoded = convert(weight, moment(x))
    assert decoded.isfinite().all()
    assert not decoded[weight == 0].any()
    assert output_error(x, weight, decoded) < 1.45 * 4.0**-4
    result, decoded = convert(weight * 0, moment(x))
    assert (result.error, decoded.any().item()) == (0, False)


def test_a_layer_that_saw_no_input_is_rounded_without_feedback(device):
    weight = torch.randn(128, 128, device=device)
    decoded = convert(weight, torch.zeros(128, 128, device=device))[1]
    assert (decoded - weight).square().mean() < 1.45 * 4.0**-4


def test_a_singular_hessian_gives_sound_weights(device):
    x, weight = torch.randn(8, 256, device=device), torch.randn(256, 128, device=device)
    x[:, 1] = x[:, 0]
    x[:, 2] *= 1e4
    result, decoded = convert(weight, moment(x))
    assert result.damping >= DAMPING
    assert output_error(x, weight, decoded) < 4.0**-4
    assert (decoded - weight).square().mean() < 0.02  # and so on inputs that the calibration never saw


def test_damping_grows_until_the_factorization_works(device):
    hessian = torch.eye(128, device=device)
    hessian[0, 1] = hessian[1, 0] = 1.2  # an eigenvalue of -0.2, as rounding can leave in a long sum
    result, decoded = convert(torch.randn(128, 128, device=device), hessian)
    assert result.damping == pytest.approx(0.4)
    assert decoded.isfinite().all()
