import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import MIXTURES, VOCABULARY, tiny_model, tiny_tokenizer, write_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import load
from tailbite.convert import quantize
from tailbite.convert.source.model import Source
from tailbite.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:tailbite will run")
TOKENS = torch.randint(3, VOCABULARY - 3, (2, 24), generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")


def typical_error(original, folder):
    """The median over the tokens, since a near tie in a router may send one to another expert."""
    expected, found = original(TOKENS).logits.detach(), load(folder, device="cpu")(TOKENS).logits
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def rewrite(folder, tensors, **fields):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


@pytest.mark.parametrize(("architecture", "effort"), [("qwen3_moe", "normal"), ("mixtral", "best")])
def test_mixtures_keep_the_sources_names(tmp_path, device, architecture, effort):
    source = write_tiny_model(tmp_path / "source", architecture, shard_size="100KB", num_hidden_layers=1)
    report = quantize(source, tmp_path / "out", bits=6.2, effort=effort, device=device)
    assert typical_error(load(source, device="cpu"), report.folder) < 0.06
    modules = [{name.rpartition(".")[0] for name in Checkpoint(each).tensors} for each in (source, report.folder)]
    assert modules[0] == modules[1]
    experts = [layer for layer in report.layers if layer.kind.startswith("experts.")]
    assert len(experts) == 12 and len({(layer.kind, layer.bits) for layer in experts}) == 3
    assert sum(layer.tokens for layer in experts) == 3 * 2 * report.calibration_tokens
    router = next(name for name in Checkpoint(source).tensors if name.endswith(".gate.weight"))
    assert torch.equal(Checkpoint(report.folder).tensors[router], Checkpoint(source).tensors[router].half())


def test_an_expert_that_gets_no_token_is_sound_and_reported(tmp_path, device):
    source = write_tiny_model(tmp_path / "source", "qwen3_moe", num_hidden_layers=1)
    tensors, mlp = load_file(source / "model.safetensors"), "model.layers.0.mlp"
    tensors["model.embed_tokens.weight"][:, 0] = 20  # a channel that is always positive, which expert 2 shuns
    tensors[f"{mlp}.gate.weight"][:, 0] = torch.tensor([0, 0, -5, 0])
    rewrite(source, tensors)
    report = quantize(source, tmp_path / "out", effort="best", device=device)
    idle = [layer for layer in report.layers if not layer.tokens and ".2." in layer.key]
    assert [layer.key for layer in idle] == [f"{mlp}.experts.2.{name}_proj" for name in ("gate", "up", "down")]
    assert all(0 < layer.error < 0.02 for layer in idle)
    assert all(tensor.isfinite().all() for tensor in Checkpoint(report.folder).tensors.values())


@pytest.mark.parametrize("architecture", MIXTURES)
def test_stacked_experts_read_as_separate_ones(tmp_path, architecture):
    apart, stacked = (write_tiny_model(tmp_path / name, architecture) for name in ("apart", "stacked"))
    rewrite(stacked, tiny_model(architecture).state_dict())
    sources = [Source(Checkpoint(folder), CPU) for folder in (apart, stacked)]
    for one, other in zip(sources[0].blocks[1], sources[1].blocks[1], strict=True):
        assert one.key.replace("block_sparse_moe", "mlp") == other.key
        assert torch.equal(sources[0].weight(one), sources[1].weight(other))


def to_fp8(weight, block):
    """The codes, their scales, and what they stand for."""
    rows, columns = (torch.arange(size) // step for size, step in zip(weight.shape, block, strict=True))
    scales = (torch.rand(rows[-1] + 1, columns[-1] + 1) + 1) / 1000
    codes = (weight / scales[rows][:, columns]).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * scales[rows][:, columns]


@pytest.mark.parametrize(
    ("settings", "suffix", "block"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "_scale_inv", (128, 128)),
        ({"quant_method": "compressed-tensors"}, "_scale", (1, 999)),
        ({"quant_method": "fp8"}, "_scale", (999, 999)),
    ],
)
def test_fp8_sources(tmp_path, settings, suffix, block):
    options = {"intermediate_size": 136, "num_hidden_layers": 1}
    source, twin, tensors = write_tiny_model(tmp_path / "source", **options), tiny_model(**options), {}
    for name, tensor in twin.state_dict().items():
        tensors[name] = tensor
        if "_proj" in name:
            tensors[name], scales, meant = to_fp8(tensor, block)
            tensors[name + suffix] = scales.squeeze() if scales.numel() == 1 else scales
            tensors[name.replace("weight", "input_scale")] = torch.ones(())
            tensor.copy_(meant)
    rewrite(source, tensors, quantization_config=settings)
    folder = quantize(source, tmp_path / "out", bits=6, device="cpu").folder
    assert typical_error(twin, folder) < 0.1
    assert Checkpoint(folder).quantization["original_quantization_config"] == settings
    assert not any("scale" in name for name in Checkpoint(folder).tensors)

    name = f"model.layers.0.mlp.up_proj.weight{suffix}"
    rewrite(source, tensors | {name: tensors[name] * torch.nan})
    with pytest.raises(InputError, match=r"up_proj\.weight holds NaN"):
        quantize(source, tmp_path / "other", device="cpu")
    rewrite(source, {key: tensor for key, tensor in tensors.items() if key != name})
    with pytest.raises(InputError, match=r"in FP8, but .* is missing"):
        quantize(source, tmp_path / "other", device="cpu")


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_multimodal_models_other_parts_are_copied(tmp_path, kind):
    if kind == "gemma3":  # loads whole, under other names than it is stored by
        text = tiny_model("gemma3_text", num_hidden_layers=1).config.to_dict()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 16, "patch_size": 8}
        vision, rest = {**sizes, "num_hidden_layers": 1, "num_attention_heads": 1}, {"mm_tokens_per_image": 4}
    else:  # loads as a text model, which has no place for the rest
        text = tiny_model("qwen3_5_text", num_hidden_layers=1, layer_types=["full_attention"]).config.to_dict()
        vision, rest = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1}, {}
    config, source = AutoConfig.for_model(kind, text_config=text, vision_config=vision, **rest), tmp_path / "source"
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)
    report = quantize(source, tmp_path / "out", bits=6, effort="normal", device="cpu")
    assert typical_error(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), report.folder) < 0.06
    before, after = Checkpoint(source).tensors, Checkpoint(report.folder).tensors
    foreign = [name for name in before if "language_model" not in name and "lm_head" not in name]
    assert len(foreign) > 10 and all(torch.equal(before[name], after[name]) for name in foreign)
    assert all(f"{layer.key}.weight" in before for layer in report.layers[:-1])
    assert report.layers[-1].key == ("language_model.lm_head" if kind == "gemma3" else "lm_head")


def test_a_tower_in_fp8_is_copied_without_the_scales_that_it_has_been_multiplied_by(tmp_path):
    text = tiny_model("qwen3_5_text", num_hidden_layers=1, layer_types=["full_attention"]).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1}
    config, source = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision), tmp_path / "source"
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)
    tensors, name = load_file(source / "model.safetensors"), "model.visual.blocks.0.attn.proj.weight"
    tensors[name], tensors[f"{name}_scale_inv"], meant = to_fp8(tensors[name].float(), (128, 128))
    rewrite(source, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    written = Checkpoint(quantize(source, tmp_path / "out", device="cpu").folder).tensors
    assert torch.equal(written[name], meant.bfloat16()) and f"{name}_scale_inv" not in written


@pytest.mark.parametrize(
    ("architecture", "experts"),
    [
        ("granitemoe", {"num_local_experts": 2}),  # whose stacks are stored as layers of other names
        ("hunyuan_v1_moe", {"num_experts": 2, "head_dim": 32}),  # whose router holds a layer, and reads its weight
    ],
)
def test_a_mixture_of_no_family_converts_into_what_loads_and_runs(tmp_path, architecture, experts):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = AutoConfig.for_model(architecture, vocab_size=VOCABULARY, num_hidden_layers=1, **sizes, **experts)
    original = AutoModelForCausalLM.from_config(config).eval()
    for each in original, tiny_tokenizer():
        each.save_pretrained(tmp_path / "source")
    report = quantize(tmp_path / "source", tmp_path / "out", bits=6, device="cpu")
    assert typical_error(original, report.folder) < 0.06
    assert all(layer.kind.endswith(("_proj", "lm_head")) for layer in report.layers)
