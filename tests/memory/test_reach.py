"""In a cache of 3 bits, the layers that look far back get bits from those that do not."""

import pytest
import torch
from fused_models import fused_logits, own_logits, placed, runner_for
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import tiny_model

from tailbite import KVCache
from tailbite.memory import pools
from tailbite.memory.needs import Needs, PageNeeds
from tailbite.memory.reach import traded

SLOW = torch.arange(32) % 16 >= 10  # these channels of a tiny model's head turn by less than 1/256 radians a token
REACHES = 2, 36, 1, 2.2, 9, 2.4, 6
WIDTHS = [(3, 2), (4, 4), (3, 3), (3, 2), (4, 3), (3, 2), (3, 3)]


def far_sighted(architecture="llama", **options):
    """The slow channels of its keys are as much stronger as REACHES says: by their norm, or else in the last head."""
    rope = {"rope_type": "default", "rope_theta": 1e4}
    model = tiny_model(architecture, num_hidden_layers=len(REACHES), rope_parameters=rope, **options)
    for layer, reach in zip(model.model.layers, REACHES, strict=True):
        attention = layer.self_attn
        weight = attention.k_norm.weight if hasattr(attention, "k_norm") else attention.k_proj.weight[-32:]
        weight[SLOW] *= reach**0.5
    return model


def widths(model, bits):
    """Of a KVCache, which must be those of the fused route too."""
    memories = KVCache(model, bits=bits).batch.memory, runner_for(model, 1, bits).memory
    hosted, fused = ([layer.bits for layer in memory.pools.paged] for memory in memories)
    assert hosted == fused
    return hosted


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "olmo", "apertus"])
def test_the_layers_of_least_reach_give_their_bits_to_those_of_most(architecture, device):
    assert widths(placed(far_sighted(architecture), device), 3) == WIDTHS


@pytest.mark.parametrize("bits", [3, 4])
def test_norms_across_all_heads_give_both_routes_the_same_widths(bits):
    rope = {"rope_type": "default", "rope_theta": 1e4}
    sizes = {"num_hidden_layers": len(REACHES), "num_local_experts": 4, "num_experts_per_tok": 2}
    model = tiny_model("minimax_m2", rope_parameters=rope, **sizes)
    for layer, reach in zip(model.model.layers, REACHES, strict=True):
        layer.self_attn.q_norm.weight *= 8
        layer.self_attn.k_norm.weight[-32:][SLOW] *= reach**0.5
    assert widths(model, bits) == (WIDTHS if bits == 3 else [(4, 4)] * len(REACHES))


def test_a_layer_without_rope_takes_no_part():
    found = widths(far_sighted("smollm3", no_rope_layers=[0, 1, 1, 1, 1, 1, 1]), 3)
    assert found[:2] == [(3, 3), (4, 4)]


def test_a_device_with_the_wider_layers_holds_more_of_the_cache():
    devices, reaches = (torch.device("cpu"), torch.device("meta")), (36, 2)
    layers = [PageNeeds(2, 64, 64, torch.float16, None, reach=reach) for reach in reaches for _ in range(2)]
    held = pools.Pools([Needs(devices[n // 2], each) for n, each in enumerate(layers)], (3, 3), None, 1)
    assert [held.share_of(each) for each in devices] == pytest.approx([8 / 14, 1 / 2])


def test_a_bias_is_no_reach():
    model = tiny_model(num_hidden_layers=4, attention_bias=True)
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.k_proj.bias.view(2, 32)[:, SLOW] = 2 * number + 2
    assert [values for _, values in widths(model, 3)] == [3] * 4


@pytest.mark.parametrize("bits", [(2, 2), (4, 4), (4, 3)])
def test_other_widths_are_the_same_in_all_layers(bits):
    assert widths(far_sighted(), bits) == [bits] * len(REACHES)


def test_both_routes_read_traded_pages_in_the_same_memory(device, monkeypatch):
    """Random weights have no facts to find and gain nothing, but they must do better than at 2 bits."""
    model, prompts = placed(far_sighted(initializer_range=0.04), device), (150, 150, 90)
    exact = own_logits(model, prompts, 30)

    def measured(bits):
        runner = runner_for(model, len(prompts), bits)
        found = fused_logits(runner, prompts, 30, chunk=70), own_logits(model, prompts, 30, bits)
        return runner.memory.pools.nbytes, *(float((each - exact).square().mean()) for each in found)

    nbytes, fused, hosted = measured(3)
    assert fused == pytest.approx(hosted, rel=0.25) and fused < measured(2)[1]
    monkeypatch.setattr(pools, "traded", lambda layers, widths: widths)
    assert nbytes == measured(3)[0]


LAYERS = st.tuples(
    st.floats(0, 40), st.sampled_from([None, None, 64]), st.sampled_from([2, 2, 4]), st.sampled_from([3, 3, 3, 5])
)


@given(st.lists(LAYERS, max_size=40))
def test_a_trade_keeps_the_size_and_passes_over_windows_and_widened_layers(drawn):
    layers = [PageNeeds(heads, 64, 64, torch.float16, window, reach=reach) for reach, window, heads, _ in drawn]
    before = [(key_bits, 3) for *_, key_bits in drawn]
    changes = [
        (layer, old, sum(new) - sum(old))
        for layer, old, new in zip(layers, before, traded(layers, before), strict=True)
        if new != old
    ]
    assert sum(layer.heads * change for layer, _, change in changes) == 0
    assert all(change and old == (3, 3) and not layer.window for layer, old, change in changes)
    givers, takers = ([layer.reach for layer, _, change in changes if change * sign > 0] for sign in (-1, 1))
    assert max(givers, default=0) < min(takers, default=1)
