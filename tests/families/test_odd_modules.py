"""A module of another library is called as it is, and the rest of its model stays fused."""

import pytest
import torch
from fused_models import assert_agrees
from tiny_models import tiny_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import tailbite
from tailbite.errors import UnsupportedError
from tailbite.families.choice import fused
from tailbite.families.parts import NotFused


class Louder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        vars(self).update({name: getattr(inner, name, None) for name in ("in_features", "out_features")})

    def forward(self, x):
        return 1.5 * self.inner(x)


def changed(path):
    model = tiny_model("qwen3_5_text", layer_types=["linear_attention", "full_attention"])
    model.set_submodule(path, Louder(model.get_submodule(path)))
    return model.eval()


@pytest.mark.parametrize(
    "path",
    ["0.mlp", "0.mlp.act_fn", "1.mlp.down_proj", "0.input_layernorm", "0.linear_attn.in_proj_a", "1.self_attn.q_proj"],
)
def test_it_is_called(path):
    assert_agrees(changed(f"model.layers.{path}"))


def test_one_that_a_kernel_would_pass_over_is_named():
    with pytest.raises(NotFused, match=r"layers\.0\.linear_attn\.conv1d runs code of .*test_odd_modules"):
        fused(changed("model.layers.0.linear_attn.conv1d"))


def test_a_patched_class_is_not_taken_for_transformers(monkeypatch):
    model = changed("model.layers.0.mlp")
    kind = type(model.model.layers[1].self_attn)
    monkeypatch.setattr(kind, "forward", lambda *given, **named: None)
    with pytest.raises(NotFused, match=r"layers\.1\.self_attn runs code of"):
        fused(model)


def test_a_model_with_a_cache_of_its_own_kind_is_refused_in_one_line():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model("minimax", vocab_size=16, num_hidden_layers=2, **sizes)
    with pytest.raises(UnsupportedError, match=r"cache of its own kind; use model\.generate"):
        next(tailbite.generate(AutoModelForCausalLM.from_config(config).eval(), torch.tensor([[3, 4]])))
