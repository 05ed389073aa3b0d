import itertools

import pytest
import torch
from exl3_checkpoints import relative_error
from hypothesis import given
from hypothesis import strategies as st
from trellis_cases import operands, random_layer

from tailbite.errors import InputError
from tailbite.rowwise.reference import Activation
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.format.reference import linear_reference
from tailbite.trellis.linear.tensors import layer_tensors
from tailbite.vllm_plugin.joined import JoinedShards
from tailbite.vllm_plugin.shards import Shard, overlaps, read_expert, share


def activations(device):
    return (torch.float32, 1e-3) if device.type == "cpu" else (torch.float16, 2e-3)


def fill(shard, layer, device="cpu", offset=0):
    for suffix, tensor in layer.named_buffers():
        shard.load(suffix, tensor, torch.device(device), offset=offset)
    return shard


def joined(layers, inputs, outputs, device, dtype):
    shards = [fill(Shard("layer", inputs, own), layer, device) for layer, own in zip(layers, outputs, strict=True)]
    return JoinedShards([shard.finish() for shard in shards], dtype)


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(lambda ends: range(*sorted(ends)))


@given(spans(300), spans(400), st.integers(0, 100))
def test_any_share_is_exactly_that_part_of_the_matrix(inputs, outputs, offset):
    layer = random_layer(300, 500, 4, "mul1")
    piece = fill(Shard("layer", inputs, outputs), layer, offset=offset).finish()
    own = piece.layer.weight_matrix()[piece.foreign_inputs :, piece.foreign_outputs :][: len(inputs), : len(outputs)]
    whole = layer.weight_matrix()[inputs.start : inputs.stop, offset + outputs.start : offset + outputs.stop]
    torch.testing.assert_close(own, whole)
    assert len(piece.layer.suh) < len(inputs) + 256 and len(piece.layer.svh) < len(outputs) + 256
    assert piece.layer.trellis.untyped_storage().nbytes() == piece.layer.trellis.nbytes


@given(spans(30), st.lists(st.integers(1, 12), min_size=1, max_size=4))
def test_overlaps_tile_the_channels(channels, widths):
    found = [sum(widths[:i]) + c for i, own in enumerate(overlaps(channels, widths)) for c in own]
    assert found == [c for c in channels if c < sum(widths)]


@pytest.mark.parametrize("rows", [1, 24, 800])
def test_ranks_of_merged_columns_and_of_rows_make_up_the_layers(device, rows):
    dtype, tolerance = activations(device)
    rates = [4, 4, 4] if device.type == "cpu" else [4, 4, 3]
    layers = [random_layer(330, width, bits, "mul1") for width, bits in zip([326, 66, 130], rates, strict=True)]
    x = torch.randn(rows, 330).to(dtype)
    expected, x = [linear_reference(x, *operands(layer)) for layer in layers], x.to(device)
    total = 0
    for rank in range(2):
        outputs = [share(layer.out_features // 2, rank) for layer in layers]
        y = joined(layers, range(330), outputs, device, dtype)(x)
        assert relative_error(y, torch.cat([each.chunk(2, 1)[rank] for each in expected], 1)) < tolerance
        total += joined(layers[:1], share(165, rank), [range(326)], device, dtype)(x.chunk(2, 1)[rank])
    assert relative_error(total, expected[0]) < tolerance


def test_only_neighbours_of_one_format_share_a_launch():
    formats = [(4, "mul1")] * 4 + [(3, "mul1"), (3, "mcg")]
    layers = [random_layer(128, 128, *each) for each in formats]
    module = joined(layers, range(128), [range(128)] * 6, "cpu", torch.float32)
    assert [len(run.widths) for run in module.runs] == [3, 1, 1, 1]


def test_plain_part_and_packed_signs():
    layer, weight, x = random_layer(256, 256, 4, "mul1"), torch.randn(256, 256).half(), torch.randn(2, 3, 100)
    shards, cpu = [Shard("layer", range(130, 230), range(140, 200)) for _ in range(2)], torch.device("cpu")
    signs = torch.randint(-(2**15), 2**15, (2, 16), dtype=torch.int16)
    layer.suh, layer.svh = (1 - 2 * (signs[:, :, None] >> torch.arange(16) & 1)).flatten(1).half()
    for suffix, tensor in {"trellis": layer.trellis, "mul1": layer.mul1, "su": signs[0], "sv": signs[1]}.items():
        shards[0].load(suffix, tensor, cpu)
    shards[1].load("weight", weight, cpu)
    y = JoinedShards([shard.finish() for shard in shards], torch.float32)(x, bias := torch.randn(120))
    whole = torch.cat([matrix[130:230, 140:200] for matrix in (layer.weight_matrix(), weight.T.float())], 1)
    assert relative_error(y, x @ whole + bias) < 1e-3


@pytest.mark.parametrize(
    ("activation", "bias"),
    [(Activation("silu"), False), (Activation("silu", limit=1.0, lift=1.0), True), (Activation("relu2", False), False)],
)
def test_ranks_of_experts_sum_to_the_mixture(device, activation, bias):
    dtype, tolerance = activations(device)
    sizes = [(160, 328)] * activation.inputs + [(328, 160)]
    experts = [[random_layer(*size, 4, "mul1", bias) for size in sizes] for _ in range(3)]
    keys, stored = [[f"{number}.{i}" for i in range(len(sizes))] for number in range(3)], {}
    for key, layer in zip(itertools.chain(*keys), itertools.chain(*experts), strict=True):
        stored |= layer_tensors(key, layer)
    x, ids, weights = torch.randn(5, 160).to(dtype), torch.randint(-1, 3, (5, 2)), torch.rand(5, 2)
    total = 0
    for rank in range(2):
        own = [read_expert(stored, each, 160, share(164, rank), device) for each in keys]
        total += TrellisExperts.of(own, activation=activation)(x.to(device), ids.to(device), weights.to(device))
    whole = TrellisExperts.of(experts, activation=activation)
    assert relative_error(total, whole(x.float(), ids, weights)) < 2 * tolerance


@pytest.mark.gpu
def test_one_traced_graph_serves_every_number_of_rows():
    device, dtype = "cuda", torch.float16
    layers = [random_layer(330, width, 4, "mul1") for width in (326, 66)]
    module = joined(layers, range(165, 330), [range(163, 326), range(33, 66)], device, dtype)
    rows = {"x": {0: torch.export.Dim("rows")}}
    traced = torch.export.export(
        module, (torch.ones(8, 165, device=device, dtype=dtype),), dynamic_shapes=rows
    ).module()
    for count in (1, 24, 800):
        x = torch.randn(count, 165, device=device, dtype=dtype)
        assert torch.equal(traced(x), module(x))


def test_missing_and_misshapen_tensors_are_named():
    layer = random_layer(128, 128, 4, "mul1")
    with pytest.raises(InputError, match=r"lacks qkv\[k\]\.trellis"):
        Shard("qkv[k]", range(128), range(64)).finish()
    shard = fill(Shard("down", range(128), range(128)), layer)
    del shard.tensors["svh"]
    with pytest.raises(InputError, match=r"lacks down\.svh"):
        shard.finish()
    with pytest.raises(InputError, match=r"up\.trellis is \[8, 8, 64\], too small"):
        fill(Shard("up", range(128), range(128, 256)), layer)
