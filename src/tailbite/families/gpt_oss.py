"""GPT-OSS: attention with sinks, through a window in every second block, and experts with biases and a clamp."""

from typing import Any

from tailbite.families.mlps import gpt_oss_mixture
from tailbite.families.parts import Parts
from tailbite.layers.block import Block
from tailbite.layers.decoder import Decoder

MODEL_TYPES = ("gpt_oss",)


def build(parts: Parts) -> Decoder:
    return parts.decoder([_block(parts, layer) for layer in parts.layers])


def _block(parts: Parts, layer: Any) -> Block:
    module = parts.use(layer.self_attn, "sinks")
    attention = parts.attention(module, parts.rope(), window=module.sliding_window, sinks=module.sinks.float())
    return parts.block(layer, attention, gpt_oss_mixture(parts, layer.mlp))
