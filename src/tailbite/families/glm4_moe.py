"""GLM-4.5 to 4.7: Llama's block with RoPE on part of a head, and in most blocks a mixture with a sigmoid router."""

from typing import Any

from tailbite.families.parts import Parts
from tailbite.layers.block import Block
from tailbite.layers.decoder import Decoder

MODEL_TYPES = ("glm4_moe",)


def build(parts: Parts) -> Decoder:
    return parts.decoder([_block(parts, layer) for layer in parts.layers])


def _block(parts: Parts, layer: Any) -> Block:
    attention = parts.attention(layer.self_attn, parts.rope())
    mlp = parts.sigmoid_mixture(layer.mlp) if hasattr(layer.mlp, "experts") else parts.mlp(layer.mlp)
    return parts.block(layer, attention, mlp)
