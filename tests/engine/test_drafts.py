"""Drafts change how many steps an answer takes, and nothing else."""

import copy
import json
import random
from array import array
from collections import Counter
from dataclasses import replace
from itertools import islice

import published_models
import pytest
import torch
from engine.answers import GREEDY, LONG_ROPE, as_on_a_gpu, assert_greedy, assert_idle, text
from fused_models import TOKENS, packed
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny_models import VOCABULARY, tiny_model, tiny_tokenizer, write_tiny_model

import tailbite
from tailbite import Engine, InputError, KVCache, UnsupportedError
from tailbite.convert.effort import EFFORTS
from tailbite.engine import runner
from tailbite.engine.awaited import Awaited
from tailbite.engine.drafts import lookup
from tailbite.engine.drafts.costs import Costs
from tailbite.engine.drafts.lookup import longest_match
from tailbite.engine.runner import FusedRunner
from tailbite.engine.scheduler import Scheduler
from tailbite.families.choice import fused
from tailbite.families.draft_layer import draft_layers
from tailbite.layers.decoder import Decoder
from tailbite.memory.magnitudes import Magnitudes
from tailbite.memory.sequences import Memory
from tailbite.runtime import capture


@pytest.fixture
def free(monkeypatch):
    """Rows cost nothing, so that every step checks as many drafts as it can."""
    monkeypatch.setattr(Costs, "of_step", lambda *_: 1.0)
    monkeypatch.setitem(lookup._PRIORS, 0, 0.1)


@pytest.fixture(params=["plainly", "as on a GPU"])
def stepping(request, monkeypatch, device):
    """With idle rows, steps that run ahead, and buckets whose work is called in place of a graph."""
    if request.param == "plainly":
        return
    if device.type == "cuda":
        pytest.skip("a GPU does so by itself")
    as_on_a_gpu(monkeypatch)


@pytest.mark.parametrize("stepping", ["as on a GPU"], indirect=True)
def test_no_layer_is_first_run_within_a_capture(stepping, monkeypatch):
    """What it makes then and keeps would be written over by the graphs of another model."""
    events, decode = [], FusedRunner._decode
    monkeypatch.setattr(capture, "capture", lambda work, _: events.append("capture") or work)
    monkeypatch.setattr(FusedRunner, "_decode", lambda *given: events.append("run") or decode(*given))
    list(tailbite.generate(tiny_model(), TOKENS[:1, :1], max_new_tokens=3, **GREEDY))
    assert events[:2] == ["run", "capture"]


def shaken(model, by=0.004):
    """A drafter that is often right."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    weight = other.get_input_embeddings().weight
    weight += (by * torch.randn(weight.shape, generator=generator)).to(weight)
    return other


@pytest.mark.parametrize(
    ("architecture", "fields", "bits", "kind"),
    [
        ("llama", {}, 16, "model"),
        ("gemma3_text", {"sliding_window": 50}, 8, "lookup"),
        ("gemma3_text", {"sliding_window": 50}, 8, "model"),
        ("qwen3_5_text", {}, 8, "lookup"),
        ("qwen3_5_text", {}, 8, "model"),
        ("nemotron_h", {}, 16, "lookup"),
    ],
)
def test_arrivals_and_cancels_in_a_small_pool(device, free, stepping, architecture, fields, bits, kind):
    choose, requests = random.Random(0), []
    model = packed(tiny_model(architecture, head_dim=64, **fields), device)
    draft = shaken(model) if kind == "model" else kind
    with Engine(model, cache_bits=bits, cache_tokens=384, max_batch=4, draft=draft) as engine:
        for _ in range(7):
            earlier = choose.choice(requests) if requests and choose.random() < 0.5 else None
            prompt = [] if earlier is None else (earlier[0] + earlier[1].answer.tokens)[:200]
            prompt += [choose.randrange(3, 6) for _ in range(choose.choice([2, 30, 70]))]
            options = {"max_new_tokens": choose.choice([20, 40]), **GREEDY}
            requests.append((prompt, stream := engine.stream(prompt, **options)))
            if len(requests) % 3 == 1:
                stream.result()
            elif choose.random() < 0.3:
                list(islice(stream, 6))  # leaving the loop cancels it
        answers = [stream.result() for _, stream in requests]
        assert_idle(engine)
        counted = engine.statistics()
    assert counted.drafted == sum(answer.drafted for answer in answers) > counted.accepted >= (kind == "model") * 10
    for (prompt, _), answer in zip(requests, answers, strict=True):
        assert answer.finish_reason in ("length", "cancelled")
        assert_greedy(model, prompt, answer, bits, tie=0.05 if bits == 8 else None)


SCHEMA = {"type": "array", "items": {"type": "string", "pattern": "^[def]{3,5}$"}, "minItems": 3, "maxItems": 5}
FEW = {"logit_bias": dict.fromkeys(range(70, 74), 9)}  # so that a text repeats itself


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.3, "top_p": 0.9, "logprobs": 2},
        {"temperature": 0.2, "repetition_penalty": 1.1, "frequency_penalty": 0.02, "dry_multiplier": 0.05, **FEW},
        {"temperature": 0.5, "json_schema": SCHEMA, **FEW},
        {"temperature": 0.5, "stop_tokens": [71], "min_new_tokens": 11, **FEW},
        {"temperature": 1.0, "stop": ["ef", "ddd"], "min_new_tokens": 15, **FEW},
    ],
    ids=["sampled", "penalties", "schema", "stop token", "stop string"],
)
def test_a_seed_gives_the_same_answer_with_any_drafter(free, options):
    model, prompts, found = tiny_model(), [text(0, 30) * 2, text(1, 45)], []
    for draft in None, "lookup", shaken(model):
        with Engine(model, tiny_tokenizer(), draft=draft) as engine:
            found.append(engine.streams(prompts, 2, max_new_tokens=40, seed=5, **options))
            found[-1] = [stream.result() for stream in found[-1]]
    assert sum(answer.accepted for answer in found[2]) > 4
    for plain, *drafted in zip(*found, strict=True):
        for answer in drafted:
            assert (answer.tokens, answer.text, answer.finish_reason) == (plain.tokens, plain.text, plain.finish_reason)
            scores = [[each.logprob for each in one.logprobs] for one in (answer, plain)]
            assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def foresee(monkeypatch, texts):
    """`lookup` then knows these texts, but for every seventh token."""

    def guess(search, count):
        known = search._tokens.tolist()
        whole = next((each for each in texts if each[: len(known)] == known), []) + [0] * (len(known) + count)
        return [whole[n] * bool(n % 7) for n in range(len(known), len(known) + count)]

    monkeypatch.setattr(lookup._Search, "guess", guess)


@pytest.mark.parametrize(
    ("architecture", "fields", "options"),
    [
        ("gemma3_text", {"sliding_window": 50}, {"repetition_penalty": 1.1, "dry_multiplier": 0.05, **FEW}),
        ("qwen3_5_text", {}, {"stop": ["ef", "ddd"], "min_new_tokens": 15, **FEW}),
        ("qwen3_5_text", {}, {"stop_tokens": [71], "min_new_tokens": 11, **FEW}),
        ("llama", {}, {"json_schema": SCHEMA, **FEW}),
        ("llama", {"rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 70}}, {}),
    ],
)
def test_steps_run_ahead_of_the_drafts_that_stand(device, free, monkeypatch, architecture, fields, options):
    if device.type == "cpu":
        as_on_a_gpu(monkeypatch)
    model = packed(tiny_model(architecture, head_dim=64 if architecture != "llama" else 32, **fields), device)
    prompts, found = [text(0, 55), text(1, 45), text(2, 62)], []
    options = {"max_new_tokens": 40, "seed": 5, "temperature": 0.8, "logprobs": 0, **options}
    for draft in None, "lookup":
        with Engine(model, tiny_tokenizer(), cache_bits=8, draft=draft) as engine:
            answers = engine.generate(prompts, **options)
            texts = [prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)]
            found.append(
                answers + engine.generate([[*each, 9] for each in texts], max_new_tokens=2, logprobs=0, **GREEDY)
            )
            assert_idle(engine)
        foresee(monkeypatch, texts)
    assert sum(answer.accepted for answer in found[1]) > 10
    assert "stop_tokens" not in options or all(a.cached_tokens >= a.prompt_tokens - 2 for a in found[1][3:])
    tolerance = 2e-3 if device.type == "cpu" else 0.05
    for plain, drafted in list(zip(*found, strict=True))[: None if device.type == "cpu" else 3]:
        count = next((n for n, token in enumerate(plain.tokens) if token != drafted.tokens[n]), 99)  # a near tie
        assert device.type != "cpu" or (drafted.tokens, drafted.text) == (plain.tokens, plain.text)
        scores = [[each.logprob for each in answer.logprobs[:count]] for answer in (drafted, plain)]
        assert scores[0] == pytest.approx(scores[1], abs=tolerance)


def chi_squared(model, monkeypatch, bias):
    """Of the second and third token, among four, against the model's own odds: 15 degrees of freedom."""
    prompt, allowed, count = text(0, 40), [70, 71, 72, 73], 640
    with torch.inference_mode():
        ids = torch.tensor([[*prompt, first, second] for first in allowed for second in allowed])
        steps = model(ids).logits[:, -3:, allowed].softmax(-1)
    firsts, seconds = steps[0, 0], steps[::4, 1]
    expected = count * torch.einsum("a,ab,abc->bc", firsts, seconds, steps[:, 2].view(4, 4, 4)).flatten()
    read = Awaited.read

    def biased(self):
        """Now and then a token stands that was not drawn."""
        return [
            (request, [own[0]._replace(token=allowed[0])] if self.drafted and request.history.seed % 6 == 0 else own)
            for request, own in read(self)
        ]

    monkeypatch.setattr(Awaited, "read", biased if bias else read)
    drafter, options = shaken(model, 0.05), {"temperature": 1, "logit_bias": dict.fromkeys(allowed, 100)}
    with Engine(model, max_batch=16, draft=drafter) as engine:
        waves = (engine.streams([prompt], 16, seed=seed, max_new_tokens=3, **options) for seed in range(0, count, 16))
        seen = Counter(tuple(stream.result().tokens[1:]) for wave in waves for stream in wave)
        assert engine.statistics().accepted > count / 20
    observed = torch.tensor([seen[second, third] for second in allowed for third in allowed])
    return float(((observed - expected) ** 2 / expected).sum())


def test_sampled_tokens_keep_their_distribution_and_a_planted_bias_shows(free, monkeypatch):
    model = tiny_model()
    assert chi_squared(model, monkeypatch, bias=False) < 37.7 < chi_squared(model, monkeypatch, bias=True)  # p = 0.001


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_stop_inside_accepted_drafts_leaves_only_what_was_seen(device, free, architecture):
    model, prompt = packed(tiny_model(architecture, head_dim=64), device), text(0, 50)
    with Engine(model, draft=model) as engine:
        (whole,) = engine.generate([prompt], max_new_tokens=12, **GREEDY)
    assert whole.tokens[3] not in whole.tokens[:3] and whole.accepted >= 8
    with Engine(model, draft=model) as engine:
        (cut,) = engine.generate([prompt], temperature=0, stop_tokens=[whole.tokens[3]])
        (next_turn,) = engine.generate([prompt + whole.tokens], max_new_tokens=4, **GREEDY)
    assert (cut.tokens, cut.accepted, next_turn.cached_tokens) == (whole.tokens[:4], 2, 53)
    assert_greedy(model, prompt + whole.tokens, next_turn)


@pytest.mark.parametrize("reason", ["stop", "cancelled"])
def test_a_hybrid_resumes_an_answer_that_ended_inside_drafts_with_a_step_ahead(device, free, monkeypatch, reason):
    if device.type == "cpu":
        as_on_a_gpu(monkeypatch)
    model, tokenizer, prompt = packed(tiny_model("qwen3_5_text", head_dim=64), device), tiny_tokenizer(), text(0, 50)
    letters = dict.fromkeys(tokenizer.convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz")), 100)
    options, step = {"max_new_tokens": 30, "seed": 0, "temperature": 5, "logit_bias": letters}, Scheduler.step
    with Engine(model, tokenizer) as engine:
        (whole,) = engine.generate([prompt], **options)
    foresee(monkeypatch, [prompt + whole.tokens])

    def step_and_cancel(scheduler):
        step(scheduler)
        for request in [each for each in scheduler.running if reason == "cancelled" and each.written >= end]:
            scheduler.end(request, reason)

    monkeypatch.setattr(Scheduler, "step", step_and_cancel)
    for end in range(8, 13):
        with Engine(model, tokenizer, draft="lookup") as engine:
            (cut,) = engine.generate([prompt], stop=[whole.text[end - 3 : end]] * (reason == "stop"), **options)
            (turn,) = engine.generate([[*prompt, *cut.tokens, 9]], max_new_tokens=2, **GREEDY)
        assert cut.finish_reason == reason and cut.accepted > 2 and turn.cached_tokens >= 49 + len(cut.tokens)
        assert_greedy(model, [*prompt, *cut.tokens, 9], turn)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("kind", ["model", "lookup"])
def test_generate_keeps_its_batch_in_step_and_its_cache_as_the_caller_saw_it(free, monkeypatch, architecture, kind):
    if kind == "lookup":
        as_on_a_gpu(monkeypatch)
    model, ids, mask = tiny_model(architecture), TOKENS[:3, :50], torch.ones(3, 50, dtype=torch.long)
    mask[1, :7] = 0

    def run(draft, cache, ids, mask, count, **options):
        steps = tailbite.generate(model, ids, attention_mask=mask, cache=cache, temperature=0, draft=draft, **options)
        return torch.stack([tokens for _, tokens in zip(range(count), steps, strict=False)], 1)

    plain = run(None, KVCache(model, bits=4), ids, mask, 30, stop_tokens=())
    foresee(monkeypatch, [ids[row, mask[row] > 0].tolist() + plain[row].tolist() for row in range(3)])
    cache, drafter = KVCache(model, bits=4), shaken(model) if kind == "model" else kind
    first = run(drafter, cache, ids, mask, 11, stop_tokens=())
    assert cache.get_seq_length() == 60
    rest = run(drafter, cache, torch.cat([ids, first], 1), torch.cat([mask, first * 0 + 1], 1), 19, stop_tokens=())
    assert torch.equal(torch.cat([first, rest], 1), plain)
    stop = [int(plain[row, place]) for row, place in enumerate((3, 9, 6))]
    assert torch.equal(
        *(run(draft, None, ids, mask, 30, stop_tokens=stop) for draft in (None, model if kind == "model" else kind))
    )
    assert torch.equal(*(run(d, None, ids, mask, 9, stop_tokens=[int(plain[0, 0])]) for d in (None, "lookup")))


@pytest.mark.parametrize("place", ["propose", "step"])
def test_requests_go_on_without_drafts_that_fail(free, monkeypatch, place):
    model, prompt, calls = tiny_model("qwen3_5_text"), text(0, 45), []
    as_on_a_gpu(monkeypatch)
    owner, name = (FusedRunner, "check") if place == "step" else (lookup.Lookup, place)
    work = getattr(owner, name)

    def failing(*given):
        calls.append(work(*given))
        if len(calls) == {"propose": 1, "step": 2}[place]:  # the second is queued before the first has been read
            raise torch.OutOfMemoryError
        return calls[-1]

    monkeypatch.setattr(owner, name, failing)
    with Engine(model, draft="lookup") as engine:
        (answer,) = engine.generate([prompt], max_new_tokens=12, **GREEDY)
        assert_idle(engine)
    assert (answer.finish_reason, len(answer.tokens)) == ("length", 12)
    assert_greedy(model, prompt, answer)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("ahead", [False, True])
def test_a_wrong_draft_that_gives_nan_changes_nothing(free, monkeypatch, architecture, ahead):
    if ahead:
        as_on_a_gpu(monkeypatch)
    model, prompt, found = tiny_model(architecture, tie_word_embeddings=False), TOKENS[:1, :45].clamp(max=250), []
    model.get_input_embeddings().weight[258] = torch.nan
    monkeypatch.setattr(lookup._Search, "guess", lambda _, count: [258] * count)
    for draft in None, "lookup":
        with Engine(model, draft=draft) as engine:
            found.append(engine.generate(prompt, max_new_tokens=6, **GREEDY)[0].tokens)
        steps = tailbite.generate(model, prompt, draft=draft, **GREEDY)
        found.append([int(token) for token in islice(steps, 6)])
    assert len(found[0]) == 6 and found == found[:1] * 4


def test_a_cancel_leaves_no_row_in_the_cache_that_a_draft_may_have_spoiled(free, monkeypatch):
    def check_and_cancel(scheduler, drafting, requests, depth):
        check(scheduler, drafting, requests, depth)
        scheduler.end(requests[0], "cancelled")

    as_on_a_gpu(monkeypatch)
    model, prompt, check = tiny_model(tie_word_embeddings=False), TOKENS[0, :45].clamp(max=250), Scheduler._check_drafts
    model.get_input_embeddings().weight[258] = torch.nan
    monkeypatch.setattr(lookup._Search, "guess", lambda _, count: [258] * count)
    monkeypatch.setattr(Scheduler, "_check_drafts", check_and_cancel)
    with Engine(model, draft="lookup") as engine:
        (first,) = engine.generate(prompt, max_new_tokens=9, **GREEDY)
        text = [*prompt.tolist(), *first.tokens, 5]
        (second,) = engine.generate([text], max_new_tokens=1, **GREEDY)
    assert first.finish_reason == "cancelled" and 45 <= second.cached_tokens <= len(text) - 2
    assert_greedy(model, text, second)


def test_a_right_draft_that_gives_nan_fails_no_sooner(free):
    model, prompt = tiny_model(tie_word_embeddings=False), TOKENS[:1, :45]
    drafter, plain = (
        copy.deepcopy(model),
        [int(t) for t in tailbite.generate(model, prompt, max_new_tokens=4, **GREEDY)],
    )
    assert plain[3] not in [*prompt[0].tolist(), *plain[:3]]
    model.get_input_embeddings().weight[plain[3]] = torch.nan
    steps = tailbite.generate(model, prompt, draft=drafter, **GREEDY)
    assert [int(token) for token in islice(steps, 4)] == plain
    with pytest.raises(InputError, match="not finite"):
        next(steps)


def test_no_drafts_follow_a_prompt_before_the_ring_is_wide_enough(free, monkeypatch):
    """Past LongRoPE's switch the text is a prompt again, and its last chunk is here one token."""
    monkeypatch.setitem(runner.CHUNK_ROWS, "cpu", 24)
    model = tiny_model(
        rope_parameters=LONG_ROPE | {"original_max_position_embeddings": 60}, max_position_embeddings=240
    )
    found = []
    for draft in None, "lookup":
        cache = KVCache(model, bits=2)
        *_, last = islice(tailbite.generate(model, TOKENS[:1, :60], cache=cache, draft=draft, **GREEDY), 3)
        found.append(model(last[None], past_key_values=cache).logits)
    torch.testing.assert_close(*found, rtol=0, atol=1e-4)


def test_drafts_that_did_not_stand_leave_the_last_tokens_exact(free):
    """A next turn may lack an answer's last tokens, such as a stop string, and a caller may crop them."""
    model, prompt, found = tiny_model(), TOKENS[:1, :80], []
    for draft in None, "lookup":
        cache = KVCache(model, bits=2)
        *_, last = (int(t) for t in islice(tailbite.generate(model, prompt, cache=cache, draft=draft, **GREEDY), 3))
        cache.crop(-8)
        with Engine(model, cache_bits=2, draft=draft) as engine:
            (first,) = engine.generate(prompt, temperature=0, stop_tokens=[last])
            (turn,) = engine.generate([text(0, 80) + first.tokens[:1] + [9]], max_new_tokens=1, **GREEDY)
        found.append((model(prompt[:, 74:75], past_key_values=cache).logits, turn.cached_tokens))
    assert first.drafted and found[0][1] == found[1][1] == 81
    torch.testing.assert_close(found[0][0], found[1][0], rtol=0, atol=1e-4)


def test_a_draft_layer_does_not_change_the_widths_of_the_others():
    needs = fused(tiny_model()).needs(trials=1)
    offset = replace(needs[0].pages, magnitudes=Magnitudes(1e4, 1e4))
    draft = replace(needs[0], pages=offset, hints={"states": ((1,), torch.float32)})
    assert [keys.bits for keys in Memory([*needs, draft], bits=4).pools.paged[:-1]] == [(4, 4)] * len(needs)


@pytest.mark.parametrize(
    "rope",
    [LONG_ROPE | {"original_max_position_embeddings": 60}, {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}],
)
def test_drafts_turn_as_single_tokens_do_where_the_frequencies_follow_the_length(free, rope):
    model, found = tiny_model(rope_parameters=rope, max_position_embeddings=240 if "long_factor" in rope else 60), []
    for draft in None, model:
        with Engine(model, draft=draft) as engine:
            found += engine.generate([text(0, 47)], max_new_tokens=30, logprobs=0, **GREEDY)
    assert found[1].accepted > 10 and found[0].tokens == found[1].tokens
    assert [each.logprob for each in found[1].logprobs] == pytest.approx(
        [e.logprob for e in found[0].logprobs], abs=1e-4
    )


def test_the_length_follows_acceptance_and_load(monkeypatch):
    monkeypatch.setattr(Costs, "of", lambda _: Costs(0.04, 0.15))
    model, options = tiny_model(), {"max_new_tokens": 200, "stop_tokens": (), "seed": 0}
    with Engine(model, draft="lookup") as engine:
        (novel,) = engine.generate([text(0, 50)], temperature=2, **options)
        (copied,) = engine.generate([[7] * 50], logit_bias={7: 100}, **options)
        crowd = engine.generate([[7] * 50] * 40, logit_bias={7: 100}, **options | {"max_new_tokens": 20})
    assert novel.drafted == 0 and copied.accepted == copied.drafted > 180 and not any(each.drafted for each in crowd)
    with Engine(model, draft=tiny_model(seed=1, num_hidden_layers=1, hidden_size=32, intermediate_size=32)) as engine:
        (misled,) = engine.generate([text(0, 50)], temperature=0, **options)
    assert 0 < misled.drafted < 25


def test_plain_weights_on_a_cpu_draft_only_what_is_all_but_sure():
    plain, quantized = (
        Costs.of(fused(model)) for model in (tiny_model(), packed(tiny_model(head_dim=64), torch.device("cpu")))
    )
    assert quantized.of_step(1, 2, 0) < 1.3 and plain.of_step(1, 2, 0) > 2 and plain.of_step(1, 16, 0) < 8


@settings(max_examples=200)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=60))
def test_the_match_is_the_latest_of_the_longest(tokens):
    copies = [
        (n, end)
        for end in range(len(tokens))
        for n in range(1, min(end, 16) + 1)
        if tokens[end - n : end] == tokens[-n:]
    ]
    assert longest_match(array("i", tokens)) == max(copies, default=(0, 0))[::-1]


@torch.inference_mode()
def reference_drafts(model, tokens, count):
    """By transformers' own block, on the whole text each time."""
    layer, states = draft_layers[model], model.model(torch.tensor([tokens[:-1]])).last_hidden_state
    states, tokens = torch.cat([states[:, :1] * 0, states], 1), list(tokens)
    for _ in range(count):
        embeddings = model.get_input_embeddings()(torch.tensor([tokens]))
        joined = layer.joint(torch.cat([layer.embedding_norm(embeddings), layer.state_norm(states)], -1))
        last = layer.model(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
        states, tokens = torch.cat([states, last], 1), [*tokens, int(model.lm_head(last).argmax())]
    return tokens[-count:]


def assert_drafts_as_the_reference(folder, monkeypatch):
    model, seen, checking = tailbite.load(folder, device="cpu"), [], Awaited.checking

    def watched(rows, *given):
        seen.extend((len(request.tokens) - 1, drafts) for request, (_, drafts) in rows.items() if drafts)
        return checking(rows, *given)

    monkeypatch.setattr(Awaited, "checking", watched)
    monkeypatch.setitem(runner.CHUNK_ROWS, "cpu", 29)
    with Engine(model, draft="mtp") as engine:
        prompt = text(0, 64)
        for _ in range(2):  # the second turn goes on from a prefix
            (answer,) = engine.generate([prompt], max_new_tokens=7, **GREEDY)
            assert_greedy(model, prompt, answer)
            prompt = prompt + answer.tokens + text(1, 3)
    assert answer.cached_tokens >= 70 and len(seen) > 6
    for start, drafts in seen:
        assert drafts == reference_drafts(model, prompt[: start + 1], len(drafts))
    return model


@pytest.mark.parametrize("family", ["deepseek_v4", "glm4_moe_lite", "glm_moe_dsa"])
def test_other_mixers_check_drafts_as_they_would_single_tokens(tmp_path, device, free, stepping, family):
    model = tailbite.load(published_models.write(family, tmp_path, plain=True), device=device)
    prompts, found = [text(0, 120), text(1, 45), text(2, 60)], []
    for draft in None, shaken(model):
        with Engine(model, draft=draft) as engine:
            found.append(engine.generate(prompts, max_new_tokens=14, logprobs=0, logit_bias={70: 99}, **GREEDY))
            found[-1] += engine.generate(prompts[:1], max_new_tokens=8, logprobs=0, **GREEDY)
    for plain, drafted in zip(*found, strict=True):
        count = 1 + next((n for n, token in enumerate(plain.tokens) if token != drafted.tokens[n]), 99)  # a near tie
        scores = [[each.logprob for each in answer.logprobs[:count]] for answer in (drafted, plain)]
        assert drafted.accepted and scores[0] == pytest.approx(scores[1], abs=0.05)


@pytest.mark.parametrize("family", ["qwen3_next", "glm4_moe", "glm4_moe_lite"])
def test_converted_draft_layers_match_a_plain_reference(tmp_path, free, monkeypatch, family):
    monkeypatch.setitem(EFFORTS, "fast", replace(EFFORTS["fast"], length=32, written_rows=2, piece=16))
    source = published_models.write(family, tmp_path / "source")
    folder = tailbite.quantize(source, tmp_path / "out", bits=8, head_bits=8, effort="fast", device="cpu").folder
    assert_drafts_as_the_reference(folder, monkeypatch)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_exllamav3s_draft_layers_match_a_plain_reference(shared, free, monkeypatch, family):
    assert_drafts_as_the_reference(shared / "golden/families" / family, monkeypatch)


def test_a_plain_draft_layer_is_read_whole_and_serves_generate(tmp_path, free, stepping, monkeypatch, device):
    folder = published_models.write("qwen3_5", tmp_path, plain=True)
    if device.type == "cpu":
        layer = draft_layers[model := assert_drafts_as_the_reference(folder, monkeypatch)]
        stored = {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
        places = {"joint": "fc", "embedding_norm": "pre_fc_norm_embedding", "state_norm": "pre_fc_norm_hidden"}
        for own, name in (places | {"model.norm": "norm"}).items():
            assert torch.equal(layer.get_submodule(own).weight, stored[f"mtp.{name}.weight"].float())
    model, ids = tailbite.load(folder, device=device), TOKENS[:3, :40]
    cache, options = KVCache(model, bits=8), {"max_new_tokens": 6, **GREEDY}
    for draft in "mtp", None, "mtp":
        ids = torch.cat(
            [ids, torch.stack(list(tailbite.generate(model, ids, cache=cache, draft=draft, **options)), 1)], 1
        )
    for row in ids.tolist():
        assert_greedy(model, row[:40], tailbite.Answer(40, tokens=row[40:]), tie=0.05)


@pytest.mark.parametrize("stepping", ["as on a GPU"], indirect=True)
def test_a_draft_layer_is_not_first_run_within_a_capture(tmp_path, free, stepping, monkeypatch):
    model = tailbite.load(published_models.write("qwen3_5", tmp_path, plain=True), device="cpu")
    events, write = [], Decoder.write_drafts
    monkeypatch.setattr(capture, "capture", lambda work, _: events.append(getattr(work, "func", None)) or work)
    monkeypatch.setattr(Decoder, "write_drafts", lambda *given: events.append("run") or write(*given))
    list(tailbite.generate(model, TOKENS[:1, :40], max_new_tokens=12, draft="mtp", **GREEDY))
    assert [event == "run" for event in events if event][:3] == [True, False, True]


def test_a_drafter_that_does_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr("tailbite.memory.pools.free_bytes", lambda _: 3 << 20)
    with pytest.raises(tailbite.CapacityError, match="the drafter does not fit"):
        Engine(tiny_model(), cache_tokens=2048, max_batch=1, draft=tiny_model(num_hidden_layers=8))


def test_drafters_that_cannot_serve_are_refused(tmp_path):
    model, other = (tailbite.load(write_tiny_model(tmp_path / name), device="cpu") for name in "ab")
    saved = json.loads((file := tmp_path / "b/tokenizer.json").read_text())
    numbers = saved["model"]["vocab"]
    numbers["x"], numbers["y"] = numbers["y"], numbers["x"]
    file.write_text(json.dumps(saved))
    refusals = [
        (other, "they differ in '[xy]'"), (tiny_model(vocab_size=VOCABULARY + 1), "has 260 tokens"),
        ("mtp", "has no draft layer"), ("smol", "or a loaded model"),
    ]  # fmt: skip
    for draft, message in refusals:
        with pytest.raises(InputError, match=message):
            Engine(model, draft=draft)
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match="fused"):
        tailbite.generate(model, TOKENS[:1, :5], draft="lookup")
    with Engine(model, draft="auto") as engine:
        assert len(engine.generate([text(0, 50)], max_new_tokens=3, **GREEDY)[0].tokens) == 3
