import math
import subprocess
import sys
from array import array
from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from tailbite.engine import sampler as sampler_module
from tailbite.engine.sampler import Draw, History, Sampler
from tailbite.engine.sampling import Sampling
from tailbite.engine.scores import score
from tailbite.errors import InputError

WEIGHTS = [0.5, 4, 2, 3]  # so the first logit is negative
DRAWS = 4000


def history(prompt=(0,), answer=(), **options):
    made = History(Sampling(**{"temperature": 1} | options), array("i", prompt))
    made.tokens.extend(answer)
    return made


def tokens_of(sampler, logits, draws):
    return [chosen.token for chosen in sampler.choose(logits, draws).wait()]


def assert_distributed(tokens, weights):
    """By chi-squared, at a level of about 1e-5."""
    weights = np.array(weights, float)
    found, expected = np.bincount(tokens, minlength=len(weights)), len(tokens) * weights / weights.sum()
    possible = expected > 0
    assert not found[~possible].any()
    if freedom := possible.sum() - 1:
        limit = freedom * (1 - 2 / (9 * freedom) + 4.3 * math.sqrt(2 / (9 * freedom))) ** 3
        assert ((found - expected)[possible] ** 2 / expected[possible]).sum() < limit, (found, expected)


LN2 = math.log(2)
REPEATS = {"prompt": [0, 2, 3, 1, 0, 0, 3, 2, 0, 2, 3], "dry_multiplier": LN2, "dry_base": 2}  # 0 2 3 -> 1; 3 -> 2


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, WEIGHTS),
        ({"temperature": 0.5}, [0.25, 16, 4, 9]),
        ({"temperature": 1e-60}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_p": 0.75, "top_k": 3}, [0, 4, 0, 3]),
        ({"top_p": 0.75, "min_p": 0.4}, [0, 4, 0, 3]),
        ({"min_p": 0.4}, [0, 4, 2, 3]),
        ({"min_p": 0.4, "temperature": 0.5}, [0, 16, 0, 9]),
        ({"logit_bias": {0: LN2, 1: -100}}, [1, 0, 2, 3]),
        ({"repetition_penalty": 2, "prompt": [0, 0], "answer": [1]}, [0.25, 2, 2, 3]),
        ({"repetition_penalty": 2, "repetition_range": 2, "prompt": [0, 1], "answer": [1]}, [0.5, 2, 2, 3]),
        ({"repetition_penalty": 2, "logit_bias": {0: 3 * LN2}}, [2, 4, 2, 3]),
        ({"presence_penalty": LN2, "prompt": [3], "answer": [1, 1, 2]}, [0.5, 2, 1, 3]),
        ({"frequency_penalty": LN2, "prompt": [3], "answer": [1, 1, 2]}, [0.5, 1, 1, 3]),
        ({"presence_penalty": LN2, "answer": [1], "temperature": 0}, [0, 0, 0, 1]),
        (REPEATS, [0.5, 1, 2, 3]),
        (REPEATS | {"dry_allowed_length": 1}, [0.5, 0.25, 1, 3]),
        (REPEATS | {"dry_breakers": {0}}, [0.5, 2, 2, 3]),
        (REPEATS | {"dry_breakers": {1}}, WEIGHTS),
    ],
    ids=str,
)
def test_each_option_gives_its_distribution(device, options, weights):
    """Over neighbouring seeds."""
    first = history(**options)
    draws = [Draw(0, History(first.sampling, first.tokens)) for _ in range(DRAWS)]
    for seed, draw in enumerate(draws):
        draw.history.seed, draw.history.prompt_length = seed, first.prompt_length
    assert_distributed(tokens_of(Sampler(device), torch.tensor([WEIGHTS], device=device).log(), draws), weights)


def test_masks_and_bans_come_before_the_cuts(device):
    draws = [Draw(0, history(seed=seed, top_k=2), {3}, np.array([0b1101], np.int32)) for seed in range(DRAWS)]
    logits = torch.tensor([WEIGHTS], device=device).log()
    assert_distributed(tokens_of(Sampler(device), logits, draws), [0.5, 0, 2, 0])


def test_a_large_flat_vocabulary_is_drawn_evenly(device):
    draws = [Draw(0, history(seed=seed)) for seed in range(DRAWS)]
    tokens = np.array(tokens_of(Sampler(device), torch.zeros(1, 16384, device=device), draws))
    assert_distributed(tokens % 64, [1] * 64)
    assert_distributed(tokens // 256, [1] * 64)


def test_places_and_neighbouring_seeds_are_unrelated(device):
    sampler, logits = Sampler(device), torch.zeros(1, 4, device=device)
    draws = [Draw(0, history(seed=seed)) for seed in (0, 1)]
    for _ in range(1500):
        for draw, token in zip(draws, tokens_of(sampler, logits, draws), strict=True):
            draw.history.tokens.append(token)
    first, second = (np.array(draw.history.tokens[1:]) for draw in draws)
    for a, b in (first[:-1], first[1:]), (first, second), (first[1:], second[:-1]), (first[:-1], second[1:]):
        assert_distributed(4 * a + b, [1] * 16)


def test_a_token_depends_on_neither_the_batch_nor_the_sampler(device):
    logits, sampler = torch.randn(12, 3000).to(device, torch.float16), Sampler(device)
    options = [{"temperature": 0}, {}, {"top_p": 0.5, "frequency_penalty": 1}, {"top_k": 9, "dry_multiplier": 1}]
    draws = [Draw(n, history(seed=n, logprobs=n % 3 or None, **options[n % 4])) for n in range(12)]
    for _ in range(5):
        together = sampler.choose(logits, draws).wait()
        assert sampler.choose(logits, draws[::-1]).wait() == together[::-1]
        for draw, chosen in zip(draws, together, strict=True):
            assert Sampler(device).choose(logits[draw.row :], [draw._replace(row=0)]).wait() == [chosen]
            draw.history.tokens.append(chosen.token)


def test_rounding_rarely_changes_a_token(device):
    logits, sampler = torch.randn(1, 8000).to(device), Sampler(device)
    draws = [Draw(0, history(seed=seed, top_p=0.9)) for seed in range(300)]
    exact, rounded = (np.array(tokens_of(sampler, each, draws)) for each in (logits, logits.bfloat16()))
    assert (exact != rounded).mean() < 0.02


def test_without_a_seed_torch_gives_one():
    seeds = [history().seed, history().seed]
    torch.manual_seed(0)
    assert history().seed == seeds[0] != seeds[1]


def test_a_text_is_sent_once_and_greedy_rows_only_when_they_change(device, monkeypatch):
    sampler, logits, sent = Sampler(device), torch.randn(1, 100).to(device), []
    upload = sampler_module.upload
    for module in "tailbite.engine.sampler", "tailbite.rowwise.choice.records":
        monkeypatch.setattr(f"{module}.upload", lambda data, to: sent.append(len(data)) or upload(data, to))
    for options, later in ({"temperature": 0}, []), ({"repetition_penalty": 2}, [128] * 4):
        each = history([1] * 5000, **options)
        for step in range(5):
            each.tokens.extend(tokens_of(sampler, logits, [Draw(0, each)]))
            if not step:
                sent.clear()
        assert sent == later
        sampler.forget(each)
    sampler.forget(history())
    assert not sampler._records


def test_a_text_may_outgrow_its_room(device):
    sampler, each = Sampler(device), history(temperature=0, presence_penalty=1)
    logits = torch.zeros(1, 1100, device=device)
    for _ in range(1100):
        each.tokens.extend(tokens_of(sampler, logits, [Draw(0, each)]))
    assert each.tokens[1:].tolist() == list(range(1100))


def test_scores_are_the_models_own(device):
    logits = torch.tensor([WEIGHTS, [1, 0, 1, 0], [math.nan] * 4], device=device).log()
    first, second, third = score(logits, array("i", [0, 2, 1]), 3).wait()
    assert first.logprob == pytest.approx(math.log(0.5 / 9.5))
    assert first.top == [(token, pytest.approx(math.log(WEIGHTS[token] / 9.5))) for token in (1, 3, 2)]
    assert second == (pytest.approx(-LN2), [(0, second.logprob), (2, second.logprob)])
    assert math.isnan(third.logprob) and not third.top
    draw = Draw(0, history(temperature=0.3, logit_bias={0: 100}, logprobs=3), banned=[1])
    assert Sampler(device).choose(logits, [draw]).wait() == [(0, None, first)]


@pytest.mark.gpu
def test_the_host_waits_for_nothing_but_the_choice():
    logits, sampler = torch.randn(2, 50000, device="cuda"), Sampler(torch.device("cuda"))
    for _ in range(2):  # the first round allocates
        torch.cuda.synchronize()
        draws = [Draw(0, history(top_p=0.9, presence_penalty=1, logit_bias={1: 1}, logprobs=2), [3])]
        first = sampler.choose(logits, draws)
        torch.cuda._sleep(10**9)
        later = sampler.choose(logits, [Draw(1, history(dry_multiplier=1))]), score(logits, array("i", [1, 2]), 1)
        first.wait()
        was_busy = not torch.cuda.current_stream().query()
        del first, later
    assert was_busy


@pytest.mark.parametrize(
    ("logits", "row", "forced"),
    [
        (torch.zeros(4), 0, None),
        (torch.zeros(1, 4, dtype=torch.float64), 0, None),
        (torch.zeros(4, 2).T, 0, None),
        (torch.zeros(1, 4), 1, None),
        (torch.zeros(1, 4), 0, 4),
    ],
)
def test_arguments_that_a_kernel_would_misread_are_refused(logits, row, forced):
    with pytest.raises(InputError, match="logits"):
        Sampler(logits.device).choose(logits, [Draw(row, history(), forced=forced)])


@pytest.mark.parametrize("name", [field.name for field in fields(Sampling)])
def test_every_option_refuses_what_is_no_value_of_it(name):
    for value in math.nan, math.inf, -math.inf, True, "1", 10**5000, -1000, [None]:
        with pytest.raises(InputError, match=f"{name} must"):
            Sampling(**{name: value})


@pytest.mark.parametrize(
    "options",
    [
        *({name: 0} for name in ("top_k", "top_p", "repetition_penalty", "repetition_range", "dry_allowed_length")),
        *({"logit_bias": bias} for bias in ({"1": 1}, {-1: 1}, {True: 1}, {2**31: 1}, {1: math.nan}, {1: 1e30})),
        {"top_k": 2.0},
        {"temperature": None},
        {"seed": 2**63},
        {"logprobs": 21},
    ],
    ids=str,
)
def test_an_impossible_option_is_refused_by_name(options):
    with pytest.raises(InputError, match=f"{next(iter(options))} must"):
        Sampling(**options)


def test_options_are_copied_and_can_be_replaced():
    bias = {np.int64(1): 2}
    sampling = Sampling(logit_bias=bias, top_k=np.int32(3))
    bias.clear()
    assert replace(sampling, seed=0) == Sampling(logit_bias={1: 2.0}, top_k=3, seed=0)


def test_options_need_no_torch():
    code = "import sys, tailbite.engine.sampling; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
