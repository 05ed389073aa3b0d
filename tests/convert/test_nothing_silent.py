"""A conversion gives the source's model, or says how it does not."""

import json
import subprocess
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import VOCABULARY, tiny_model, tiny_tokenizer, write_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, conversion_mapping
from transformers.core_model_loading import Concatenate, Transpose, WeightConverter

import tailbite
from tailbite.checkpoint.folder import Checkpoint
from tailbite.convert.calibration import sampling
from tailbite.convert.source.model import Source

pytestmark = pytest.mark.filterwarnings("ignore:tailbite will run")
TOKENS = torch.randint(3, VOCABULARY - 3, (2, 24), generator=torch.Generator().manual_seed(0))
DELTA_RULE = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
BAMBA = {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
LAGUNA = {
    "num_hidden_layers": 1,
    "layer_types": ["sliding_attention"],
    "sliding_window": 4,
    "mlp_layer_types": ["sparse"],
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
STOCK_LOADER = """
import sys
from transformers import AutoModelForCausalLM
for folder in sys.argv[1:]:
    try:
        AutoModelForCausalLM.from_pretrained(folder)
        print("loaded")
    except ValueError as error:
        print(error)
"""


def convert(source, folder, **options):
    return tailbite.quantize(source, folder, device="cpu", **{"bits": 6} | options).folder


def typical_error(source, folder):
    expected = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(TOKENS).logits.detach()
    found = tailbite.load(folder, device="cpu")(TOKENS).logits
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def test_transformers_alone_refuses_the_output_and_names_tailbite(tmp_path):
    text = tiny_model("qwen3_5_text", num_hidden_layers=1, layer_types=["full_attention"]).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "multimodal")
    tiny_tokenizer().save_pretrained(tmp_path / "multimodal")
    write_tiny_model(tmp_path / "plain", num_hidden_layers=1)
    folders = [convert(tmp_path / name, tmp_path / f"{name}-out", bits=2) for name in ("plain", "multimodal")]
    AutoModelForCausalLM.from_pretrained(folders[0]).save_pretrained(tmp_path / "saved")
    folders.append(tmp_path / "saved")

    done = subprocess.run([sys.executable, "-c", STOCK_LOADER, *folders], capture_output=True, text=True, check=True)
    assert ["import tailbite" in line for line in done.stdout.splitlines()] == [True] * 3
    assert "import tailbite" in (folders[0] / "README.md").read_text()
    for folder in folders:
        found = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits
        torch.testing.assert_close(found, tailbite.load(folder, device="cpu")(TOKENS).logits)


@pytest.mark.parametrize(("tokens", "warned"), [(1, True), (70, True), (1000, False)])
def test_short_calibration_text_is_remarked_on(tmp_path, tokens, warned):
    (tmp_path / "text.txt").write_text(("abcdefg" * tokens)[:tokens])
    source = write_tiny_model(tmp_path / "source", num_hidden_layers=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        convert(source, tmp_path / "out", bits=2, head_bits=16, calibration=tmp_path / "text.txt")
    assert any("too short" in str(each.message) and "flatter" in str(each.message) for each in caught) == warned


def test_tensors_that_are_left_out_are_named(tmp_path):
    source = write_tiny_model(tmp_path / "source", "qwen3", num_hidden_layers=1)
    extras = {"mtp.fc.weight": torch.ones(128, 256), "mtp.norm.weight": torch.ones(128), "value_head": torch.ones(1)}
    extras |= {f"mtp.layers.0.{name}.weight": torch.ones(1) for name in "abcde"}
    save_file(load_file(source / "model.safetensors") | extras, source / "model.safetensors")
    named = r"left out: mtp\.fc\.weight, mtp\.layers\.0\.\* \(5 tensors\), mtp\.norm\.weight, value_head$"
    with pytest.warns(UserWarning, match=named):
        convert(source, tmp_path / "out", bits=2, head_bits=16)


def test_the_delta_rules_gates_stay_at_16_bits_and_unpadded(tmp_path):
    source = write_tiny_model(tmp_path / "source", "qwen3_5_text", **DELTA_RULE)
    folder = convert(source, tmp_path / "out")
    before, after = (load_file(each / "model.safetensors") for each in (source, folder))
    gates = [name for name in before if name.endswith(("in_proj_a.weight", "in_proj_b.weight"))]
    assert len(gates) == 2 and all(torch.equal(after[name], before[name].half()) for name in gates)
    assert typical_error(source, folder) < 0.1


@pytest.mark.parametrize(("architecture", "options"), [("bloom", {}), ("bamba", BAMBA)])
def test_blocks_that_return_tuples(tmp_path, architecture, options):
    source = write_tiny_model(tmp_path / "source", architecture, **options)
    assert typical_error(source, convert(source, tmp_path / "out")) < 0.1


@pytest.mark.parametrize("blocks", [1, 2])
def test_falcon_converts_with_its_own_kind_of_layer(tmp_path, blocks):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": blocks}
    model, ids = (
        AutoModelForCausalLM.from_config(AutoConfig.for_model("falcon", **sizes)).eval(),
        torch.arange(40)[None],
    )
    model.save_pretrained(tmp_path / "source")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    found, expected = tailbite.load(convert(tmp_path / "source", tmp_path / "out"), device="cpu")(ids), model(ids)
    assert (found.logits - expected.logits).norm() < 0.2 * expected.logits.norm()


def test_buffers_that_only_the_whole_model_fills(tmp_path):
    sizes = {"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
    source, ids = (
        write_tiny_model(tmp_path / "source", "falcon_h1", num_hidden_layers=1, **sizes),
        torch.arange(40)[None],
    )
    models = (tailbite.load(folder, device="cpu") for folder in (convert(source, tmp_path / "out"), source))
    found, expected = (model.model.layers[0].mamba(torch.ones(1, 9, 128) * ids[:, :9, None].cos()) for model in models)
    assert (found - expected).norm() < 0.3 * expected.norm()


def test_laguna_keeps_its_stored_names_and_takes_exllamav3s_conventions(tmp_path):
    source = write_tiny_model(tmp_path / "source", "laguna", **LAGUNA)
    before = load_file(source / "model.safetensors")
    before["model.layers.0.mlp.experts.e_score_correction_bias"] += torch.tensor([0.3, 0, -0.3])
    save_file(before, source / "model.safetensors")
    folder = convert(source, tmp_path / "out")
    after = load_file(folder / "model.safetensors")
    assert {name.rpartition(".")[0] for name in before} == {name.rpartition(".")[0] for name in after}
    assert "model.layers.0.self_attn.g_proj.weight" in after
    assert typical_error(source, folder) < 0.06
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["version"] = "1.7.4"  # ExLlamaV3 reads every file as if it were its own
    (folder / "config.json").write_text(json.dumps(config))
    assert typical_error(source, folder) < 0.06


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (WeightConverter("o_proj.weight", "o_proj.weight", [Transpose()]), "rearranges .*o_proj"),
        (WeightConverter(["o_a.weight", "o_b.weight"], "o_proj.weight", [Concatenate()]), "o_proj.* in parts"),
    ],
)
def test_tensors_that_transformers_reshapes_as_it_loads_are_refused(tmp_path, monkeypatch, step, message):
    source = write_tiny_model(tmp_path / "source", num_hidden_layers=1)
    if "parts" in message:
        tensors, attention = load_file(source / "model.safetensors"), "model.layers.0.self_attn"
        halves = tensors.pop(f"{attention}.o_proj.weight").chunk(2)
        tensors |= {f"{attention}.o_{name}.weight": half.clone() for name, half in zip("ab", halves, strict=True)}
        save_file(tensors, source / "model.safetensors")
    known = conversion_mapping.get_checkpoint_conversion_mapping
    monkeypatch.setattr(
        conversion_mapping, "get_checkpoint_conversion_mapping", lambda kind: [step] if kind == "llama" else known(kind)
    )
    with pytest.raises(tailbite.UnsupportedError, match=message):
        convert(source, tmp_path / "out")


def test_a_model_that_does_not_count_its_cache_writes_at_the_right_positions(tmp_path):
    source, seen = Source(Checkpoint(write_tiny_model(tmp_path, "bamba", **BAMBA)), torch.device("cpu")), []
    source.model.register_forward_hook(lambda _, __, output: seen.append(output.logits))
    rows = sampling.write_rows(source, tiny_tokenizer(), rows=2, length=12, piece=12, seed=0, advance=lambda *_: 0)
    expected = tiny_model("bamba", **BAMBA)(torch.cat(rows)[:, :-1]).logits
    torch.testing.assert_close(torch.cat(seen, 1), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("text", "warned"), [("a" * 50000, True), (str(7**4000), False)], ids=["same", "varied"])
def test_calibration_text_that_repeats_itself_is_remarked_on(tmp_path, recwarn, text, warned):
    (tmp_path / "text.txt").write_text(text)
    source = write_tiny_model(tmp_path / "source", num_hidden_layers=1)
    convert(source, tmp_path / "out", bits=2, head_bits=16, calibration=tmp_path / "text.txt")
    assert any("repeats itself" in str(each.message) for each in recwarn) == warned
