import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from trellis_cases import random_layer, random_trellis

from tailbite.errors import InputError, UnsupportedError
from tailbite.trellis.format.codebooks import CODEBOOKS, codebook_values
from tailbite.trellis.format.packing import allowed_rates, check_rate, from_tiles, pack_states, to_tiles, unpack_states
from tailbite.trellis.format.reference import decode_inner, decode_weight
from tailbite.trellis.format.rotation import rotate
from tailbite.trellis.linear.tensors import layer_tensors, read_layer


def counted(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 0x9E37 + 0x1234).short().view(shape)


@pytest.mark.parametrize(
    ("codebook", "digest"), [("3inst", "ad88de2dcff5bb05"), ("mcg", "95383563929baa9d"), ("mul1", "bc48d02cb1c14939")]
)
def test_codebooks_have_the_published_digests(codebook, digest):
    assert hashlib.sha256(codebook_values(codebook).numpy().tobytes()).hexdigest().startswith(digest)


@pytest.mark.parametrize(
    ("width", "expected"),
    [(48, [0x00B5, 0x05AC, 0x2D60, 0x6B06, 0x8016]), (40, [0x397A, 0xCBD6, 0x2F58, 0x7AC1, 0x8E5E])],
)
def test_states_of_a_known_ring(width, expected):
    assert (unpack_states(counted(width)).int() & 0xFFFF)[[0, 1, 2, 3, 255]].tolist() == expected


@pytest.mark.parametrize(
    ("codebook", "expected"),
    [("3inst", [-1.2467, 0.3137, -1.0081]), ("mcg", [-0.3643, 0.6133, 0.1915]), ("mul1", [-0.0218, -1.1201, 1.2837])],
)
def test_weights_of_a_known_trellis(codebook, expected):
    ones = torch.ones(128).half()
    weight = decode_weight(counted(8, 8, 48), ones, ones, codebook)
    assert weight[[0, 1, 2], [0, 2, 1]].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("bits", allowed_rates("mul1"))
def test_every_ring_survives_unpacking_and_packing(bits, device):
    trellis = random_trellis(32, 48, bits).to(device)
    assert torch.equal(pack_states(unpack_states(trellis), bits), trellis)


@given(st.integers(1, 4), st.integers(1, 4))
def test_tile_order_and_rotation_undo_themselves(rows, columns):
    matrix = torch.randn(128 * rows, 128 * columns, dtype=torch.float64)
    assert torch.equal(from_tiles(to_tiles(matrix)), matrix)
    torch.testing.assert_close(rotate(rotate(matrix, 0), 0), matrix)
    torch.testing.assert_close(rotate(matrix, 0), rotate(matrix.T).T)


def test_recorded_tensors_decode_exactly(shared, device):
    golden = load_file(shared / "golden/exl3.safetensors", device=str(device))
    for codebook in CODEBOOKS:
        assert torch.equal(codebook_values(codebook, device), golden[f"codebook/{codebook}"])
    keys = [name.removesuffix("/inner") for name in golden if name.endswith("/inner")]
    assert keys
    for key in keys:
        assert torch.equal(decode_inner(golden[f"{key}/trellis"], key.split("/")[1]), golden[f"{key}/inner"]), key


@pytest.mark.parametrize(("bits", "codebook"), [(0, "mul1"), (9, "mul1"), (4.5, "mul1"), (2.5, "mcg"), (4, "mul2")])
def test_impossible_rates_are_refused(bits, codebook):
    with pytest.raises(InputError):
        check_rate(bits, codebook)


@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_a_layer_is_read_back_from_its_tensors(codebook):
    layer = random_layer(128, 256, 3, codebook, bias=True)
    again = read_layer("a.b", layer_tensors("a.b", layer))
    assert again.codebook == codebook
    assert torch.equal(again.weight_matrix(), layer.weight_matrix())
    assert torch.equal(again.bias, layer.bias)


def test_packed_signs_are_read():
    signs = torch.zeros(8, dtype=torch.int16)
    signs[1] = -32767  # bits 0 and 15
    layer = read_layer("a", {"a.trellis": random_trellis(128, 128, 2), "a.su": signs, "a.sv": signs})
    assert (layer.suh == -1).nonzero().flatten().tolist() == [16, 31]
    assert layer.suh.abs().eq(1).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a.svh": None}, InputError, "lacks a.svh"),
        ({"a.suh": torch.ones(128)}, InputError, "a: suh must be float16"),
        ({"a.svh": torch.ones(256).half()}, InputError, r"svh must be float16 \[128\]"),
        ({"a.trellis": torch.zeros(8, 8, 72, dtype=torch.int16)}, InputError, "4.5 bits"),
        ({"a.mcg": torch.tensor(1, dtype=torch.int32)}, InputError, "both"),
        ({"a.mul1": torch.tensor(1, dtype=torch.int32)}, UnsupportedError, "experimental"),
    ],
)
def test_damaged_layers_are_named(change, error, message):
    tensors = layer_tensors("a", random_layer(128, 128, 4, "mul1")) | change
    with pytest.raises(error, match=message):
        read_layer("a", {name: tensor for name, tensor in tensors.items() if tensor is not None})
