from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from trellis_cases import FORMATS, assert_matches_reference, random_layer

from tailbite.errors import InputError, UnsupportedError
from tailbite.runtime.device import card
from tailbite.trellis.linear import cuda as linear_cuda
from tailbite.trellis.linear.module import TrellisLinear


@pytest.mark.gpu
@pytest.mark.parametrize(("codebook", "bits"), FORMATS)
def test_every_format_on_each_gpu_kernel(codebook, bits):
    layer = random_layer(1152, 384, bits, codebook, bias=True).cuda()
    for rows in (1, 11, 40, 800):
        x = torch.randn(rows, 1152, device="cuda").half()
        assert_matches_reference(layer(x), x, layer)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 2, 3, 5, 17, 33, 65, 129, 300, 800])
def test_any_number_of_rows_with_padded_sizes(rows, dtype, device):
    layer = random_layer(570, 191, 4, "mul1", bias=True).to(device)
    x = torch.randn(rows, 570, device=device).to(dtype)
    y = layer(x)
    assert_matches_reference(y, x, layer)
    assert torch.equal(layer(x), y)


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "n"), [(128, 128), (28672, 256), (70016, 128), (256, 40064)])
@pytest.mark.parametrize("rows", [1, 4, 40])
def test_extreme_shapes_also_as_an_older_card_would_run_them(k, n, rows, monkeypatch):
    layer = random_layer(k, n, 3, "mul1").cuda()
    x = torch.randn(rows, k, device="cuda").half()
    assert_matches_reference(layer(x), x, layer)
    older = replace(card(x.device), capability=(8, 6), shared_bytes=99 << 10)
    monkeypatch.setattr(linear_cuda, "card", lambda _: older)
    assert_matches_reference(layer(x), x, layer)


@pytest.mark.parametrize("codebook", ["mul1", "mcg"])
@pytest.mark.parametrize("rows", [3, 9, 300, 800])
def test_rows_of_any_magnitude_keep_their_precision_and_their_nans(rows, codebook, device):
    layer = random_layer(256, 128, 4, codebook).to(device)
    x = torch.randn(rows, 256, device=device).bfloat16()
    x[0, 7], x[1], x[2] = torch.nan, x[1] * 1e-9, x[2] * 1e9
    y = layer(x)
    assert y[0].isnan().all()
    assert_matches_reference(y[1:], x[1:], layer)
    assert layer(torch.zeros_like(x)).eq(0).all()


def test_strided_and_empty_inputs(device):
    layer = random_layer(128, 256, 4, "mul1").to(device)
    wide = torch.randn(3, 2, 512, device=device).half()
    for x in (
        wide[..., 128:256],
        wide[..., 1:129],
        wide[..., ::4],
        wide[0, 0, :128],
        wide[:1, :1, :128].expand(2, 2, -1),
    ):
        assert torch.equal(layer(x), layer(x.contiguous()))
    assert layer(wide[:0, :, :128]).shape == (0, 2, 256)


def test_recorded_products(shared, device):
    golden = load_file(shared / "golden/exl3.safetensors", device=str(device))
    keys = [name.removesuffix("/y") for name in golden if name.endswith("/y")]
    assert keys
    for key in keys:
        layer = TrellisLinear(
            *(golden[f"{key}/{name}"] for name in ("trellis", "suh", "svh")), codebook=key.split("/")[1]
        )
        for rows in 1, None:
            y, expected = layer(golden[f"{key}/x"][:rows]).float(), golden[f"{key}/y"][:rows].float()
            assert (y - expected).norm() < 1e-3 * expected.norm(), key


@pytest.mark.gpu
def test_a_captured_chain_of_overlapped_launches_gives_the_same_bits():
    layers = torch.nn.Sequential(*(random_layer(1024, 1024, 4, "mul1") for _ in range(12))).cuda()
    for rows in 1, 16:
        x = torch.randn(rows, 1024, device="cuda").half()
        layers(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layers(x)
        for _ in range(3):
            expected = x.normal_()
            graph.replay()
            for layer in layers:
                torch.cuda.synchronize()
                expected = layer(expected)
            assert torch.equal(y, expected)


def test_the_operator_traces_in_one_graph():
    layer, x = random_layer(128, 100, 4, "mul1"), torch.randn(2, 128)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


def test_a_backward_pass_is_refused_and_not_left_to_the_residual(device):
    layer, x = random_layer(128, 128, 4, "mul1").to(device), torch.randn(2, 128, device=device).half()
    expected = x + layer(x)
    y = layer(x.requires_grad_()).add_(x)
    assert torch.equal(y, expected)
    with pytest.raises(UnsupportedError, match="gradient"):
        y.sum().backward()


@pytest.mark.gpu
def test_autocast_brings_fp32_inputs_to_its_type():
    layer, x = random_layer(570, 191, 4, "mul1", bias=True).cuda(), torch.randn(1, 570, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.equal(layer(x), layer(x.bfloat16()))
    with pytest.raises(InputError, match="float32"):
        layer(x)


def test_buffers_can_be_replaced_only_by_their_like():
    layer, other, x = random_layer(128, 128, 4, "mul1"), random_layer(128, 128, 4, "mul1"), torch.randn(2, 128)
    layer.load_state_dict(other.state_dict(), assign=True)
    with pytest.raises(RuntimeError, match=r"suh must stay torch\.float16"):
        layer.load_state_dict({**other.state_dict(), "suh": other.suh.float()}, assign=True)
    with pytest.raises(InputError, match=r"svh must stay .*\[128\]"):
        layer.svh = other.svh[:64]
    assert torch.equal(layer(x), other(x))


def test_casting_a_model_leaves_the_stored_types():
    layer = random_layer(128, 128, 4, "mul1", bias=True)
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    torch.testing.assert_close(dict(layer.bfloat16().float().state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(2, 127), r"takes \[..., 128\]"),
        (torch.zeros(128).double(), "float64"),
        (torch.zeros(128).to("meta"), "meta"),
    ],
)
def test_bad_inputs_are_named(x, message):
    with pytest.raises(InputError, match=message):
        random_layer(128, 128, 4, "mul1")(x)
