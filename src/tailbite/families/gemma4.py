"""Gemma 4: Gemma 3's block with a scale and normed values. Its full layers have larger heads, and keys for values."""

from functools import partial
from typing import Any

from tailbite.families.mlps import gemma4_mixture
from tailbite.families.parts import NotFused, Parts
from tailbite.layers.attention_variants import NormedValuesAttention
from tailbite.layers.block import Block
from tailbite.layers.decoder import Decoder
from tailbite.layers.scaled_block import ScaledBlock

MODEL_TYPES = ("gemma4", "gemma4_text")


def build(parts: Parts) -> Decoder:
    if parts.config.hidden_size_per_layer_input or parts.config.num_kv_shared_layers:
        raise NotFused("it has an embedding for each block, or blocks that share their keys")
    blocks = [_block(parts, layer, kind) for layer, kind in zip(parts.layers, parts.config.layer_types, strict=False)]
    return parts.decoder(blocks, logit_cap=parts.config.final_logit_softcapping)


def _block(parts: Parts, layer: Any, kind: str) -> Block:
    module = layer.self_attn
    variant = partial(
        NormedValuesAttention,
        keys_are_values=module.v_proj is None,
        two_way=module.is_sliding and parts.config.use_bidirectional_attention == "vision",
    )
    return ScaledBlock(
        parts.attention(module, parts.rope(kind), variant, window=module.sliding_window),
        gemma4_mixture(parts, layer) if layer.enable_moe_block else parts.mlp(layer.mlp),
        before_mixer=parts.norm(layer.input_layernorm),
        after_mixer=parts.norm(layer.post_attention_layernorm),
        before_mlp=None if layer.enable_moe_block else parts.norm(layer.pre_feedforward_layernorm),
        after_mlp=parts.norm(layer.post_feedforward_layernorm),
        scale=layer.layer_scalar,
    )
