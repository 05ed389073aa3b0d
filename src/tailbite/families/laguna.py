"""Laguna: attention with a gate, a number of heads and a RoPE for each kind of layer, and a sigmoid router."""

from functools import partial
from typing import Any

from tailbite.families.parts import Parts
from tailbite.layers.attention_variants import SoftplusGatedAttention
from tailbite.layers.block import Block
from tailbite.layers.decoder import Decoder

MODEL_TYPES = ("laguna",)


def build(parts: Parts) -> Decoder:
    layers = zip(parts.layers, parts.config.layer_types, strict=False)
    return parts.decoder([_block(parts, layer, kind) for layer, kind in layers])


def _block(parts: Parts, layer: Any, kind: str) -> Block:
    module = layer.self_attn
    variant = partial(SoftplusGatedAttention, gates=parts.linear(module.g_proj))
    attention = parts.attention(module, parts.rope(kind), variant, window=module.sliding_window)
    mlp = parts.sigmoid_mixture(layer.mlp) if hasattr(layer.mlp, "experts") else parts.mlp(layer.mlp)
    return parts.block(layer, attention, mlp)
