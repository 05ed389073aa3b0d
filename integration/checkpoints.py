"""Tiny checkpoints with all that is awkward: on two ranks, every cut falls inside a block of 128."""

import os
import re
import shutil
from pathlib import Path
from unittest import mock

import published_models
import torch
from exl3_checkpoints import edit_config, edit_tensors, pack, remove_layer, write_exl3
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from trellis_cases import random_layer

from tailbite.trellis.linear.tensors import layer_tensors

GOLDEN = Path(os.environ.get("TAILBITE_SHARED", Path(__file__).parents[2] / "shared"), "golden")
# Of those that ExLlamaV3 converted there, the ones whose heads vLLM can serve.
FAMILIES = ["llama", "mistral3", "gemma3", "gemma4", "gemma4_moe", "qwen3_moe", "qwen3_vl", "gpt_oss", "glm4_moe"]
FAMILIES += ["minimax_m2", "laguna", "qwen3_next", "qwen3_5", "qwen3_5_moe", "nemotron_h"]
TEXT_TOKENS = range(3, 259)
SIZES = {"hidden_size": 168, "intermediate_size": 328, "num_attention_heads": 6, "num_key_value_heads": 2}
# vLLM's latent attention takes only the published sizes of heads. A low limit shows where V4's gate is capped.
_WIDE = {"hidden_size": 4096, "num_attention_heads": 16, "q_lora_rank": 512}
_GLM = _WIDE | {"num_key_value_heads": 16, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "v_head_dim": 256}
_YARN = {"type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 256}
_V4 = _WIDE | {"head_dim": 512, "sliding_window": 128, "rope_scaling": _YARN, "max_position_embeddings": 4096}
LATENT = {
    "glm4_moe_lite": _GLM,
    "glm_moe_dsa": _GLM | {"index_topk": 128, "index_n_heads": 32},
    "deepseek_v4": _V4 | {"index_topk": 128, "index_n_heads": 64, "swiglu_limit": 0.5},
}
_GEMMA = published_models.FAMILIES["gemma4"]["config"]["text_config"]
_E2B = {"num_hidden_layers": 4, "layer_types": _GEMMA["layer_types"] * 2, "num_kv_shared_layers": 2}
_E2B |= {"hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": 384, "use_double_wide_mlp": True}
_E2B |= {"attention_k_eq_v": False, "use_bidirectional_attention": None}
_12B = {
    "architectures": ["Gemma4UnifiedForConditionalGeneration"],
    "model_type": "gemma4_unified",
    "text_config": _GEMMA | {"model_type": "gemma4_unified_text"},
    "vision_config": {"patch_size": 4, "mm_embed_dim": 128, "output_proj_dims": 128, "mm_posemb_size": 16},
    "names": [(r"embed_vision\.(?!multi)", "vision_embedder."), (r"multimodal_embedder\.", "")],
}
GEMMA_4 = {"E2B": {"text_config": _GEMMA | _E2B}, "12B": _12B}  # the sizes that are built otherwise than 31B


def write(folder, architecture="llama", **overrides):
    torch.manual_seed(0)
    write_exl3(folder, architecture, **SIZES | overrides)
    model_class = AutoModelForCausalLM._model_mapping[type(AutoConfig.from_pretrained(folder))]
    edit_config(folder, architectures=[model_class.__name__])
    return folder


def dense(folder):
    """Padded biases, merged parts of other rates and codebooks or at 16 bits, and a packed head under a tie flag."""

    def vary(tensors):
        for key, inputs, outputs, bits, codebook in [
            ("model.layers.0.self_attn.k_proj", 168, 64, 6, "mul1"),
            ("model.layers.0.mlp.up_proj", 168, 328, 3, "mcg"),
        ]:
            remove_layer(tensors, key)
            tensors.update(pack(key, inputs, outputs, bias="attn" in key, bits=bits, codebook=codebook)[0])
        for key, shape in [("model.layers.1.mlp.gate_proj", (384, 256)), ("model.layers.1.mlp.down_proj", (168, 328))]:
            remove_layer(tensors, key)
            tensors[f"{key}.weight"] = (0.05 * torch.randn(shape)).half()

    write(folder, attention_bias=True, tie_word_embeddings=True)
    edit_tensors(folder, vary)
    return folder


def mixture(folder, architecture="qwen3_moe"):
    """Experts of two formats, and one key head, which two ranks must both hold."""
    sizes = {"moe_intermediate_size": 328} if architecture == "qwen3_moe" else {}
    return write(folder, architecture, expert_rates=(4, 4, 4, 3), num_key_value_heads=1, **sizes)


def trained(folder):
    """Two blocks of a trained model as ExLlamaV3 converted them, with a tokenizer that has a word for each token."""
    shutil.copytree(GOLDEN / "exl3-checkpoint", folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    folder.chmod(0o700)
    words = WordLevel({f"w{number}": number for number in range(1024)}, "w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    return folder


def published(folder, family, names=(), **changes):
    """A family with random codes where EXL3 has codes. `changes` go into its config.json; `names` rename tensors."""

    def quantize(tensors):
        for key in [name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.dim() == 2]:
            if f"{key}.weight" not in tensors or re.search(r"embed(_tokens.*)?$|\.gate$|weights_proj", key):
                continue
            outputs, inputs = tensors.pop(f"{key}.weight").shape
            groups = range(spec["config"]["o_groups"]) if key.endswith("wo_a") else ()
            parts = [f"{key}.slice.{group}" for group in groups] or [key]
            for part in parts:
                layer = random_layer(inputs, outputs // len(parts), 4, "mul1", bias=f"{key}.bias" in tensors)
                if key.endswith(("o_proj", "down_proj", "wo_b", "w2")):
                    layer.svh[: published_models.EXPERTS] *= 0.03  # the routers read these, and must keep their margin
                tensors.update(layer_tensors(part, layer))

    spec = published_models.FAMILIES[family]
    with mock.patch.dict(spec, config=spec["config"] | changes, names=[*spec.get("names", ()), *names]):
        edit_tensors(published_models.write(family, folder, plain=True), quantize)
    edit_config(folder, quantization_config={"quant_method": "exl3", "bits": 4.0})
    return folder


def prompts(*lengths, seed=0):
    generator, first, end = torch.Generator().manual_seed(seed), TEXT_TOKENS.start, TEXT_TOKENS.stop
    return [torch.randint(first, end, (length,), generator=generator).tolist() for length in lengths]
