"""Which models are fused, by which route, and that they compute what their own code does."""

import logging

import pytest
import torch
from fused_models import TOKENS, assert_agrees, fused_logits, own_logits, packed, runner_for
from tiny_models import ARCHITECTURES, tiny_model
from torch import nn

import tailbite
from tailbite.bench.shapes import random_model
from tailbite.families.choice import FAMILIES, decoder_of
from tailbite.families.parts import NotFused
from tailbite.families.traced.tracer import traced
from tailbite.hosted import own_code

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}
SOFT_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "_attn_implementation": "eager"}
FUSED = {
    **{name: (name, {}) for name in ARCHITECTURES},
    "window": ("mistral", {"sliding_window": 9}),
    "gemma3 window": ("gemma3_text", {"sliding_window": 9}),
    "soft caps": ("gemma2", SOFT_CAPS),
    "partial rotary": ("phi3", {"partial_rotary_factor": 0.5}),
    "long rope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 20}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
                               "max_position_embeddings": 20}),
    "yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
    "windows by layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "shared expert": ("qwen2_moe", {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}),
    "no positions": ("smollm3", {"no_rope_layers": [1, 0]}),
    "layer norms": ("stablelm", {}),
    "other activation": ("llama", {"hidden_act": "gelu", "mlp_bias": True, "attention_bias": True}),
    "mlp without a gate": ("arcee", {}),
}  # fmt: skip
PLAIN = {
    "scaled residuals": ("granite", {"residual_multiplier": 0.999}),
    "scaled logits": ("granite", {"logits_scaling": 1.001}),
    "clipped keys": ("olmo", {"clip_qkv": 50.0}),
    "norms across heads": ("olmo2", {}),
    "interleaved rotary": ("glm4", {}),
    "parallel halves": ("cohere", {}),
    "other names": ("gpt2", {}),
}


def tiny(case, device):
    architecture, fields = FUSED[case]
    return packed(tiny_model(architecture, **fields), device)


@pytest.mark.parametrize("case", FUSED)
def test_usual_blocks_are_fused(case, device):
    assert_agrees(tiny(case, device), (24, 24), chunk=8)


@pytest.mark.parametrize("case", [case for case in FUSED if FUSED[case][0] in FAMILIES])
def test_a_family_and_a_trace_give_the_same_decoder(case):
    model = tiny(case, torch.device("cpu"))
    decoders = decoder_of(model), traced(model, list(model.modules()))
    assert torch.equal(*(fused_logits(runner_for(model, 1, decoder=each), [24], 1) for each in decoders))


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("packs", [True, False])
def test_mixtures(architecture, packs, device):
    model = tiny_model(architecture)
    model = (
        random_model(model.config, device)
        if packs
        else model.to(device, torch.float16 if device.type == "cuda" else None)
    )
    if not packs:
        model.config._experts_implementation = "eager"  # it asks the card which experts are in use
    runner = assert_agrees(model)
    assert runner.decoder.is_opaque != packs
    assert bool(runner.captures) == packs


def test_sinks_are_fused(device):
    model = tiny_model()

    class WithSinks(type(model.model.layers[0].self_attn)):
        def forward(self, *arguments, **options):
            return super().forward(*arguments, s_aux=self.sinks, **options)

    without = own_logits(model := packed(model, device), (20, 20), 4, bits=8)
    for layer in model.model.layers:
        layer.self_attn.__class__ = WithSinks
        layer.self_attn.sinks = nn.Parameter(torch.randn(4).add(3).to(device, model.dtype), requires_grad=False)
    assert_agrees(model, bits=8)
    assert (own_logits(model, (20, 20), 4, bits=8) - without).norm() > 0.1 * without.norm()


def test_llama_ignores_a_window_in_its_configuration():
    model, prompt = tiny_model(sliding_window=9), TOKENS[:1, :200]
    expected = model.generate(prompt, do_sample=False, max_new_tokens=4, eos_token_id=None, use_cache=False)
    assert torch.equal(greedy(model, prompt), expected[:, 200:])


def test_a_family_leaves_no_parameter_unused(caplog):
    model = tiny_model()
    model.model.layers[1].self_attn.gate = nn.Linear(128, 128).eval()
    with caplog.at_level(logging.INFO, "tailbite"):
        assert decoder_of(model) is None
    assert "layers.1.self_attn.gate.weight" in caplog.text


def greedy(model, ids, **options):
    return torch.stack(
        list(tailbite.generate(model, ids, temperature=0, max_new_tokens=4, stop_tokens=(), **options)), 1
    )


@pytest.mark.parametrize("case", PLAIN)
def test_other_blocks_run_through_their_own_code(case, monkeypatch, caplog):
    monkeypatch.setattr(own_code, "CHUNK_ROWS", {"cpu": 16})
    architecture, fields = PLAIN[case]
    model, prompt = tiny_model(architecture, **fields), TOKENS[:2, :20]
    expected = model.generate(prompt, do_sample=False, max_new_tokens=4, eos_token_id=None)[:, 20:]
    with caplog.at_level(logging.INFO, "tailbite"):
        assert torch.equal(greedy(model, prompt), expected)
    assert decoder_of(model) is None and "is not fused" in caplog.text


def test_a_trace_notices_queries_that_are_scaled_only_far_on():
    model = tiny_model("ministral3", max_position_embeddings=1 << 18)
    with pytest.raises(NotFused):
        traced(model, list(model.modules()))


def test_changes_to_a_model_are_noticed():
    model, seen = tiny_model("granite"), []
    assert decoder_of(model) is not None
    hook = model.model.layers[0].mlp.register_forward_hook(lambda *arguments: seen.append(1))
    greedy(model, TOKENS[:1, :5])
    hook.remove()
    assert len(seen) == 4 and decoder_of(model)
    model.model.layers[1].residual_multiplier = 0.5
    assert decoder_of(model) is None


def test_global_hooks_and_patched_classes_are_noticed(monkeypatch):
    model = packed(tiny_model(), torch.device("cpu"))
    assert_agrees(model)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert decoder_of(model) is None
    mlp = type(model.model.layers[0].mlp)
    monkeypatch.setattr(mlp, "forward", lambda self, x, usual=mlp.forward: 0.1 * usual(self, x))
    assert_agrees(model)
