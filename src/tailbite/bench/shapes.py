"""Models of published shapes with random packed weights. Speed does not depend on what the weights are."""

from typing import Any

import torch
from torch import nn
from transformers import AutoConfig

from tailbite.bench.random_experts import random_like
from tailbite.bench.trellis import random_layer
from tailbite.checkpoint.experts import form_of
from tailbite.checkpoint.naming import group_count
from tailbite.checkpoint.placement import check_fits
from tailbite.checkpoint.skeleton import empty_model
from tailbite.checkpoint.split_linear import GroupedLinear
from tailbite.errors import InputError
from tailbite.trellis.format.rotation import padded
from tailbite.trellis.linear.module import TrellisLinear

BITS, HEAD_BITS, CODEBOOK = 4, 6, "mul1"

_FIELDS = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "vocab_size", "max_position_embeddings",
)  # fmt: skip
_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_QWEN3_5_EXPERTS = {
    "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "linear_num_value_heads": 32,
}  # fmt: skip
_GEMMA4 = {
    "sliding_window": 1024, "global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0,
}  # fmt: skip
_GEMMA4_EXPERTS = _GEMMA4 | {
    "num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
    "moe_intermediate_size": 704,
}  # fmt: skip
_GEMMA4_E2B = {
    "sliding_window": 512, "global_head_dim": 512, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True, "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "final_logit_softcapping": 30.0,
}  # fmt: skip
_GPT_OSS = {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
_GLM_FLASH = {
    "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
    "n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
}  # fmt: skip
_V4_FLASH = {  # its first eight blocks
    "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128], "num_hash_layers": 3, "q_lora_rank": 1024, "o_groups": 8,
    "o_lora_rank": 1024, "index_n_heads": 64, "index_topk": 512, "n_routed_experts": 256, "num_experts_per_tok": 6,
}  # fmt: skip
# These are not packed in checkpoints either.
_PLAIN = ("in_proj_a", "in_proj_b", "shared_expert_gate", "router.proj", "kv_b_proj", "weights_proj")
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "smollm2-135m": ("llama", (30, 576, 1536, 9, 3, 64, 49152, 8192), {}),
    "llama-3.2-1b": ("llama", (16, 2048, 8192, 32, 8, 64, 128256, 131072), {}),
    "llama-3.1-8b": ("llama", (32, 4096, 14336, 32, 8, 128, 128256, 131072), {}),
    "llama-3.1-70b": ("llama", (80, 8192, 28672, 64, 8, 128, 128256, 131072), {}),
    "gemma-3-12b": ("gemma3_text", (48, 3840, 15360, 16, 8, 256, 262208, 131072), {"sliding_window": 1024}),
    "qwen3-30b-a3b": ("qwen3_moe", (48, 2048, 6144, 32, 4, 128, 151936, 40960), _QWEN3_EXPERTS),
    "qwen3.5-9b": ("qwen3_5_text", (32, 4096, 12288, 16, 4, 256, 248320, 262144), {"linear_num_value_heads": 32}),
    "qwen3.5-27b": ("qwen3_5_text", (64, 5120, 17408, 24, 4, 256, 248320, 262144), {"linear_num_value_heads": 48}),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", (40, 2048, 512, 16, 2, 256, 248320, 262144), _QWEN3_5_EXPERTS),
    "gemma-4-e2b": ("gemma4_text", (35, 1536, 6144, 8, 1, 256, 262144, 131072), _GEMMA4_E2B),
    "gemma-4-31b": ("gemma4_text", (60, 5376, 21504, 32, 16, 256, 262144, 262144), _GEMMA4),
    "gemma-4-26b-a4b": ("gemma4_text", (30, 2816, 2112, 16, 8, 256, 262144, 262144), _GEMMA4_EXPERTS),
    "gpt-oss-20b": ("gpt_oss", (24, 2880, 2880, 64, 8, 64, 201088, 131072), _GPT_OSS),
    "glm-4.7-flash": ("glm4_moe_lite", (47, 2048, 10240, 20, 20, 64, 154880, 202752), _GLM_FLASH),
    "deepseek-v4-flash-8": ("deepseek_v4", (8, 4096, 2048, 64, 1, 512, 129280, 1048576), _V4_FLASH),
    "mixtral-8x7b": ("mixtral", (32, 4096, 14336, 32, 8, 128, 32000, 32768), {}),
}


def shape_config(name: str) -> Any:
    if name not in SHAPES:
        raise InputError(f"there is no shape {name!r}: choose from {', '.join(SHAPES)}")
    architecture, sizes, others = SHAPES[name]
    return AutoConfig.for_model(architecture, **dict(zip(_FIELDS, sizes, strict=True)), **others)


def _packed(linear: nn.Linear, bits: int, device: torch.device) -> nn.Module:
    if groups := group_count(linear):
        part = nn.Linear(linear.in_features, linear.out_features // groups, bias=False, device="meta")
        parts = [_packed(part, bits, device) for _ in range(groups)]
        return GroupedLinear(parts, linear.in_features, linear.out_features)
    sizes = {"in_features": linear.in_features, "out_features": linear.out_features}
    layer = random_layer(padded(linear.in_features), padded(linear.out_features), bits, CODEBOOK, device)
    bias = None if linear.bias is None else torch.randn_like(layer.svh) / 10
    return TrellisLinear(layer.trellis, layer.suh, layer.svh, codebook=CODEBOOK, bias=bias, **sizes)


def random_model(config: Any, device: torch.device, *, packed: bool = True) -> Any:
    """In fp16 on a GPU and fp32 on a CPU. Every layer keeps the size of its input, so nothing overflows."""
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    model = empty_model(config, dtype)
    head = model.get_output_embeddings()
    inner = sum(each.numel() for each in model.get_decoder().layers.parameters())
    bits = BITS * inner + HEAD_BITS * head.weight.numel() if packed else 8 * dtype.itemsize * model.num_parameters()
    tables = sum(each.weight.nbytes for each in model.modules() if isinstance(each, nn.Embedding))
    check_fits("the random weights", bits // 8 + tables, device)
    return with_random_weights(model, device, packed=packed)


def with_random_weights(model: Any, device: torch.device, *, packed: bool = True) -> Any:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for path, module in list(model.named_modules()):
        if packed and (form := form_of(module)):
            model.set_submodule(path, random_like(form, BITS, CODEBOOK, device))
        elif packed and isinstance(module, nn.Linear) and not path.endswith(_PLAIN):
            model.set_submodule(path, _packed(module, HEAD_BITS if module is head else BITS, device))
    for module in model.modules():
        for name, meta in list(module.named_parameters(recurse=False)):
            weight = torch.empty_like(meta, device=device)
            if meta.dim() == 1:
                weight.normal_(1, 0.1)
            else:
                weight.normal_(0, 1 if module is embedding else meta.shape[-1] ** -0.5)
            setattr(module, name, nn.Parameter(weight, requires_grad=False))
        for name, meta in list(module.named_buffers(recurse=False)):
            if meta.is_meta:  # such as a router's bias
                setattr(module, name, torch.full_like(meta, int(name == "layer_scalar"), device=device))
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):  # Gemma 4's norm holds the scale
            module.q_norm.weight.mul_(module.head_dim**-0.5)
        if (table := getattr(module, "tid2eid", None)) is not None:  # or all tokens would share one expert's weights
            table[:, :1].random_(module.num_experts)
            table.copy_((table[:, :1] + torch.arange(module.top_k, device=device)) % module.num_experts)
    return model.to(device).eval()
