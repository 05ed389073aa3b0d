"""MiniMax-M2: queries and keys that are normed across all heads, and a sigmoid router."""

from functools import partial
from typing import Any

from tailbite.families.parts import Parts
from tailbite.layers.attention_variants import WideNormsAttention
from tailbite.layers.block import Block
from tailbite.layers.decoder import Decoder

MODEL_TYPES = ("minimax_m2",)


def build(parts: Parts) -> Decoder:
    return parts.decoder([_block(parts, layer) for layer in parts.layers])


def _block(parts: Parts, layer: Any) -> Block:
    module = layer.self_attn
    variant = partial(WideNormsAttention, wide_norms=(parts.norm(module.q_norm), parts.norm(module.k_norm)))
    return parts.block(layer, parts.attention(module, parts.rope(), variant), parts.sigmoid_mixture(layer.mlp))
