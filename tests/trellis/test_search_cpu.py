import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from trellis_cases import FORMATS, random_trellis

from tailbite.convert.rounding.scales import GAINS
from tailbite.runtime import cpu
from tailbite.trellis.format.codebooks import CODEBOOKS, SPREAD, decode_states
from tailbite.trellis.format.packing import allowed_rates, pack_states, unpack_states
from tailbite.trellis.search import cpu as search_cpu
from tailbite.trellis.search import search_tiles


def assert_rings(states, bits):
    assert torch.equal(unpack_states(pack_states(states, bits)).short(), states)


def error_of(tiles, bits, codebook, prune):
    values, states = search_tiles(tiles, bits, codebook, prune=prune)
    assert_rings(states, bits)
    return (values - tiles).square().mean().item()


@pytest.mark.parametrize(("codebook", "bits"), FORMATS)
def test_a_decoded_ring_is_found_again(codebook, bits):
    tiles = decode_states(unpack_states(random_trellis(16, 64, bits)[0]), codebook).float()
    assert error_of(tiles, bits, codebook, prune=False) == 0


@pytest.mark.parametrize(("codebook", "bits"), FORMATS)
def test_both_searches_come_close_to_the_rate_distortion_bound(codebook, bits):
    # The inputs stay inside the codebook's range: at high rates one clipped value would outweigh all the rest.
    tiles = torch.randn(8, 256).clamp(-3, 3) * SPREAD[codebook] * min(1, 1.15 - 0.05 * bits)
    bound = tiles.square().mean() * 4.0**-bits
    full, pruned = (error_of(tiles, bits, codebook, prune) for prune in (False, True))
    assert bound < full < 1.5 * bound
    assert full < pruned < 1.35 * full


@pytest.mark.parametrize(("codebook", "bits"), [("mcg", 2), ("mul1", 4), ("3inst", 6), ("mul1", 8)])
def test_the_full_search_matches_the_peers_error(codebook, bits, shared):
    recorded = load_file(shared / "golden" / "exl3.safetensors")
    error = error_of(recorded["search/tiles"] * SPREAD[codebook], bits, codebook, prune=False) / SPREAD[codebook] ** 2
    assert error < 1.005 * recorded[f"search/{codebook}/mse"][bits - 1]


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("bits", allowed_rates("mul1"))
def test_degenerate_tiles_give_rings(bits, prune):
    """Ties and constant inputs keep the two laps from merging, so these also reach the forced closing."""
    ramp = torch.linspace(-1, 1, 256)
    odd = torch.tensor([float("nan"), float("inf"), -float("inf"), 1e-45]).repeat(64)
    tiles = torch.stack([0 * ramp, 0 * ramp + 0.5, 0 * ramp - 3e38, ramp, ramp * 3e38, odd])
    values, states = search_tiles(tiles, bits, "mul1", prune=prune)
    assert_rings(states, bits)
    assert (values[[0, 1, 3]] - tiles[[0, 1, 3]]).square().mean() < 2 * 4.0**-bits
    assert values[2].mean() < -0.9


@given(st.sampled_from(FORMATS), st.integers(-30, 30), st.integers(0, 2**31))
def test_any_magnitude_gives_rings(form, exponent, seed):
    codebook, bits = form
    tiles = torch.randn(16, 256, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    assert_rings(search_tiles(tiles, bits, codebook, prune=True)[1], bits)


@pytest.mark.parametrize("codebook", CODEBOOKS)
@pytest.mark.parametrize("prune", [False, True])
def test_an_outlier_does_not_spoil_its_tile(codebook, prune):
    tiles = torch.randn(8, 256)
    tiles[:, 100] = 1e6
    values, _ = search_tiles(tiles, 4, codebook, prune=prune)
    assert values[:, 100].min() > 2
    assert (values - tiles)[:, torch.arange(256) != 100].square().mean() < 0.012


@pytest.mark.parametrize("openmp", [True, False])
def test_threads_and_batches_do_not_change_the_result(monkeypatch, openmp):
    tiles = torch.randn(64, 256)
    alone = torch.cat([search_tiles(tile[None], 3.5, "mul1", prune=True)[1] for tile in tiles])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(search_cpu, "_TILES_PER_THREAD", 9)
    if not openmp:
        monkeypatch.setattr(cpu, "_openmp_parallel", lambda: None)
    assert torch.equal(search_tiles(tiles, 3.5, "mul1", prune=True)[1], alone)


@pytest.mark.parametrize("bits", allowed_rates("mul1"))
def test_the_beams_error_on_many_tiles(bits):
    tiles = torch.randn(256, 256).clamp(-3, 3) * GAINS[bits]
    assert error_of(tiles, bits, "mul1", prune=True) < 1.18 * 1.04**bits * tiles.square().mean() * 4.0**-bits
