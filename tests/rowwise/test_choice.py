"""The kernels that choose tokens, against the reference: on a CPU, in the emulator and on a GPU."""

import math
import random
from array import array

import numpy as np
import pytest
import torch
from cuda_emulator import H100, emulate

from tailbite.engine.sampler import Draw, History, Sampler
from tailbite.engine.sampling import Sampling
from tailbite.rowwise.choice import cpu, cuda, reference
from tailbite.rowwise.choice.rules import NO_TOKEN, NOT_FINITE
from tailbite.runtime.nvrtc import compile_program

CUTS = [
    {"temperature": 0},
    {"temperature": 1.3},
    {"top_k": 1},
    {"top_k": 7, "temperature": 5},
    {"top_k": 700, "temperature": 5},
    {"top_p": 0.9},
    {"top_p": 0.02, "temperature": 2},
    {"min_p": 0.3},
    {"min_p": 0.01, "top_k": 40, "top_p": 0.6, "temperature": 3},
    {"top_k": 2**40, "top_p": 1e-300},
]
PENALTIES = [
    {"repetition_penalty": 3},
    {"repetition_penalty": 1.5, "repetition_range": 5},
    {"presence_penalty": 2},
    {"frequency_penalty": 0.7, "presence_penalty": -0.5},
    {"dry_multiplier": 0.8},
    {"dry_multiplier": 3, "dry_base": 1.1, "dry_allowed_length": 1, "dry_breakers": {0, 3}},
]


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "emulator":
        emulate(monkeypatch, H100)
        monkeypatch.setattr(cpu, "run", cuda.run)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


def history(prompt=(0,), answer=(), **options):
    made = History(Sampling(**options), array("i", prompt))
    made.tokens.extend(answer)
    return made


def mask_of(allowed):
    return np.packbits(np.pad(np.asarray(allowed), (0, -len(allowed) % 32)), bitorder="little").view(np.int32)


def check(sampler, logits, draws):
    before = logits.clone()
    choice = sampler.choose(logits, draws)
    found = choice.wait()
    assert choice.tokens.dtype == torch.int32 and choice.tokens.tolist() == [chosen.token for chosen in found]
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)
    for draw, chosen in zip(draws, found, strict=True):
        expected = reference.choose(logits, draw)
        assert chosen[:2] == expected[:2], draw.history.sampling
        assert (chosen.logprobs is None) == (expected.logprobs is None)
        if chosen.logprobs:
            top, wanted = dict(chosen.logprobs.top), dict(expected.logprobs.top)
            assert list(top) == list(wanted) and top == pytest.approx(wanted, abs=2e-5)
            assert chosen.logprobs.logprob == pytest.approx(expected.logprobs.logprob, abs=2e-5, nan_ok=True)
            assert chosen.token not in top or top[chosen.token] == chosen.logprobs.logprob
    return found


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "offset"),
    [(1, torch.float16, 0), (259, torch.float32, 1), (6144, torch.bfloat16, 0), (5003, torch.float16, 3)],
)
def test_cuts_and_logprobs(device, vocabulary, dtype, offset):
    spreads = torch.tensor([0, 0.05, 4])[:, None]  # all equal, flat with many ties, and sharp
    logits = (torch.randn(3, vocabulary + offset) * spreads - 3).to(device, dtype)[:, offset:]
    draws = [
        Draw(row, history(seed=10 * n + row, logprobs=[None, 0, 20, None, 3][(n + row) % 5], **options))
        for n, options in enumerate(CUTS)
        for row in ([(n + vocabulary) % 3] if cpu.run is cuda.run else range(3))  # the emulator is slow
    ]
    check(Sampler(device), logits, draws)


def test_more_groups_than_a_block_has_threads(device):
    logits = torch.randn(1, 262400 + 77).to(device, torch.bfloat16)
    logits[0, -5] = 7
    check(Sampler(device), logits, [Draw(0, history(seed=1, temperature=2, top_k=600, top_p=0.3, logprobs=5))])


def test_penalties_follow_a_growing_text(device):
    """Few tokens are likely, in both slices of the vocabulary, so that they repeat and the penalties decide."""
    likely, luck, sampler = [0, 3, 2047, 2048, 2099], random.Random(0), Sampler(device)
    histories = [
        history(luck.choices(likely, k=2 + 3 * n), temperature=n % 2 * 0.3, seed=n, logit_bias={3: 0.5}, **options)
        for n, options in enumerate(PENALTIES)
    ]
    for step in range(14):
        logits = torch.full((1, 2100), -20.0)
        logits[0, likely] = torch.randn(5)
        draws = [Draw(0, each) for each in histories]
        for each, chosen in zip(histories, check(sampler, logits.to(device), draws), strict=True):
            each.tokens.extend([chosen.token] * (3 if step == 8 else 1))
        if step == 5:
            sampler.forget(histories[0])


def test_penalties_count_drafts_and_forget_those_that_did_not_stand(device):
    likely, luck, sampler = [0, 3, 5, 99], random.Random(0), Sampler(device)
    histories = [history(luck.choices(likely, k=4), temperature=0.1, seed=1, **each) for each in PENALTIES[1::2]]
    for count, kept in (3, 0), (0, 0), (2, 2), (3, 1), (0, 0), (1, 1):
        logits, drafts = torch.full((count + 1, 100), -20.0), luck.choices(likely, k=count)
        logits[:, likely] = torch.randn(count + 1, 4)
        draws = [Draw(row, each, drafts=drafts[:row]) for each in histories for row in range(count + 1)]
        found = check(sampler, logits.to(device), draws)
        for each, chosen in zip(histories, found[kept :: count + 1], strict=True):
            each.tokens.extend([*drafts[:kept], chosen.token])


@pytest.mark.parametrize("options", PENALTIES)
def test_each_penalty_has_the_size_that_the_reference_gives(device, options):
    """A rival that no penalty touches stands just above or just below the penalized token."""
    text = [3, 1, 2, *random.Random(1).choices([1, 2, 3, 4], k=1100), *[1, 2] * 20, 4, *[1, 2] * 20, 3, 1, 2]
    each = history(text[:-30], text[-30:], temperature=0, **options)
    logits = torch.tensor([0, 2.0, -2, 1, -1, 0])
    scores = reference.scores(logits, Draw(0, each))
    rows, draws = logits.repeat(8, 1), []
    for row in range(8):
        token = 1 + row // 2
        rows[row, 5] = scores[token] + (-1) ** row * 1e-4 * (1 + scores[token].abs())
        draws.append(Draw(row, each, banned=set(range(5)) - {token}))
    assert [chosen.token for chosen in check(Sampler(device), rows.to(device), draws)] == [5, 1, 5, 2, 5, 3, 5, 4]


def test_the_longest_repeat_does_not_overflow(device):
    each = history([1] * 3000, dry_multiplier=1000, dry_base=1000, repetition_penalty=0.001, seed=0, top_p=0.5)
    logits = torch.tensor([[-math.inf, 0], [0, 3e38], [0, 50]], device=device)
    assert [chosen.token for chosen in check(Sampler(device), logits, [Draw(n, each) for n in range(3)])] == [1, 1, 0]


def test_masks_bans_and_biases(device):
    logits, luck = torch.randn(1, 4500).to(device, torch.float16), np.random.default_rng(0)
    best = logits[0].topk(300).indices.tolist()
    masks = [mask_of(luck.random(size) < share) for size, share in [(4500, 0.5), (5000, 0.001), (100, 0.9)]]
    biases = dict.fromkeys(best, -100) | {4499: 2.5, 10**6: 100}
    draws = [Draw(0, history(seed=n, logprobs=1, **CUTS[n]), (), mask) for n in (0, 3, 5) for mask in masks]
    draws += [Draw(0, history(temperature=0), [*best, 4500, 10**6], mask) for mask in (None, masks[0])]
    draws += [Draw(0, history(temperature=0, logit_bias=biases), banned) for banned in ((), {4499})]
    check(Sampler(device), logits, draws)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_bad_row_harms_only_itself(device, dtype):
    logits = torch.randn(6, 600).to(dtype)
    logits[0, 599], logits[1, 300], logits[2, 0], logits[3] = math.nan, math.inf, -math.nan, -math.inf
    logits[4, 2:], logits[4, 0], logits[4, 1] = -math.inf, -0.0, 0.0
    logits[5] *= 1e-6
    sampled = {"top_k": 5, "top_p": 0.5, "logprobs": 4, "seed": 0, "presence_penalty": 1}
    draws = [Draw(row, history(**options)) for options in ({"temperature": 0}, sampled) for row in range(6)]
    draws += [Draw(4, history(**sampled), banned=(0, 1)), Draw(5, history(), mask=mask_of([False]))]
    draws += [Draw(0, history(**sampled), forced=9), Draw(5, history(**sampled), mask=mask_of([False]), forced=9)]
    faults = [chosen.fault for chosen in check(Sampler(device), logits.to(device), draws)]
    assert faults == ([NOT_FINITE] * 4 + [None] * 2) * 2 + [NO_TOKEN] * 2 + [None] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [0.3, 4])
def test_a_full_batch_gives_the_same_bits_on_every_run(spread):
    logits = (torch.randn(64, 128256) * spread).to("cuda", torch.bfloat16)
    texts = torch.randint(128256, (64, 3000)).tolist()
    draws = [
        Draw(n, history(text[:2000], text[2000:], seed=n, logprobs=n % 21, **CUTS[n % 10], **PENALTIES[n % 6]))
        for n, text in enumerate(texts)
    ]
    sampler = Sampler(logits.device)
    first = check(sampler, logits, draws)
    assert all(sampler.choose(logits, draws).wait() == first for _ in range(50))


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (12, 0)])
def test_the_kernels_compile(capability):
    assert compile_program(cuda.PROGRAM, capability)
