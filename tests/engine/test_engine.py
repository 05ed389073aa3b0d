"""An engine under many requests: each must get what it would alone."""

import asyncio
import gc
import json
import random
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from engine.answers import GREEDY, LONG_ROPE, as_on_a_gpu, assert_greedy, assert_idle, text
from fused_models import packed, placed
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_models import ID, fallback_tokenizer, scripted_model
from tiny_models import VOCABULARY, tiny_model, tiny_tokenizer

import tailbite
from tailbite import Engine
from tailbite.engine import runner
from tailbite.engine.runner import FusedRunner


@pytest.fixture(scope="module")
def model(device):
    torch.manual_seed(0)
    return packed(tiny_model(head_dim=64), device)


@pytest.mark.parametrize(
    ("architecture", "fields", "bits"),
    [("llama", {}, 16), ("llama", {}, 8), ("gemma3_text", {"sliding_window": 50}, 8)],
    ids=["16 bits", "8 bits", "window"],
)
@settings(max_examples=6)
@given(st.integers(0, 2**31))
def test_arrivals_cancels_and_shared_prefixes_in_a_pool_that_is_too_small(device, architecture, fields, bits, seed):
    choose = random.Random(seed)
    torch.manual_seed(0)
    model, requests = packed(tiny_model(architecture, head_dim=64, **fields), device), []
    with Engine(model, cache_bits=bits, cache_tokens=448, max_batch=choose.choice([3, 8])) as engine:
        for _ in range(14):
            earlier = choose.choice(requests) if requests and choose.random() < 0.6 else None
            known = [] if earlier is None else earlier[0] + earlier[1].answer.tokens
            prompt = known[: choose.choice([300, 300, choose.randint(0, 300)])]
            prompt += [choose.randrange(VOCABULARY) for _ in range(choose.choice([1, 2, 30, 70]))]
            requests.append((prompt, engine.stream(prompt, max_new_tokens=choose.choice([1, 9, 40, 70]), **GREEDY)))
            action, (_, stream) = choose.random(), choose.choice(requests)
            if action < 0.2:
                stream.cancel()
            elif action < 0.35:
                stream.result()
            elif action < 0.5:
                next(iter(stream), None)  # leaving the loop cancels it
        answers = [stream.result() for _, stream in requests]
        assert_idle(engine)
        (whole,) = engine.generate([[7] * 448], max_new_tokens=1)  # needs every page
        assert whole.finish_reason == "length"
    for (prompt, _), answer in zip(requests, answers, strict=True):
        assert answer.finish_reason in ("length", "cancelled")
        assert_greedy(model, prompt, answer, bits, tie=0.05 if bits == 8 else None)


@pytest.mark.parametrize("bits", [16, 3])
def test_requests_that_are_set_back_sample_what_they_would_alone(bits):
    model, prompts = tiny_model(), [text(row, 50) for row in range(4)]
    options = {"max_new_tokens": 100, "stop_tokens": (), "seed": 3, "presence_penalty": 0.5}
    with Engine(model, cache_bits=bits, cache_tokens=448) as engine:
        together = engine.generate(prompts, **options)
        assert engine.statistics().set_backs
    for prompt, answer in zip(prompts, together, strict=True):
        with Engine(model, cache_bits=bits) as engine:
            assert engine.generate([prompt], **options)[0].tokens == answer.tokens


@pytest.mark.parametrize("bits", [2, 4, "fp8", 16])
def test_a_next_turn_and_a_repeat_compute_only_what_is_new_and_lose_nothing(model, bits):
    options = {"max_new_tokens": 20, "logprobs": 0, **GREEDY}
    # On a GPU, kernels for other numbers of rows round otherwise, and at 2 bits a code that flips shows in the logits.
    bits = 3 if bits == 2 and model.device.type == "cuda" else bits
    with Engine(model, cache_bits=bits) as engine:
        (first,) = engine.generate([prompt := text(0, 150)], **options)
        prompts = [prompt + first.tokens + text(1, 9), prompt]
        hits = [engine.generate([each], **options)[0] for each in prompts]
    assert hits[0].cached_tokens in (169, 170) and hits[1].cached_tokens == 149
    for each, hit in zip(prompts, hits, strict=True):
        with Engine(model, cache_bits=bits) as engine:
            (fresh,) = engine.generate([each], **options)
        assert abs(hit.logprobs[0].logprob - fresh.logprobs[0].logprob) < (2e-3 if model.device.type == "cpu" else 0.1)


def test_a_prefix_inside_a_known_text_is_reused_but_for_a_ring_of_tokens(model):
    with Engine(model, cache_bits=8) as engine:
        engine.generate([text(0, 300)], max_new_tokens=1)
        prompts = [text(0, 200) + text(1, 60), text(0, 130) + text(2, 2), text(0, 50) + text(3, 60)]
        answers = [engine.generate([prompt], max_new_tokens=4, **GREEDY)[0] for prompt in prompts]
    assert [answer.cached_tokens for answer in answers] == [200, 100, 0]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(model, prompt, answer, tie=0.05)


@pytest.mark.parametrize("window", [None, 20])
def test_prompts_that_arrive_together_compute_their_common_start_once(window):
    model, prompts = tiny_model("mistral", sliding_window=window), [text(0, 300) + text(row, 90) for row in (1, 2, 3)]
    with Engine(model) as engine:
        answers = engine.generate(prompts, max_new_tokens=3, **GREEDY)
    assert [answer.cached_tokens for answer in answers] == [0, 300, 300]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(model, prompt, answer)


def test_longrope_keeps_the_two_sides_of_its_switch_apart():
    model = tiny_model("phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=64)
    prompts = [text(0, 90), text(0, 60), text(0, 30)]
    with Engine(model) as engine:
        answers = [
            *engine.generate(prompts, max_new_tokens=9, **GREEDY),
            *engine.generate(prompts, max_new_tokens=9, **GREEDY),
        ]
    for prompt, answer in zip(prompts * 2, answers, strict=True):
        ids = torch.tensor([prompt])
        for _ in range(9):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
        assert answer.tokens == ids[0, -9:].tolist()


def test_a_crowd_fills_a_large_batch_by_large_steps(device, model, monkeypatch):
    if device.type == "cpu":
        as_on_a_gpu(monkeypatch)
    shapes, run = [], FusedRunner._run
    monkeypatch.setattr(runner, "_SEEN_BEFORE_CAPTURE", 0)
    monkeypatch.setattr(FusedRunner, "_run", lambda self, step: shapes.append(step.shape) or run(self, step))
    prompts = np.random.default_rng(0).integers(3, VOCABULARY, (147, 42)).tolist()
    with Engine(model, cache_bits=8, cache_tokens=150 * 128, max_batch=150) as engine:
        answers = engine.generate(prompts, max_new_tokens=10, **GREEDY)
        assert_idle(engine)
    assert any(shape.singles and shape.rows > 1024 for shape in shapes)
    assert any(shape.prompts and shape.singles == 150 for shape in shapes)
    for prompt, answer in list(zip(prompts, answers, strict=True))[::7]:
        assert len(answer.tokens) == 10
        assert_greedy(model, prompt, answer, 8, tie=0.05)


def test_an_answer_goes_on_while_a_long_prompt_is_taken_in(monkeypatch):
    steps, usual = [], FusedRunner.forward

    def forward(self, chunks, chosen):
        steps.append([len(chunk.tokens) for chunk in chunks])
        return usual(self, chunks, chosen)

    monkeypatch.setattr(FusedRunner, "forward", forward)
    with Engine(tiny_model()) as engine, engine.stream([5], max_new_tokens=3000, **GREEDY) as stream:
        next(pieces := iter(stream))
        long, short = (engine.stream(prompt, max_new_tokens=1) for prompt in (text(0, 400) * 5, text(1, 9)))
        assert long.result().finish_reason == "length" and short.answer.seconds[0] < long.answer.seconds[0]
        del pieces
    assert all(step[0] == 1 and sum(step) <= 1 + runner._CPU_MIXED_ROWS for step in steps)


@pytest.mark.parametrize(("architecture", "bits"), [("olmo2", 16), ("olmo2", 8), ("gpt2", 16)])
def test_a_model_with_no_family_runs_its_own_code(architecture, bits):
    model, prompts = tiny_model(architecture), [text(0, 70), text(1, 5)]
    with Engine(model, cache_bits=bits) as engine:
        assert not engine.is_fused
        answers = engine.generate(prompts, max_new_tokens=5, **GREEDY)
        prompts.append(prompts[1] + answers[1].tokens + [9, 9])
        answers += engine.generate(prompts[2:], max_new_tokens=5, **GREEDY)
    assert answers[2].cached_tokens == 9
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(model, prompt, answer, bits)


@pytest.mark.parametrize("architecture", ["llama", "olmo2"])
def test_log_probabilities_are_the_models_own(device, architecture):
    model, prompt = placed(tiny_model(architecture), device), text(0, 300)
    with Engine(model) as engine:
        engine.generate([prompt], max_new_tokens=1)
        answer, _ = engine.generate(
            [prompt, [5]], max_new_tokens=3, logprobs=2, prompt_logprobs=2, stop_tokens=(), top_k=9
        )
        (bare,) = engine.generate([prompt], max_new_tokens=0, prompt_logprobs=0)
    ids = torch.tensor(prompt + answer.tokens, device=device)
    scores = model(ids[None, :-1]).logits[0].float().log_softmax(-1)
    found, close = answer.prompt_logprobs + answer.logprobs, {"atol": 1e-3 if device.type == "cpu" else 3e-2, "rtol": 0}
    torch.testing.assert_close(
        torch.tensor([x.logprob for x in found]), scores.gather(1, ids[1:, None])[:, 0].cpu(), **close
    )
    torch.testing.assert_close(
        torch.tensor([[s for _, s in x.top] for x in found]), scores.topk(2).values.cpu(), **close
    )
    assert (bare.tokens, len(bare.prompt_logprobs), bare.finish_reason) == ([], 299, "length")


@pytest.fixture(scope="module")
def scribe():
    """It answers "ABCD", and then ends."""
    with Engine(scripted_model("!", "A", "B", "C", "D", "</s>"), fallback_tokenizer()) as engine:
        yield engine


@pytest.mark.parametrize(
    ("options", "expected", "reason"),
    [
        ({}, "ABCD", "stop"),
        ({"max_new_tokens": 2}, "AB", "length"),
        ({"stop": "BC"}, "A", "stop"),
        ({"stop": ["D", "BCD", "Q"]}, "A", "stop"),
        ({"stop": "CDE"}, "ABCD", "stop"),
        ({"stop": "BCD", "max_new_tokens": 3}, "ABC", "length"),
        ({"stop": "A", "min_new_tokens": 2}, "ABCD", "stop"),
        ({"stop_tokens": [ID["C"]]}, "AB", "stop"),
        ({"stop_tokens": (), "max_new_tokens": 6}, "ABCD</s>z", "length"),
        ({"min_new_tokens": 5, "max_new_tokens": 5, "logit_bias": {ID["y"]: 5}}, "ABCDy", "length"),
        ({"regex": "Ax[BC]{2}", "logit_bias": {ID["B"]: 1}}, "AxBC", "stop"),
    ],
)
def test_where_an_answer_ends(scribe, options, expected, reason):
    messages = [{"role": "user", "content": "a"}]
    (answer,) = scribe.generate([messages], temperature=0, **options)
    assert (answer.text, answer.finish_reason) == (expected, reason)
    assert "".join(scribe.stream("!", temperature=0, **options)) == expected


def test_a_schema_binds_only_its_own_request(model):
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [1, 22]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    with Engine(model, tiny_tokenizer()) as engine:
        free, bound = (
            engine.stream(text(0, 9), max_new_tokens=40, **GREEDY),
            engine.stream("a", json_schema=schema, seed=0),
        )
        assert json.loads(bound.result().text)["n"] in (1, 22) and bound.answer.finish_reason == "stop"
        assert_greedy(model, text(0, 9), free.result())


def test_threads_and_asyncio_share_one_engine(model):
    prompts, options = [text(row, 20 + row) for row in range(6)], {"max_new_tokens": 12, **GREEDY}

    async def streamed(prompt):
        stream = engine.stream(prompt, **options)
        assert [piece.token async for piece in stream] == stream.answer.tokens
        return stream.answer

    async def both():
        waiting = asyncio.create_task(engine.agenerate([[5]], max_new_tokens=4000, **GREEDY))
        found = await asyncio.gather(streamed(prompts[4]), engine.agenerate(prompts[5:], **options))
        waiting.cancel()
        return [found[0], *found[1]]

    with Engine(model) as engine, ThreadPoolExecutor(4) as pool:
        threaded = pool.map(lambda prompt: engine.generate([prompt], **options)[0], prompts[:4])
        last = asyncio.run(both())
        answers = [*threaded, *last]
        assert_idle(engine)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer.tokens) == 12
        assert_greedy(model, prompt, answer)


@pytest.mark.parametrize(("architecture", "bits"), [("llama", 16), ("llama", 4), ("qwen3_moe", 4)])
def test_nan_ends_only_its_own_request(device, architecture, bits):
    from tailbite.bench.shapes import random_model

    model = random_model(tiny_model(architecture, head_dim=64).config, device)
    model.get_input_embeddings().weight[1] = torch.nan
    prompts, options = (
        [text(0, 100), [*text(0, 80), 1, *text(1, 20)], text(2, 40)],
        {"max_new_tokens": 5, "logit_bias": {1: -100}},
    )
    with Engine(model, cache_bits=bits, cache_tokens=512) as engine:
        first = engine.generate(prompts, **options, **GREEDY)
        later = engine.generate([text(0, 80), text(3, 130)], **options, **GREEDY)
        with pytest.raises(tailbite.InputError, match="not finite"):
            list(engine.stream(prompts[1]))
    assert [answer.finish_reason for answer in first + later] == ["length", "error", "length", "length", "length"]
    with pytest.raises(tailbite.InputError, match="not finite"):
        str(first[1])


def test_an_exception_in_a_step_ends_only_the_request_that_causes_it(monkeypatch):
    model, usual = tiny_model(), FusedRunner.forward

    def forward(self, chunks, chosen):
        logits = usual(self, chunks, chosen)  # it has written to the cache by then
        if any(chunk.start == 44 and chunk.horizon == 45 and chunk.tokens[0] == 9 for chunk in chunks):
            raise torch.OutOfMemoryError("no room")
        return logits

    monkeypatch.setattr(FusedRunner, "forward", forward)
    prompts = [text(0, 50), text(1, 60)]
    with Engine(model, cache_bits=8) as engine:
        streams = [engine.stream(prompt, max_new_tokens=60, **GREEDY) for prompt in prompts]
        guilty = engine.stream(text(2, 40), logit_bias={9: 100}, **GREEDY)
        answers = [stream.result() for stream in streams]
        assert guilty.result().finish_reason != "cancelled"
        assert_idle(engine)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer.tokens) == 60
        assert_greedy(model, prompt, answer, 8, tie=0.05)
    with Engine(model) as engine, pytest.raises(torch.OutOfMemoryError):
        list(engine.stream(text(2, 40), logit_bias={9: 100}, **GREEDY))


def test_ctrl_c_cancels_the_call_and_leaves_the_engine_usable(model):
    with Engine(model) as engine:
        timer = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            engine.generate([[5]] * 70, max_new_tokens=4000, **GREEDY)
        assert_idle(engine)
        assert_greedy(model, text(0, 9), engine.generate([text(0, 9)], max_new_tokens=3, **GREEDY)[0])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ("", {}, "empty"),
        ([5, 10**6], {}, "1000000"),
        ([-1], {}, "-1"),
        ([2**70], {}, "token ids"),
        ([1.5], {}, "token ids"),
        ([[1], [2, 3]], {}, "token ids"),
        ([5] * 5000, {}, "context is 4096"),
        ("a" * 10**6, {}, "characters"),
        ([{"content": "a"}], {}, "role"),
        ("a", {"max_tokens": 5}, "max_tokens"),
        ("a", {"max_new_tokens": "5"}, "max_new_tokens"),
        ("a", {"min_new_tokens": 300}, "min_new_tokens"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"stop_tokens": [10**6]}, "stop_tokens"),
        ("a", {"logit_bias": {10**6: 1}}, "logit_bias"),
        ("a", {"prompt_logprobs": 99}, "prompt_logprobs"),
        ("a", {"json_schema": {"type": "nothing"}}, "json_schema"),
        ("a", {"regex": "("}, "regex"),
        ("a", {"regex": "ab", "stop": "b"}, "stop cannot go with regex"),
        ("a", {"regex": "ab", "stop_tokens": [40]}, "stop_tokens cannot go with regex"),
        ("a", {"max_new_tokens": True}, "max_new_tokens"),
        ([{"role": "user", "content": 5}], {}, "content"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_request_is_refused_on_arrival(scribe, prompt, options, message):
    with pytest.raises(tailbite.TailbiteError, match=message):
        scribe.stream(prompt, **options)


def test_numbers_of_numpy_serve_and_bytes_do_not(model):
    with Engine(model, max_batch=np.int64(2)) as engine:
        (answer,) = engine.generate(list(np.array(text(0, 9))), max_new_tokens=np.int64(2), **GREEDY)
        assert (answer.prompt_tokens, len(answer.tokens)) == (9, 2)
        with pytest.raises(tailbite.InputError, match="prompts must be"):
            engine.generate(b"hello")
        with pytest.raises(tailbite.InputError, match="needs a tokenizer"):
            engine.stream([5], dry_multiplier=1)


def test_the_models_stop_strings_do_not_cut_a_constrained_answer():
    model = tiny_model()
    model.generation_config.stop_strings = [","]
    with Engine(model, tiny_tokenizer()) as engine:
        assert engine.stream("a", regex="1,2").result().text == "1,2"


@pytest.mark.parametrize("added", [3, 40, 1100])
def test_a_next_turn_goes_on_from_mambas_state(added):
    model = tiny_model("falcon_mamba")
    with Engine(model) as engine:
        prompt = (
            text(0, 30)
            + engine.generate([text(0, 30)], max_new_tokens=4, **GREEDY)[0].tokens
            + (text(1, 400) * 3)[:added]
        )
        (answer,) = engine.generate([prompt], max_new_tokens=1, logprobs=5, **GREEDY)
    expected = model(torch.tensor([prompt]), use_cache=False).logits[0, -1].log_softmax(-1)
    assert all(abs(found - expected[token]) < 1e-3 for token, found in answer.logprobs[0].top)


def test_no_kind_of_exception_leaves_a_caller_waiting():
    model = tiny_model()
    hook = model.register_forward_pre_hook(lambda *_: sys.exit())
    with Engine(model) as engine:
        assert "SystemExit" in str(engine.generate([[5]])[0].error)
        hook.remove()
        assert engine.generate([[5]], max_new_tokens=2, **GREEDY)[0].finish_reason == "length"


def test_the_cache_bounds_a_request():
    with Engine(tiny_model(), cache_tokens=100) as engine:
        with pytest.raises(tailbite.CapacityError, match=r"prompt 1: .*holds 100"):
            engine.generate([[5], text(0, 90)], max_new_tokens=20)
        assert len(engine.generate([text(0, 90)], max_new_tokens=None, **GREEDY)[0].tokens) == 11


def test_a_warm_engine_captures_nothing_more(model):
    with Engine(model, cache_bits=4, cache_tokens=4096, max_batch=4) as engine:
        engine.warm_up()
        captures = engine.statistics().captures
        prompts = [text(row % 6, 30 + 41 * row, row) for row in range(9)]
        streams = [engine.stream(prompt, max_new_tokens=4 + len(prompt) % 30, **GREEDY) for prompt in prompts]
        for prompt, stream in zip(prompts, streams, strict=True):
            assert_greedy(model, prompt, stream.result(), 4, tie=0.25)
        assert model.device.type == "cpu" or engine.statistics().captures == captures


def test_the_garbage_collector_skips_a_warm_engines_model_until_it_is_closed():
    def is_walked():
        return any(each is model for each in gc.get_objects())

    with Engine(model := tiny_model(), cache_tokens=256, max_batch=2) as engine:
        engine.warm_up()
        assert not is_walked()
    assert is_walked()


def test_a_warm_engine_that_runs_ahead_ends_each_request_at_its_last_token(model):
    with Engine(model, tiny_tokenizer(), cache_tokens=512, max_batch=3) as engine:
        # A CPU takes the order of work that a GPU has after its warm-up.
        engine._worker.call(
            lambda scheduler: vars(scheduler.runner).update(runs_ahead=True, is_warm=True, _undivided=False)
        ).result()
        prompts = [text(row % 6, 20 + 30 * row, row) for row in range(7)]
        streams = [engine.stream(prompt, max_new_tokens=2 + len(prompt) % 50, **GREEDY) for prompt in prompts]
        bound = engine.stream("a", regex="1,2")
        for prompt, stream in zip(prompts, streams, strict=True):
            assert len(list(stream)) >= len(stream.answer.tokens) == 2 + len(prompt) % 50
            assert_greedy(model, prompt, stream.answer)
        assert (bound.result().text, bound.answer.finish_reason) == ("1,2", "stop")
        assert engine.statistics().pages_in_use == 0


def test_an_engine_that_is_closed_or_dropped_ends_its_thread():
    threads, engine = threading.active_count(), Engine(tiny_model())
    stream = engine.stream([5], max_new_tokens=4000, **GREEDY)
    engine.close()
    assert stream.result().finish_reason == "cancelled"
    with pytest.raises(tailbite.InputError, match="closed"):
        engine.stream([5])
    engine = Engine(tiny_model())
    engine.generate([[5]], max_new_tokens=2)
    gone = weakref.ref(engine)
    del engine
    for _ in range(100):
        gc.collect()
        if gone() is None and threading.active_count() <= threads:
            return
        time.sleep(0.02)
    pytest.fail("the engine lives on")
