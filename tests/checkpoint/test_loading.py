import copy
import json
import shutil

import pytest
import torch
from exl3_checkpoints import edit_config, edit_tensors, pack, relative_error, remove_layer, write_exl3
from safetensors.torch import load_file, save_file
from tiny_models import ARCHITECTURES, tiny_model, write_tiny_model
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import tailbite
from tailbite.checkpoint import placement
from tailbite.trellis.linear.tensors import read_layer

TOKENS = torch.arange(3, 243, 20)[None]
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(params=["load", "from_pretrained"])
def loader(request):
    if request.param == "load":
        return lambda folder, dtype=torch.float32: tailbite.load(folder, device="cpu", dtype=dtype)
    return lambda folder, dtype=torch.float32: AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exl3")
    return folder, write_exl3(folder, "qwen2")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


@pytest.fixture
def twin(original):
    return copy.deepcopy(original[1])


def assert_same_logits(model, twin, bound=2e-3):
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert relative_error(model(TOKENS.to(model.device)).logits, twin(TOKENS).logits) < bound


def test_golden_checkpoint_gives_the_peers_logits(shared, device):
    golden = load_file(shared / "golden/exl3-checkpoint-logits.safetensors")
    folder = shared / "golden/exl3-checkpoint"
    own = tailbite.load(folder, device=device)
    for model in (own, AutoModelForCausalLM.from_pretrained(folder, dtype=own.dtype).to(device)):
        logits = model(golden["input_ids"].to(device)).logits
        assert relative_error(logits, golden["logits"].view(logits.shape)) < 2e-3


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_padded_widths_of_every_architecture(tmp_path, loader, architecture):
    twin = write_exl3(tmp_path, architecture, hidden_size=96, intermediate_size=160)
    model = loader(tmp_path)
    assert not any(type(module) is torch.nn.Linear for module in model.modules())
    assert_same_logits(model, twin)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
def test_sixteen_bit_models_keep_the_formats_types(folder, twin, device, dtype, bound):
    model = tailbite.load(folder, device=device, dtype=dtype)
    assert (model.dtype, model.lm_head.suh.dtype) == (dtype, torch.float16)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert_same_logits(model, twin, bound)


@pytest.mark.parametrize("indexed", [True, False])
def test_shards_may_cut_through_a_layer(folder, twin, indexed):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    del tensors
    (folder / "model.safetensors").unlink()
    if indexed:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        assert_same_logits(AutoModelForCausalLM.from_pretrained(folder), twin)
    assert_same_logits(tailbite.load(folder, device="cpu"), twin)
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(tailbite.InputError, match=r"missing|lacks"):
        tailbite.load(folder, device="cpu")


def test_a_quantized_head_wins_over_the_tie_flag(folder, twin, loader):
    edit_config(folder, tie_word_embeddings=True)
    model = loader(folder)
    model.tie_weights()
    assert isinstance(model.lm_head, tailbite.TrellisLinear)
    assert_same_logits(model, twin)


def test_with_no_head_a_tied_model_uses_its_embedding(folder, twin, loader):
    edit_tensors(folder, lambda tensors: remove_layer(tensors, "lm_head"))
    edit_config(folder, tie_word_embeddings=True)
    twin.lm_head.weight = twin.model.embed_tokens.weight
    model = loader(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_logits(model, twin)


def test_a_sixteen_bit_head_is_stored_padded(folder, twin, loader):
    def change(tensors):
        remove_layer(tensors, "lm_head")
        tensors["lm_head.weight"] = torch.nn.functional.pad(twin.lm_head.weight, (0, 0, 0, 125)).half()

    edit_tensors(folder, change)
    assert_same_logits(loader(folder), twin)


def test_packed_signs_and_no_marker_of_the_oldest_checkpoints(folder, twin, loader):
    def change(tensors):
        for name in ("suh", "svh", "mul1"):
            del tensors[f"{UP}.{name}"]
        for name in ("su", "sv"):
            tensors[f"{UP}.{name}"] = torch.randint(-(2**15), 2**15, (8,), dtype=torch.int16)
        tensors[f"{UP}.scale"] = torch.tensor(3.0)
        twin.get_submodule(UP).weight.copy_(read_layer(UP, tensors).weight_matrix().T)

    edit_tensors(folder, change)
    model = loader(folder)
    assert model.get_submodule(UP).codebook == "3inst"
    assert_same_logits(model, twin)


def test_sliced_mlp(tmp_path, loader):
    twin = write_exl3(tmp_path, intermediate_size=400)

    def change(tensors):
        for name in ("gate_proj", "up_proj", "down_proj"):
            key, down, weights = f"model.layers.0.mlp.{name}", name == "down_proj", []
            remove_layer(tensors, key)
            for j, width in enumerate((128, 272)):
                stored, weight, _ = pack(f"{key}.slice.{j}", *((width, 128) if down else (128, width)))
                tensors.update(stored)
                weights.append(weight)
            twin.get_submodule(key).weight.copy_(torch.cat(weights, dim=int(down)))

    edit_tensors(tmp_path, change)
    assert_same_logits(loader(tmp_path), twin)


def test_multimodal_gemma_keeps_its_older_names(tmp_path, loader):
    twin = write_exl3(tmp_path, "gemma3_text")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=twin.config.to_dict(),
        vision_config={**vision, "image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    config.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "exl3"})
    whole = AutoModelForCausalLM.from_config(config).state_dict()

    def change(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors.update({name.removeprefix("model."): t.half() for name, t in whole.items() if "vision" in name})
        tensors.update({name.removeprefix("model."): t.half() for name, t in whole.items() if "projector" in name})

    edit_tensors(tmp_path, change)
    model = loader(tmp_path)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert_same_logits(model, twin)
    cached = model(TOKENS, past_key_values=tailbite.KVCache(model, bits=16))
    assert relative_error(cached.logits, twin(TOKENS).logits) < 2e-3
    with pytest.raises(tailbite.UnsupportedError, match="masks"):  # the tokens of an image see each other
        model(TOKENS, token_type_ids=(TOKENS < 100).long(), past_key_values=tailbite.KVCache(model))


DAMAGE = {
    "up_proj.trellis .* missing": lambda t: remove_layer(t, UP),
    "up_proj.svh": lambda t: t.pop(f"{UP}.svh"),
    "model.norm.weight is missing": lambda t: t.pop("model.norm.weight"),
    "lm_head.trellis .* missing": lambda t: remove_layer(t, "lm_head"),
    "q_proj.bias is missing": lambda t: t.pop("model.layers.0.self_attn.q_proj.bias"),
    "up_proj.bias is not expected": lambda t: t.update({f"{UP}.bias": torch.zeros(128).half()}),
    "up_proj: trellis must be int16": lambda t: t.update({f"{UP}.trellis": t[f"{UP}.trellis"].int()}),
    "up_proj: suh must be float16": lambda t: t.update({f"{UP}.suh": t[f"{UP}.suh"].float()}),
    "up_proj: out_features is 128": lambda t: t.update(pack(UP, 128, 256)[0]),
    "up_proj: .*bits": lambda t: t.update({f"{UP}.trellis": t[f"{UP}.trellis"][..., :20]}),
    "up_proj.mul1 .* multiplier": lambda t: t[f"{UP}.mul1"].fill_(7),
    r"model.norm.weight has shape \(64,\)": lambda t: t.update({"model.norm.weight": torch.ones(64)}),
    "model.norm.weight has type": lambda t: t.update({"model.norm.weight": torch.ones(128, dtype=torch.int16)}),
    "layers.2.mlp.up_proj.trellis has no": lambda t: t.update(pack("model.layers.2.mlp.up_proj", 128, 128)[0]),
    "q_norm.weight has no place": lambda t: t.update({"model.layers.1.self_attn.q_norm.weight": torch.ones(32)}),
    "is an expert, but Qwen2": lambda t: t.update(pack("model.layers.0.mlp.experts.0.up_proj", 128, 128)[0]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_in_one_line(folder, loader, message):
    edit_tensors(folder, DAMAGE[message])
    with pytest.raises(tailbite.TailbiteError, match=message) as caught:
        loader(folder)
    assert "\n" not in str(caught.value)


def test_tensors_that_change_nothing_are_left_out(folder, twin, loader):
    extras = ("model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.enorm.weight", "mtp.norm.weight")
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(16) for name in extras}))
    assert_same_logits(loader(folder), twin)


def test_a_class_without_a_head_is_named(original):
    with pytest.raises(tailbite.UnsupportedError, match="AutoModelForCausalLM"):
        AutoModel.from_pretrained(original[0])


def test_a_config_may_ask_for_tuples(folder, twin):
    edit_config(folder, return_dict=False)
    assert_same_logits(tailbite.load(folder, device="cpu"), twin)


def test_plain_models_load_exactly(tmp_path):
    model = tailbite.load(write_tiny_model(tmp_path, "gemma3_text", shard_size="300KB"), device="cpu")
    assert torch.equal(model(TOKENS).logits, tiny_model("gemma3_text")(TOKENS).logits)


def test_a_plain_model_gets_no_kernels_from_the_hub(tmp_path):
    assert not tailbite.load(write_tiny_model(tmp_path), device="cpu").use_kernels


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("is missing", lambda t: t.pop(f"{UP}.weight")),
        ("has shape", lambda t: t.update({f"{UP}.weight": torch.ones(4, 4)})),
        ("has type", lambda t: t.update({f"{UP}.weight": torch.ones(128, 128, dtype=torch.int8)})),
    ],
)
def test_plain_models_are_never_left_random(tmp_path, message, change):
    edit_tensors(write_tiny_model(tmp_path), change)
    with pytest.raises(tailbite.InputError, match=f"up_proj.weight {message}"):
        tailbite.load(tmp_path, device="cpu")


def test_a_wrong_dtype_or_what_does_not_fit_is_refused(folder, monkeypatch):
    with pytest.raises(tailbite.InputError, match="dtype"):
        tailbite.load(folder, dtype=torch.int8)
    monkeypatch.setattr(placement, "free_bytes", lambda device: 1000)
    with pytest.raises(tailbite.CapacityError, match="free"):
        tailbite.load(folder)


def test_an_object_in_place_of_a_path_is_refused(folder, tmp_path):
    model, out = tailbite.load(folder), tmp_path / "out"
    for call in (
        lambda: tailbite.load(model),
        lambda: tailbite.quantize(model, out),
        lambda: tailbite.quantize(folder, out, calibration=["Some text."]),
    ):
        with pytest.raises(tailbite.InputError, match="a path or a hub id is needed"):
            call()


def test_other_quantization_methods_are_named(tmp_path):
    edit_config(write_tiny_model(tmp_path), quantization_config={"quant_method": "gptq"})
    with pytest.raises(tailbite.UnsupportedError, match="gptq"):
        tailbite.load(tmp_path)


def test_saving_gives_a_checkpoint_unless_layers_are_split(folder, twin, loader, tmp_path):
    loader(folder).save_pretrained(tmp_path / "copy")
    assert_same_logits(loader(tmp_path / "copy"), twin)
    write_exl3(tmp_path / "split", "phi3")
    with pytest.raises(ValueError, match="not serializable"):
        loader(tmp_path / "split").save_pretrained(tmp_path / "never")
