import pytest
import torch
from safetensors.torch import load_file
from trellis_cases import FORMATS, random_trellis

from tailbite.errors import InputError
from tailbite.trellis.format.codebooks import CODEBOOKS, SPREAD, decode_states
from tailbite.trellis.format.packing import pack_states, unpack_states
from tailbite.trellis.search import cuda as search_cuda
from tailbite.trellis.search import search_tiles


@pytest.mark.gpu
@pytest.mark.parametrize(("codebook", "bits"), FORMATS)
def test_every_format_on_a_gpu(codebook, bits):
    exact = decode_states(unpack_states(random_trellis(16, 1024, bits)[0].cuda()), codebook).float()
    assert torch.equal(search_tiles(exact, bits, codebook)[0], exact)

    tiles = torch.randn(64, 256, device="cuda").clamp(-3, 3) * SPREAD[codebook]
    tiles[0], tiles[1, ::2], tiles[2], tiles[3] = tiles[0] * 1e6, torch.nan, torch.inf, 0
    for prune in False, True:
        values, states = search_tiles(tiles, bits, codebook, prune=prune)
        assert torch.equal(unpack_states(pack_states(states, bits)), states)
        assert (values - tiles)[4:].square().mean() / SPREAD[codebook] ** 2 < 1.3 * 4.0**-bits + 5e-5


@pytest.mark.gpu
@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_a_gpu_matches_the_peers_error(codebook, shared):
    golden = load_file(shared / "golden/exl3.safetensors", device="cuda")
    tiles = golden["search/tiles"].float()
    for bits, peer in enumerate(golden[f"search/{codebook}/mse"].tolist(), 1):
        values, _ = search_tiles(tiles * SPREAD[codebook], bits, codebook)
        assert (values / SPREAD[codebook] - tiles).square().mean() <= 1.005 * peer, bits


@pytest.mark.gpu
def test_batches_do_not_change_the_result(monkeypatch):
    tiles = torch.randn(500, 256, device="cuda")
    _, whole = search_tiles(tiles, 4, "mul1")
    monkeypatch.setattr(search_cuda, "_HISTORY_BYTES", 1)
    assert torch.equal(search_tiles(tiles, 4, "mul1")[1], whole)


def test_no_tiles(device):
    assert search_tiles(torch.zeros(0, 256, device=device), 4, "mul1")[1].shape == (0, 256)


@pytest.mark.parametrize("tiles", [torch.zeros(256), torch.zeros(2, 255), torch.zeros(2, 256).half()])
def test_bad_tiles_are_refused(tiles):
    with pytest.raises(InputError, match="float32"):
        search_tiles(tiles, 4, "mul1")
