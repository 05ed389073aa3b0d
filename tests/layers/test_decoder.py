"""The layers, through a runner, against the model's own code."""

import copy
from dataclasses import replace

import pytest
import torch
from cuda_emulator import H100, emulate
from exl3_checkpoints import relative_error
from fused_models import TOKENS, assert_agrees, fused_logits, own_logits, packed, placed, runner_for
from tiny_models import tiny_model
from trellis_cases import random_layer

import tailbite
from tailbite.families.choice import fused
from tailbite.layers import linear


@pytest.mark.parametrize("bits", [16, 8])
def test_steps_cross_pages_while_the_cache_grows(device, bits):
    runner = assert_agrees(packed(tiny_model(), device), steps=120, bits=bits, limit=2e-2 if bits == 8 else None)
    assert runner.captures == 3  # one for each size of the pool


@pytest.mark.parametrize(
    ("architecture", "fields"), [("llama", {}), ("gemma3_text", {"sliding_window": 40, "head_dim": 64})]
)
@pytest.mark.parametrize("bits", [16, 8])
def test_answers_go_on_beside_prompts_in_a_batch_with_room_to_spare(device, architecture, fields, bits):
    model = tiny_model(architecture, **fields)  # a CPU's packed product rounds one row otherwise than several
    model = packed(model, device) if device.type == "cuda" else model
    assert_agrees(model, (1, 300, 30, 37, 150), 12, chunk=20, bits=bits, limit=2e-2 if bits == 8 else None, batch=16)


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3_text", "phi3"])
def test_plain_weights_are_fused(architecture, device):
    assert_agrees(placed(tiny_model(architecture), device), limit=1e-5 if device.type == "cpu" else None)


@pytest.mark.parametrize("rates", [(4, 6, 6), (4, 4, 6), (4, 6)])
def test_rates_may_differ_inside_a_group(rates, device):
    assert_agrees(packed(tiny_model("qwen2"), device, rates))


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3_text"])
@pytest.mark.parametrize("prompt", [30, 100, 300])
def test_many_rows(architecture, device, prompt):
    assert_agrees(packed(tiny_model(architecture), device), [prompt] * 6)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_bf16_is_as_near_to_fp32_as_in_the_models_own_code(architecture, device):
    """Rounding to bf16 moves a few rows' logits by several percent on either path, so each is held against fp32."""
    model, prompts = packed(tiny_model(architecture), torch.device("cpu")).bfloat16(), [30] * 6
    expected, model = own_logits(copy.deepcopy(model).float(), prompts, 4), model.to(device)
    found = fused_logits(runner_for(model, 6), prompts, 4), own_logits(model, prompts, 4)
    ours, own = ((logits - expected).norm(dim=-1) for logits in found)
    assert ours.median() < 1.25 * own.median() and ours.max() < 3 * own.max()


def as_on_a_gpu(monkeypatch, processors):
    emulate(monkeypatch, replace(H100, processors=processors))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)


@pytest.mark.parametrize("rows", [1, 3])
def test_the_gpu_kernels_of_half_a_block_in_the_emulator(monkeypatch, rows):
    model = packed(tiny_model("gemma3_text", num_hidden_layers=1), torch.device("cpu")).half()
    (block,), (own,), x = fused(model).blocks, model.model.layers, torch.randn(rows, 128).half()
    expected = x + own.post_feedforward_layernorm(own.mlp(own.pre_feedforward_layernorm(x)))
    as_on_a_gpu(monkeypatch, 3)
    monkeypatch.setattr(linear.cuda, "most_fused_rows", lambda card: 1)
    assert relative_error(block.after_mlp(block.mlp(x, None, norm=block.before_mlp), x), expected) < 1e-2


def test_two_loops_may_take_turns_and_batches_may_change(device):
    model = packed(tiny_model(), device)
    options = {"temperature": 0, "max_new_tokens": 8, "stop_tokens": ()}
    prompts = TOKENS[:2, :40:2], TOKENS[2:3, :24]
    alone = [torch.stack(list(tailbite.generate(model, prompt, **options))) for prompt in prompts]
    steps = list(zip(*(tailbite.generate(model, prompt, **options) for prompt in prompts), strict=True))
    cache = tailbite.KVCache(model, bits=16)
    for i, prompt in enumerate(prompts):
        cache.reset()
        assert torch.equal(torch.stack([step[i] for step in steps]), alone[i])
        assert torch.equal(torch.stack(list(tailbite.generate(model, prompt, cache=cache, **options))), alone[i])


def test_autocast_does_not_reach_the_fused_step(device):
    model = packed(tiny_model("stablelm"), device)  # its norms are its own modules
    expected = fused_logits(runner_for(model, 2), (20, 20), 2)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(fused_logits(runner_for(model, 2), (20, 20), 2), expected)


@pytest.mark.parametrize(("rows", "width"), [(1, 130), (300, 128), (900, 130)])
def test_a_residual_of_any_width_is_added(device, monkeypatch, rows, width):
    if device.type == "cpu":
        as_on_a_gpu(monkeypatch, 5)
        monkeypatch.setattr(linear.cuda, "most_fused_rows", lambda card: 1)
    layer = random_layer(128, width, 4, "mul1", rows > 1).to(device)
    x, residual = torch.randn(rows, 128, device=device).half(), torch.randn(rows, width, device=device).half()
    (y,) = linear.Linear([layer])([x], residual=residual.clone())
    torch.testing.assert_close(y, layer(x) + residual, rtol=0, atol=8e-3)  # two fp16 steps at 4
