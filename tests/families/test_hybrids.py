"""Models with a gated delta rule, on each route, against transformers' own code and cache."""

import copy

import pytest
import torch
from fused_models import TOKENS, placed
from tiny_models import tiny_model

import tailbite
from tailbite import Engine, KVCache
from tailbite.engine import lockstep
from tailbite.families.choice import fused
from tailbite.families.parts import NotFused, Parts

GREEDY = {"temperature": 0, "stop_tokens": ()}


def hybrid(architecture="qwen3_5_text", **fields):
    """Its states fade slowly, so that one which is lost or mixed up shows in the logits."""
    model = tiny_model(architecture, **{"head_dim": 64, "num_hidden_layers": 3, **fields})
    for layer in model.model.layers[::2]:
        layer.linear_attn.A_log.copy_(torch.linspace(-5, -1, len(layer.linear_attn.A_log)))
    return model


@pytest.fixture(scope="module")
def model(device):
    return placed(hybrid(), device)


@torch.inference_mode()
def logprobs(model, tokens):
    return model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0].float().log_softmax(-1).cpu()


def assert_likeliest(model, prompt, tokens):
    found = logprobs(model, prompt + tokens)[len(prompt) - 1 : -1]
    behind = found.amax(-1) - found[range(len(tokens)), tokens]
    assert behind.max() <= (2e-3 if model.dtype == torch.float32 else 0.03)


def feed(model, cache, tokens, mask):
    positions, found = (mask.cumsum(1) - 1).clamp(min=0), []
    for a, b in (0, 20), (20, 21), (21, 59), (59, 60):
        found.append(model(tokens[:, a:b], mask[:, :b], positions[:, a:b], past_key_values=cache).logits)
    return torch.cat(found, 1).float().log_softmax(-1).cpu()


@pytest.mark.parametrize("bits", [16, 8])
def test_the_models_own_code_takes_a_kv_cache_with_padding(model, bits):
    cache, tokens, mask = KVCache(model, bits=bits), TOKENS[:2, :60].to(model.device), torch.ones(2, 60, dtype=int)
    mask[1, :9] = 0
    found = feed(model, cache, tokens, mask.to(model.device))
    limit = 2e-3 if (bits, model.dtype) == (16, torch.float32) else 0.06
    for row, start in enumerate((0, 9)):
        assert (found[row, start:] - logprobs(model, TOKENS[row, start:60].tolist())).abs().max() < limit


def test_one_cache_serves_both_loops_in_turn(model):
    cache, text = KVCache(model, bits=16), TOKENS[:1, :20].to(model.device)
    for turn in range(4):
        if turn % 2:
            longer = model.generate(text, past_key_values=cache, max_new_tokens=4, do_sample=False)
        else:  # left early, so that a step run ahead would stay behind
            steps = tailbite.generate(model, text, cache=cache, max_new_tokens=9, **GREEDY)
            longer = torch.cat([text, torch.stack([next(steps) for _ in range(4)], 1)], 1)
        assert_likeliest(model, text[0].tolist(), longer[0, text.shape[1] :].tolist())
        assert cache.get_seq_length() == longer.shape[1] - 1
        text = torch.cat([longer, TOKENS[1:2, :5].to(model.device)], 1)
    other = TOKENS[2:3, :30]
    assert_likeliest(
        model,
        other[0].tolist(),
        [int(t) for t in tailbite.generate(model, other, cache=cache, max_new_tokens=3, **GREEDY)],
    )


def test_beams_and_copies_take_their_states_along():
    model, text = hybrid(), TOKENS[:1, :20]
    options = {"max_new_tokens": 6, "num_beams": 3, "do_sample": False}
    cache = KVCache(model, bits=16)
    assert torch.equal(model.generate(text, past_key_values=cache, **options), model.generate(text, **options))
    cache.reset()
    model(text[:, :-1], past_key_values=cache)
    twin_model, twin = copy.deepcopy(model), copy.deepcopy(cache)
    assert torch.equal(
        model(text[:, -1:], past_key_values=cache).logits, twin_model(text[:, -1:], past_key_values=twin).logits
    )


def test_what_a_state_cannot_take_back_is_never_used():
    model, text = hybrid(), TOKENS[:1, :20]
    cache = KVCache(model, bits=16)
    model(text[:, :10], past_key_values=cache)
    with pytest.raises(tailbite.UnsupportedError, match="cannot go back"):
        cache.crop(-1)
    hook = model.model.layers[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(text[:, 10:], past_key_values=cache)
    hook.remove()
    twin = copy.deepcopy(cache)
    with pytest.raises(tailbite.InputError, match="whole text"):
        model(text[:, 10:], past_key_values=cache)
    answer = [int(token) for token in tailbite.generate(model, text, cache=twin, max_new_tokens=3, **GREEDY)]
    assert_likeliest(model, text[0].tolist(), answer)


@pytest.mark.parametrize("bits", [16, 8])
def test_recorded_tokens_are_cropped_with_no_trace(model, bits):
    cache, text, other = KVCache(model, bits=bits), TOKENS[:1, :70].to(model.device), TOKENS[1:2].to(model.device)
    model(text[:, :40], past_key_values=cache)
    cache.activate_past_recording(5)
    for piece in text[:, 40:60], other[:, :2], other[:, 2:3], other[:, 3:4]:
        model(piece, past_key_values=cache)
    with pytest.raises(tailbite.UnsupportedError, match="activate_past_recording"):
        cache.crop(-6)
    cache.batch_repeat_interleave(2)
    cache.activate_past_recording(7)
    cache.crop(-5)
    found = model(text[:, 59:].expand(2, -1), past_key_values=cache).logits
    expected = model(text, past_key_values=KVCache(model, bits=bits)).logits[:, 59:]
    assert (found - expected).abs().max() < (1e-3 if (bits, model.dtype) == (16, torch.float32) else 0.03)


def test_an_assistants_drafts_leave_the_text_as_it_was():
    model, text, options = hybrid(), TOKENS[:1, :30], {"max_new_tokens": 25, "min_new_tokens": 25, "do_sample": False}
    if getattr(model, "_is_stateful", False):
        pytest.skip("this transformers refuses assistants for hybrids")
    assistant, expected = tiny_model(seed=1), model.generate(text, **options)
    assistant.generation_config.assistant_confidence_threshold = 0  # so that it drafts its 20 tokens
    found = model.generate(text, past_key_values=KVCache(model, bits=16), assistant_model=assistant, **options)
    assert torch.equal(found, expected)


def test_generate_runs_ahead_on_a_callers_cache_and_takes_that_back(model, monkeypatch):
    class Ahead(lockstep.FusedRunner):  # as on a GPU
        def __init__(self, *given, **named):
            super().__init__(*given, **named)
            self.runs_ahead, self._undivided = True, self.runs_ahead

    monkeypatch.setattr(lockstep, "FusedRunner", Ahead)
    cache, text = KVCache(model, bits=16), TOKENS[:1, :20]
    for _ in range(2):
        steps = tailbite.generate(model, text, cache=cache, max_new_tokens=9, **GREEDY)
        answer = [int(next(steps)) for _ in range(4)]
        assert_likeliest(model, text[0].tolist(), answer)
        length = text.shape[1] + 3
        assert (cache.get_seq_length(), cache.batch.sequences[0].length) == (length, length + 1)
        assert cache.batch.can_truncate(length) and cache.get_seq_length() == length
        text = torch.cat([text, torch.tensor([answer]), TOKENS[1:2, :5]], 1)


@pytest.mark.parametrize("bits", [16, 8])
def test_a_next_turn_computes_only_what_is_new_and_at_most_a_page(model, bits):
    first = TOKENS[0, :300].tolist()
    with Engine(model, cache_bits=bits, cache_tokens=4096, max_batch=4) as engine:
        assert engine.is_fused
        (answer,) = engine.generate([first], max_new_tokens=6, **GREEDY)
        prompts = [first + answer.tokens + [7, 8], [*first[:-3], 7, 8, 9, 10], first, TOKENS[1, :50].tolist()]
        answers = engine.generate(prompts, max_new_tokens=6, logprobs=3, **GREEDY)
        assert engine.statistics().pages_in_use == 0
    assert [each.cached_tokens for each in answers] == [305, 256, 256, 0]  # a page has 64 tokens
    limit = 2e-3 if (bits, model.dtype) == (16, torch.float32) else 0.06
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = logprobs(model, prompt + answer.tokens)[len(prompt) - 1 :]
        assert all(abs(v - row[t]) < limit for row, each in zip(expected, answer.logprobs) for t, v in each.top)  # noqa: B905


@pytest.mark.parametrize("length", [1024, 1025, 1050])
def test_a_template_that_drops_the_thinking_costs_at_most_a_page(model, length):
    """The next turn lacks the prompt's last four tokens too, which began the thinking."""
    first, new = TOKENS.flatten()[:length].tolist(), TOKENS[5, :20].tolist()
    with Engine(model, cache_bits=8, cache_tokens=2048, max_batch=1) as engine:
        (answer,) = engine.generate([first], max_new_tokens=6, **GREEDY)
        prompt = first[:-4] + answer.tokens[-2:] + new
        (second,) = engine.generate([prompt], max_new_tokens=1, logprobs=3, **GREEDY)
    assert length - 4 - 64 <= second.cached_tokens <= length - 4
    expected = logprobs(model, prompt)[-1]
    assert all(abs(value - expected[token]) < 0.06 for token, value in second.logprobs[0].top)


@pytest.mark.parametrize("bits", [16, 8])
def test_a_replaced_module_may_have_pages_and_a_rope_and_return_a_tuple(device, monkeypatch, bits):
    def attention(parts, module, *given, **named):
        return parts.replacing(module, usual(parts, module, *given, **named), results=2)

    model, usual, seen = hybrid().to(device), Parts.attention, []  # in fp32 on a GPU too
    tokens, mask = TOKENS[:2, :60].to(device), torch.ones(2, 60, dtype=int, device=device)
    mask[1, :9] = 0
    expected = feed(model, KVCache(model, bits=bits), tokens, mask)
    monkeypatch.setattr(Parts, "attention", attention)
    model.model.layers[1].self_attn.k_proj.register_forward_hook(lambda _, given, __: seen.append(given[0].shape[-2]))
    monkeypatch.setattr(KVCache, "update", None)
    found = feed(model, KVCache(model, bits=bits), tokens, mask)
    assert (found - expected)[mask.bool().cpu()].abs().max() < (2e-3 if (bits, device.type) == (16, "cpu") else 0.03)
    assert sum(seen) == mask.sum()


def test_a_new_text_sees_a_model_that_has_changed():
    model, text = hybrid(), TOKENS[:1, :20]
    cache = KVCache(model, bits=16)
    model(text, past_key_values=cache)
    cache.reset()
    model.model.layers[0].linear_attn.A_log += 2
    torch.testing.assert_close(model(text, past_key_values=cache).logits, model(text).logits, atol=1e-3, rtol=0)
    with pytest.raises(tailbite.InputError, match="another model"):
        model(text, past_key_values=KVCache(hybrid(linear_value_head_dim=16)))


def test_a_parameter_with_no_place_is_named():
    model = hybrid()
    model.model.layers[0].linear_attn.conv1d.bias = torch.nn.Parameter(torch.ones(256))
    with pytest.raises(NotFused, match=r"conv1d\.bias"):
        fused(model)
    with pytest.raises(tailbite.UnsupportedError, match=r"conv1d\.bias"):
        KVCache(model)
