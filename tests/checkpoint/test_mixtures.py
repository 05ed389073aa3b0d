import pytest
import torch
from exl3_checkpoints import edit_tensors, pack, relative_error, remove_layer, write_exl3
from tiny_models import MIXTURES, tiny_model
from transformers import AutoModelForCausalLM

import tailbite
from tailbite.bench.random_experts import random_experts
from tailbite.checkpoint.experts import form_of
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.summary import summarize
from tailbite.evaluate.job import _load_fp32
from tailbite.families.traced.mixture import mixture_of
from tailbite.layers.norm import Norm

TOKENS = torch.arange(3, 243, 20)[None]
EXPERT = "model.layers.1.mlp.experts.3.up_proj"


@pytest.mark.parametrize("architecture", MIXTURES)
def test_checkpoints_give_their_twins_logits(tmp_path, architecture, device):
    twin = write_exl3(tmp_path, architecture, expert_rates=(4, 4, 4, 3, 4))
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    own = tailbite.load(tmp_path, device=device, dtype=dtype)
    for model in own, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).to(device):
        assert len(model.model.layers[0].mlp.experts.banks) == 3
        assert relative_error(model(TOKENS.to(device)).logits, twin(TOKENS).logits) < 6e-3
    with pytest.raises(ValueError, match="not serializable"):
        own.save_pretrained(tmp_path / "never")


@pytest.mark.gpu
def test_evaluation_runs_experts_in_fp32_on_a_gpu(tmp_path):
    twin = write_exl3(tmp_path, "mixtral", expert_rates=(4, 3))
    model = _load_fp32(Checkpoint(tmp_path), torch.device("cuda", 0))
    assert relative_error(model(TOKENS.cuda()).logits, twin(TOKENS).logits) < 1e-4


def test_a_shared_expert_runs_through_the_models_own_code(tmp_path):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
    twin = write_exl3(tmp_path, "qwen2_moe", num_experts=4, num_experts_per_tok=2, **sizes)
    model = tailbite.load(tmp_path, device="cpu")
    assert mixture_of(model.model.layers[0].mlp) is None
    assert relative_error(model(TOKENS).logits, twin(TOKENS).logits) < 2e-3


def with_random_experts(architecture, **settings):
    model = tiny_model(architecture, dtype=torch.float16, **settings)
    assert [path for path, module in model.named_modules() if form_of(module)] == [
        f"model.layers.{i}.mlp.experts" for i in range(2)
    ]
    block = model.model.layers[0]
    block.mlp.experts = random_experts(4, 128, 128)
    return block


@pytest.mark.parametrize(("architecture", "settings"), [("mixtral", {}), ("qwen3_moe", {"norm_topk_prob": False})])
def test_one_call_does_the_norm_the_mlp_and_the_residual(architecture, settings, device):
    block = with_random_experts(architecture, **settings).to(device)
    x, norm = torch.randn(5, 128).half().to(device), block.post_attention_layernorm
    y = mixture_of(block.mlp)(x, None, norm=Norm(norm, (norm.variance_epsilon, 0.0)), residual=x)
    assert relative_error(y, x + block.mlp(norm(x[None]))[0]) < 3e-3


def test_a_block_that_does_anything_else_is_left_alone():
    mlp = with_random_experts("mixtral").mlp
    with mlp.gate.register_forward_hook(lambda *arguments: None):
        assert mixture_of(mlp) is None
    assert mixture_of(mlp).router.top_k == 2

    class Sharper(type(mlp.gate)):
        def forward(self, x):
            return super().forward(2 * x)

    mlp.gate.__class__ = Sharper
    assert mixture_of(mlp) is None
    assert mixture_of(tiny_model("mixtral").model.layers[0].mlp) is None


def unpacked(tensors):
    remove_layer(tensors, EXPERT)
    tensors[f"{EXPERT}.weight"] = torch.zeros(96, 128)


DAMAGE = {
    "3.up_proj.trellis .* missing": lambda t: remove_layer(t, EXPERT),
    "3.up_proj: out_features is 96": lambda t: t.update(pack(EXPERT, 128, 256)[0]),
    "3.up_proj.bias is not expected": lambda t: t.update({f"{EXPERT}.bias": torch.zeros(128).half()}),
    "4.up_proj.trellis has no": lambda t: t.update(pack(EXPERT.replace("3", "4"), 128, 128)[0]),
    "3.up_proj.weight is not packed": unpacked,
    "gate.weight is missing": lambda t: t.pop("model.layers.0.mlp.gate.weight"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(tmp_path, message):
    write_exl3(tmp_path, "qwen3_moe")
    edit_tensors(tmp_path, DAMAGE[message])
    with pytest.raises(tailbite.TailbiteError, match=message):
        tailbite.load(tmp_path, device="cpu")


def test_inspection_counts_experts(tmp_path):
    write_exl3(tmp_path, "mixtral", expert_rates=(3,))
    groups = summarize(Checkpoint(tmp_path)).groups()
    assert [layer.bits for layer in groups["mlp.experts.*.w2"]] == [3] * 8


def test_experts_may_have_an_activation_that_the_kernels_lack(tmp_path, device):
    twin = write_exl3(tmp_path, "mixtral", expert_rates=(3, 4), hidden_act="relu")
    model = tailbite.load(tmp_path, device=device, dtype=torch.float32 if device.type == "cpu" else torch.float16)
    mlp = model.model.layers[0].mlp
    assert mixture_of(mlp) is not None
    assert relative_error(model(TOKENS.to(device)).logits, twin(TOKENS).logits) < 6e-3
    x, ids = torch.ones(1, 128, dtype=model.dtype, device=device), torch.tensor([[-1, 4]], device=device)
    assert not mlp.experts(x, ids, x[:, :2]).any()
