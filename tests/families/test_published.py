"""Every family, from its published form to each way of running it, against transformers' own code in fp32.

TAILBITE_SEED chooses other weights. No text is so long that an indexer must choose among its tokens, since rounding
would change that choice.
"""

import os
from dataclasses import replace

import published_models
import pytest
import torch
from convert.exllamav3_tensors import assert_exllamav3s
from fused_models import TOKENS, fused_logits, runner_for

import tailbite
from tailbite import Engine, KVCache
from tailbite.convert.effort import EFFORTS

SEED = int(os.environ.get("TAILBITE_SEED", "0"))
LENGTH, GREEDY = 128, {"temperature": 0, "stop_tokens": ()}
# What a cache of each width may add to the logits' error, as a multiple of what weights of 8 bits do to that model.
WIDTHS = {2: 64, 3: 32, 4: 16, 5: 8, 6: 4, 7: 2, 8: 1, "fp8": 5, (8, 4): 10, 16: 0}


def error(found, expected):
    return float((found.float().cpu() - expected).norm() / expected.norm())


@pytest.mark.filterwarnings("error:.*left out", "error:tailbite will run")
@pytest.mark.parametrize("family", published_models.FAMILIES)
@torch.no_grad()
def test_a_family_converts_loads_and_runs(tmp_path, monkeypatch, device, family):
    monkeypatch.setitem(EFFORTS, "fast", replace(EFFORTS["fast"], length=96, written_rows=8, piece=16))
    source, text = published_models.write(family, tmp_path / "source", SEED), TOKENS[:3, :LENGTH]
    folder = tailbite.quantize(source, tmp_path / "out", bits=8, head_bits=8, effort="fast", device=device).folder
    assert_exllamav3s(family, source, folder)
    # With the same packed weights and no cache, the oracle leaves room for nothing but the cache and the kernels.
    oracle, model = tailbite.load(folder, device="cpu"), tailbite.load(folder, device=device)
    expected = oracle(text, use_cache=False).logits
    unpacked = published_models.original(family, tmp_path / "plain", SEED)
    rounding = error(expected, unpacked(text, use_cache=False).logits)
    assert rounding < 0.025
    if family == "deepseek_v4":  # whose clamp ExLlamaV3 places otherwise, whoever wrote the file
        assert oracle.model.layers[0].mlp.experts.activation.late
    limit = 1e-3 if model.dtype == torch.float32 else 0.015
    if always_fp8 := family == "deepseek_v4":  # its own tests round transformers' keys too, and are tighter
        limit += WIDTHS["fp8"] * rounding

    runner, prompts = runner_for(model, 3), (3, 120, 41)  # in chunks, beside the answers of those that have ended
    for row, found in enumerate(fused_logits(runner, prompts, 4, chunk=37)):
        assert max(map(error, found, expected[row, prompts[row] - 1 :])) < limit
    assert runner.decoder.is_opaque == (family == "glm_moe_dsa")  # whose indexer waits for the host
    assert runner.captures or runner.decoder.is_opaque or (family, device.type) == ("deepseek_v4", "cpu")
    check_a_prefix_hit(model, text, expected, limit)
    for bits, factor in WIDTHS.items():
        check_a_rollback(model, bits, text[:2], expected[:2], limit if always_fp8 else limit + factor * rounding)


def check_a_prefix_hit(model, text, expected, limit):
    with Engine(model, cache_bits=16, cache_tokens=1024, max_batch=2) as engine:
        assert engine.is_fused
        engine.generate([text[0, :100].tolist()], max_new_tokens=1, **GREEDY)
        prompts = [text[0, :110].tolist(), text[0, :80].tolist(), text[1, :50].tolist()]
        answers = engine.generate(prompts, max_new_tokens=1, logprobs=20, **GREEDY)
    assert [answer.cached_tokens >= least for answer, least in zip(answers, (100, 64, 0), strict=True)] == [True] * 3
    for row, prompt, answer in zip((0, 0, 1), prompts, answers, strict=True):
        tokens, found = zip(*answer.logprobs[0].top, strict=True)
        assert error(torch.tensor(found), expected[row, len(prompt) - 1].log_softmax(0)[list(tokens)]) < limit


def check_a_rollback(model, bits, text, expected, limit):
    """The fused route fills one cache, and the model's own code takes back a draft and goes on in it."""
    cache, text = KVCache(model, bits=bits), text.to(model.device)
    next(tailbite.generate(model, text[:, :110], cache=cache, max_new_tokens=1, **GREEDY))
    cache.activate_past_recording(4)
    draft = torch.cat([text[:, 110:112], text[:, :3]], 1)
    found = [model(draft, past_key_values=cache).logits[:, :2]]
    cache.crop(-3)
    found += [model(piece, past_key_values=cache).logits for piece in text[:, 112:].split([1, 1, LENGTH - 114], 1)]
    assert error(torch.cat(found, 1), expected[:, 110:]) < limit
