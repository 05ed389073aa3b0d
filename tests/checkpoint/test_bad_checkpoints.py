"""A checkpoint loads as the model that it describes, or is refused in one line that names the true cause."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch
from exl3_checkpoints import edit_config, edit_tensors, pack, relative_error, write_exl3
from tiny_models import CHAT_TEMPLATE, tiny_model, write_tiny_model
from transformers import AutoModelForCausalLM
from transformers.utils import is_protobuf_available, is_sentencepiece_available

import tailbite

TOKENS = torch.arange(3, 243, 20)[None]
MULTIMODAL = Path(__file__).parents[1] / "released/f5f485b/gemma3"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
BASE = {"rope_type": "default", "rope_theta": 1e6}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    write_tiny_model(root / "plain", attention_bias=True)
    write_exl3(root / "exl3", attention_bias=True)
    return root


@pytest.fixture(params=["plain", "exl3"])
def folder(request, originals, tmp_path):
    return shutil.copytree(originals / request.param, tmp_path / "model")


@pytest.fixture
def plain(originals, tmp_path):
    return shutil.copytree(originals / "plain", tmp_path / "model")


def logits(folder):
    return tailbite.load(folder, device="cpu")(TOKENS).logits


def assert_refused(folder, message):
    with pytest.raises(tailbite.TailbiteError, match=message) as caught:
        tailbite.load(folder, device="cpu")
    assert str(caught.value).isprintable()


def edit_text_config(folder, **fields):
    edit_config(folder, text_config=json.loads((folder / "config.json").read_text())["text_config"] | fields)


def edit_header(folder, **entries):
    content = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]) | entries).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + content[end:])


@pytest.mark.parametrize(
    ("fields", "name"),
    [({"num_hidden_layers": 1}, r"model\.layers\.1\."), ({"attention_bias": False}, r"_proj\.bias")],
)
def test_a_config_that_leaves_weights_out_is_refused(folder, command, fields, name):
    edit_config(folder, **fields)
    assert_refused(folder, name)
    status, _, err = command("inspect", folder)
    assert status == 1 and re.search(name, err)


def test_qwen2s_biases_are_not_dropped_under_mistrals_config(tmp_path):
    tiny_model("mistral").config.save_pretrained(write_tiny_model(tmp_path, "qwen2"))
    edit_config(tmp_path, attention_bias=True)
    assert_refused(tmp_path, r"[qkv]_proj\.bias has no place")


@pytest.mark.parametrize(
    "name",
    ["model.norm.bias", "model.layers.0.input_layernorm.bias", "model.layers.1.self_attn.sinks", "model.wpe.weight"],
)
def test_no_tensor_of_the_decoder_goes_unused(folder, name):
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(128)}))
    assert_refused(folder, f"{name} has no place")


def test_drafts_towers_and_old_tables_may_go_unused(folder):
    expected = logits(folder)
    names = ["mtp.fc.weight", "model.mtp_layers.0.norm.weight", "model.layers.2.enorm.weight", "v_head.weight"]
    names += ["model.layers.2.mlp.up_proj.weight", "model.visual.blocks.0.norm.bias", "vision_tower.norm.weight"]
    names += ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.k_scale"]
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(16) for name in names}))
    if "quantization_config" in (folder / "config.json").read_text():
        edit_tensors(folder, lambda t: t.update(pack("mtp.up", 128, 128)[0] | pack("model.layers.2.o", 128, 128)[0]))
    assert torch.equal(logits(folder), expected)


ABSURD = [
    ({"num_hidden_layers": 0}, "num_hidden_layers"),
    ({"num_hidden_layers": -1}, "num_hidden_layers"),
    ({"sliding_window": "4096"}, "sliding_window"),
    ({"sliding_window": 0}, "sliding_window"),
    ({"max_position_embeddings": 10**30}, "max_position_embeddings"),
    ({"rope_parameters": BASE | YARN | {"factor": 1e308}}, "factor"),
    ({"rope_parameters": BASE | {"rope_theta": 0}}, "rope_theta"),
    ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
    ({"get_text_config": 1}, "get_text_config"),
    ({"quantization_config": {"quant_method": "exl3", "to_dict": 1}}, "to_dict"),
    ({"is_causal": ""}, "is_causal"),
    ({"text_config": 1}, "text_config"),
    ({"text_config": {}}, "text_config .* empty"),
    ({"text_config": {"a": 1}}, "has no text_config"),
    ({"sliding_window": [1]}, "list for sliding_window"),
    ({"rope_parameters": BASE | {"rope_theta": [1]}}, "rope_theta"),
    ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
    ({"hidden_act": "nope"}, "hidden_act .*'nope'"),
    ({"rope_parameters": BASE | {"rope_type": "nope"}}, "rope_type .*'nope'"),
    ({"layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
    ({"layer_types": ["linear_attention"] * 2}, "layer_types .*linear_attention"),
    ({"rope_parameters": BASE | {"mrope_section": 0.5}}, "mrope_section"),
    ({"eos_token_id": 10**12}, "eos_token_id"),
    ({"notes": json.loads("[" * 20 + "]" * 20)}, "nested"),
]


@pytest.mark.parametrize(("fields", "message"), ABSURD)
def test_an_absurd_field_is_named(folder, fields, message):
    edit_config(folder, **fields)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "qwen2", "num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"vocab_size": 2 * 10**9}, r"(lm_head|embed_tokens)\.weight has shape|lm_head: out_features"),
        ({"head_dim": 10**8}, "head_dim"),
        ({"num_labels": 10**9}, "num_labels"),
    ],
    ids=["blocks", "vocabulary", "head", "labels"],
)
def test_a_huge_size_is_refused_before_anything_is_built(folder, fields, message):
    edit_config(folder, **fields)
    assert_refused(folder, message)


@pytest.mark.parametrize("field", ["num_hidden_layers", "head_dim"])
def test_a_huge_size_is_found_in_text_config(tmp_path, field):
    folder = shutil.copytree(MULTIMODAL, tmp_path / "model")
    edit_text_config(folder, **{field: 10**8})
    assert_refused(folder, f"text_config.{field}")


def test_huge_stacked_experts_are_refused_by_their_sum(tmp_path):
    edit_config(write_tiny_model(tmp_path, "qwen3_moe"), moe_intermediate_size=10**9)
    assert_refused(tmp_path, "experts.gate_up_proj is missing, or smaller")


def test_outputs_that_training_asked_for_are_ignored(plain):
    expected = logits(plain)
    edit_config(plain, output_hidden_states=0.5)
    assert torch.equal(logits(plain), expected)


def test_a_field_that_cannot_be_set_gives_one_line_and_no_log(plain, command, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    edit_config(plain, use_return_dict="\x1b[2J")
    for arguments in (["inspect"], ["generate", "--prompt", "Hi"]):
        status, _, err = command(*arguments, plain)
        assert (status, err.count("\n"), caplog.text) == (1, 1, "")
        assert "use_return_dict" in err and "\x1b" not in err


@pytest.mark.parametrize("shape", [[0, 2**63 + 5], [0, 2**62, 2**62], [0] * 100])
def test_an_impossible_shape_is_named(plain, shape):
    edit_header(plain, extra={"dtype": "F32", "shape": shape, "data_offsets": [0, 0]})
    assert_refused(plain, "extra .* impossible shape")


def test_a_file_whose_second_half_is_zeros_is_refused(folder):
    content = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert_refused(folder, "model.safetensors holds only zeros")


def test_weights_that_are_zero_on_purpose_load(tmp_path):
    folder = write_tiny_model(tmp_path, "gemma3_text")  # its norms multiply by 1 + weight
    edit_tensors(folder, lambda tensors: [tensors[name].zero_() for name in tensors if "embed" not in name])
    assert logits(folder).any()


@pytest.mark.parametrize("scaling", [YARN, {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}])
def test_rope_scaling_keeps_the_base_of_rope_parameters(tmp_path, scaling):
    edit_config(write_tiny_model(tmp_path, "qwen3", rope_parameters=dict(BASE)), rope_scaling=scaling)
    assert torch.equal(logits(tmp_path), tiny_model("qwen3", rope_parameters=BASE | YARN)(TOKENS).logits)


def test_a_conversion_keeps_the_merged_rotary_settings(tmp_path, command):
    source = write_tiny_model(tmp_path / "source", "qwen3", num_hidden_layers=1, rope_parameters=dict(BASE))
    edit_config(source, rope_scaling=YARN)
    (tmp_path / "text.txt").write_text("Some text to calibrate with. " * 8)
    options = "--calibration", tmp_path / "text.txt", "--effort", "fast", "--bits", 2, "--head-bits", 16
    assert command("quantize", source, "-o", tmp_path / "out", *options, "--device", "cpu")[0] == 0
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert (written["rope_parameters"], written.get("rope_scaling")) == (BASE | YARN, None)


def test_rope_scaling_beside_text_config_reaches_the_language_model(tmp_path):
    folder = shutil.copytree(MULTIMODAL, tmp_path / "model")
    edit_text_config(folder, rope_scaling=None)
    edit_config(folder, rope_scaling={"rope_type": "linear", "factor": 8.0})
    assert torch.equal(logits(folder), logits(MULTIMODAL))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rope_parameters": BASE, "rope_theta": 5e5}, "rope_theta .* rope_parameters .* disagree"),
        ({"rope_parameters": BASE | YARN, "rope_scaling": YARN | {"factor": 2.0}}, "rope_scaling and rope_parameters"),
        ({"rope_parameters": BASE | {"type": "yarn", "factor": 4.0}}, "type and rope_type"),
    ],
)
def test_rotary_settings_that_disagree_are_refused(plain, fields, message):
    edit_config(plain, **fields)
    assert_refused(plain, message)


def test_mistral_with_layer_types_is_the_model_that_transformers_loads(tmp_path):
    settings = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4}
    edit_config(write_tiny_model(tmp_path, "ministral", **settings), model_type="mistral")
    assert relative_error(logits(tmp_path), tiny_model("ministral", **settings)(TOKENS).logits) < 1e-5


@pytest.mark.parametrize(("generation", "expected"), [({"do_sample": True}, [2, 9]), ({"eos_token_id": 7}, [7, 2, 9])])
def test_end_tokens_come_from_both_files(folder, generation, expected):
    edit_config(folder, eos_token_id=[2, 9])
    (folder / "generation_config.json").write_text(json.dumps(generation))
    assert tailbite.load(folder, device="cpu").generation_config.eos_token_id == expected


def test_end_tokens_come_from_text_config_too(tmp_path):
    folder = shutil.copytree(MULTIMODAL, tmp_path / "model")
    edit_config(folder, eos_token_id=5)
    edit_text_config(folder, eos_token_id=[6])
    (folder / "generation_config.json").write_text('{"eos_token_id": 4}')
    assert tailbite.load(folder, device="cpu").generation_config.eos_token_id == [4, 5, 6]


def test_a_template_in_chat_template_json_is_used(plain, command):
    arguments = "generate", plain, "--prompt", "Hi", "--max-new-tokens", 8, "--temperature", 0, "--device", "cpu"
    expected = command(*arguments)[:2]
    (plain / "chat_template.jinja").unlink()
    (plain / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert command(*arguments)[:2] == expected and expected[0] == 0


@pytest.mark.skipif(is_sentencepiece_available() and is_protobuf_available(), reason="it would be read")
def test_a_sentencepiece_tokenizer_names_what_to_install(plain, command):
    (plain / "tokenizer.json").unlink()
    (plain / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02")
    (plain / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    status, _, err = command("generate", plain, "--prompt", "Hi")
    assert status == 1 and "pip install sentencepiece protobuf" in err and "tiktoken" not in err


def test_exl2_as_published_is_named_by_every_command(plain, command, tmp_path):
    (plain / "model.safetensors").rename(plain / "output.safetensors")
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00004.safetensors"}}
    (plain / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(plain, "index.json lists .* output.safetensors is usually EXL2")
    edit_config(plain, quantization_config={"quant_method": "exl2"})
    for arguments in (["inspect"], ["generate", "--prompt", "Hi"], ["quantize", "-o", tmp_path / "out"]):
        status, _, err = command(*arguments, plain)
        assert (status, err.count("\n")) == (1, 1) and "EXL2 (quant_method" in err


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize(
    ("name", "meaning"),
    [("model-Q4_K_M.gguf", "GGUF"), ("adapter_model.safetensors", "LoRA"), ("pytorch_model.bin", "pickled")],
)
def test_weights_in_another_format_are_named(plain, name, meaning, has_config):
    (plain / "model.safetensors").rename(plain / name)
    if not has_config:
        (plain / "config.json").unlink()
    assert_refused(plain, f"{name} is .*{meaning}")


def test_other_quantizations_are_named_by_their_marks(plain):
    edit_tensors(plain, lambda tensors: tensors.update({"lm_head.qweight": tensors.pop("lm_head.weight").int()}))
    assert_refused(plain, "GPTQ or AWQ .*lm_head.qweight")
    edit_header(plain, packed={"dtype": "U32", "shape": [0], "data_offsets": [0, 0]})
    edit_config(plain, quantization={"group_size": 64, "bits": 4})
    assert_refused(plain, "MLX .*'quantization'")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", POINTER, "Git LFS pointer"),
        ("config.json", POINTER, "Git LFS pointer"),
        ("tokenizer.json", POINTER, "Git LFS pointer"),
        ("tokenizer_config.json", POINTER, "Git LFS pointer"),
        ("chat_template.jinja", POINTER, "Git LFS pointer"),
        ("model.safetensors", b"<!DOCTYPE html>\n<html>", "web page"),
    ],
)
def test_what_a_download_left_in_a_files_place_is_named(plain, command, name, content, message):
    (plain / name).write_bytes(content)
    status, _, err = command("generate", plain, "--prompt", "Hi")
    assert status == 1 and f"{name} is a {message}" in err


def test_a_folder_that_is_no_model_is_told_apart(plain, tmp_path):
    assert_refused(tmp_path, "no config.json, but .*model has")
    shutil.rmtree(plain)
    (tmp_path / "README.md").touch()
    assert_refused(tmp_path, "branch .*owner/name@revision")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tokenizer_config.json", lambda text: text[:40], "cannot be read as JSON"),
        ("tokenizer_config.json", lambda text: "\ufeff" + text, "starts with a byte order mark"),
        ("chat_template.jinja", lambda _: "\n", "is empty"),
        ("chat_template.jinja", None, "is a link"),
        ("generation_config.json", None, "is a link"),
    ],
)
def test_a_broken_side_file_is_named(plain, command, name, change, message):
    text = (plain / name).read_text()
    (plain / name).unlink()
    (plain / name).write_text(change(text), encoding="utf-8") if change else (plain / name).symlink_to("gone")
    status, _, err = command("generate", plain, "--prompt", "Hi")
    assert (status, err.count("\n")) == (1, 1) and f"{name} {message}" in err


def test_a_byte_order_mark_in_the_configuration_does_no_harm(folder):
    expected = logits(folder)
    for file in (folder / "config.json", *folder.glob("generation_config.json")):
        file.write_text(file.read_text(), encoding="utf-8-sig")
    assert torch.equal(logits(folder), expected)
    (folder / "generation_config.json").unlink(missing_ok=True)
    assert torch.equal(logits(folder), expected)


def test_a_missing_index_is_named(tmp_path):
    (write_tiny_model(tmp_path, shard_size="200KB") / "model.safetensors.index.json").unlink()
    assert_refused(tmp_path, "index.json is missing")


@pytest.mark.parametrize(
    ("kind", "message"), [("sliding_attention", "no sliding_window"), ("linear_attention", "such")]
)
def test_layers_that_qwen3_cannot_build_are_refused(tmp_path, kind, message):
    edit_config(write_tiny_model(tmp_path, "qwen3"), layer_types=[kind] * 2)
    assert_refused(tmp_path, message)


def test_no_adapter_is_passed_over_in_silence(folder, caplog):
    (folder / "adapter_model.safetensors").touch()
    logits(folder)
    assert "(adapter_model.safetensors) is not applied" in caplog.text
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(8, 128)}))
    assert_refused(folder, "lora_A.weight is part of a LoRA adapter")


def test_a_stored_causal_mask_may_go_unused(tmp_path):
    expected = logits(write_tiny_model(tmp_path, "gpt_bigcode"))
    mask = torch.ones(1, 1, 64, 64, dtype=torch.bool).tril()
    edit_tensors(tmp_path, lambda tensors: tensors.update({"transformer.h.0.attn.bias": mask}))
    assert torch.equal(logits(tmp_path), expected)


def test_from_pretrained_does_not_lose_the_rotary_base(tmp_path):
    write_exl3(tmp_path)
    edit_config(tmp_path, rope_parameters=BASE, rope_scaling=YARN)
    with pytest.raises(tailbite.InputError, match=r"misreads the rope_scaling.*1000000"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    edit_config(tmp_path, rope_scaling=BASE | YARN)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.rope_parameters == BASE | YARN


@pytest.mark.parametrize(("start", "stop"), [(0.25, 0.75), (0.5, 0.99), (0.9, 0.93)])
def test_zeros_in_the_middle_of_a_file_are_refused(folder, start, stop):
    content = bytearray((folder / "model.safetensors").read_bytes())
    start, stop = int(start * len(content)), int(stop * len(content))
    content[start:stop] = bytes(stop - start)
    (folder / "model.safetensors").write_bytes(content)
    assert_refused(folder, "model.safetensors holds only zeros")


def test_zero_rows_and_columns_load(plain):
    def prune(tensors):
        tensors["model.embed_tokens.weight"][200:] = tensors["lm_head.weight"][:50] = 0
        tensors["model.layers.0.mlp.down_proj.weight"][:, 64:] = tensors["model.layers.0.mlp.gate_proj.weight"][:] = 0

    edit_tensors(plain, prune)
    assert logits(plain).any()


def test_a_zero_trellis_loads_only_if_its_layer_is_switched_off(tmp_path):
    write_exl3(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.mlp.up_proj.trellis"].zero_())
    assert_refused(tmp_path, "only zeros .*up_proj.trellis")
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.mlp.up_proj.svh"].zero_())
    assert logits(tmp_path).any()
