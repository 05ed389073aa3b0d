import warnings

import pytest
import torch
from exl3_checkpoints import write_exl3
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import VOCABULARY, tiny_model, tiny_tokenizer
from transformers import DynamicCache

import tailbite
from tailbite.engine.text import Detokenizer

PROMPT = torch.randint(3, VOCABULARY, (2, 60), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


def run(model, ids, **options):
    options = {"temperature": 0, "max_new_tokens": 8, "stop_tokens": (), **options}
    return torch.stack(list(tailbite.generate(model, ids, **options)), 1)


@pytest.mark.parametrize("paged", [True, False])
def test_greedy_tokens_are_those_of_transformers(model, paged):
    mask = torch.ones_like(PROMPT)
    mask[0, :23] = 0
    expected = model.generate(PROMPT, attention_mask=mask, do_sample=False, max_new_tokens=8, eos_token_id=None)
    cache = None if paged else DynamicCache(config=model.config)
    assert torch.equal(run(model, PROMPT, attention_mask=mask, cache=cache), expected[:, 60:])


def test_packed_weights_and_packed_cache_choose_likely_tokens(tmp_path, device):
    twin = write_exl3(tmp_path, dtype=torch.float32)
    model = tailbite.load(tmp_path, device=device)
    new = run(model, PROMPT, cache=tailbite.KVCache(model, bits=8))
    logits = twin(torch.cat([PROMPT, new], 1)).logits[:, 59:-1]
    assert (logits.amax(-1) - logits.gather(-1, new[..., None])[..., 0]).max() < 0.15 * logits.std()


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_a_step_never_drains_the_stream(tmp_path, architecture):
    waits = []
    for layers in (2, 4):
        write_exl3(tmp_path / str(layers), architecture, num_hidden_layers=layers)
        model = tailbite.load(tmp_path / str(layers), device="cuda")
        steps = tailbite.generate(model, PROMPT, cache=tailbite.KVCache(model), stop_tokens=())
        next(steps), next(steps), next(steps)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                next(steps)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchronizing CUDA operation" in str(warning.message) for warning in caught))
    assert waits == [0, 0]  # the one wait is for an event, behind which the next step is already queued


def test_a_second_call_skips_what_the_cache_holds(model):
    cache = tailbite.KVCache(model, bits=16)
    first = run(model, PROMPT, cache=cache, max_new_tokens=3)
    second = run(model, torch.cat([PROMPT, first], 1), cache=cache, max_new_tokens=5)
    assert torch.equal(torch.cat([first, second], 1), run(model, PROMPT))
    cache.reset()
    model(inputs_embeds=model.get_input_embeddings()(PROMPT), past_key_values=cache)  # so no token is known
    with pytest.raises(tailbite.InputError, match="already holds"):
        tailbite.generate(model, PROMPT, cache=cache)


def test_rows_end_apart_and_the_loop_with_the_last(model):
    free = run(model, PROMPT)
    stopped = run(model, PROMPT, stop_tokens=[int(free[0, 0]), int(free[1, 3])])
    assert stopped.tolist() == [[free[0, 0], 0, 0, 0], free[1, :4].tolist()]


def test_a_loop_may_be_left_at_any_token(device):
    model = tiny_model(dtype=torch.float16 if device.type == "cuda" else torch.float32).to(device)
    cache, whole = tailbite.KVCache(model, bits=16), run(model, PROMPT, max_new_tokens=9)
    steps = tailbite.generate(model, PROMPT, cache=cache, temperature=0, stop_tokens=())
    first = torch.stack([next(steps) for _ in range(5)], 1)
    assert cache.get_seq_length() == 64
    rest = run(model, torch.cat([PROMPT, first], 1), cache=cache, max_new_tokens=4)
    assert torch.equal(torch.cat([first, rest], 1), whole)
    with pytest.raises(tailbite.InputError, match="cache was changed"):
        next(steps)


def test_keys_are_made_again_when_the_rotary_frequencies_switch():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}
    model, text = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=63), PROMPT
    for _ in range(8):
        text = torch.cat([text, model(text).logits[:, -1:].argmax(-1)], 1)
    assert torch.equal(run(model, PROMPT), text[:, 60:])


def test_the_context_ends_the_loop():
    assert run(tiny_model(max_position_embeddings=62), PROMPT).shape == (2, 3)


def test_the_callers_code_runs_in_its_own_mode(model):
    for tokens in tailbite.generate(model, PROMPT, max_new_tokens=2):
        assert not torch.is_inference_mode_enabled() and not tokens.is_inference()


def test_a_seed_repeats(model):
    first, again, other = (run(model, PROMPT, temperature=1.0, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (PROMPT[0], {}, "batch, length"),
        (PROMPT[:, :0], {}, "empty"),
        (PROMPT.float(), {}, "integers"),
        (PROMPT + VOCABULARY, {}, "outside"),
        (PROMPT.repeat(1, 70), {}, "context is 4096"),
        (PROMPT, {"attention_mask": torch.zeros_like(PROMPT)}, "left"),
        (PROMPT, {"temperature": float("nan")}, "temperature"),
        (PROMPT, {"top_p": 0}, "top_p"),
        (PROMPT, {"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_bad_input_is_refused_at_the_call(model, ids, options, message):
    with pytest.raises(tailbite.TailbiteError, match=message):
        tailbite.generate(model, ids, **options)


def test_a_cache_may_be_filled_but_not_overfilled(model):
    assert run(model, PROMPT, cache=tailbite.KVCache(model, max_tokens=67)).shape == (2, 8)
    with pytest.raises(tailbite.CapacityError, match="holds 66 tokens"):
        tailbite.generate(model, PROMPT, cache=tailbite.KVCache(model, max_tokens=66), max_new_tokens=8)


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}])
def test_logits_that_are_not_finite_are_an_error(options, device):
    model = tiny_model(dtype=torch.float16).to(device)
    model.model.norm.weight[0] = torch.nan
    with pytest.raises(tailbite.InputError, match="not finite"):
        run(model, PROMPT, **options)


@given(st.text("a \né€語😀", max_size=20))
def test_streamed_text_never_splits_a_character(tokenizer, text):
    detokenizer = Detokenizer(tokenizer, tokenizer("€€")["input_ids"][-4:])
    assert "".join(map(detokenizer.push, tokenizer(text)["input_ids"])) == text
