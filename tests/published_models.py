"""Seeded random checkpoints with the tensor names, types and config.json of each family's published ones.

Families published in FP8 or FP4 are written so; `plain` writes the very same weights in bf16.

Every branch moves the logits. Routers read a few channels that the embedding sets and the blocks barely touch, so
rounding does not change which experts a token gets. An indexer's choice of keys has no such margin.
"""

# The fields of a configuration read better as keywords.
# ruff: noqa: C408

import json
import re
from copy import deepcopy
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tailbite.checkpoint.folder import Checkpoint

HIDDEN, EXPERTS, WINDOW = 128, 4, 48
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
TEXT = dict(
    vocab_size=384,
    hidden_size=HIDDEN,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=128,
    max_position_embeddings=4096,
    rms_norm_eps=1e-6,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
    torch_dtype="bfloat16",
)
DENSE = TEXT | dict(intermediate_size=128, hidden_act="silu", tie_word_embeddings=False)
ROUTED = dict(moe_intermediate_size=128, num_experts_per_tok=2, norm_topk_prob=True)
SIGMOID = ROUTED | dict(
    n_routed_experts=EXPERTS,
    n_shared_experts=1,
    n_group=1,
    topk_group=1,
    routed_scaling_factor=1.8,
    topk_method="noaux_tc",
    first_k_dense_replace=1,
)
LATENT = dict(
    num_key_value_heads=2, q_lora_rank=128, kv_lora_rank=128, qk_nope_head_dim=64, qk_rope_head_dim=64, v_head_dim=128
)
INDEXER = dict(index_n_heads=4, index_head_dim=128)
DELTA = dict(
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    full_attention_interval=2,
)
QWEN_MOE = ROUTED | dict(num_experts=EXPERTS, shared_expert_intermediate_size=128)
FP8 = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
PIXELS = dict(image_mean=[0.5] * 3, image_std=[0.5] * 3, resample=3, rescale_factor=1 / 255)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def without(fields, *names):
    return {name: value for name, value in fields.items() if name not in names}


def family(model_type, architecture, fields, files=None, **layout):
    """`layout` says how the tensors on disk differ from transformers' in memory: see `on_disk`."""
    return dict(config=dict(architectures=[architecture], model_type=model_type, **fields), files=files or {}, **layout)


def qwen_wrapper(model_type, architecture, text, deepstack=(), tied=False, **layout):
    vision = dict(
        model_type=model_type,
        depth=1,
        hidden_size=128,
        hidden_act="gelu_pytorch_tanh",
        intermediate_size=96,
        num_heads=2,
        in_channels=3,
        patch_size=4,
        spatial_merge_size=1,
        temporal_patch_size=2,
        out_hidden_size=HIDDEN,
        num_position_embeddings=16,
        deepstack_visual_indexes=list(deepstack),
    )
    fields = dict(
        text_config=text | dict(model_type=f"{model_type}_text", tie_word_embeddings=tied),
        vision_config=vision,
        tie_word_embeddings=tied,
        image_token_id=259,
        video_token_id=260,
        vision_start_token_id=261,
        vision_end_token_id=262,
    )
    processor = PIXELS | dict(
        size=dict(shortest_edge=64, longest_edge=4096),
        patch_size=4,
        temporal_patch_size=2,
        merge_size=1,
        image_processor_type="Qwen2VLImageProcessorFast",
    )
    return family(model_type, architecture, fields, {"preprocessor_config.json": processor}, **layout)


def qwen3_5_text(layer_types, head_dim, sections):
    rope = dict(
        rope_type="default",
        rope_theta=10000000,
        partial_rotary_factor=0.25,
        mrope_interleaved=True,
        mrope_section=sections,
    )
    return (
        DENSE
        | DELTA
        | dict(
            num_hidden_layers=len(layer_types),
            layer_types=layer_types,
            head_dim=head_dim,
            rope_parameters=rope,
            attn_output_gate=True,
            mtp_num_hidden_layers=1,
            mtp_use_dedicated_embeddings=False,
        )
    )


def gemma4(**experts):
    rope = {
        FULL: dict(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1000000.0),
        SLIDING: dict(rope_type="default", rope_theta=10000.0),
    }
    text = TEXT | dict(
        model_type="gemma4_text",
        intermediate_size=192,
        hidden_activation="gelu_pytorch_tanh",
        head_dim=256,
        global_head_dim=512,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        layer_types=[SLIDING, FULL],
        sliding_window=WINDOW,
        rope_parameters=rope,
        final_logit_softcapping=6.0,
        hidden_size_per_layer_input=0,
        num_kv_shared_layers=0,
        tie_word_embeddings=True,
        use_bidirectional_attention="vision",
        enable_moe_block=bool(experts),
        **experts,
    )
    vision = dict(
        model_type="gemma4_vision",
        hidden_size=128,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=64,
        patch_size=16,
        pooling_kernel_size=3,
        position_embedding_size=16,
        rms_norm_eps=1e-6,
        standardize=True,
        use_clipped_linears=False,
        rope_parameters=dict(rope_type="default", rope_theta=100.0),
    )
    fields = dict(
        text_config=text,
        vision_config=vision,
        audio_config=None,
        tie_word_embeddings=True,
        vision_soft_tokens_per_image=280,
        image_token_id=259,
        video_token_id=260,
        boi_token_id=261,
        eoi_token_id=262,
        audio_token_id=263,
        boa_token_id=264,
        eoa_token_index=265,
    )
    processor = PIXELS | dict(
        do_convert_rgb=True,
        do_rescale=True,
        do_normalize=False,
        max_soft_tokens=280,
        patch_size=16,
        pooling_kernel_size=3,
        image_processor_type="Gemma4ImageProcessor",
    )
    files = {"processor_config.json": dict(image_processor=processor)}
    return family("gemma4", "Gemma4ForConditionalGeneration", fields, files, fused=True)


WRAPPER_NAMES = [
    (r"^model\.language_model", "language_model.model"),
    ("^lm_head", "language_model.lm_head"),
    (r"^model\.", ""),
]
W123 = [
    (r"(experts\.(\d+\.)?)gate_proj", r"\1w1"),
    (r"(experts\.(\d+\.)?)down_proj", r"\1w2"),
    (r"(experts\.(\d+\.)?)up_proj", r"\1w3"),
]
STREAM_NAMES = [(r"(attn|ffn)_hc\.", r"hc_\1_")]
V4_NAMES = [
    *W123,
    *STREAM_NAMES,
    (r"^model\.", ""),
    ("embed_tokens", "embed"),
    ("lm_head", "head"),
    (r"hc_head\.hc_", "hc_head_"),
    ("self_attn", "attn"),
    ("mlp", "ffn"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    (r"compressor\.indexer\.(scorer\.)?(weights_proj|q_b_proj)", r"indexer.\2"),
    (r"compressor\.indexer", "indexer.compressor"),
    (r"compressor\.kv_norm", "compressor.norm"),
    ("position_bias", "ape"),
    ("sinks", "attn_sink"),
    ("q_a_norm", "q_norm"),
    (r"([qo]_[ab]|kv|gate)_proj", r"w\1"),
    ("e_score_correction_bias", "bias"),
]

FAMILIES = {
    "llama": family(
        "llama",
        "LlamaForCausalLM",
        DENSE
        | dict(
            intermediate_size=256,
            rope_theta=500000.0,
            rope_scaling=dict(
                rope_type="llama3",
                factor=8.0,
                low_freq_factor=1.0,
                high_freq_factor=4.0,
                original_max_position_embeddings=512,
            ),
        ),
    ),
    "qwen3_5": qwen_wrapper(
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        qwen3_5_text([LINEAR, FULL, LINEAR], 256, [11, 11, 10]),
        fp32=r"A_log|linear_attn\.norm",
        mtp="qwen",
    ),
    "qwen3_5_moe": qwen_wrapper(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        without(qwen3_5_text([LINEAR, FULL], 128, [6, 5, 5]) | QWEN_MOE, "intermediate_size", "norm_topk_prob"),
        fp32=r"A_log|linear_attn\.norm",
        mtp="qwen",
        fused=True,
    ),
    "gemma4": gemma4(),
    "gemma4_moe": gemma4(num_experts=EXPERTS, top_k_experts=2, moe_intermediate_size=96),
    "gpt_oss": family(
        "gpt_oss",
        "GptOssForCausalLM",
        DENSE
        | dict(  # like the published 2880, these widths need padding
            hidden_size=192,
            intermediate_size=96,
            head_dim=64,
            num_attention_heads=4,
            num_key_value_heads=2,
            attention_bias=True,
            num_local_experts=EXPERTS,
            num_experts_per_tok=2,
            experts_per_token=2,
            swiglu_limit=7.0,
            rms_norm_eps=1e-5,
            layer_types=[SLIDING, FULL],
            sliding_window=WINDOW,
            rope_theta=150000,
            max_position_embeddings=131072,
            rope_scaling=dict(
                rope_type="yarn",
                factor=32.0,
                beta_fast=32.0,
                beta_slow=1.0,
                original_max_position_embeddings=4096,
                truncate=False,
            ),
            quantization_config=dict(
                quant_method="mxfp4",
                modules_to_not_convert=[
                    "model.layers.*.self_attn",
                    "model.layers.*.mlp.router",
                    "model.embed_tokens",
                    "lm_head",
                ],
            ),
        ),
        fused=True,
        mxfp4=r"experts\.\w+_proj$",
    ),
    "glm4_moe_lite": family(
        "glm4_moe_lite",
        "Glm4MoeLiteForCausalLM",
        without(DENSE, "head_dim")
        | SIGMOID
        | LATENT
        | dict(
            rope_theta=1000000,
            rope_scaling=None,
            partial_rotary_factor=1.0,
            rms_norm_eps=1e-5,
            num_nextn_predict_layers=1,
        ),
        mtp="glm",
    ),
    "deepseek_v4": family(
        "deepseek_v4",
        "DeepseekV4ForCausalLM",
        without(DENSE, "intermediate_size")
        | ROUTED
        | INDEXER
        | dict(
            num_hidden_layers=3,
            compress_ratios=[0, 4, 128],
            num_hash_layers=1,
            head_dim=256,
            qk_rope_head_dim=64,
            q_lora_rank=128,
            o_groups=2,
            o_lora_rank=128,
            sliding_window=WINDOW,
            index_topk=32,
            hc_mult=4,
            hc_sinkhorn_iters=20,
            hc_eps=1e-6,
            n_routed_experts=EXPERTS,
            n_shared_experts=1,
            routed_scaling_factor=1.5,
            scoring_func="sqrtsoftplus",
            topk_method="noaux_tc",
            swiglu_limit=2.0,
            rope_theta=10000,
            compress_rope_theta=160000,
            max_position_embeddings=1048576,
            num_nextn_predict_layers=0,
            rope_scaling=dict(
                type="yarn", factor=16, beta_fast=32, beta_slow=1, original_max_position_embeddings=65536
            ),
            expert_dtype="fp4",
            quantization_config=FP8 | dict(scale_fmt="ue8m0"),
        ),
        names=V4_NAMES,
        fp32=r"hc_|attn_sink|\.ape|gate\.bias",
        fp4=r"\.experts\.",
        fp8=r"attn\.(wq_|wo_|wkv|indexer\.wq_b)|shared_experts",
    ),
    "mistral3": family(
        "mistral3",
        "Mistral3ForConditionalGeneration",
        dict(
            text_config=without(DENSE, "tie_word_embeddings")
            | dict(model_type="mistral", rope_theta=1e9, sliding_window=None),
            vision_config=dict(
                model_type="pixtral",
                hidden_size=64,
                intermediate_size=64,
                num_hidden_layers=1,
                num_attention_heads=1,
                head_dim=64,
                hidden_act="silu",
                image_size=32,
                patch_size=4,
                num_channels=3,
                rope_theta=10000.0,
            ),
            image_token_index=259,
            spatial_merge_size=2,
            multimodal_projector_bias=False,
            vision_feature_layer=-1,
            projector_hidden_act="gelu",
            tie_word_embeddings=False,
            torch_dtype="bfloat16",
        ),
        {
            "preprocessor_config.json": PIXELS
            | dict(image_processor_type="PixtralImageProcessorFast", patch_size=4, size=dict(longest_edge=32))
        },
        names=WRAPPER_NAMES,
    ),
    "gemma3": family(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        dict(
            text_config=TEXT
            | dict(  # like the published 262208, this vocabulary needs padding
                model_type="gemma3_text",
                vocab_size=320,
                intermediate_size=128,
                query_pre_attn_scalar=168,
                sliding_window=WINDOW,
                sliding_window_pattern=2,
                rope_scaling=dict(rope_type="linear", factor=8.0),
            ),
            vision_config=dict(
                model_type="siglip_vision_model",
                hidden_size=64,
                intermediate_size=64,
                num_hidden_layers=1,
                num_attention_heads=1,
                image_size=16,
                patch_size=4,
                vision_use_head=False,
            ),
            sliding_window_pattern=2,  # ExLlamaV3 looks only here; published models keep to the default, 6
            mm_tokens_per_image=4,
            image_token_index=259,
            boi_token_index=261,
            eoi_token_index=262,
            torch_dtype="bfloat16",
        ),
        {
            "preprocessor_config.json": PIXELS
            | dict(image_processor_type="Gemma3ImageProcessor", size=dict(height=16, width=16))
        },
        names=[*WRAPPER_NAMES, (r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.")],
    ),
    "glm4_moe": family(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        DENSE
        | SIGMOID
        | dict(
            attention_bias=True,
            use_qk_norm=True,
            partial_rotary_factor=0.5,
            rope_theta=1000000,
            rope_scaling=None,
            num_nextn_predict_layers=1,
        ),
        mtp="glm",
    ),
    "minimax_m2": family(
        "minimax_m2",
        "MiniMaxM2ForCausalLM",
        DENSE
        | dict(
            num_attention_heads=4,
            num_key_value_heads=2,
            num_local_experts=EXPERTS,
            num_experts_per_tok=2,
            rotary_dim=64,
            rope_theta=5000000,
            use_qk_norm=True,
            qk_norm_type="per_layer",
            scoring_func="sigmoid",
            use_routing_bias=True,
            quantization_config=FP8
            | dict(fmt="float8_e4m3fn", modules_to_not_convert=["gate", "e_score_correction_bias", "lm_head"]),
        ),
        names=[*W123, ("mlp", "block_sparse_moe")],
        fp32=r"gate\.weight",
        fp8=r"_proj|\.experts\.",
    ),
    "laguna": family(
        "laguna",
        "LagunaForCausalLM",
        DENSE
        | QWEN_MOE
        | dict(
            layer_types=[FULL, SLIDING],
            sliding_window=WINDOW,
            num_attention_heads_per_layer=[2, 4],
            gating="per-head",
            mlp_only_layers=[0],
            mlp_layer_types=["dense", "sparse"],
            moe_routed_scaling_factor=2.5,
            max_position_embeddings=131072,
            rope_parameters={
                FULL: dict(
                    rope_type="yarn",
                    rope_theta=500000.0,
                    factor=32.0,
                    original_max_position_embeddings=4096,
                    beta_slow=1.0,
                    beta_fast=64.0,
                    attention_factor=1.0,
                    partial_rotary_factor=0.5,
                ),
                SLIDING: dict(rope_type="default", rope_theta=10000.0, partial_rotary_factor=1.0),
            },
        ),
        names=[(r"gate\.e_score", "experts.e_score"), ("shared_experts", "shared_expert")],
    ),
    "qwen3_moe": family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        DENSE
        | ROUTED
        | dict(
            num_experts=EXPERTS,
            decoder_sparse_step=1,
            mlp_only_layers=[],
            rope_theta=1000000.0,
            rope_scaling=None,
        ),
    ),
    "qwen3_vl": qwen_wrapper(
        "qwen3_vl",
        "Qwen3VLForConditionalGeneration",
        DENSE
        | dict(
            rope_theta=5000000,
            rope_scaling=dict(rope_type="default", mrope_interleaved=True, mrope_section=[24, 20, 20]),
        ),
        deepstack=[0],
        tied=True,
    ),
    "qwen3_next": family(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        DENSE
        | DELTA
        | QWEN_MOE
        | dict(
            linear_num_key_heads=2,
            linear_num_value_heads=4,
            decoder_sparse_step=1,
            mlp_only_layers=[],
            partial_rotary_factor=0.25,
            rope_theta=10000000,
            rope_scaling=None,
            use_sliding_window=False,
        ),
        mtp="qwen",
    ),
    "nemotron_h": family(
        "nemotron_h",
        "NemotronHForCausalLM",
        without(DENSE, "hidden_act")
        | SIGMOID
        | dict(
            num_hidden_layers=4,
            hybrid_override_pattern="ME*-",
            mamba_num_heads=4,
            mamba_head_dim=64,
            ssm_state_size=128,
            n_groups=2,
            conv_kernel=4,
            chunk_size=128,
            use_conv_bias=True,
            mamba_hidden_act="silu",
            mlp_hidden_act="relu2",
            layer_norm_epsilon=1e-5,
            moe_intermediate_size=192,
            moe_shared_expert_intermediate_size=128,
        ),
        names=[(r"^model\.", "backbone.")],
        fp32=r"A_log|\.D$|gate\.weight",
    ),
    "glm_moe_dsa": family(
        "glm_moe_dsa",
        "GlmMoeDsaForCausalLM",
        DENSE
        | SIGMOID
        | LATENT
        | INDEXER
        | dict(
            head_dim=64,
            index_topk=128,
            indexer_types=["full", "shared"],
            rope_interleave=True,
            indexer_rope_interleave=True,
            scoring_func="sigmoid",
            rope_parameters=dict(rope_type="default", rope_theta=1000000),
            rms_norm_eps=1e-5,
            num_nextn_predict_layers=1,
        ),
        mtp="glm",
    ),
}

ROUTER = r"\.(gate|router|router\.proj)\.weight$"
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def draw(name, initial, text):
    """A random value for the tensor that transformers calls `name` and sets to `initial`."""
    shape, kind, noise = initial.shape, text.model_type, torch.randn(initial.shape)
    in_text = not re.search("vis(ion|ual)|projector", name)
    if name.endswith("tid2eid"):
        return torch.rand(shape[0], EXPERTS).argsort()[:, : shape[1]]
    if not initial.is_floating_point():
        return initial
    if re.search(r"(embed_tokens|\.embeddings)\.weight", name):
        noise[:, :EXPERTS] = 2 * torch.rand(shape[0], EXPERTS).argsort() - (EXPERTS - 1)
        return noise * (shape[1] ** -0.5 if "gemma" in kind or getattr(text, "tie_word_embeddings", False) else 1)
    if re.search(ROUTER, name):
        noise *= 0.002
        noise[:, :EXPERTS] = torch.eye(EXPERTS)[torch.randperm(EXPERTS)]
        return noise
    if name.endswith("e_score_correction_bias"):  # one expert always wins, and only through its bias
        return 0.005 * noise + 2 * (torch.randperm(EXPERTS) == 0)
    if name.endswith("router.bias"):
        return 0.1 * noise
    if name.endswith(("dt_bias", "sinks", "A_log")):
        return 0.5 * noise + {"s": 3 if name.endswith("sinks") else -3, "g": 0}[name[-1]]
    if name.endswith(("bias", "base", "_ape")):
        value = 0.3 * noise
    elif len(shape) == 1:  # norms and scales; some families store a norm's weight less 1
        offset = float("norm" in name and not initial.any())
        value = 1 + 0.2 * noise.clamp(-2, 2)
        if shape[0] == text.hidden_size:
            value[:EXPERTS] = 1
        if re.search(r"model\.norm\.weight", name) and in_text:  # or else a tied head would echo its input
            value *= torch.randn(shape).sign()
        if name.endswith("router.scale"):
            value *= shape[0] ** 0.5
        if name.endswith("self_attn.q_norm.weight"):
            value *= 1.5 * (shape[0] ** -0.5 if kind.startswith("gemma4") else 1)
        return value - offset
    elif (
        kind == "gpt_oss" and ".experts." in name
    ):  # inputs come first here, and the activation's clamps must be reached
        value = noise * shape[1] ** -0.5 * (3 if "gate_up" in name else 0.2)
    else:
        value = (
            noise
            * (initial[0].numel() if not in_text else shape[-1]) ** -0.5
            * (1.5 if re.search(r"\.q(_b)?_proj", name) else 1)
        )
    if in_text and re.search(r"\.(o|o_b|out|down)_proj", name):
        value.movedim(-1 if "bias" in name or (kind, len(shape)) == ("gpt_oss", 3) else -2, 0)[:EXPERTS] *= 0.03
    return value


def split_experts(tensors):
    result = {}
    for name, x in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(gate_up|up|down)_proj", name):
            for e, matrix in enumerate(x):
                parts = match[2].split("_")
                result |= {
                    f"{match[1]}.{e}.{part}_proj.weight": w
                    for part, w in zip(parts, matrix.chunk(len(parts)), strict=True)
                }
        else:
            result[name] = x
    return result


def prediction_layer(style, initial, text):
    """The draft layer that transformers leaves out: a block like the last one with attention, and its joint."""

    def block(i, part):
        return {name.split(f".layers.{i}.")[1]: x for name, x in initial.items() if f".layers.{i}.{part}" in name}

    count, size = text.num_hidden_layers, text.hidden_size
    tensors = next(
        block(i, "")
        for i in reversed(range(count))
        if block(i, "self_attn.q_a")
        or (block(i, "self_attn.q_proj") and style == "qwen")
        or (block(i, "self_attn.q_proj") and text.model_type == "glm4_moe")
    )
    norm, joint, table = (
        tensors["input_layernorm.weight"],
        torch.empty(size, 2 * size),
        torch.empty(text.vocab_size, size),
    )
    if style == "qwen":
        extra = {f"mtp.{name}.weight": norm for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        return {f"mtp.layers.0.{name}": x for name, x in tensors.items()} | extra | {"mtp.fc.weight": joint}
    tensors = {name: x for name, x in tensors.items() if "_hc." not in name} | block(0, "self_attn.indexer")
    tensors |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")} | {"eh_proj.weight": joint}
    if text.model_type.startswith("glm4"):
        tensors |= {"embed_tokens.weight": table, "shared_head.head.weight": table}
    prefix = next(name for name in initial if ".layers.0.input_layernorm" in name).split(".0.")[0]
    return {f"{prefix}.{count}.{name}": x for name, x in tensors.items()}


def blocks(x, rows, columns, largest):
    """`x` divided by a power of two for each block, and the exponents."""
    tiles = x.float().unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    exponents = (tiles.abs().amax((-1, -3), keepdim=True) / largest).log2().ceil()
    return (
        (tiles / exponents.exp2()).reshape(x.shape),
        exponents.exp2().expand_as(tiles).reshape(x.shape),
        exponents[..., 0, :, 0],
    )


def fp4(x):
    """Two E2M1 values a byte, the first in the low half; an E8M0 byte for each 32; the values that they stand for."""
    scaled, scales, exponents = blocks(x, 1, 32, 6)
    codes = (scaled[..., None] - FP4_VALUES).abs().argmin(-1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), (exponents + 127).byte(), FP4_VALUES[codes] * scales


def on_disk(name, x, spec, plain):
    """One tensor as it is published: renamed by `names`, then typed or packed by the pattern that it matches."""
    for old, new in spec.get("names", ()):
        name = re.sub(old, new, name)
    stem, e8m0 = name.removesuffix("weight"), torch.float8_e8m0fnu

    def matches(key):
        return key in spec and re.search(spec[key], name)

    if not x.is_floating_point() or matches("fp32") or "e_score" in name:
        return {name: x}
    if matches("mxfp4"):
        packed, scales, x = fp4(x.mT)
        x, stored = x.mT, {f"{name}_blocks": packed.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
    elif matches("fp4"):
        packed, scales, x = fp4(x)
        stored = {name: packed.view(torch.int8), f"{stem}scale": scales.view(e8m0)}
    elif matches("fp8"):
        scaled, scales, exponents = blocks(x, 128, 128, 448)
        packed = scaled.to(torch.float8_e4m3fn)
        scale = (
            {f"{stem}scale": (exponents + 127).byte().view(e8m0)}
            if "fp4" in spec
            else {f"{name}_scale_inv": exponents.exp2()}
        )
        x, stored = packed.float() * scales, {name: packed} | scale
    else:
        plain = True
    return {name: x.bfloat16()} if plain else stored


def write_tokenizer(folder):
    specials, extra = ["<pad>", "<s>", "</s>"], [f"<extra_{i}>" for i in range(8)]
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *extra]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(specials + extra)
    tokenizer.save(str(folder / "tokenizer.json"))
    return dict(
        tokenizer_class="PreTrainedTokenizerFast",
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


def write(name, folder, seed=0, plain=False):
    spec, folder = FAMILIES[name], Path(folder)
    unpacked = without(spec["config"], "quantization_config", "expert_dtype")
    config = transformers.AutoConfig.for_model(**deepcopy(unpacked))
    text = config.get_text_config()
    torch.manual_seed(seed)
    model = getattr(transformers, config.architectures[0])(config)
    initial = model.state_dict()
    if model.lm_head.weight is model.get_input_embeddings().weight:
        del initial["lm_head.weight"]
    drafted = prediction_layer(spec["mtp"], initial, text) if "mtp" in spec else {}
    torch.manual_seed(seed)  # again, so that the weights do not depend on how transformers initializes a model
    values, drafted = ({key: draw(key, part[key], text) for key in sorted(part)} for part in (initial, drafted))
    tensors = {}
    for key, x in ((values if spec.get("fused") else split_experts(values)) | split_experts(drafted)).items():
        tensors |= on_disk(key, x, spec, plain)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {key: x.contiguous().clone() for key, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    files = {
        "config.json": unpacked if plain else spec["config"],
        "tokenizer_config.json": write_tokenizer(folder),
        "generation_config.json": dict(pad_token_id=0, bos_token_id=1, eos_token_id=2),
    }
    for file, content in (files | spec["files"]).items():
        (folder / file).write_text(json.dumps(content, indent=2))
    return folder


def original(name, folder, seed=0):
    """The same weights, decoded by the writer and run by transformers in fp32."""
    auto = "AutoModelForImageTextToText" if name in ("mistral3", "qwen3_vl") else "AutoModelForCausalLM"
    write(name, folder, seed, plain=True)
    config = Checkpoint(folder).config if name in ("minimax_m2", "nemotron_h") else None  # see mend_misread
    return getattr(transformers, auto).from_pretrained(folder, config=config, dtype=torch.float32).requires_grad_(False)
