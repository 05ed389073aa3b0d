"""Families that change attention, against transformers' own code and cache."""

import pytest
import torch
from fused_models import assert_agrees, packed, placed
from tiny_models import tiny_model

from tailbite.families.choice import fused
from tailbite.families.parts import NotFused

WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
GEMMA4 = {**WINDOWS, "global_head_dim": 64, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
LAGUNA = {**WINDOWS, "num_attention_heads_per_layer": [4, 8], "mlp_layer_types": ["dense", "dense"]}
SHARPENING = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
CASES = {
    "gemma4": ("gemma4_text", {**GEMMA4, "attention_k_eq_v": True, "final_logit_softcapping": 3.0}),
    "gemma4 with values": ("gemma4_text", {**GEMMA4, "attention_k_eq_v": False}),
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
    return model


@pytest.mark.parametrize("case", CASES)
def test_prompts_in_chunks_beside_answers_give_transformers_logits(device, case):
    assert_agrees(placed(tiny(case), device), (3, 41), 3, chunk=17, limit=2e-5 if device.type == "cpu" else None)


@pytest.mark.parametrize("case", CASES)
def test_packed_layers_of_mixed_rates(device, case):
    """On a CPU the two routes' packed products round differently, which moves even Llama's logits by 7e-4."""
    model = packed(tiny(case), device, (4, 4, 3, 5, 6))
    assert_agrees(model, (3, 41), 3, chunk=17, limit=3e-3 if device.type == "cpu" else None)


@pytest.mark.parametrize("case", ["gemma4", "minimax"])
def test_a_packed_cache_gives_what_it_does_in_the_models_own_code(device, case):
    assert_agrees(placed(tiny(case), device), prompts=(60, 60), bits=8, limit=0.02)


def test_a_small_gemma_4_says_why_it_is_not_fused():
    with torch.device("meta"):
        model = tiny_model("gemma4_text", **GEMMA4 | {"hidden_size_per_layer_input": 16})
    with pytest.raises(NotFused, match="an embedding for each block"):
        fused(model)
