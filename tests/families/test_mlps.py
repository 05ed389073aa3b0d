"""The mixtures of GPT-OSS, DeepSeek-V4, Nemotron-H and Gemma 4 against transformers' own modules."""

from copy import deepcopy
from types import SimpleNamespace

import published_models
import pytest
import torch
from fused_models import assert_agrees, placed
from tiny_models import tiny_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from trellis_cases import random_layer

import tailbite
from tailbite.checkpoint import exllamav3_habits
from tailbite.checkpoint.experts import form_of
from tailbite.convert.source.split import SplitExperts
from tailbite.families import mlps
from tailbite.families.parts import Parts
from tailbite.layers import mlp
from tailbite.layers.mlp import OpaqueMlp
from tailbite.trellis.experts.module import TrellisExperts

CASES = {  # the family, its block, and changes to its configuration
    "GPT-OSS": ("gpt_oss", 0, {}),
    "DeepSeek-V4": ("deepseek_v4", 1, {}),
    "DeepSeek-V4, by token": ("deepseek_v4", 0, {}),
    "DeepSeek-V4, as ExLlamaV3 clamps": ("deepseek_v4", 1, {"quantization_config": {"version": "1.7.4"}}),
    "Nemotron-H": ("nemotron_h", 1, {}),
    "Nemotron-H, shared alike": ("nemotron_h", 1, {"moe_intermediate_size": 128}),
    "Nemotron-H, latent": ("nemotron_h", 1, {"moe_latent_size": 64}),
    "Gemma 4": ("gemma4_moe", 0, {}),
}


def plain_model(family, **changes):
    fields = published_models.without(published_models.FAMILIES[family]["config"], "quantization_config")
    fields = deepcopy(fields.get("text_config", fields)) | changes
    written = fields.pop("quantization_config", None)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), dtype=torch.float32)
    for name, tensor in model.requires_grad_(False).state_dict().items():
        if name.endswith("tid2eid"):
            tensor.random_(4)
        else:
            tensor.normal_(0, 1 if tensor.dim() == 1 else 0.15)
    if written:
        model.config.quantization_config = written
        exllamav3_habits.adopt_clamp(model)
    return model.eval()


def packed_twin(model, layer):
    """A copy of the model whose `layer` has packed MLPs. The model itself gets their weights, decoded."""

    def packed(weight, bias):
        new = random_layer(weight.shape[1], len(weight), 4, "mul1", bias is not None)
        new.svh.mul_(2)  # so that the clamps are met
        weight.copy_(new.weight_matrix()[: new.in_features, : new.out_features].T)
        if bias is not None:
            bias.copy_(new.bias[: new.out_features])
        return new

    twin = deepcopy(model)
    for path, module in model.model.layers[layer].named_modules(prefix=f"model.layers.{layer}"):
        if form := form_of(module):
            names = ("gate", "up", "down")
            slices = SplitExperts(module, form, names).slices

            def part(key, module=module, slices=slices):
                if key not in slices:
                    return None
                stack, _, rows = slices[key]
                own = getattr(module, stack)[rows.expert]
                return (own.T if rows.transposed else own)[rows.start : rows.stop : rows.step]

            layers = [
                [packed(part(f"{n}.{name}.weight"), part(f"{n}.{name}.bias")) for name in names[not form.has_gate :]]
                for n in range(form.members)
            ]
            twin.set_submodule(path, TrellisExperts.of(layers, activation=form.activation))
        elif type(module) is nn.Linear and path.endswith("_proj") and "attn" not in path:
            twin.set_submodule(path, packed(module.weight, module.bias))
    return twin.eval()


def second_half(model, number):
    """Ours, with the norm before it; and theirs."""
    parts, layer, kind = Parts(model), model.model.layers[number], model.config.model_type
    if kind == "gemma4_text":

        def theirs(x, ids):
            dense = layer.post_feedforward_layernorm_1(layer.mlp(layer.pre_feedforward_layernorm(x)))
            _, weights, chosen = layer.router(x)
            routed = layer.experts(layer.pre_feedforward_layernorm_2(x), chosen, weights)
            return dense + layer.post_feedforward_layernorm_2(routed)

        return mlps.gemma4_mixture(parts, layer), None, theirs
    if kind == "nemotron_h":
        return mlps.nemotron_mlp(parts, layer.mixer), parts.norm(layer.norm), lambda x, ids: layer.mixer(layer.norm(x))
    module, norm = layer.mlp, layer.post_attention_layernorm
    if kind == "gpt_oss":
        return mlps.gpt_oss_mixture(parts, module), parts.norm(norm), lambda x, ids: module(norm(x)[None])[0][0]
    return mlps.deepseek_v4_mixture(parts, module), parts.norm(norm), lambda x, ids: module(norm(x)[None], ids)[0]


@torch.no_grad()
def assert_computes(model, oracle, number, *, opaque):
    (mlp, norm, _), theirs = second_half(model, number), second_half(oracle, number)[2]
    assert isinstance(mlp, OpaqueMlp) == opaque
    for rows in (1, 3, 40):
        x, ids = torch.randn(rows, model.config.hidden_size).to(model.dtype), torch.randint(260, (rows,)).int()
        change, given = theirs(x.float(), ids), x.to(model.device, copy=True)
        y = mlp(given, SimpleNamespace(ids=ids.to(model.device)), norm=norm, residual=given).float().cpu()
        limit = {torch.float32: 1e-3, torch.float16: 1e-2}[model.dtype]
        assert ((y - x - change).norm(dim=1) <= limit * change.norm(dim=1)).all()


@pytest.mark.parametrize("case", CASES)
def test_a_mixture_computes_what_the_plain_module_does(case, device):
    family, number, changes = CASES[case]
    model = plain_model(family, **changes)
    twin = packed_twin(model, number)
    assert_computes(placed(twin, device), model, number, opaque=False)
    assert_computes(model, model, number, opaque=True)


def test_nemotrons_dense_mlp(device):
    model = plain_model("nemotron_h")
    assert_computes(placed(packed_twin(model, 3), device), model, 3, opaque=False)
    model.model.layers[3].mixer.act_fn = nn.Tanh()
    assert_computes(model, model, 3, opaque=True)


def test_a_table_that_names_no_expert_is_refused():
    model = plain_model("deepseek_v4")
    model.model.layers[0].mlp.gate.tid2eid[7, 1] = 4
    with pytest.raises(tailbite.InputError, match="tid2eid names expert 4 of 4"):
        second_half(model, 0)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_moe"])
def test_plain_experts_leave_the_rest_of_a_model_fused(family, device):
    model = placed(packed_twin(plain_model(family), 0), device)
    oracle = deepcopy(model).to("cpu", torch.float32)  # in fp16 Gemma's own code is off by up to 0.016
    decoder = assert_agrees(model, (70, 20), chunk=40, oracle=oracle).decoder  # the window is 48
    assert [isinstance(block.mlp, OpaqueMlp) for block in decoder.blocks] == [False, True]


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_moe"])
def test_exllamav3s_checkpoints_are_fused(shared, family, device):
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    model = tailbite.load(shared / "golden/families" / family, device=device, dtype=dtype)
    assert not assert_agrees(model, (70, 70)).decoder.is_opaque


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])  # with the residual inside the product, and without
def test_a_wide_mlp_takes_a_prompt_in_turns(device, monkeypatch, architecture):
    monkeypatch.setattr(mlp, "MIDDLE_BYTES", 8000)
    run, rows = mlp.GatedMlp._run, []
    monkeypatch.setattr(mlp.GatedMlp, "_run", lambda self, x, *given: rows.append(len(x)) or run(self, x, *given))
    assert_agrees(placed(tiny_model(architecture), device), (41, 20))
    assert 1 < max(rows) < 20
