"""Gemma 4: Gemma 3's block with a scale and normed values. Its full layers have larger heads, and keys for values.

E2B and E4B also have an embedding for each block, and their last blocks read the keys and values of earlier ones.
"""

from functools import partial
from typing import Any

from tailbite.families.mlps import gemma4_mixture
from tailbite.families.parts import NotFused, Parts
from tailbite.families.probes import activation_of
from tailbite.layers.attention_variants import NormedValuesAttention
from tailbite.layers.block import Block, Mixer
from tailbite.layers.decoder import Decoder
from tailbite.layers.fed_block import BlockEmbeddings, FedBlock, Feed
from tailbite.layers.norm import ScalingNorm
from tailbite.layers.shared_keys import BorrowingAttention, LendingAttention

MODEL_TYPES = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")  # the last two are 12B


def build(parts: Parts) -> Decoder:
    pieces = zip(parts.layers, _mixers(parts), _feeds(parts), strict=True)
    return parts.decoder([_block(parts, *each) for each in pieces], logit_cap=parts.config.final_logit_softcapping)


def _block(parts: Parts, layer: Any, mixer: Mixer, feed: Feed | None) -> Block:
    has_experts = getattr(layer, "enable_moe_block", False)
    kind, last = (partial(FedBlock, feed=feed), parts.norm) if feed else (Block, partial(_last_norm, parts, layer))
    return kind(
        mixer,
        gemma4_mixture(parts, layer) if has_experts else parts.mlp(layer.mlp),
        before_mixer=parts.norm(layer.input_layernorm),
        after_mixer=parts.norm(layer.post_attention_layernorm),
        before_mlp=None if has_experts else parts.norm(layer.pre_feedforward_layernorm),
        after_mlp=last(layer.post_feedforward_layernorm),
    )


def _last_norm(parts: Parts, layer: Any, module: Any) -> ScalingNorm:
    return ScalingNorm(module, parts.norm(module).rms, layer.layer_scalar)


def _mixers(parts: Parts) -> list[Mixer]:
    modules = [layer.self_attn for layer in parts.layers]
    last_borrowers = {module.layer_type: module for module in modules if module.is_kv_shared_layer}
    lenders: dict[str, Any] = {}
    mixers = []
    for module in modules:
        if module.is_kv_shared_layer:
            mixer = _borrower(parts, module, lenders.get(module.layer_type), module in last_borrowers.values())
        elif module.store_full_length_kv and module.layer_type in last_borrowers:
            mixer = lenders[module.layer_type] = _attention(parts, module, LendingAttention)
        else:
            mixers.append(_attention(parts, module, NormedValuesAttention))
            continue
        mixers.append(parts.replacing(module, mixer, results=2))
    return mixers


def _attention(parts: Parts, module: Any, kind: type[NormedValuesAttention]) -> Mixer:
    two_way = module.is_sliding and parts.config.use_bidirectional_attention == "vision"
    variant = partial(kind, keys_are_values=module.v_proj is None, two_way=two_way)
    return parts.attention(module, parts.rope(module.layer_type), variant, window=module.sliding_window)


def _borrower(parts: Parts, module: Any, lender: LendingAttention | None, is_last: bool) -> Mixer:
    if lender is None:
        raise NotFused("it reads the keys and values of another model")
    if parts.norm(module.q_norm).rms != (parts.config.rms_norm_eps, 0):
        raise NotFused("its queries are normed in an unusual way")
    queries, output = parts.linear(module.q_proj), parts.linear(module.o_proj)
    return BorrowingAttention(lender, queries, module.q_norm.weight, output, is_last)


def _feeds(parts: Parts) -> list[Feed | None]:
    body, layers = parts.body, parts.layers
    if not hasattr(body, "embed_tokens_per_layer"):
        return [None] * len(layers)
    if (activation := activation_of(layers[0].act_fn)) is None:
        raise NotFused(f"its blocks' embeddings are gated by {parts.config.hidden_activation}")
    embeddings = BlockEmbeddings(
        parts.use(body.embed_tokens_per_layer), parts.linear(body.per_layer_model_projection),
        body.per_layer_model_projection_scale, parts.norm(body.per_layer_projection_norm), body.per_layer_input_scale,
        parts.config.pad_token_id, len(layers),
    )  # fmt: skip
    return [
        Feed(
            embeddings, number, parts.linear(layer.per_layer_input_gate),
            parts.linear(layer.per_layer_projection, gate=activation),
            _last_norm(parts, layer, layer.post_per_layer_input_norm),
        )
        for number, layer in enumerate(layers)
    ]  # fmt: skip
