import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailbite.convert.rounding.allocation import allocate, allocate_by_cost
from tailbite.convert.source.layer import SourceLayer
from tailbite.trellis.format.packing import allowed_rates

SHAPES = {
    "self_attn.q_proj": (576, 576),
    "self_attn.k_proj": (576, 192),
    "self_attn.v_proj": (576, 192),
    "self_attn.o_proj": (576, 576),
    "mlp.gate_proj": (576, 1536),
    "mlp.up_proj": (576, 1536),
    "mlp.down_proj": (1536, 576),
}
BLOCKS = [[SourceLayer(f"{i}.{name}", "", 0, n, k, False) for name, (k, n) in SHAPES.items()] for i in range(30)]
LAYERS = [layer for block in BLOCKS for layer in block]


@given(st.floats(1, 8), st.sampled_from(["mul1", "mcg"]))
def test_the_mean_is_met_from_below_with_two_neighbouring_rates(bits, codebook):
    rates = allocate(BLOCKS, bits, codebook)
    mean = sum(rates[x.key] * x.padded_weights for x in LAYERS) / sum(x.padded_weights for x in LAYERS)
    assert bits - 0.01 < mean <= bits + 1e-9
    places = {allowed_rates(codebook).index(rate) for rate in rates.values()}
    assert max(places) - min(places) <= 1
    for i in range(30):
        assert len({rates[f"{i}.self_attn.{name}_proj"] for name in "qkv"}) == 1
        assert rates[f"{i}.mlp.gate_proj"] == rates[f"{i}.mlp.up_proj"]


@pytest.mark.parametrize("bits", allowed_rates("mul1"))
def test_a_rate_of_the_format_is_used_throughout(bits):
    assert set(allocate(BLOCKS, bits, "mul1").values()) == {bits}


def test_attention_and_the_outer_blocks_get_the_spare_bits():
    rates = allocate(BLOCKS, 3.25, "mul1")
    assert {rate for key, rate in rates.items() if "attn" in key} == {3.5}
    assert [rates[f"{i}.mlp.down_proj"] for i in (0, 15, 29)] == [3.5, 3, 3.5]


@given(st.floats(1, 8), st.sampled_from(["mul1", "mcg"]), st.integers(0, 99))
def test_measured_costs_buy_less_error_with_no_more_bits(bits, codebook, seed):
    chance = random.Random(seed)
    costs = {x.key: x.padded_weights * chance.lognormvariate(0, 1.5) for x in LAYERS}
    plain, rates = allocate(BLOCKS, bits, codebook), allocate_by_cost(BLOCKS, bits, codebook, costs)
    mean = sum(rates[x.key] * x.padded_weights for x in LAYERS) / sum(x.padded_weights for x in LAYERS)
    assert bits - 0.02 < mean <= bits + 1e-9
    assert min(rates.values()) >= min(plain.values()) - 1
    losses = [sum(cost * 4.0 ** -each[key] for key, cost in costs.items()) for each in (plain, rates)]
    assert losses[1] <= losses[0] * (0.8 if 2 <= bits <= 7 else 1)
    assert all(len({rates[f"{i}.self_attn.{name}_proj"] for name in "kv"}) == 1 for i in range(30))
