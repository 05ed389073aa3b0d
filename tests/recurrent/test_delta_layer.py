from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3_next
from trellis_cases import random_layer

from tailbite.layers.delta import DeltaRule
from tailbite.layers.linear import Linear
from tailbite.layers.norm import Norm
from tailbite.memory.state import LayerState
from tailbite.runtime.capture import capture
from tailbite.runtime.recording import record

HIDDEN = 128
SETTINGS = {
    "hidden_size": HIDDEN, "num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 32, "linear_value_head_dim": 64,
}  # fmt: skip


def modules(by_key_head):
    if by_key_head:
        source = qwen3_next.Qwen3NextGatedDeltaNet(qwen3_next.Qwen3NextConfig(**SETTINGS), 0)
    else:
        source = qwen3_5.Qwen3_5GatedDeltaNet(qwen3_5.Qwen3_5TextConfig(**SETTINGS), 0)
    norm = qwen3_next.Qwen3NextRMSNorm(HIDDEN)
    for weight, mean in (norm.weight, 0), (source.norm.weight, 1), (source.dt_bias, -3):
        nn.init.normal_(weight, mean, 0.3)
    return source, norm


def mixer_of(source, norm, like):
    by_key_head = hasattr(source, "in_proj_ba")
    names = (["qkvz"], ["ba"]) if by_key_head else (["qkv", "z"], ["b", "a"])
    inputs, gates = (Linear([getattr(source, f"in_proj_{name}") for name in each]) for each in names)
    mixer = DeltaRule(
        inputs, gates, Linear([source.out_proj]), source.conv1d.weight, source.A_log, source.dt_bias,
        source.norm.weight, 1e-6, 2, 4, 32, 64, by_key_head,
    )  # fmt: skip
    norm = Norm(norm, (1e-6, 1.0))
    state = LayerState(mixer.needs(like, norm, trials=0))
    state.recurrent = {name: each.new_zeros(2, *each.shape[1:]) for name, each in state.recurrent.items()}
    return mixer, norm, state


def step_of(count, device):
    """For `count` tokens of the sequence in seat 1."""
    lists = ([1], [1], [1], []) if count == 1 else ([], [1] * count, [0, count], [1])
    lengths, seats, starts, prompt_seats = (torch.tensor(each, device=device).int() for each in lists)
    prompts, shape = (
        SimpleNamespace(starts=starts, seats=prompt_seats, lengths=starts[1:]),
        SimpleNamespace(longest=count, depth=1),
    )
    return SimpleNamespace(singles=SimpleNamespace(lengths=lengths, seats=seats), prompts=prompts, shape=shape)


@pytest.mark.parametrize("by_key_head", [False, True])
@torch.inference_mode()
def test_it_follows_transformers_however_the_text_is_cut(by_key_head, device):
    (source, norm), x, counts = modules(by_key_head), torch.randn(80, HIDDEN), [1, 2, 70, 1, 1, 5]
    wanted = x + source(norm(x)[None])[0]
    dtype, tolerance = (torch.float16, 1e-2) if device.type == "cuda" else (torch.float32, 2e-5)
    x = x.to(device, dtype)
    mixer, norm, state = mixer_of(source.to(x), norm.to(x), x)
    found = [
        mixer(x[end - count : end], step_of(count, device), state, norm=norm, residual=x[end - count : end].clone())
        for count, end in zip(counts, accumulate(counts), strict=True)
    ]
    torch.testing.assert_close(torch.cat(found).float().cpu(), wanted, rtol=0, atol=tolerance)
    assert not any(each[0].any() for each in state.recurrent.values())


@pytest.mark.parametrize("packed_gates", [False, True])
@torch.inference_mode()
def test_a_packed_layer_is_replayed(packed_gates, device):
    source, norm = modules(False)
    x = torch.randn(3, HIDDEN).to(device, torch.float16 if device.type == "cuda" else torch.float32)
    source.to(x), norm.to(x)
    for name in ["in_proj_qkv", "in_proj_z", "out_proj"] + ["in_proj_b", "in_proj_a"] * packed_gates:
        plain = getattr(source, name)
        setattr(source, name, random_layer(plain.in_features, plain.out_features, 4, "mul1").to(device))
    (mixer, norm, state), step, row, results = mixer_of(source, norm, x), step_of(1, device), x[:1].clone(), []
    wanted = [mixer(each[None], step, state, norm=norm) for each in x]

    def work():
        results.append(mixer(row, step, state, norm=norm))

    replay = capture(work, row.device) if row.is_cuda else record(work)[1]
    for each in state.recurrent.values():
        each.zero_()
    for each, output in zip(x, wanted, strict=True):
        row[0] = each
        replay()
        assert torch.equal(results[0], output)
