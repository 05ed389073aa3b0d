"""DeepSeek-V4: four residual streams, compressed attention on FP8 caches, and a mixture in every block."""

from dataclasses import replace
from itertools import groupby
from typing import Any

from torch import nn

from tailbite.deepseek_v4.attention import Attention, compressing_modules, dtype_of, input_modules
from tailbite.errors import UnsupportedError
from tailbite.families.mixtures import in_fp32
from tailbite.families.mlps import deepseek_v4_mixture
from tailbite.families.parts import NotFused, Parts
from tailbite.families.probes import stand_in
from tailbite.layers.compressed import CompressedAttention, Typed
from tailbite.layers.decoder import Decoder
from tailbite.layers.grouped import Groups
from tailbite.layers.linear import Linear
from tailbite.layers.stream_block import StreamBlock
from tailbite.rowwise.kernels import MULTIPLE
from tailbite.rowwise.reference import Norm as RmsNorm
from tailbite.rowwise.streams.reference import STREAMS, Gates

MODEL_TYPES = ("deepseek_v4",)


def build(parts: Parts) -> Decoder:
    config, head = parts.config, parts.body.hc_head
    if config.hc_mult != STREAMS or config.hidden_size % MULTIPLE:
        raise NotFused(f"it has {config.hc_mult} streams of {config.hidden_size}, not 4 of a multiple of {MULTIPLE}")
    blocks = [_block(parts, layer) for layer in parts.layers]
    blocks[-1].head_gates = _gates(parts, head, parts.body.norm, prefix="hc_")
    return replace(parts.decoder(list(blocks)), norm=None)


def _block(parts: Parts, layer: Any) -> StreamBlock:
    mixer = parts.replacing(layer.self_attn, _attention(parts, layer.self_attn), results=2)
    return StreamBlock(
        mixer, deepseek_v4_mixture(parts, layer.mlp), None, None,
        mixer_gates=_gates(parts, layer.attn_hc, layer.input_layernorm),
        mlp_gates=_gates(parts, layer.ffn_hc, layer.post_attention_layernorm),
    )  # fmt: skip


def _gates(parts: Parts, module: Any, norm: Any, prefix: str = "") -> Gates:
    config, names = parts.config, [prefix + name for name in ("fn", "base", "scale")]
    weight, base, scale = (in_fp32(getattr(parts.use(module, name), name)) for name in names)
    after = RmsNorm(in_fp32(parts.use(norm, "weight").weight), norm.variance_epsilon)
    return Gates(weight, base, scale, config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters, after)


def _attention(parts: Parts, module: Any) -> CompressedAttention:
    try:
        attention = Attention(module)
    except UnsupportedError as error:
        raise NotFused(str(error)) from error
    sources, inputs, dtype = compressing_modules(module), input_modules(module), parts.model.dtype

    def typed(modules: list[nn.Module]) -> list[Typed]:
        runs = groupby(modules, lambda each: dtype_of(each) or dtype)
        return [Typed(parts.linear(*run), kind) for kind, run in runs]

    parts.use(module, "sinks")
    for each in module, *sources:
        parts.use(each.kv_norm, "weight")
        parts.use(each, "position_bias")
    # transformers keeps this norm in fp32, and a product takes in only one of its input's type.
    query_norm = stand_in(parts.use(module.q_a_norm), {})
    query_norm.weight = nn.Parameter(query_norm.weight.to(dtype), requires_grad=False)
    groups = parts.linear(module.o_a_proj)
    if attention.device.type == "cuda" and type(groups) is Linear:  # and not one that must call its module
        groups = Groups.of(module.o_a_proj) or groups
    mixer = CompressedAttention(
        attention, typed(inputs), [each.out_features for each in inputs], parts.norm(query_norm),
        parts.linear(module.q_b_proj), groups, parts.linear(module.o_b_proj),
    )  # fmt: skip
    for indexer in sources[1:]:
        mixer.indexer_queries = parts.linear(indexer.q_b_proj)
        (mixer.indexer_weights,) = typed([indexer.scorer.weights_proj])
    return mixer
