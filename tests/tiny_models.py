"""Tiny random models of real architectures, with a tokenizer and a chat template, made without a network."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3")
MIXTURES = ("qwen3_moe", "mixtral")
SPECIAL_TOKENS = ("<pad>", "<s>", "</s>")
VOCABULARY = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_SHARED = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
_SETTINGS = {
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_5_moe_text": {**_DELTA_RULE, **_SHARED},
    "qwen3_next": {**_DELTA_RULE, **_SHARED},
    "nemotron_h": {
        "layer_types": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"],
        "num_hidden_layers": 5,
        "mamba_num_heads": 6,
        "mamba_head_dim": 16,
        "ssm_state_size": 24,
        "n_groups": 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "moe_shared_expert_intermediate_size": 128,
    },
    "mistral": {"sliding_window": None},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 48},
}


def tiny_tokenizer():
    """One token a byte, after the special tokens."""
    symbols = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        unk_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def tiny_model(architecture="llama", *, dtype=torch.float32, seed=0, **overrides):
    """Two blocks, 128 wide, with 4 query and 2 key heads of 32. `overrides` are fields of the configuration."""
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 4096,
        "initializer_range": 0.08,  # large enough for attention, and so the cache, to matter in the logits
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **_SETTINGS.get(architecture, {}),
        **overrides,
    }
    if "layer_types" in settings:
        settings["layer_types"] = (settings["layer_types"] * settings["num_hidden_layers"])[
            : settings["num_hidden_layers"]
        ]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings), dtype=dtype)
        model.eval().requires_grad_(False)
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms and biases start constant, which would hide one that is never loaded
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def write_tiny_model(folder, architecture="llama", *, shard_size="1GB", **options):
    """Save `tiny_model(architecture, **options)` and its tokenizer; returns the folder."""
    tiny_model(architecture, **options).save_pretrained(folder, max_shard_size=shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)
