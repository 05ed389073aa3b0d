"""Llama's block, and the models that change little of it: a bias, head norms, a window, experts or no positions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tailbite.families.parts import Parts
from tailbite.layers.attention import Attention
from tailbite.layers.attention_variants import SharpeningAttention
from tailbite.layers.block import Block
from tailbite.layers.decoder import Decoder

# Their code ignores a sliding_window in the configuration.
WITHOUT_WINDOWS = ("llama", "arcee", "qwen3_vl_text", "qwen3_vl_moe_text")
_WINDOWS_BY_LAYER = ("qwen2", "qwen2_moe", "qwen3", "smollm3")
MODEL_TYPES = (*WITHOUT_WINDOWS, *_WINDOWS_BY_LAYER, "mistral", "ministral3", "mixtral", "phi3", "qwen3_moe")


def build(parts: Parts) -> Decoder:
    return parts.decoder([_block(parts, layer, number) for number, layer in enumerate(parts.layers)])


def _block(parts: Parts, layer: Any, number: int) -> Block:
    rope = parts.rope() if getattr(layer.self_attn, "use_rope", True) else None
    attention = parts.attention(layer.self_attn, rope, _variant(parts.config), window=_window(parts.config, number))
    mlp = parts.softmax_mixture(layer.mlp) if hasattr(layer.mlp, "experts") else parts.mlp(layer.mlp)
    return parts.block(layer, attention, mlp)


def _variant(config: Any) -> Callable[..., Attention]:
    if config.model_type != "ministral3":
        return Attention
    rope = config.rope_parameters
    return partial(
        SharpeningAttention, slope=rope["llama_4_scaling_beta"], period=rope["original_max_position_embeddings"]
    )


def _window(config: Any, number: int) -> int | None:
    if config.model_type in WITHOUT_WINDOWS:
        return None
    by_layer = config.model_type in _WINDOWS_BY_LAYER
    return config.sliding_window if not by_layer or config.layer_types[number] == "sliding_attention" else None
