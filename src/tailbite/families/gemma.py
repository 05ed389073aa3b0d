"""Gemma 2 and 3: a norm after each half of a block too, and windows in most layers.

Gemma 2 caps its scores. Gemma 3 norms its heads instead, and has a RoPE for each kind of layer.
"""

from functools import partial
from typing import Any

from tailbite.families.parts import Parts
from tailbite.layers.attention import Attention
from tailbite.layers.block import Block
from tailbite.layers.decoder import Decoder

MODEL_TYPES = ("gemma2", "gemma3", "gemma3_text")


def build(parts: Parts) -> Decoder:
    blocks = [_block(parts, layer, kind) for layer, kind in zip(parts.layers, parts.config.layer_types, strict=False)]
    # The wrapper with a vision tower caps nothing, whatever its text_config says.
    return parts.decoder(blocks, logit_cap=getattr(parts.model.config, "final_logit_softcapping", None))


def _block(parts: Parts, layer: Any, kind: str) -> Block:
    module, window = layer.self_attn, parts.config.sliding_window if kind == "sliding_attention" else None
    if parts.config.model_type == "gemma2":
        attention = parts.attention(module, parts.rope(), window=window, soft_cap=module.attn_logit_softcapping)
    else:
        attention = parts.attention(module, parts.rope(kind), partial(Attention, two_way=True), window=window)
    return Block(
        attention,
        parts.mlp(layer.mlp),
        before_mixer=parts.norm(layer.input_layernorm),
        after_mixer=parts.norm(layer.post_attention_layernorm),
        before_mlp=parts.norm(layer.pre_feedforward_layernorm),
        after_mlp=parts.norm(layer.post_feedforward_layernorm),
    )
