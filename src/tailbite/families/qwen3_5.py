"""Qwen3.5 and Qwen3-Next: a gated delta rule in most blocks, and attention with an output gate in the others.

For text, the three positions of their RoPE are equal, and it is a plain one.
"""

from typing import Any

from tailbite.families.parts import NotFused, Parts
from tailbite.layers.attention_variants import GatedAttention
from tailbite.layers.block import Block
from tailbite.layers.decoder import Decoder
from tailbite.layers.delta import DeltaRule

MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
ACTIVATIONS = ("silu", "swish")  # after the convolution


def build(parts: Parts) -> Decoder:
    return parts.decoder([_block(parts, layer) for layer in parts.layers])


def _block(parts: Parts, layer: Any) -> Block:
    if (module := getattr(layer, "linear_attn", None)) is None:
        mixer: Any = parts.attention(layer.self_attn, parts.rope(), GatedAttention)
    else:
        mixer = parts.replacing(module, _delta_rule(parts, module))
    mlp = parts.softmax_mixture(layer.mlp) if hasattr(layer.mlp, "experts") else parts.mlp(layer.mlp)
    return parts.block(layer, mixer, mlp)


def _delta_rule(parts: Parts, module: Any) -> DeltaRule:
    if module.activation not in ACTIVATIONS:
        raise NotFused(f"its convolution is followed by {module.activation}")
    parts.use(module, "A_log", "dt_bias")
    parts.use(module.conv1d, "weight")
    parts.use(module.norm, "weight")
    linear = parts.linear
    if by_key_head := hasattr(module, "in_proj_qkvz"):
        inputs, gates = linear(module.in_proj_qkvz), linear(module.in_proj_ba)
    else:
        inputs, gates = linear(module.in_proj_qkv, module.in_proj_z), linear(module.in_proj_b, module.in_proj_a)
    return DeltaRule(
        inputs, gates, linear(module.out_proj), module.conv1d.weight, module.A_log, module.dt_bias, module.norm.weight,
        module.layer_norm_epsilon, module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim,
        by_key_head,
    )  # fmt: skip
