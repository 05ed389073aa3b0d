"""Families that change attention, against transformers' own code and cache."""

import copy

import pytest
import torch
from fused_models import TOKENS, assert_agrees, packed, placed
from tiny_models import VOCABULARY, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, Gemma4UnifiedConfig

from tailbite import KVCache, generate, load, quantize

WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
GEMMA4 = {**WINDOWS, "global_head_dim": 64, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
SMALL = {
    "num_hidden_layers": 8,
    "num_kv_shared_layers": 4,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}
LAGUNA = {**WINDOWS, "num_attention_heads_per_layer": [4, 8], "mlp_layer_types": ["dense", "dense"]}
SHARPENING = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
CASES = {
    "gemma4": ("gemma4_text", {**GEMMA4, "attention_k_eq_v": True, "final_logit_softcapping": 3.0}),
    "gemma4 with values": ("gemma4_text", {**GEMMA4, "attention_k_eq_v": False}),
    "gemma4 12b": ("gemma4_unified_text", {**GEMMA4, "attention_k_eq_v": True, "final_logit_softcapping": 3.0}),
    "small gemma4": ("gemma4_text", {**GEMMA4, **SMALL, "use_double_wide_mlp": True}),
    "laguna": ("laguna", {**LAGUNA, "gating": "per-head"}),
    "laguna by channel": ("laguna", {**LAGUNA, "gating": "per-element"}),
    "minimax": ("minimax_m2", {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "ministral3": ("ministral3", {"rope_parameters": {**SHARPENING, "original_max_position_embeddings": 8}}),
}


def tiny(case):
    model = tiny_model(CASES[case][0], **CASES[case][1])
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.fill_(0.6)
    for layer in model.model.layers if case == "small gemma4" else ():  # or so many blocks would magnify any rounding
        layer.self_attn.q_norm.weight /= layer.self_attn.head_dim**0.5
    return model


@pytest.mark.parametrize("case", CASES)
def test_prompts_in_chunks_beside_answers_give_transformers_logits(device, case):
    assert_agrees(placed(tiny(case), device), (3, 41), 3, chunk=17, limit=2e-5 if device.type == "cpu" else None)


@pytest.mark.parametrize("case", CASES)
def test_packed_layers_of_mixed_rates(device, case):
    """On a CPU the two routes' packed products round differently, which moves even Llama's logits by 7e-4.

    The oracle has the same weights in fp32: in fp16 its own rounding would take three quarters of the limit.
    """
    model = packed(tiny(case), device, (4, 4, 3, 5, 6))
    oracle = copy.deepcopy(model).to("cpu", torch.float32)
    assert_agrees(model, (3, 41), 3, chunk=17, limit=3e-3 if device.type == "cpu" else None, oracle=oracle)


@pytest.mark.parametrize("case", ["gemma4", "small gemma4", "minimax"])
def test_a_packed_cache_gives_what_it_does_in_the_models_own_code(device, case):
    assert_agrees(placed(tiny(case), device), prompts=(60, 60), bits=8, limit=0.02)


@pytest.mark.parametrize("bits", [16, 8])
def test_blocks_read_anothers_pages_in_the_models_own_code(device, bits):
    """The first row has one token left of the sample for its statistics when the second pass begins."""
    model = placed(tiny("small gemma4"), device)
    tokens, mask = TOKENS[:2, :100].to(device), torch.ones(2, 100, dtype=int, device=device)
    cache, mask[1, :9] = KVCache(model, bits=bits), 0
    cuts = (0, 35), (35, 99), (99, 100)
    passes = [model(tokens[:, a:b], attention_mask=mask[:, :b], past_key_values=cache).logits for a, b in cuts]
    for row, start in enumerate((0, 9)):
        found, expected = torch.cat(passes, 1)[row, start:], model(tokens[row : row + 1, start:]).logits[0]
        limit = 1e-4 if bits == 16 and device.type == "cpu" else 0.02
        assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < limit


@pytest.mark.filterwarnings("ignore:tailbite will run")
def test_gemma_4_12b_converts_and_runs_in_its_wrapper(tmp_path, device):
    text, vision = (
        tiny("gemma4 12b"),
        {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 8, "patch_size": 2},
    )
    whole = AutoModelForCausalLM.from_config(Gemma4UnifiedConfig(text_config=text.config, vision_config=vision))
    whole.model.language_model.load_state_dict(text.model.state_dict())
    for each in whole, tiny_tokenizer():
        each.save_pretrained(tmp_path / "source")
    folder = quantize(tmp_path / "source", tmp_path / "out", bits=8, head_bits=8, effort="fast", device=device).folder
    dtype = torch.float32 if device.type == "cpu" else torch.float16  # bf16 moves transformers' own logits by 0.07
    model = load(folder, device=device, dtype=dtype)
    tokens, expected = TOKENS[:2, :50].to(device), text(TOKENS[:2, :50]).logits
    assert_agrees(model, (3, 41), chunk=17, limit=3e-3 if device.type == "cpu" else 0.03)
    next(generate(model, tokens[:, :40], cache=(cache := KVCache(model, bits=16)), max_new_tokens=1))
    found = model(tokens[:, 40:], past_key_values=cache).logits.float().cpu()
    assert (found - expected[:, 40:]).norm() < 0.1 * expected[:, 40:].norm()
