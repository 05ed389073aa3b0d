"""A mixer that carries a state from token to token, and has no pages."""

from dataclasses import dataclass

import numpy as np
import torch
from fused_models import TOKENS
from tiny_models import tiny_model

import tailbite
from tailbite.engine import api
from tailbite.families.choice import fused
from tailbite.memory.needs import Needs


@dataclass(eq=False)
class RunningSum:
    ropes = ()

    def needs(self, like, norm, *, trials):
        return Needs(like.device, recurrent={"sum": (like.shape[1:], like.dtype)}, logged=(1, 1))

    def __call__(self, x, step, state, *, norm=None, residual=None):
        y = torch.empty_like(x)
        for row, seat in enumerate(step.seats):
            y[row] = state.recurrent["sum"][seat].mul_(0.99).add_(norm(x[row : row + 1])[0])
        return residual + y / 10


def test_a_state_is_resumed_only_at_its_snapshots(monkeypatch):
    def hybrid(model):
        decoder = fused(model)
        decoder.blocks[0].mixer = RunningSum()
        return decoder

    monkeypatch.setattr(api, "decoder_of", hybrid)
    model, first = tiny_model(), TOKENS[0, :150].tolist()
    options = {"max_new_tokens": 6, "temperature": 0, "stop_tokens": (), "logprobs": 0}
    with tailbite.Engine(model, cache_bits=4) as engine:
        (answer,) = engine.generate([first], **options)
        prompts = [[*first, *answer.tokens, 7], [*first[:140], 7], [*first[:100], 7]]
        answers = [engine.generate([prompt], **options)[0] for prompt in prompts]
    assert [answer.cached_tokens for answer in answers] == [155, 128, 0]
    for prompt, answer in zip(prompts, answers, strict=True):
        with tailbite.Engine(model, cache_bits=4) as engine:
            (alone,) = engine.generate([prompt], **options)
        np.testing.assert_allclose(*([x.logprob for x in each.logprobs] for each in (answer, alone)), atol=2e-3)
