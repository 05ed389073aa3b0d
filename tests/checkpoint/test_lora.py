"""Models with LoRA adapters, against plain twins into which the adapters are merged."""

import io
import json
import shutil

import mock_hub
import published_models
import pytest
import torch
from exl3_checkpoints import relative_error, write_exl3
from fused_models import TOKENS, fused_logits, runner_for
from lora_adapters import PEFT, linears, pair, save, stored, updates
from PIL import Image
from tiny_models import tiny_model, tiny_tokenizer, write_tiny_model
from transformers import AutoModelForImageTextToText, AutoTokenizer

import tailbite
from tailbite import InputError, UnsupportedError
from tailbite.checkpoint import loading, lora_settings
from tailbite.cli.output import printable

Q = "model.layers.0.self_attn.q_proj"
A, B = f"{PEFT}{Q}.lora_A.weight", f"{PEFT}{Q}.lora_B.weight"


def written(folder, architecture="llama", packed=True, **options):
    """The folder of a model, and its twin."""
    if packed:
        return folder / "model", write_exl3(folder / "model", architecture, **options)
    return write_tiny_model(folder / "model", architecture, **options), tiny_model(architecture, **options)


def assert_is_merged(folder, adapter, twin, device="cpu", fused=True):
    """In its own code, and fused: a prompt, and then steps of two rows. Returns the runner."""
    on_gpu = torch.device(device).type == "cuda"
    model = tailbite.load(folder, lora=adapter, device=device, dtype=torch.float16 if on_gpu else None)
    expected, limit = twin(TOKENS[:2, :24]).logits, 2e-2 if on_gpu else 2e-3
    assert relative_error(model(TOKENS[:2, :24].to(device)).logits, expected) < limit
    if fused:
        runner = runner_for(model, 2)
        assert relative_error(fused_logits(runner, (20, 20), 4), expected[:, 19:]) < limit
        return runner


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("architecture", ["qwen2", "phi3", "gemma3_text", "qwen3_5_text", "stablelm"])
def test_every_layer_with_the_embedding_and_the_head(architecture, packed, tmp_path, device):
    folder, twin = written(tmp_path, architecture, packed, tie_word_embeddings=False)
    adapter = save(tmp_path / "lora", updates(twin, [*linears(twin), "lm_head", "model.embed_tokens"]))
    runner = assert_is_merged(folder, adapter, twin, device)
    if device.type == "cuda" or (packed and architecture in ("qwen2", "phi3")):
        assert runner.captures


def test_a_mixture_with_an_adapted_shared_expert(tmp_path, device):
    folder, twin = written(tmp_path, "qwen3_5_moe_text")
    paths = [path for path in linears(twin) if not path.endswith("0.mlp.shared_expert_gate")]
    assert_is_merged(folder, save(tmp_path / "lora", updates(twin, paths)), twin, device)


def test_a_tied_head_is_left_alone_by_an_update_of_the_embedding(tmp_path):
    folder, twin = written(tmp_path, packed=False, tie_word_embeddings=True)
    twin.lm_head.weight = torch.nn.Parameter(twin.lm_head.weight.clone(), requires_grad=False)
    tensors = {f"{PEFT}model.embed_tokens.base_layer.weight": twin.lm_head.weight}
    assert_is_merged(folder, save(tmp_path / "lora", tensors | updates(twin, ["model.embed_tokens"])), twin)


def test_gpt2_whose_weights_are_transposed(tmp_path):
    folder, twin = written(tmp_path, "gpt2", packed=False)
    tensors = pair(path := "transformer.h.0.attn.c_attn", twin.get_submodule(path).weight.T, 6, 2)
    assert_is_merged(folder, save(tmp_path / "lora", tensors, fan_in_fan_out=True), twin, fused=False)


@pytest.mark.parametrize("root", [False, True])
def test_patterns_of_rank_and_alpha(root, tmp_path):
    folder, twin = written(tmp_path)
    tensors = {}
    for path, rank, alpha in [
        (Q, 6, 12), ("model.layers.0.self_attn.v_proj", 3, 12), ("model.layers.1.self_attn.v_proj", 3, 1.5),
        ("model.layers.1.mlp.up_proj", 130, 7),
    ]:  # fmt: skip
        tensors |= pair(path, twin.get_submodule(path).weight, rank, alpha / (rank**0.5 if root else rank))
    ranks, alphas = {"proj": 1, "v_proj": 3, "layers.1.mlp.up_proj": 130}, {"up_proj": 7, r"^model\.layers\.1\..*": 1.5}
    adapter = save(tmp_path / "lora", tensors, rank_pattern=ranks, alpha_pattern=alphas, use_rslora=root)
    assert_is_merged(folder, adapter, twin)


@pytest.mark.parametrize("packed", [True, False])
def test_split_updates_of_fused_projections(packed, tmp_path):
    folder, twin = written(tmp_path, "phi3", packed)
    block, tensors = twin.model.layers[1], {}
    (q, _, v), (_, up) = block.self_attn.qkv_proj.weight.split([128, 64, 64]), block.mlp.gate_up_proj.weight.chunk(2)
    for name, weight in ("self_attn.q_proj", q), ("self_attn.v_proj", v), ("mlp.up_proj", up):
        tensors |= pair(f"model.layers.1.{name}", weight, 6, 2)
    assert_is_merged(folder, save(tmp_path / "lora", tensors), twin)


def test_a_fused_update_of_split_projections(tmp_path):
    folder, twin = written(tmp_path)
    tensors = pair("model.layers.0.self_attn.qkv_proj", change := torch.zeros(256, 128), 6, 2)
    for name, part in zip("qkv", change.split([128, 64, 64]), strict=True):
        twin.get_submodule(f"model.layers.0.self_attn.{name}_proj").weight.add_(part)
    assert_is_merged(folder, save(tmp_path / "lora", tensors), twin)


@pytest.mark.parametrize("packed", [True, False])
def test_modules_that_are_saved_whole(packed, tmp_path, device):
    folder, twin = written(tmp_path, packed=packed)
    names = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"
    tensors = {PEFT + name: (old := twin.get_parameter(name)).add_(0.1 * torch.randn_like(old)) for name in names}
    tensors[f"{PEFT}lm_head.base_layer.weight"] = tensors.pop(f"{PEFT}lm_head.weight").clone()
    assert_is_merged(folder, save(tmp_path / "lora", tensors | updates(twin, [Q, "lm_head"])), twin, device)


@pytest.mark.parametrize(
    ("family", "body"),
    [("gemma3", "model.language_model."), ("gemma3", "language_model.model."), ("gemma3", "model."),
     ("qwen3_5", "model.language_model."), ("qwen3_5", "model.")],
)  # fmt: skip
def test_a_model_for_images_under_each_of_its_names(family, body, tmp_path):
    (tmp_path / "model").mkdir()
    folder = published_models.write(family, tmp_path / "model", plain=True)
    twin = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    paths = [path for path in linears(twin) if body != "model." or "language_model" in path]
    older = str if body[0] == "m" else lambda path: path.replace("model.vision_tower", "vision_tower.vision_model")
    adapter = save(tmp_path / "lora", updates(twin, paths, lambda p: older(p).replace("model.language_model.", body)))
    merged = shutil.copytree(folder, tmp_path / "merged", ignore=shutil.ignore_patterns("model*"))
    twin.save_pretrained(merged)
    Image.radial_gradient("L").resize((32, 32)).save(image := io.BytesIO(), "PNG")
    messages, found = [{"role": "user", "content": [{"type": "image", "image": image.getvalue()}]}], []
    for model in tailbite.load(folder, lora=adapter, device="cpu"), tailbite.load(merged, device="cpu"):
        with tailbite.Engine(model, AutoTokenizer.from_pretrained(folder)) as engine:
            (answer,) = engine.generate(messages, max_new_tokens=1, prompt_logprobs=0)
        found.append([each.logprob for each in answer.prompt_logprobs])
    assert found[0] == pytest.approx(found[1], abs=1e-3)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder, twin = written(root := tmp_path_factory.mktemp("lora"))
    return folder, save(root / "main", updates(twin)), twin


@pytest.fixture
def refused(good, tmp_path, monkeypatch):
    """Checks the one line that an adapter gets before a weight of the model is read."""
    monkeypatch.setattr(loading, "load_checkpoint", None)

    def check(words, tensors=None, kind=InputError, adapter=None, **settings):
        if adapter is None:
            tensors = stored(good[1]) | (tensors or {})
            adapter = save(tmp_path / "lora", {name: t for name, t in tensors.items() if t is not None}, **settings)
        with pytest.raises(kind, match=words) as caught:
            tailbite.load(good[0], lora=adapter)
        assert "\n" not in str(caught.value)

    return check


@pytest.mark.parametrize(
    "setting",
    [{"use_dora": True}, {"peft_type": "IA3"}, {"lora_bias": True}, {"target_parameters": ["mlp.experts.down_proj"]},
     {"init_lora_weights": "pissa"}, {"alora_invocation_tokens": [1]}, {"layer_replication": [[0, 2]]},
     {"trainable_token_indices": [3]}, {"use_qalora": True}, {"arrow_config": {"top_k": 3}}],
    ids=str,
)  # fmt: skip
def test_variants_are_refused_by_name(refused, setting):
    refused(f"{next(iter(setting))}.*merge the adapter", kind=UnsupportedError, **setting)


@pytest.mark.parametrize(
    "name",
    [
        f"{Q}.lora_magnitude_vector",
        f"{Q}.weight",
        f"{Q}.base_layer.bias",
        "model.layers.0.mlp.experts.0.up_proj.weight",
    ],
)
def test_no_tensor_is_passed_over(refused, name):
    refused(f"{name} .* is not applied", {PEFT + name: torch.zeros(128)}, UnsupportedError)


def test_experts_and_other_modules_are_refused(refused):
    for name, words in ("mlp.experts.3.up_proj", "adapts experts"), ("input_layernorm", "adapts a LlamaRMSNorm"):
        refused(words, pair(f"model.layers.0.{name}", torch.zeros(128, 128), 6, 2), UnsupportedError)


def test_an_adapter_of_another_model(refused, good):
    refused(r"for another model.*\(6, 256\).*\(6, 128\).*trained on 'owner/base'", {A: torch.zeros(6, 256)})
    refused("another model.*layers.2", pair("model.layers.2.mlp.up_proj", torch.zeros(128, 128), 6, 2))
    refused("another model.*lm_head", {f"{PEFT}lm_head.weight": torch.zeros(300, 128)})
    shallower = {name: None for name in stored(good[1]) if ".layers.1." in name}
    refused("another model.*nothing for model.layers.1.self_attn.q_proj", shallower, target_modules=["q_proj"])


def test_damaged_adapters(refused, good, monkeypatch):
    refused("lacks its other half", {B: None})
    refused("has both", {A.removeprefix(PEFT): torch.zeros(6, 128)})
    refused("has type torch.int8", {B: torch.zeros(128, 6, dtype=torch.int8)})
    refused("has rank 0", {A: torch.zeros(0, 128)})
    refused("no LoRA tensors", dict.fromkeys(stored(good[1])))
    refused("rank 8, and its tensors have rank 6", r=8)
    refused("lora_alpha .* must be a number", lora_alpha=float("nan"))
    refused("use_rslora .* true or false", use_rslora="false")
    refused("must map", rank_pattern=["q_proj"])
    refused("bad pattern", alpha_pattern={"q_proj(": 1})
    refused("no braces", alpha_pattern={"a{99999999}": 1})
    monkeypatch.setattr(lora_settings, "MAX_MATCHING_SECONDS", 0.01)
    refused("seconds to match", alpha_pattern={r"(.|..|\w)*(.|..|\w)*\3\4\d": 1})


def test_things_that_are_no_adapter(refused, good, tmp_path):
    refused("no adapter at", adapter=str(tmp_path / "absent"))
    refused("no adapter at", adapter="")
    refused("one folder or hub id", adapter=[good[1]])
    refused("is a file", adapter=good[1] / "adapter_config.json")
    refused("has no adapter_config.json; give", adapter=good[0])
    refused("main has; give that folder", adapter=good[1].parent)
    copy = shutil.copytree(good[1], tmp_path / "copy")
    (copy / "adapter_model.safetensors").rename(copy / "adapter_model.bin")
    refused("pickled", adapter=copy)


@pytest.mark.parametrize("value", [torch.nan, 1e6])
def test_numbers_that_the_model_cannot_hold(good, tmp_path, value):
    adapter = save(tmp_path / "lora", stored(good[1]) | {B: torch.full((128, 6), value)})
    with pytest.raises(InputError, match=r"lora_B\.weight .* NaN, or numbers too large"):
        tailbite.load(good[0], lora=adapter, device="cpu", dtype=torch.float16)


def test_a_tower_that_the_model_lacks_is_named(good, tmp_path, caplog):
    tensors = stored(good[1]) | pair("model.vision_tower.fc1", torch.zeros(8, 8), 6, 2)
    assert_is_merged(good[0], save(tmp_path / "lora", tensors), good[2], fused=False)
    assert "2 tensors of the adapter" in caplog.text and "vision_tower.fc1" in caplog.text


def test_from_the_hub_and_as_windows_saves_it(good, tmp_path, monkeypatch):
    file = shutil.copytree(good[1], tmp_path / "hub" / "v2") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    with mock_hub.serving(tmp_path / "hub", tmp_path / "cache", monkeypatch):
        assert_is_merged(good[0], "owner/name@v2", good[2], fused=False)


def test_it_is_not_saved(good, tmp_path):
    with pytest.raises(UnsupportedError, match="cannot be saved"):
        tailbite.load(good[0], lora=good[1]).save_pretrained(tmp_path)


def test_the_command(good, command):
    folder, adapter, twin = good
    options = "--prompt", "Why?", "--raw", "--max-new-tokens", 8, "--temperature", 0, "--device", "cpu"
    ids = tiny_tokenizer()("Why?", return_tensors="pt")["input_ids"]
    text = tiny_tokenizer().decode(twin.generate(ids, max_new_tokens=8)[0, 4:], skip_special_tokens=True)
    assert command("generate", folder, "--lora", adapter, *options)[:2] == (0, printable(text) + "\n")
    assert command("generate", folder, *options)[1] != printable(text) + "\n"
    for name, *more in ["chat"], ["serve", "--port", 0]:
        status, _, error = command(name, folder, "--lora", folder, *more)
        assert status and "has no adapter_config.json" in error
