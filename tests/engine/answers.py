"""Prompts for an engine, and checks of its answers."""

import torch
from fused_models import TOKENS

import tailbite
from tailbite.engine import runner
from tailbite.engine.buckets import Buckets
from tailbite.engine.runner import FusedRunner
from tailbite.runtime import capture

GREEDY = {"temperature": 0, "stop_tokens": ()}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}


def as_on_a_gpu(monkeypatch):
    begin = FusedRunner.__init__

    def like_a_gpu(self, decoder, memory, *, batch, longest, drafts=0):
        begin(self, decoder, memory, batch=batch, longest=longest, drafts=drafts)
        self.runs_ahead, self._shapes = True, Buckets(batch, longest, drafts, on_gpu=True)

    monkeypatch.setattr(FusedRunner, "__init__", like_a_gpu)
    monkeypatch.setattr(runner, "_SEEN_BEFORE_CAPTURE", 1 << 30)
    monkeypatch.setattr(capture, "capture", lambda work, _: work)
    monkeypatch.setattr(capture, "run_and_watch", lambda work: (work(), False))


def text(row, length, start=0):
    return TOKENS[row, start : start + length].tolist()


@torch.inference_mode()
def assert_greedy(model, prompt, answer, bits=16, tie=None):
    """Each token is the likeliest after the text before it, computed in one pass by the model's own code."""
    if answer.tokens:
        ids = torch.tensor([prompt + answer.tokens], device=model.device)
        cache = None if bits == 16 else tailbite.KVCache(model, bits=bits)
        logits = model(ids[:, :-1], past_key_values=cache).logits[0, len(prompt) - 1 :].float()
        behind = logits.amax(-1) - logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
        assert behind.max() <= logits.std() * (tie or (2e-3 if model.dtype == torch.float32 else 0.03))


def assert_idle(engine):
    found = engine.statistics()
    assert (found.running, found.waiting, found.pages_in_use) == (0, 0, 0)
