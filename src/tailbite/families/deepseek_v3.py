"""DeepSeek-V3, GLM-4.7-Flash and GLM-5: latent attention, and in most blocks a mixture with a sigmoid router."""

from functools import partial
from typing import Any

from tailbite.families.parts import NotFused, Parts
from tailbite.layers.block import Block, Mixer
from tailbite.layers.decoder import Decoder
from tailbite.layers.indexed import IndexedAttention, Indexer
from tailbite.layers.latent import LatentAttention

MODEL_TYPES = ("deepseek_v3", "glm4_moe_lite", "glm_moe_dsa", "youtu")


def build(parts: Parts) -> Decoder:
    return parts.decoder([_block(parts, layer) for layer in parts.layers])


def _block(parts: Parts, layer: Any) -> Block:
    mlp = parts.sigmoid_mixture(layer.mlp) if hasattr(layer.mlp, "experts") else parts.mlp(layer.mlp)
    return parts.block(layer, _attention(parts, layer.self_attn), mlp)


def _attention(parts: Parts, module: Any) -> Mixer:
    latent_norm, rope, low_rank = parts.norm(module.kv_a_layernorm), parts.rope(), module.q_a_proj is not None
    if latent_norm.rms is None or latent_norm.rms[1] or 2 * len(rope.rates) != module.qk_rope_head_dim:
        raise NotFused("its latents are normed, or its keys turned, in an unusual way")
    kind: Any = LatentAttention
    if indexed := hasattr(module, "indexer"):
        if module.indexer is None and module is parts.layers[0].self_attn:
            raise NotFused("its first layer has no indexer")
        kind = partial(IndexedAttention, indexer=_indexer(parts, module.indexer), top_k=parts.config.index_topk)
    mixer = kind(
        parts.linear(module.q_a_proj if low_rank else module.q_proj, module.kv_a_proj_with_mqa),
        parts.norm(module.q_a_layernorm) if low_rank else None, parts.linear(module.q_b_proj) if low_rank else None,
        latent_norm, parts.use(module.kv_b_proj), parts.linear(module.o_proj), module.num_heads,
        module.qk_nope_head_dim, module.v_head_dim, rope, indexed or parts.config.rope_interleave, module.scaling,
    )  # fmt: skip
    return parts.replacing(module, mixer, results=3 if indexed else 2)


def _indexer(parts: Parts, module: Any) -> Indexer | None:
    if module is None:
        return None
    queries, keys, weights = map(parts.linear, (module.wq_b, module.wk, module.weights_proj))
    return Indexer(queries, keys, parts.norm(module.k_norm), weights, module.head_dim)
