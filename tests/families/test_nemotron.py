"""Mamba-2 between blocks that keep nothing, against transformers' own code."""

from random import Random

import pytest
import torch
from fused_models import TOKENS, assert_agrees, placed
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import tiny_model
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from tailbite import KVCache, UnsupportedError, load
from tailbite.families.choice import fused
from tailbite.recurrent import mamba
from tailbite.recurrent.log import Log
from tailbite.recurrent.rule import Batch


@pytest.fixture(scope="module")
def model(device):
    """Its states fade slowly, so that one which is lost or mixed up shows in the logits."""
    model = tiny_model("nemotron_h")
    for layer in model.model.layers[::3]:
        layer.mixer.A_log.copy_(torch.linspace(-4, 1, 6))
        layer.mixer.dt_bias.fill_(-1)
    return placed(model, device)


def test_prompts_in_chunks_beside_answers_give_transformers_logits(model):
    assert_agrees(model, prompts=(3, 190, 41), chunk=150)


def test_time_steps_have_no_floor(tmp_path):
    """transformers 5.17 takes time_step_min for one, which the published models were not trained with."""
    models = []
    for least in 0.001, 0.5:
        model = tiny_model("nemotron_h", time_step_min=least)
        for layer in model.model.layers[::3]:
            layer.mixer.dt_bias.fill_(-4)
        model.save_pretrained(tmp_path / str(least))
        models.append(load(tmp_path / str(least), device="cpu"))
    assert torch.equal(*(each(TOKENS[:1, :20]).logits for each in models))
    assert_agrees(models[1])


def test_the_models_own_code_takes_a_kv_cache_with_padding(model):
    tokens, mask = TOKENS[:2, :60].to(model.device), torch.ones(2, 60, dtype=int, device=model.device)
    cache, mask[1, :9] = KVCache(model, bits=8), 0
    cuts = (0, 50), (50, 51), (51, 60)
    found = torch.cat(
        [model(tokens[:, a:b], attention_mask=mask[:, :b], past_key_values=cache).logits for a, b in cuts], 1
    )
    for row, start in enumerate((0, 9)):
        expected = model(tokens[row : row + 1, start:], use_cache=False).logits[0]
        assert (found[row, start:] - expected).norm() < 0.01 * expected.norm()
    with pytest.raises(UnsupportedError, match="activate_past_recording"):
        cache.crop(-1)


@settings(max_examples=6)
@given(undo=st.sampled_from([1, 3, 70]), seed=st.integers(0, 1000))
def test_recorded_tokens_are_cropped_with_no_trace(model, undo, seed):
    random, cache, text = Random(seed), KVCache(model, bits=16), TOKENS[:2].to(model.device)
    found, length = [model(text[:, :5], past_key_values=cache).logits], 5
    for turn in range(4):
        cache.activate_past_recording(undo + turn // 2)
        right, wrong = random.choice([0, 1, 2, 80]), random.randint(1, undo)
        tokens = torch.cat([text[:, length : length + right], text[:, -wrong:]], 1)
        pieces = tokens.tensor_split(min(random.randint(1, 3), right + wrong), 1)
        found.append(torch.cat([model(each, past_key_values=cache).logits for each in pieces], 1)[:, :right])
        cache.crop(-wrong)
        length += right
    found.append(model(text[:, length : length + 1], past_key_values=cache).logits)
    expected = model(text[:, : length + 1], use_cache=False).logits
    errors = (torch.cat(found, 1) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < (1e-4 if model.dtype == torch.float32 else 0.02)


@pytest.mark.parametrize("undo", [0, 3])
def test_idle_sequences_change_nothing_and_no_shape_depends_on_data(model, undo):
    layer, device = fused(model).blocks[0].mixer.constants, model.device
    states = [torch.randn(20, *shape, device=device) for shape, _ in layer.needs().values()]
    records = torch.randn(20, 1, undo, layer.record, device=device)
    inputs = torch.randn(100, model.model.layers[0].mixer.in_proj.out_features, device=device)
    inputs[90:] = torch.nan

    def arguments(idle):
        lists = [6] * 17 + [0] * idle, [*range(17), *[0] * idle], [17, 87, 90] + [90] * idle
        lists += [18, 17] + [0] * idle, [75, 8] + [0] * idle
        batch = Batch(*(torch.tensor(each, device=device).int() for each in lists), 100 if idle else 70)
        log = Log(records.clone(), torch.full((20, 1), 5 - undo, device=device).int()) if undo else None
        return layer, inputs, batch, *(each.clone() for each in states), log

    exact, roomy = arguments(0), arguments(17)
    found, expected = mamba.advance(*roomy), mamba.advance(*exact)
    torch.testing.assert_close((found, *roomy[3:]), (expected, *exact[3:]), atol=1e-4, rtol=1e-4)
    assert not found[90:].any() and torch.equal(roomy[3][19], states[0][19])
    with FakeTensorMode() as mode:  # which refuses to give the host any value
        assert mamba.advance(*tree_map_only(torch.Tensor, mode.from_tensor, roomy)).shape == found.shape
