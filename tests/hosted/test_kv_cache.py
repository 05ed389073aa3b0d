import copy
import pickle

import pytest
import torch
from exl3_checkpoints import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import ARCHITECTURES, VOCABULARY, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import tailbite
from tailbite import KVCache
from tailbite.memory import pools as cache_memory

GREEDY = {"do_sample": False, "max_new_tokens": 8, "min_new_tokens": 8}


def tokens(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length))


def placed(model, device):
    """The model as users run it there, and the error allowed to a cache that does not round."""
    return (model, 1e-4) if device.type == "cpu" else (model.to(device, torch.float16), 1e-2)


def feed(model, cache, ids, cuts, mask=None):
    """The logits of `ids`, given in pieces that end at `cuts`."""
    pieces = []
    for start, stop in zip([0, *cuts], [*cuts, ids.shape[1]], strict=True):
        padding = {}
        if mask is not None:
            padding = {"attention_mask": mask[:, :stop], "position_ids": (mask.cumsum(1) - 1).clamp(0)[:, start:stop]}
        pieces.append(model(ids[:, start:stop], past_key_values=cache, **padding).logits)
    return torch.cat(pieces, 1)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        *((architecture, {}) for architecture in ARCHITECTURES),
        ("mistral", {"sliding_window": 9}),
        ("gemma3_text", {"sliding_window": 9}),
        ("gemma2", {"sliding_window": 9, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8}),
        ("gpt_oss", {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
)
def test_unrounded_pages_give_the_models_own_logits(device, architecture, overrides):
    model, bound = placed(tiny_model(architecture, **overrides), device)
    model.set_attn_implementation("eager")  # the only one of transformers' own that applies caps and sinks
    ids = tokens(2, 70).to(device)
    expected = model(ids).logits
    assert relative_error(feed(model, KVCache(model, bits=16), ids, [40, 63, 64, 65]), expected) < bound


def test_error_and_size_follow_the_bits(device):
    model, _ = placed(tiny_model(), device)
    ids = tokens(1, 128).to(device)
    expected, errors = model(ids).logits, {}
    for bits in (8, (8, 4), 4):
        cache = KVCache(model, bits=bits, exact_tokens=0)
        errors[bits] = relative_error(model(ids, past_key_values=cache).logits, expected)
        assert cache.nbytes == 2 * 128 * 64 * sum(width + 0.5 for width in cache.bits) / 8
    assert 1e-3 < errors[8] < 0.02 < errors[8, 4] < errors[4] < 0.25


@pytest.mark.parametrize(("bits", "rounding"), [(16, 0), (8, 1e-2)])
def test_padding_anywhere_leaves_each_row_as_if_alone(device, bits, rounding):
    model, bound = placed(tiny_model(), device)
    ids, mask = tokens(4, 72).to(device), torch.ones(4, 72, dtype=torch.int64, device=device)
    mask[1, :69] = mask[2, 10:30] = mask[3, 50:] = 0
    cache = KVCache(model, bits=bits)
    logits = feed(model, cache, ids, [20, 70, 71], mask)
    assert logits.isfinite().all()
    assert cache.get_seq_length() == 72
    for row, real in enumerate(mask.bool()):
        alone = model(ids[row, real][None], past_key_values=KVCache(model, bits=bits)).logits[0]
        assert relative_error(logits[row, real], alone) < bound + rounding


def test_padding_takes_no_pages(model):
    mask = torch.ones(2, 256, dtype=torch.int64)
    mask[1, :250] = 0
    cache = KVCache(model, bits=8, exact_tokens=0)
    model(tokens(2, 256), attention_mask=mask, past_key_values=cache)
    assert cache.nbytes == (4 + 1) * 64 * 2 * 2 * 64 * 8.5 / 8


@pytest.mark.parametrize(
    "method",
    [{}, {"do_sample": True}, {"num_beams": 3, "num_return_sequences": 2}, {"prefill_chunk_size": 25}],
    ids=["greedy", "sampling", "beams", "chunks"],
)
def test_transformers_decoding_methods(model, method):
    inputs = {"input_ids": tokens(2, 60), "attention_mask": torch.ones(2, 60, dtype=torch.int64)}
    inputs["attention_mask"][1, :17] = 0
    results = []
    for cache in (DynamicCache(), KVCache(model, bits=16)):
        torch.manual_seed(1)
        results.append(model.generate(**inputs, past_key_values=cache, **{**GREEDY, **method}))
    assert torch.equal(*results)


def test_a_packed_cache_gives_the_same_text_with_an_assistant():
    model, ids = tiny_model("gemma3_text", sliding_window=40), tokens(1, 30)
    assistant, options = tiny_model(seed=1), {**GREEDY, "max_new_tokens": 25, "min_new_tokens": 25}
    assistant.generation_config.assistant_confidence_threshold = 0  # so that it drafts its 20 tokens
    assisted = model.generate(ids, past_key_values=KVCache(model, bits=2), assistant_model=assistant, **options)
    assert torch.equal(assisted, model.generate(ids, past_key_values=KVCache(model, bits=2), **options))


def test_beams_on_a_packed_cache_score_as_each_would_alone(model):
    ids, cache = tokens(1, 33), KVCache(model, bits=3)
    found = model.generate(
        ids, past_key_values=cache, num_beams=3, num_return_sequences=3, length_penalty=0.0, output_scores=True,
        return_dict_in_generate=True, **GREEDY,
    )  # fmt: skip
    scores = model(found.sequences, past_key_values=KVCache(model, bits=3)).logits.log_softmax(-1)
    expected = scores[:, 32:-1].gather(2, found.sequences[:, 33:, None]).sum((1, 2))
    torch.testing.assert_close(found.sequences_scores, expected, atol=0.02, rtol=0)


def test_beam_search_keeps_one_copy_of_its_prompt(model):
    cache = KVCache(model, bits=16)
    model.generate(tokens(1, 640), past_key_values=cache, num_beams=3, **GREEDY)
    assert cache.nbytes <= (10 + 2 * 3) * 64 * 2 * 2 * 64 * 4


def test_rows_continue_a_common_prefix(model):
    cache, prefix = KVCache(model), tokens(1, 140)
    ids = torch.cat([prefix.expand(3, -1), tokens(3, 4)], 1)
    model(prefix, past_key_values=cache)
    cache.batch_repeat_interleave(3)
    shared = model.generate(ids, past_key_values=cache, **GREEDY)
    assert cache.batch.memory.pools.paged[0].pages.count == 2 + 3
    assert torch.equal(shared, model.generate(ids, past_key_values=KVCache(model), **GREEDY))


def test_turns_continue_where_the_last_one_ended(model):
    cache, text = KVCache(model), tokens(1, 5)
    for _ in range(3):
        text = model.generate(torch.cat([text, tokens(1, 14)], 1), past_key_values=cache, **GREEDY)
    assert torch.equal(text, model.generate(text[:, :-8], past_key_values=KVCache(model), **GREEDY))


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("mistral", {}),
        ("gemma2", {"attn_logit_softcapping": 1.0}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
)
def test_packed_pages_behind_a_window_are_freed(device, architecture, overrides):
    model, bound = placed(tiny_model(architecture, sliding_window=70, **overrides), device)
    model.set_attn_implementation("eager")
    ids, cache = tokens(1, 650).to(device), KVCache(model, bits=8)
    assert relative_error(feed(model, cache, ids, [500, 639, 640, 641]), model(ids).logits) < bound + 0.01
    pages = [layer.pages.count for layer in cache.batch.memory.pools.paged]
    assert pages[0] <= 5
    assert pages[1] == (pages[0] if architecture == "mistral" else 11)


def test_assisted_decoding_crops_rejected_tokens(model):
    ids = tokens(1, 60)
    assisted = model.generate(
        ids, past_key_values=KVCache(model, bits=16), assistant_model=tiny_model(seed=1), **GREEDY
    )
    assert torch.equal(assisted, model.generate(ids, **GREEDY))


ACTIONS = st.one_of(
    st.tuples(st.just("feed"), st.sampled_from([1, 2, 31, 63, 64])),
    st.tuples(st.just("crop"), st.integers(1, 70)),
    st.tuples(st.just("select"), st.lists(st.integers(0, 2), min_size=1, max_size=3)),
)


@settings(max_examples=15)
@given(st.lists(ACTIONS, min_size=3, max_size=7), st.sampled_from([None, 600]))
def test_any_history_of_feeding_cropping_and_selecting(model, actions, max_tokens):
    cache, ids = KVCache(model, bits=16, max_tokens=max_tokens), tokens(2, 0)
    for action, argument in [("feed", 65), *actions, ("feed", 2)]:
        if action == "feed":
            ids = torch.cat([ids, tokens(len(ids), argument)], 1)
            logits = model(ids[:, -argument:], past_key_values=cache).logits
        elif action == "crop":
            ids = ids[:, :-argument]
            cache.crop(-argument)
        else:
            rows = torch.tensor(argument) % len(ids)
            ids = ids[rows]
            cache.batch_select_indices(rows)
        assert cache.get_seq_length() == ids.shape[1]
    assert relative_error(logits, model(ids).logits[:, -2:]) < 1e-4
    cache.reset()
    assert cache.batch.memory.pools.tables[0].used == 0


def test_beams_share_their_prompt(device):
    model, bound = placed(tiny_model(), device)
    cache, ids, ends = KVCache(model, bits=16), tokens(1, 200).to(device), tokens(3, 1).to(device)
    model(ids, past_key_values=cache)
    alone = cache.nbytes
    cache.batch_repeat_interleave(3)
    logits = model(ends, past_key_values=cache).logits
    assert cache.nbytes == alone * 6 // 4
    assert relative_error(logits, model(torch.cat([ids.expand(3, -1), ends], 1)).logits[:, -1:]) < bound


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_the_model_goes_on_working_without_it(implementation):
    model = tiny_model("gemma3_text", sliding_window=4)
    model.set_attn_implementation(implementation)
    inputs = {"input_ids": tokens(2, 9), "attention_mask": torch.tensor([[1] * 9, [0] * 3 + [1] * 6])}

    def ordinary():
        return model(**inputs, use_cache=False).logits, model.generate(**inputs, **GREEDY)

    before = ordinary()
    model(**inputs, past_key_values=KVCache(model))
    assert all(map(torch.equal, before, ordinary()))


def test_a_copy_is_independent_and_modes_may_alternate(model):
    cache, ids = KVCache(model, bits=16), tokens(1, 12)
    with torch.inference_mode():
        model(ids[:, :8], past_key_values=cache)
    twin = copy.deepcopy(cache)
    model(tokens(1, 4), past_key_values=cache)
    assert relative_error(model(ids[:, 8:], past_key_values=twin).logits, model(ids).logits[:, 8:]) < 1e-4


def test_a_copy_made_between_two_steps_goes_on_like_the_original(model):
    cache, ids = KVCache(model), tokens(1, 44)
    feed(model, cache, ids[:, :41], [40])
    with torch.inference_mode():
        twins = [copy.deepcopy(cache)]
    twins.append(pickle.loads(pickle.dumps(cache)))
    expected = feed(model, cache, ids[:, 41:], [1, 2])
    for twin in twins:
        assert torch.equal(feed(model, twin, ids[:, 41:], [1, 2]), expected)


@pytest.mark.parametrize("bits", [16, 8])
def test_autocast_adds_no_more_than_its_own_error(model, bits):
    ids = tokens(1, 42)
    expected = model(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        own, found = model(ids).logits, feed(model, KVCache(model, bits=bits), ids, [40, 41])
    assert relative_error(found, expected) < 1.2 * relative_error(own, expected)


def test_a_cache_with_other_layers_than_the_model_is_refused(model):
    deeper = tiny_model(num_hidden_layers=3)
    for runner, cache in ((model, KVCache(deeper)), (deeper, KVCache(model))):
        with pytest.raises(tailbite.InputError, match="made for"):
            runner(tokens(1, 4), past_key_values=cache)
    del deeper.model.layers[2]
    with pytest.raises(tailbite.InputError, match="correct num_hidden_layers"):
        KVCache(deeper)


def test_failed_passes_leave_the_cache_usable(model, monkeypatch):
    cache, ids = KVCache(model, bits=16, max_tokens=10), tokens(1, 10)
    model(ids[:, :6], past_key_values=cache)
    with pytest.raises(tailbite.CapacityError, match="holds 10 tokens"):
        model(tokens(1, 5), past_key_values=cache)
    with pytest.raises(tailbite.InputError, match="1 sequences"):
        model(tokens(2, 1), past_key_values=cache)
    with pytest.raises(tailbite.InputError, match="differs"):
        model(tokens(1, 1), attention_mask=torch.tensor([[0] + [1] * 6]), past_key_values=cache)
    with pytest.raises(tailbite.InputError, match="must cover"):
        model(tokens(1, 2), attention_mask=torch.ones(1, 2), past_key_values=cache)

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.model.layers[0].mlp, "forward", interrupt)
        model(tokens(1, 3), past_key_values=cache)
    assert relative_error(model(ids[:, 6:], past_key_values=cache).logits, model(ids).logits[:, 6:]) < 1e-4


def test_a_cache_that_cannot_grow_says_what_fits(model, monkeypatch):
    cache = KVCache(model)
    model(tokens(1, 60), past_key_values=cache)
    monkeypatch.setattr(cache_memory, "free_bytes", lambda device: 0)
    with pytest.raises(tailbite.CapacityError, match="only 64 fit"):
        model(tokens(1, 5), past_key_values=cache)
    model(tokens(1, 4), past_key_values=cache)
    assert cache.get_seq_length() == 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 1}, "bits"),
        ({"bits": 4.5}, "bits"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**15}, "fit"),
        ({"max_tokens": 2**30, "bits": 16}, r"only \d+ fit"),
        ({"exact_tokens": 37}, "exact_tokens"),
        ({"exact_tokens": True}, "exact_tokens"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(tailbite.TailbiteError, match=message):
        KVCache(model, **options)


def test_attention_that_is_not_served_is_refused(model):
    ids = tokens(1, 4)
    with pytest.raises(tailbite.UnsupportedError, match="MLA"):
        KVCache(tiny_model("minicpm3", q_lora_rank=8, kv_lora_rank=8))
    with pytest.raises(tailbite.UnsupportedError, match="masks"):
        model(ids, attention_mask=torch.ones(1, 1, 4, 4, dtype=torch.bool), past_key_values=KVCache(model))
    with pytest.raises(tailbite.UnsupportedError, match="another model"):
        tiny_model()(ids, past_key_values=KVCache(model))
    for architecture, overrides in (("diffllama", {}), ("gemma3_text", {"use_bidirectional_attention": True})):
        other = tiny_model(architecture, **overrides)
        with pytest.raises(tailbite.UnsupportedError, match="own cache"):
            other(ids, past_key_values=KVCache(other))


def test_a_model_whose_rope_pairs_neighbours_loses_no_more_than_its_twin():
    """Ernie is a Llama with the channels of its queries and keys in another order."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "head_dim": 64, "max_position_embeddings": 512}
    sizes |= {"initializer_range": 0.08, "tie_word_embeddings": False}
    sizes |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    llama = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", attention_bias=True, mlp_bias=True, **sizes))
    ernie = AutoModelForCausalLM.from_config(AutoConfig.for_model("ernie4_5", use_bias=True, **sizes))
    weights, ids = llama.state_dict(), tokens(2, 256)
    weights["model.layers.0.self_attn.k_proj.bias"].view(2, 64)[:, 20:24] = 6  # in channels that turn slowly
    for name in [name for name in weights if "q_proj" in name or "k_proj" in name]:
        weights[name] = weights[name].unflatten(0, (2, 2, 32)).transpose(1, 2).flatten(0, 2)
    ernie.load_state_dict(weights)
    with torch.no_grad():
        exact = llama.model(ids)[0]
        halves, neighbours = (
            relative_error(each.model(ids, past_key_values=KVCache(each, bits=4))[0], exact) for each in (llama, ernie)
        )
    assert neighbours < 1.1 * halves
