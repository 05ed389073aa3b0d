"""Checkpoints that ExLlamaV3 and earlier releases wrote give the logits that were recorded with them."""

from pathlib import Path

import pytest
import torch
from exl3_checkpoints import edit_config, relative_error, write_exl3
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tailbite

RELEASED = Path(__file__).parents[1] / "released/f5f485b"
MATCHING = ("llama", "qwen3_moe", "glm4_moe", "glm4_moe_lite", "gemma3", "gemma4", "gemma4_moe", "laguna")
MATCHING += ("qwen3_5", "qwen3_5_moe", "qwen3_next")
REFUSED = {
    "mistral3": "multimodal architecture 'mistral3'",
    "qwen3_vl": "multimodal architecture 'qwen3_vl'",
    "gpt_oss": "is an expert",
    "nemotron_h": "is an expert",
    "deepseek_v4": "is an expert",
    "minimax_m2": "routing bias",
}


def position_error(model, tokens, expected):
    """The 97th percentile of the positions' relative errors, which passes over near ties of a router."""
    logits, expected = model(tokens.to(model.device)).logits.float().cpu(), expected.float()
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.97))


@pytest.mark.parametrize("family", [*MATCHING, *REFUSED])
def test_a_family_gives_exllamav3s_logits_or_is_refused_truly(shared, device, family):
    folder, dtype = shared / "golden/families" / family, torch.float16 if device.type == "cuda" else None
    if family in REFUSED:
        with pytest.raises(tailbite.UnsupportedError, match=f"{REFUSED[family]}.* supported yet") as caught:
            tailbite.load(folder, device=device)
        assert not any(words in str(caught.value) for words in ("\n", "damaged", "not a causal"))
        return
    golden = load_file(folder.with_name(f"{family}-logits.safetensors"))
    model = tailbite.load(folder, device=device, dtype=dtype)
    assert position_error(model, golden["input_ids"], golden["logits"]) < 0.01


@pytest.mark.parametrize("family", ["laguna", "gemma3"])
def test_from_pretrained_knows_exllamav3s_habits_too(shared, family):
    golden = load_file(shared / f"golden/families/{family}-logits.safetensors")
    model = AutoModelForCausalLM.from_pretrained(shared / "golden/families" / family, dtype=torch.float32)
    assert position_error(model, golden["input_ids"], golden["logits"]) < 0.01


def test_a_laguna_that_tailbite_converted_is_read_as_it_is_stored(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    layers = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4}
    twin = write_exl3(tmp_path, "laguna", shared_expert_intermediate_size=128, **sizes, **layers)
    edit_config(tmp_path, quantization_config={"quant_method": "exl3", "version": "tailbite 0.1.0"})
    tokens = torch.arange(3, 243, 20)[None]
    assert relative_error(tailbite.load(tmp_path, device="cpu")(tokens).logits, twin(tokens).logits) < 2e-3


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gemma3", "qwen3_5"])
def test_a_released_conversion_gives_its_logits(name):
    recorded, model = load_file(RELEASED / "logits.safetensors"), tailbite.load(RELEASED / name, device="cpu")
    assert relative_error(model(recorded["input_ids"]).logits, recorded[name]) < 1e-3
