"""Llama's block, and the models that change little of it: a bias, head norms, a window, experts or no positions."""

from typing import Any

from tailbite.families.parts import Parts
from tailbite.layers.block import Block
from tailbite.layers.decoder import Decoder

WITHOUT_WINDOWS = ("llama", "arcee")  # their code ignores a sliding_window in the configuration
MODEL_TYPES = (*WITHOUT_WINDOWS, "mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3")


def build(parts: Parts) -> Decoder:
    return parts.decoder([_block(parts, layer, number) for number, layer in enumerate(parts.layers)])


def _block(parts: Parts, layer: Any, number: int) -> Block:
    rope = parts.rope() if getattr(layer.self_attn, "use_rope", True) else None
    attention = parts.attention(layer.self_attn, rope, window=_window(parts.config, number))
    if hasattr(layer.mlp, "experts"):
        mlp = parts.softmax_mixture(layer.mlp, normalize=getattr(layer.mlp.gate, "norm_topk_prob", True))
    else:
        mlp = parts.mlp(layer.mlp)
    return Block(attention, mlp, parts.norm(layer.input_layernorm), parts.norm(layer.post_attention_layernorm))


def _window(config: Any, number: int) -> int | None:
    if config.model_type in WITHOUT_WINDOWS:
        return None
    by_layer = config.model_type in ("qwen2", "qwen2_moe", "qwen3", "smollm3")
    return config.sliding_window if not by_layer or config.layer_types[number] == "sliding_attention" else None
