"""Models, settings and histories of a cache that could give a wrong answer in silence."""

import copy
import math
import weakref

import pytest
import torch
from exl3_checkpoints import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_models import ID, scripted_model
from tiny_models import VOCABULARY, tiny_model
from transformers import DynamicCache

import tailbite
from tailbite import KVCache

TEXT = torch.randint(3, VOCABULARY, (2, 300), generator=torch.Generator().manual_seed(0))
LONG_ROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 16,
        "long_factor": [4.0] * 16,
        "rope_theta": 1e4,
    },
    "original_max_position_embeddings": 64,
}
MODELS = {
    "fused": ("llama", {}),
    "window": ("gemma3_text", {"sliding_window": 9}),
    "long rope": ("phi3", LONG_ROPE),
    "own code": ("olmo2", {}),
}


def generated(model, ids, count, **options):
    steps = tailbite.generate(model, ids, temperature=0, max_new_tokens=count, **{"stop_tokens": (), **options})
    return torch.stack(list(steps), 1)


def uncached(model, ids, count):
    for _ in range(count):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    return ids[:, -count:]


ACTIONS = st.one_of(
    st.tuples(st.sampled_from(["go on", "change", "shorten", "crop", "forward"]), st.sampled_from([1, 3, 20, 45, 90])),
    st.tuples(st.sampled_from(["reset", "another"]), st.sampled_from([5, 62, 130])),
)


@pytest.mark.parametrize("case", MODELS)
@settings(max_examples=12)
@given(st.lists(ACTIONS, min_size=2, max_size=5), st.booleans())
def test_any_history_of_a_cache_gives_the_uncached_tokens(case, actions, paged):
    torch.manual_seed(0)
    model, ids = tiny_model(MODELS[case][0], **MODELS[case][1]), TEXT[:, :50]
    cache = KVCache(model, bits=16) if paged else DynamicCache(config=model.config)
    for action, count in [("go on", 1), *actions]:
        noise = torch.randint(3, VOCABULARY, (2, count))
        if action == "go on":
            ids = torch.cat([ids, noise], 1)
        elif action == "change":
            ids = ids.clone()
            ids[1, -min(count, ids.shape[1])] = noise[1, 0]
        elif action == "shorten":
            ids = ids[:, : max(ids.shape[1] - count, 1)]
        elif action == "another":
            ids = noise
        elif action == "reset" and paged:
            cache.reset()
        elif action == "crop" and paged:
            cache.crop(-min(count, 45))
        elif action == "forward" and paged:
            model(noise, past_key_values=cache)
        answer = generated(model, ids, 4, cache=cache)
        assert torch.equal(answer, uncached(model, ids, 4))
        ids = torch.cat([ids, answer], 1)


@pytest.mark.parametrize("filler", ["padded", "another model", "the decoder alone", "unwatched", "another batch"])
def test_a_cache_that_was_filled_otherwise_is_computed_again(filler):
    model, other, ids = tiny_model(), tiny_model(seed=1), TEXT[:, :40]
    paged = filler not in ("unwatched", "another batch")
    cache, _ = KVCache(model, bits=16) if paged else DynamicCache(config=model.config), KVCache(other)
    if filler == "padded":
        generated(model, ids[:, :30], 1, cache=cache, attention_mask=torch.arange(30) >= torch.tensor([[0], [9]]))
    elif filler == "another model":
        generated(other, ids[:, :30], 1, cache=cache)
    else:
        runner = model.model if paged else model
        runner(TEXT[: 1 if filler == "another batch" else 2, 50:80], past_key_values=cache)
    assert torch.equal(generated(model, ids, 4, cache=cache), uncached(model, ids, 4))


@pytest.mark.parametrize("architecture", ["llama", "olmo2"])
def test_two_loops_on_one_cache_are_noticed(architecture):
    model = tiny_model(architecture)
    cache = KVCache(model)
    first, second = (tailbite.generate(model, TEXT[row, None, :9], cache=cache, stop_tokens=()) for row in (0, 1))
    next(first), next(second)
    with pytest.raises(tailbite.InputError, match="cache was changed"):
        next(first)


def test_a_cache_of_another_shape_is_refused():
    with pytest.raises(tailbite.InputError, match="another model"):
        tailbite.generate(tiny_model(), TEXT, cache=KVCache(tiny_model(head_dim=64)))


def test_a_watched_model_is_freed_at_once_and_can_be_copied():
    model = tiny_model()
    KVCache(model)
    twin, gone = copy.deepcopy(model), weakref.ref(model)
    del model
    assert gone() is None
    assert twin.generate(TEXT[:1, :5], past_key_values=KVCache(twin), max_new_tokens=2).shape == (1, 7)


def test_transformers_loop_refuses_a_cache_of_another_text():
    model = tiny_model()
    model.generate(TEXT[:1, :20], past_key_values=(cache := KVCache(model)), max_new_tokens=2)
    with pytest.raises(tailbite.InputError, match="another text"):
        model.generate(TEXT[1:, :40], past_key_values=cache, max_new_tokens=2)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}])
def test_a_model_saved_without_use_cache(options):
    model = tiny_model(use_cache=False)
    cache, ids = KVCache(model, bits=16), TEXT[:1, :8]
    found = model.generate(ids, past_key_values=cache, do_sample=False, max_new_tokens=12, eos_token_id=None, **options)
    assert torch.equal(found[:, 8:], uncached(model, ids, 12)) and cache.get_seq_length() == 19


@pytest.mark.parametrize("length", [101, 59])
def test_phi3_keeps_its_cache_where_longrope_switches(length):
    model = tiny_model("phi3", **LONG_ROPE)
    cache, ids = KVCache(model, bits=16), TEXT[:1, :length]
    found = model.generate(ids, past_key_values=cache, do_sample=False, max_new_tokens=12, eos_token_id=None)
    assert torch.equal(found[:, length:], uncached(model, ids, 12)) and cache.get_seq_length() == length + 11


def test_stop_tokens_are_numbers_and_the_configurations_count():
    model, ids = scripted_model("a", "A", "<turn>", eos_token_id=[2, ID["<turn>"]]), torch.tensor([[ID["a"]]])
    model.generation_config.eos_token_id = None
    assert generated(model, ids, 9, stop_tokens=None).tolist() == [[ID["A"], ID["<turn>"]]]
    for stop in (["</s>"], "</s>", b"</s>", [2.0]):
        with pytest.raises(tailbite.InputError, match="stop_tokens"):
            tailbite.generate(model, ids, stop_tokens=stop)


def test_a_model_that_needs_to_be_told_its_positions():
    sizes = {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
    model = tiny_model("bamba", initializer_range=0.2, **sizes)
    assert torch.equal(generated(model, TEXT[:, :20], 8), uncached(model, TEXT[:, :20], 8))


def test_heads_whose_size_differs_by_layer():
    sizes = {"global_head_dim": 64, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
    model = tiny_model("gemma4_text", layer_types=["sliding_attention", "full_attention"], **sizes)
    expected = uncached(model, TEXT[:, :20], 4)
    for cache in (None, KVCache(model, bits=16)):
        assert torch.equal(generated(model, TEXT[:, :20], 4, cache=cache), expected)


@pytest.mark.parametrize("bits", [8, "fp8"])
@pytest.mark.parametrize(("grown", "shrunk"), [("v_proj", "o_proj"), ("k_proj", "q_proj")])
def test_keys_and_values_past_the_range_of_fp16(device, bits, grown, shrunk):
    model, ids = tiny_model().to(device), TEXT[:, :90].to(device)
    usual = relative_error(model(ids, past_key_values=KVCache(model, bits=bits)).logits, model(ids).logits)
    for block in model.model.layers:
        getattr(block.self_attn, grown).weight *= 2**18
        getattr(block.self_attn, shrunk).weight /= 2**18
    assert relative_error(model(ids, past_key_values=KVCache(model, bits=bits)).logits, model(ids).logits) < 1.5 * usual
    assert torch.equal(generated(model, ids, 1, cache=KVCache(model, bits=8)), uncached(model, ids, 1))


def test_values_that_overflow_unforeseen_stay_finite(device):
    model, ids = tiny_model().to(device), TEXT[:, :50].to(device)
    cache = KVCache(model)
    model.model.layers[0].self_attn.v_proj.weight *= 1e6
    assert model(ids, past_key_values=cache).logits.isfinite().all()


def divergence(model, **options):
    expected = model(TEXT).logits.log_softmax(-1)
    found = model(TEXT, past_key_values=KVCache(model, **options)).logits.log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


@pytest.mark.parametrize(
    ("channel", "bias", "options"),
    [
        *((channel, 400, {}) for channel in (0, 3, 8, 15, 17, 44, 63)),
        (1, 30, {}),
        (1, 100, {}),
        (1, 400, {"bits": "fp8"}),
        (1, 400, {"bits": 2}),
        (15, 100, {"exact_tokens": 0}),
    ],
)
def test_a_large_key_bias_costs_little(channel, bias, options):
    usual = divergence(tiny_model("qwen2"), **options)
    for layers in ([0], [1], [0, 1]):
        model = tiny_model("qwen2")
        for layer in layers:
            model.model.layers[layer].self_attn.k_proj.bias[channel] = bias
        assert divergence(model, **options) < 4 * usual


@pytest.mark.parametrize("architecture", ["qwen2", "gpt_neox"])
def test_a_layer_whose_queries_magnify_errors_gets_the_bits_that_it_needs(architecture, monkeypatch):
    """As in Pythia-410m, a query is huge where the keys do not vary, so that only their rounding meets it."""
    model = tiny_model(architecture, num_key_value_heads=4)
    if architecture == "qwen2":
        attention = model.model.layers[1].self_attn
        bias, keys = attention.q_proj.bias.view(4, 32), attention.k_proj.weight.view(4, 32, -1)
    else:
        joined = model.gpt_neox.layers[1].attention.query_key_value
        bias, keys = joined.bias.view(4, 3, 32)[:, 0], joined.weight.view(4, 3, 32, -1)[:, 1]
    bias[2, 31], keys[2, [15, 31]] = 250, 0
    for bits, wider in {4: (7, 5), 7: (8, 8), "fp8": (8, 8)}.items():
        assert [layer.bits for layer in KVCache(model, bits=bits).batch.memory.pools.paged] == [(bits, bits), wider]
    widened = divergence(model)
    monkeypatch.setattr("tailbite.memory.magnitudes._HARMLESS_SHARPNESS", math.inf)
    assert widened < divergence(model) / 4


def test_an_ordinary_bias_and_one_that_centring_takes_off_cost_no_memory():
    sizes = []
    for architecture, bias in (("llama", None), ("qwen2", 3), ("qwen2", 400)):
        model = tiny_model(architecture, rope_parameters={"rope_type": "default", "rope_theta": 1e7})
        if bias:
            model.model.layers[1].self_attn.k_proj.bias[0 if bias == 3 else 15] = bias
        model(TEXT, past_key_values=(cache := KVCache(model)))
        sizes.append(cache.nbytes)
    assert len(set(sizes)) == 1


def test_a_large_batch_on_a_cpu_is_cut_into_no_more_pieces_than_its_share(monkeypatch):
    from tailbite.attention.cpu import blocks as cpu

    model, pieces, usual = tiny_model(num_hidden_layers=1), [], cpu.run
    monkeypatch.setattr(cpu, "run", lambda problem, *rest: (pieces.append(problem.requests), usual(problem, *rest)))
    counts = []
    for batch in (16, 160):
        generated(model, torch.randint(3, VOCABULARY, (batch, 200)), 1)
        counts.append(sum(pieces))
        pieces.clear()
    assert counts[1] <= 12 * counts[0]


def test_the_tokens_that_a_model_suppresses_are_not_chosen():
    model, prompt = tiny_model(), TEXT[:1, :20]
    model.generation_config.suppress_tokens = usual = uncached(model, prompt, 1)[0].tolist()
    expected = model.generate(prompt, do_sample=False, max_new_tokens=4, eos_token_id=None)[:, 20:]
    assert torch.equal(generated(model, prompt, 4), expected) and expected[0, 0] != usual[0]
    with tailbite.Engine(model) as engine:
        options = {"max_new_tokens": 4, "temperature": 0, "stop_tokens": ()}
        assert engine.generate([prompt[0]], **options)[0].tokens == expected[0].tolist()
        assert engine.generate([prompt[0]], logit_bias={usual[0]: 0}, **options)[0].tokens[:1] == usual


def test_a_cache_rounds_alike_whatever_the_model_has_run_before():
    model, found = tiny_model("phi3", **LONG_ROPE), []
    for _ in range(2):
        found.append(model(TEXT[:1, :90], past_key_values=KVCache(model, bits=2)).logits)
    assert torch.equal(*found)
