"""DeepSeek-V4 as a whole model, on each route, against transformers' own code.

FP8 keys move the logits by a few percent, which would hide a fault. So in most tests transformers rounds its keys and
the indexer's queries as we do. A value at a tie may still round the other way, and then an indexer or a router may
choose otherwise: the median error is held tightly, and all but a few tokens' loosely.
"""

import copy
import functools
import logging
import pickle

import published_models
import pytest
import torch
from families.test_mlps import plain_model
from fused_models import TOKENS, fused_logits, placed, runner_for
from safetensors.torch import load_file
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

import tailbite
from tailbite import Engine, KVCache
from tailbite.deepseek_v4 import attention, choose_entries
from tailbite.deepseek_v4.caches import codes
from tailbite.engine.buckets import Buckets
from tailbite.families.choice import fused
from tailbite.families.parts import NotFused
from tailbite.memory.step import Shape

GREEDY, LENGTH = {"temperature": 0, "stop_tokens": ()}, 300


def tiny(**changes):
    """With fewer heads, the indexer would often score several entries 0, and choose among them in its own way."""
    torch.manual_seed(0)
    model = plain_model("deepseek_v4", **{"head_dim": 512, "index_n_heads": 16, **changes})
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
        elif "proj" in name or name.endswith("fn"):
            weight.normal_(0, weight.shape[-1] ** -0.5)
    return model


@torch.no_grad()
def rounding_logits(model, tokens):
    """Keys have an axis of one head; the indexer's have 128 channels."""

    def turned(x, *given, **named):
        y = usual(x, *given, **named).bfloat16()
        if y.shape[-1] == codes.INDEXER_SIZE:
            values, scales = codes.quantize(y.float())
            return values.float() * scales
        if y.shape[1] == 1:
            keys = torch.nn.functional.pad(y, (codes.KEY_SIZE - y.shape[-1], 0)).flatten(0, 2)
            y = codes.decode_keys(*codes.encode_keys(keys))[:, -y.shape[-1] :].view(y.shape)
        return y.float()

    def attended(*given, **named):
        return attend(*given, **named)[0].bfloat16().float(), None

    usual, attend = modeling.apply_rotary_pos_emb, modeling.eager_attention_forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling, "apply_rotary_pos_emb", turned)
        patch.setattr(modeling, "eager_attention_forward", attended)
        return model(tokens, use_cache=False).logits


@functools.cache
def expected():
    return rounding_logits(tiny(), TOKENS[:3, :LENGTH])


@pytest.fixture(scope="module")
def model(device):
    return placed(tiny(), device)


@pytest.fixture(scope="module")
def exact_model(device):
    """In fp32 on a GPU too. Rounding the weights to fp16 changes FP8 codes, which moves the oracle itself by 0.019."""
    return tiny().to(device)


def errors(found, wanted):
    return ((found.float().cpu() - wanted).norm(dim=-1) / wanted.norm(dim=-1)).flatten()


def assert_close(found, wanted, model):
    found, limit = errors(found, wanted), 0.005 if model.device.type == "cpu" else 0.02
    assert found.median() < limit and found.quantile(0.9) < 3 * limit


def assert_fused_agrees(runner, model, wanted, prompts, steps, chunk):
    found = fused_logits(runner, prompts, steps, chunk)
    assert_close(found, torch.stack([wanted[row, n - 1 : n + steps] for row, n in enumerate(prompts)]), model)


def test_prompts_in_chunks_beside_answers(model):
    """The answers pass the window, the indexer's 32 entries, and the ends of both kinds of page."""
    assert_fused_agrees(runner_for(model, 3), model, expected(), (3, 250, 123), 12, 37)


def test_a_step_in_pieces_with_idle_rows_as_a_graph_has_them(model, monkeypatch):
    def choose(queries, weights, cache, table, *given, **named):
        scores.append(len(queries) * table.shape[1] * cache.block_size)
        return choose_entries(queries, weights, cache, table, *given, **named)

    runner, buckets, scores = runner_for(model, 5), Buckets(5, 400, on_gpu=True), []
    fitting = Shape.fitting
    monkeypatch.setattr(Shape, "fitting", lambda *given: buckets.holding(fitting(*given)))
    monkeypatch.setattr(attention, "PIECE_SCORES", 3000)
    monkeypatch.setattr(attention, "choose_entries", choose)
    assert_fused_agrees(runner, model, expected(), (3, 250, 123), 8, 70)
    assert 2000 < max(scores) <= 3000


def test_a_last_block_that_routes_by_token(device):
    model = tiny(num_hidden_layers=1, compress_ratios=[4])
    wanted = rounding_logits(model, TOKENS[:2, :160])
    assert_fused_agrees(runner_for(model := placed(model, device), 2), model, wanted, (150, 9), 4, 100)


def test_the_models_own_code_takes_a_kv_cache_with_padding(exact_model):
    model = exact_model
    cache, mask = KVCache(model), torch.ones(2, LENGTH, dtype=int, device=model.device)
    tokens, mask[1, :9] = torch.stack([TOKENS[0, :LENGTH], TOKENS[1].roll(9)[:LENGTH]]).to(model.device), 0
    cuts = (0, 20), (20, 21), (21, 259), (259, 260), (260, LENGTH)
    found = torch.cat([model(tokens[:, a:b], mask[:, :b], past_key_values=cache).logits for a, b in cuts], 1)
    assert_close(found[0], expected()[0], model)
    assert_close(found[1, 9:], expected()[1, :-9], model)


@pytest.mark.parametrize("end", [127, 255])
def test_a_draft_that_completes_entries_is_taken_back(exact_model, end):
    model = exact_model
    cache, text = KVCache(model), TOKENS[:1].to(model.device)
    next(tailbite.generate(model, text[:, : end - 2], cache=cache, max_new_tokens=1, **GREEDY))
    with pytest.raises(tailbite.UnsupportedError, match="activate_past_recording"):
        cache.crop(-3)
    cache.activate_past_recording(6)
    plain = copy.deepcopy(cache)
    model(text[:, end - 2 : end], past_key_values=plain)
    for piece in text[:, end - 2 : end], text[:, :4], text[:, 4:5], text[:, 5:6]:
        model(piece, past_key_values=cache)
    cache.crop(-6)
    found, wanted = (model(text[:, end : end + 20], past_key_values=each).logits for each in (cache, plain))
    assert torch.equal(found, wanted)
    assert_close(found, expected()[:1, end : end + 20], model)


def test_beams_and_pickled_copies_take_their_records_along():
    model, text = tiny(), TOKENS[:1, :130]
    cache = KVCache(model)
    model(text, past_key_values=cache)
    twin = pickle.loads(pickle.dumps(cache))
    twin.batch_repeat_interleave(2)
    tails = torch.stack([TOKENS[1, :10], TOKENS[0, 130:140]])
    found = torch.cat([model(piece, past_key_values=twin).logits for piece in tails.split(5, 1)], 1)
    assert_close(found[1], expected()[0, 130:140], model)
    assert model.generate(text, past_key_values=KVCache(model), max_new_tokens=3, num_beams=2).shape == (1, 133)


def test_a_next_turn_computes_only_what_is_new_and_at_most_a_page(model):
    text = TOKENS[0].tolist()
    with Engine(model, cache_tokens=4096, max_batch=4) as engine:
        assert engine.is_fused
        engine.generate([text[:210]], max_new_tokens=1, **GREEDY)
        prompts = [text[:260], text[:200] + text[:50], text[:290], text[:205], text[:215], TOKENS[1, :50].tolist()]
        answers = engine.generate(prompts, max_new_tokens=1, logprobs=20, **GREEDY)
        assert engine.statistics().pages_in_use == 0
    assert [each.cached_tokens >= n for each, n in zip(answers, (210, 192, 210, 192, 210, 0), strict=True)] == [
        True
    ] * 6
    found, wanted = [], []
    for row, number in (0, 0), (0, 2), (0, 3), (0, 4), (1, 5):
        tokens, values = zip(*answers[number].logprobs[0].top, strict=True)
        found.append(torch.tensor(values))
        wanted.append(expected()[row, len(prompts[number]) - 1].log_softmax(0)[list(tokens)])
    assert_close(torch.stack(found), torch.stack(wanted), model)


def test_the_published_form_in_float16_has_projections_in_float32(tmp_path, device):
    folder = published_models.write("deepseek_v4", tmp_path, plain=True)
    load = functools.partial(modeling.DeepseekV4ForCausalLM.from_pretrained, folder)
    wanted, model = rounding_logits(load(dtype=torch.float32), TOKENS[:1, :150]), load(dtype=torch.float16).to(device)
    assert_fused_agrees(runner_for(model, 1), model, wanted, (140,), 6, 100)


def test_exllamav3s_checkpoint(shared, device):
    folder = shared / "golden/families/deepseek_v4"
    model, recorded = tailbite.load(folder, device=device), load_file(f"{folder}-logits.safetensors")
    found = model(recorded["input_ids"].to(device), past_key_values=KVCache(model, bits="fp8")).logits
    assert errors(found, recorded["logits"].float()).median() < 0.015  # most of which is FP8
    wanted, runner = rounding_logits(tailbite.load(folder, device="cpu"), TOKENS[:2, :160]), runner_for(model, 2)
    assert not runner.decoder.is_opaque
    assert_fused_agrees(runner, model, wanted, (150, 20), 6, 64)


def test_other_bits_are_told_to_have_no_effect(caplog):
    with caplog.at_level(logging.WARNING, "tailbite"):
        assert KVCache(tiny()).bits == ("fp8", "fp8") and not caplog.text
        assert KVCache(tiny(), bits=3).bits == ("fp8", "fp8")
    assert "FP8 by design" in caplog.text


@pytest.mark.parametrize(("changes", "reason"), [({"hc_mult": 2}, "2 streams"), ({"index_head_dim": 64}, "index_head")])
def test_sizes_that_the_kernels_lack_are_named(changes, reason):
    model = tiny(**changes)
    with pytest.raises(NotFused, match=reason):
        fused(model)
    with pytest.raises(tailbite.UnsupportedError, match=reason):
        KVCache(model)
