"""Checkpoints that ExLlamaV3 and earlier releases wrote give the logits that were recorded with them."""

import json
import logging
import shutil
from pathlib import Path

import published_models
import pytest
import torch
from exl3_checkpoints import edit_config, edit_tensors, pack, relative_error, write_exl3
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

import tailbite
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.skeleton import auto_class
from tailbite.checkpoint.summary import summarize
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.tensors import read_layer

RELEASED = Path(__file__).parents[1] / "released/f5f485b"
FAMILIES = ("llama", "qwen3_moe", "glm4_moe", "glm4_moe_lite", "gemma3", "gemma4", "gemma4_moe", "laguna", "qwen3_5")
FAMILIES += ("qwen3_5_moe", "qwen3_next", "qwen3_vl", "mistral3", "gpt_oss", "nemotron_h", "deepseek_v4", "minimax_m2")
# What loading passes over: draft layers, a tower that the language model lacks, and a copy of what is also packed.
UNREAD = {
    "qwen3_5": ("mtp.", "model.visual."),
    "qwen3_5_moe": ("mtp.", "model.visual."),
    "glm4_moe_lite": ("model.layers.2.",),
    "qwen3_vl": ("model.visual.blocks.0.attn.qkv.",),
}


def position_error(model, tokens, expected):
    """The 97th percentile of the positions' relative errors, which passes over near ties of a router."""
    logits, expected = model(tokens.to(model.device)).logits.float().cpu(), expected.float()
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.97))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_exllamav3s_logits(shared, device, family):
    folder, dtype = shared / "golden/families" / family, torch.float16 if device.type == "cuda" else torch.float32
    golden, checkpoint = load_file(folder.with_name(f"{family}-logits.safetensors")), Checkpoint(folder)
    theirs = auto_class(checkpoint.config).from_pretrained(folder, dtype=dtype).to(device)
    for model in tailbite.load(folder, device=device, dtype=dtype), theirs:
        assert position_error(model, golden["input_ids"], golden["logits"]) < 0.01
    assert summarize(checkpoint).unread == sorted(n for n in checkpoint.tensors if n.startswith(UNREAD.get(family, ())))


def copy_model(folder, target):
    for file in ("config.json", "model.safetensors"):
        shutil.copyfile(folder / file, target / file)


def test_a_qwen3_vl_mixture_of_equal_experts_gives_the_dense_models_logits(shared, tmp_path):
    def multiply(tensors):
        for name in [name for name in tensors if "language_model" in name and ".mlp." in name]:
            tensor, (mlp, _, rest) = tensors.pop(name), name.partition(".mlp.")
            tensors.update({f"{mlp}.mlp.experts.{number}.{rest}": tensor.clone() for number in range(3)})
            tensors[f"{mlp}.mlp.gate.weight"] = torch.eye(3, 128).half()

    copy_model(shared / "golden/families/qwen3_vl", tmp_path)
    edit_tensors(tmp_path, multiply)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    text |= {"model_type": "qwen3_vl_moe_text", "num_experts": 3, "num_experts_per_tok": 2}
    edit_config(tmp_path, model_type="qwen3_vl_moe", text_config=text | {"moe_intermediate_size": 128})
    golden = load_file(shared / "golden/families/qwen3_vl-logits.safetensors")
    assert position_error(tailbite.load(tmp_path, device="cpu"), golden["input_ids"], golden["logits"]) < 0.01


@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3"])
def test_a_plain_wrapper_loads_too(shared, tmp_path, family):
    config = Checkpoint(shared / "golden/families" / family).config
    del config.quantization_config
    twin, tokens = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval(), torch.arange(12)[None]
    twin.save_pretrained(tmp_path)
    assert relative_error(tailbite.load(tmp_path, device="cpu")(tokens).logits, twin(tokens).logits.detach()) < 1e-5


def image_inputs(family):
    """The tokens of one image between some text, and its patches."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.tensor([[5, 261, 259, 259, 259, 259, 262, 7]])
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == 259).long()}
    if family == "qwen3_vl":
        patches = {"pixel_values": torch.randn(4, 96, generator=generator)}
        return inputs | patches | {"image_grid_thw": torch.tensor([[1, 2, 2]])}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    return inputs | {"pixel_values": torch.rand(1, 36, 768, generator=generator), "image_position_ids": places}


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_a_packed_tower_computes_what_its_decoded_weights_do(shared, device, family):
    folder, dtype = shared / "golden/families" / family, torch.float16 if device.type == "cuda" else torch.float32
    stored = load_file(folder / "model.safetensors")
    twin = AutoModelForImageTextToText.from_config(Checkpoint(folder).config, dtype=torch.float32).eval()
    for path, module in twin.named_modules():
        keys = [path.replace("qkv", f"{part}_proj") for part in "qkv"] if path.endswith(".qkv") else [path]
        if f"{keys[0]}.trellis" in stored:
            weight = torch.cat([read_layer(key, stored).weight_matrix() for key in keys], 1)
            stored[f"{path}.weight"] = weight.T[: module.out_features, : module.in_features]
            if module.bias is not None:
                stored[f"{path}.bias"] = torch.cat([stored[f"{key}.bias"] for key in keys])[: module.out_features]
    twin.lm_head.weight = torch.nn.Parameter(twin.lm_head.weight.clone())
    twin.load_state_dict({name: stored[name] for name in twin.state_dict()})
    model, inputs = tailbite.load(folder, device=device, dtype=dtype), image_inputs(family)
    assert any(isinstance(module, TrellisLinear) for path, module in model.named_modules() if ".vis" in path)
    logits = model(**{name: tensor.to(device) for name, tensor in inputs.items()}).logits
    assert relative_error(logits, twin(**inputs).logits.detach()) < (0.01 if device.type == "cuda" else 1e-3)


DAMAGE = {
    "visual.blocks.1.attn.proj.trellis has no": (
        "qwen3_vl",
        lambda t: t.update(pack("model.visual.blocks.1.attn.proj", 128, 128)[0]),
    ),
    "3.down_proj.bias is missing": ("gpt_oss", lambda t: t.pop("model.layers.1.mlp.experts.3.down_proj.bias")),
    "0.gate_proj.trellis has no": (
        "nemotron_h",
        lambda t: t.update(pack("backbone.layers.1.mixer.experts.0.gate_proj", 128, 192)[0]),
    ),
    "slice.2.trellis has no": ("deepseek_v4", lambda t: t.update(pack("layers.0.attn.wo_a.slice.2", 256, 128)[0])),
    "layers.1.mlp.e_score_correction_bias is missing": (
        "minimax_m2",
        lambda t: t.update({"model.layers.0.block_sparse_moe.e_score_correction_bias": torch.ones(4)}),
    ),
    "up_proj.weight_scale has no place": (
        "llama",
        lambda t: t.update({"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}),
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_to_a_family_is_named(shared, tmp_path, message):
    family, change = DAMAGE[message]
    copy_model(shared / "golden/families" / family, tmp_path)
    edit_tensors(tmp_path, change)
    with pytest.raises(tailbite.InputError, match=message):
        tailbite.load(tmp_path, device="cpu")


@pytest.mark.parametrize(("family", "words"), [("minimax_m2", "routing biases"), ("qwen3_5", "mtp.layers.0.*")])
def test_what_is_made_up_or_passed_over_is_logged(shared, caplog, family, words):
    with caplog.at_level(logging.INFO, "tailbite"):
        tailbite.load(shared / "golden/families" / family, device="cpu")
    assert words in caplog.text


def test_only_exllamav3s_deepseek_is_clamped_after_the_activation(shared, tmp_path):
    folder, gate, up = shared / "golden/families/deepseek_v4", torch.tensor([[5.0]]), torch.tensor([[-3.0]])
    copy_model(folder, tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "exl3", "version": "tailbite 0.1.0"})
    theirs, ours = (tailbite.load(each, device="cpu").model.layers[0].mlp.experts for each in (folder, tmp_path))
    assert theirs.activation(gate, up) == -4
    assert ours.activation(gate, up) == -2 * torch.nn.functional.silu(torch.tensor(2.0))


def test_a_laguna_that_tailbite_converted_is_read_as_it_is_stored(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    layers = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4}
    twin = write_exl3(tmp_path, "laguna", shared_expert_intermediate_size=128, **sizes, **layers)
    edit_config(tmp_path, quantization_config={"quant_method": "exl3", "version": "tailbite 0.1.0"})
    tokens = torch.arange(3, 243, 20)[None]
    assert relative_error(tailbite.load(tmp_path, device="cpu")(tokens).logits, twin(tokens).logits) < 2e-3


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gemma3", "qwen3_5"])
def test_a_released_conversion_gives_its_logits(name):
    recorded, model = load_file(RELEASED / "logits.safetensors"), tailbite.load(RELEASED / name, device="cpu")
    assert relative_error(model(recorded["input_ids"]).logits, recorded[name]) < 1e-3


@pytest.mark.parametrize("family", ["laguna", "nemotron_h", "deepseek_v4", "plain minimax_m2"])
def test_routing_biases_and_rates_of_decay_are_not_rounded_to_bf16(request, tmp_path, family):
    if family.startswith("plain"):
        folder, models = published_models.write(family.split()[1], tmp_path, plain=True), []
    else:
        folder = request.getfixturevalue("shared") / "golden/families" / family
        models = [auto_class(Checkpoint(folder).config).from_pretrained(folder, dtype=torch.bfloat16)]
    exact = tailbite.load(folder, device="cpu").state_dict()
    names = [name for name in exact if name.endswith(("e_score_correction_bias", "A_log", "_hc.base", "hc_fn"))]
    for model in tailbite.load(folder, device="cpu", dtype=torch.bfloat16), *models:
        found = model.state_dict()
        assert names and all(found[name].dtype == torch.float32 and found[name].equal(exact[name]) for name in names)
