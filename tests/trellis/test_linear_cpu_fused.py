"""What the CPU's product does beyond one matrix, and recordings of it."""

import pytest
import torch
from torch.nn import functional
from trellis_cases import operands, random_layer

from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime.recording import record
from tailbite.trellis.format.reference import linear_reference
from tailbite.trellis.linear.cpu_fused import Product
from tailbite.trellis.linear.cuda import Matrix


def product_of(layers, **options):
    return Product([Matrix(*operands(layer)[:4], layer.out_features) for layer in layers], "mul1", **options)


def assert_near(y, expected):
    assert ((y - expected).norm(dim=1) < 4e-4 * expected.norm(dim=1)).all()


def test_three_matrices_behind_a_norm():
    layers = [random_layer(300, n, 4, "mul1", bias=n == 190) for n in (576, 190, 64)]
    x, weight = (torch.randn(6, 400) * 3)[::2, :300], torch.randn(300)
    normed = functional.rms_norm(x.double(), [300], weight.double() + 1, 5.0)
    y = product_of(layers, norm=Norm(weight, 5.0, 1.0))(x)
    assert_near(y, torch.cat([linear_reference(normed, *operands(layer)) for layer in layers], 1))


@pytest.mark.parametrize("gate", ["silu", "gelu_tanh"])
def test_a_gate_before_and_a_residual_after(gate):
    layer, sizes = random_layer(200, 130, 4, "mul1"), torch.tensor([0.01, 1, 30, 1e8])[:, None]
    x, residual = torch.randn(4, 400) * sizes, torch.randn(4, 130) * sizes**2
    first, up = x.double().chunk(2, 1)
    gated = up * (functional.silu(first) if gate == "silu" else functional.gelu(first, approximate="tanh"))
    product = product_of([layer], gate=gate)
    assert_near(product(x, residual), linear_reference(gated, *operands(layer)) + residual)
    x[1, 7] = torch.nan
    assert product(x).isnan().all(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    "activation",
    [
        Activation("silu", limit=2.0),
        Activation("silu", limit=2.0, late=True),
        Activation("silu", limit=2.0, sharpness=1.702, lift=1.0),
        Activation("relu2", gated=False),
    ],
    ids=str,
)
def test_clamps_and_an_activation_without_a_gate(activation):
    layer, x = random_layer(200, 130, 4, "mul1"), torch.randn(2, 200 * activation.inputs) * 3
    product = product_of([layer], gate=activation)
    assert_near(product(x), linear_reference(activation(*x.double().chunk(activation.inputs, 1)), *operands(layer)))
    x[1, 7] = torch.nan
    assert product(x).isnan().all(1).tolist() == [False, True]


def test_a_replay_reads_the_inputs_anew():
    product, x = product_of([random_layer(256, 1000, 4, "mul1")]), torch.randn(2, 256)
    y, replay = record(lambda: product(x))
    expected = product(x.normal_())
    replay()
    assert torch.equal(y, expected)
