"""What the fused kernels do beyond one product: groups of matrices, norms, gates, residuals and routed experts."""

from dataclasses import replace

import pytest
import torch
from cuda_emulator import H100, emulate
from torch.nn import functional
from trellis_cases import operands, random_layer

from tailbite.rowwise import kernels
from tailbite.rowwise.reference import Activation, Norm
from tailbite.trellis.format.reference import linear_reference
from tailbite.trellis.linear.cuda import Matrix, Routes, fused


@pytest.fixture
def where(device, monkeypatch):
    if device.type == "cpu":
        emulate(monkeypatch, replace(H100, processors=11))
    return device


def matrix(layer):
    return Matrix(layer.trellis, layer.suh, layer.svh, layer.bias, layer.out_features)


def assert_near(y, expected):
    assert ((y - expected).norm(dim=1) < 1e-3 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("rows", [2, 7])
def test_three_matrices_behind_a_norm(rows, where):
    layers = [random_layer(576, n, 4, "mul1", bias=True).to(where) for n in (576, 190, 64)]
    x, weight = torch.randn(rows, 576, device=where).half() * 30, torch.randn(576, device=where).half()
    normed = functional.rms_norm(x.double(), [576], weight.double() + 1, 5.0)
    y = fused(x, [matrix(layer) for layer in layers], "mul1", norm=Norm(weight, 5.0, 1.0))
    assert_near(y, torch.cat([linear_reference(normed, *operands(layer)) for layer in layers], 1))


@pytest.mark.parametrize(("rows", "gate"), [(1, "silu"), (5, "gelu_tanh")])
def test_a_gate_before_and_a_residual_after(rows, gate, where):
    layer = random_layer(200, 6660, 3, "mcg").to(where)
    x, residual = torch.randn(rows, 400, device=where).half() * 3, torch.randn(rows, 6660, device=where).half()
    first, up = x.double().chunk(2, 1)
    gated = up * (functional.silu(first) if gate == "silu" else functional.gelu(first, approximate="tanh"))
    y = fused(x, [matrix(layer)], "mcg", gate=gate, residual=residual)
    assert_near(y, linear_reference(gated, *operands(layer)) + residual)


@pytest.mark.parametrize("activation", [Activation("silu", limit=2.0, late=True), Activation("relu2", False)], ids=str)
def test_an_activation_on_its_own(activation, where):
    x = torch.randn(2, 3, 72, device=where).half() * 3
    x[0, 1, 5] = torch.nan
    expected = activation(*x[: activation.inputs].double())
    torch.testing.assert_close(kernels.gate(*x, activation).double(), expected, rtol=1e-3, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("grouped", [False, True])
def test_rows_go_to_their_experts(grouped, where):
    layers = [random_layer(256, 128, 2, "mul1").to(where) for _ in range(4)]
    stack = Matrix(*(torch.stack([matrix(layer)[i] for layer in layers]) for i in range(3)), None, 128)
    x, chosen = torch.randn(2, 256, device=where).half(), [3, 0, 1, 3]
    places = torch.full((4, 8), -1, dtype=torch.int32, device=where)
    places[0, 0], places[1, 0], places[3, 0], places[3, 1] = 1, 2, 3, 0
    experts = torch.tensor([0, 1, -1, 3] if grouped else chosen, dtype=torch.int32, device=where)
    y = fused(x, [stack], "mul1", routes=Routes(experts, places if grouped else None, 2))
    assert_near(y, torch.stack([linear_reference(x[i // 2], *operands(layers[e])) for i, e in enumerate(chosen)]))
