"""Mixtures with shared experts and sigmoid routers against transformers' own modules."""

import pytest
import torch
from fused_models import assert_agrees
from tiny_models import tiny_model
from torch import nn
from trellis_cases import random_layer

from tailbite.bench.shapes import random_model
from tailbite.families.parts import Parts
from tailbite.layers.mlp import Mixture, OpaqueMlp
from tailbite.trellis.experts.module import TrellisExperts

QWEN = {"num_experts": 6, "shared_expert_intermediate_size": 200}
GLM = {"n_routed_experts": 12, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1}
GROUPS = {**GLM, "n_group": 4, "topk_group": 2}
LAGUNA = {**QWEN, "moe_routed_scaling_factor": 2.5, "moe_router_logit_softcapping": 1.5}
CASES = {
    "qwen2_moe": ("qwen2_moe", {**QWEN, "norm_topk_prob": False}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**QWEN, "shared_expert_intermediate_size": 64}),
    "qwen3_next": ("qwen3_next", {**QWEN, "shared_expert_intermediate_size": 72}),
    "glm4_moe": ("glm4_moe", {**GLM, "use_qk_norm": True, "attention_bias": True}),
    "groups, not normalized": ("glm4_moe", {**GROUPS, "norm_topk_prob": False, "n_shared_experts": 2}),
    "deepseek_v3": ("deepseek_v3", {**GROUPS, "num_key_value_heads": 4}),
    "laguna": ("laguna", LAGUNA),
    "minimax_m2": ("minimax_m2", {"num_local_experts": 6}),
}


def mixture_model(case, device, **overrides):
    architecture, fields = CASES[case]
    fields = {"num_experts_per_tok": 3, "moe_intermediate_size": 64, **fields, **overrides}
    model = random_model(tiny_model(architecture, **fields).config, device)
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.2)
    return model


def last_mlp(model):
    parts = Parts(model)
    layer = parts.layers[-1]
    if model.config.model_type.startswith("qwen"):
        mlp = parts.softmax_mixture(layer.mlp)
    else:
        mlp = parts.sigmoid_mixture(layer.mlp)
    return mlp, parts.norm(layer.post_attention_layernorm), layer


@torch.no_grad()
def assert_computes_as_its_module(model, all_rows=(1, 3, 20, 800)):
    """The module runs on the CPU in fp32, since a 16-bit router would choose otherwise at near ties."""
    (mlp, norm, layer), inputs = last_mlp(model), torch.randn(sum(all_rows), 128).to(model.device, model.dtype)
    assert isinstance(mlp, Mixture)
    actual = torch.cat([mlp(x, None, norm=norm, residual=x) for x in inputs.clone().split(all_rows)]).float().cpu()
    x, layer = inputs.float().cpu(), layer.to("cpu", torch.float32)
    change = layer.mlp(layer.post_attention_layernorm(x[None]))[0]
    limit = {torch.float32: 1e-3, torch.float16: 1e-2}[inputs.dtype]
    assert ((actual - x - change).norm(dim=1) <= limit * change.norm(dim=1)).all()


@pytest.mark.parametrize("case", CASES)
def test_a_mixture_computes_what_its_module_does(case, device):
    assert_computes_as_its_module(mixture_model(case, device))


@pytest.mark.parametrize(
    ("bits", "codebook", "bias", "listed"),
    [(4, "mul1", False, True), (5, "mul1", False, False), (4, "mcg", False, False), (4, "mul1", True, False)],
)
def test_a_shared_expert_joins_the_others_only_if_it_is_coded_alike(device, bits, codebook, bias, listed):
    model = mixture_model("qwen3_5_moe", device)
    model.model.layers[-1].mlp.shared_expert.down_proj = random_layer(64, 128, bits, codebook, bias).to(device)
    assert bool(last_mlp(model)[0]._with_shared) == listed
    assert_computes_as_its_module(model, (1, 40))


def test_a_shared_expert_of_other_rates_is_added_once_to_experts_in_two_banks(device):
    model = mixture_model("qwen2_moe", device)
    module = model.model.layers[-1].mlp
    sizes = (128, 64), (128, 64), (64, 128)
    experts = [[random_layer(*size, 4 - number % 2, "mul1") for size in sizes] for number in range(6)]
    module.experts = TrellisExperts.of(experts).to(device)
    module.shared_expert.up_proj = random_layer(128, 200, 6, "mul1").to(device)
    assert_computes_as_its_module(model)


@pytest.mark.parametrize("case", ["qwen2_moe", "glm4_moe"])
def test_whole_models_are_fused_and_captured(case, device):
    runner = assert_agrees(mixture_model(case, device))
    assert not runner.decoder.is_opaque
    assert runner.captures


def test_what_the_kernels_do_not_compute_is_left_to_the_module():
    cpu = torch.device("cpu")
    models = [mixture_model("qwen2_moe", cpu) for _ in range(3)]
    first, second, third = (model.model.layers[-1].mlp for model in models)
    first.shared_expert_gate = nn.Linear(128, 1, bias=True)
    second.shared_expert.act_fn = nn.ReLU()
    third.after = nn.Tanh()
    models.append(mixture_model("glm4_moe", cpu, n_routed_experts=66, n_group=33, topk_group=4))
    models.append(mixture_model("glm4_moe", cpu, n_group=6, topk_group=1))  # too few experts to choose from
    assert all(isinstance(last_mlp(model)[0], OpaqueMlp) for model in models)
