"""Each family converts from its published form into the tensors that ExLlamaV3 writes for it."""

import json
import re
from pathlib import Path

import published_models
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import tailbite
from tailbite.checkpoint.files import DTYPES
from tailbite.checkpoint.folder import Checkpoint
from tailbite.convert.blocks import BlockRunner
from tailbite.convert.effort import EFFORTS
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.ranks import Ranks
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.model import Source
from tailbite.errors import TailbiteError

TOKENS = torch.randint(3, 260, (1, 64), generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")
TOWER = re.compile("vis(ion|ual)|projector")
FAMILIES = [name for name in published_models.FAMILIES if name != "glm_moe_dsa"]
# What ExLlamaV3 drops and we keep.
KEPT = {
    "qwen3_next": r"mtp\.",
    "glm4_moe": r"model\.layers\.2\.",
    "minimax_m2": r".*\.e_score_correction_bias",
}


def recorded(family):
    """Each tensor's type and shape."""
    tensors = {}
    for line in Path(__file__).with_name("exllamav3_tensors.txt").read_text().splitlines():
        own, module, *entries = line.split()
        for suffix, code, shape in (entry.split(":") for entry in entries if own == family):
            tensors[f"{module}.{suffix}".rstrip(".")] = DTYPES[code], [int(size) for size in shape.split("x") if size]
    return tensors


def whatever_the_rate(tensors):
    return {name: (kind, shape[: 2 if name.endswith(".trellis") else None]) for name, (kind, shape) in tensors.items()}


def published(family, folder):
    return published_models.write(family, folder)


def original(family, folder):
    """The same weights, decoded by the writer and run by transformers."""
    auto = AutoModelForImageTextToText if family in ("mistral3", "qwen3_vl") else AutoModelForCausalLM
    published_models.write(family, folder, plain=True)
    config = Checkpoint(folder).config if family == "minimax_m2" else None  # transformers 5.17 ignores its rotary_dim
    return auto.from_pretrained(folder, config=config, dtype=torch.float32).requires_grad_(False)


def error(folder, model):
    expected, found = model(TOKENS).logits, tailbite.load(folder, device="cpu")(TOKENS).logits
    return float((found - expected).norm() / expected.norm())


@pytest.mark.filterwarnings("error:.*left out", "error:tailbite will run")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_tensors_are_exllamav3s_and_the_logits_the_sources(tmp_path, device, family):
    source = published(family, tmp_path / "source")
    folder = tailbite.quantize(source, tmp_path / "out", bits=8, head_bits=8, effort="fast", device=device).folder
    before, after, expected = Checkpoint(source).tensors, Checkpoint(folder).tensors, recorded(family)
    found = {name: (meta.dtype, list(meta.shape)) for name, meta in after.meta.items() if not TOWER.search(name)}
    kept = [found.pop(name) for name in list(found) if family in KEPT and re.match(KEPT[family], name)]
    assert bool(kept) == (family in KEPT)
    for name in (name for name in expected if name.endswith(".ffn.gate.bias")):  # which ExLlamaV3 rounds to fp16
        expected[name] = torch.float32, expected[name][1]
    assert whatever_the_rate(found) == whatever_the_rate(expected)
    exact = [name for name in before if TOWER.search(name) or re.search(r"A_log|e_score|hc_|tid2eid", name)]
    assert all(torch.equal(before[name], after[name]) for name in exact)
    assert error(folder, original(family, tmp_path / "plain")) < 0.025


@pytest.mark.parametrize("family", ["gemma4_moe", "gpt_oss", "deepseek_v4", "nemotron_h"])
def test_the_best_effort_serves_the_unusual_blocks(tmp_path, device, family):
    model = original(family, tmp_path / "plain")
    report = tailbite.quantize(tmp_path / "plain", tmp_path / "out", bits=6, effort="best", device=device)
    assert report.tuned_kl[0] < 0.01 and error(report.folder, model) < 0.08


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4"])
def test_narrow_sources_are_decoded_exactly(tmp_path, device, family):
    folders = published(family, tmp_path / "source"), published_models.write(family, tmp_path / "plain", plain=True)
    narrow, plain = (Source(Checkpoint(folder), CPU) for folder in folders)
    for name in plain.names():
        assert narrow.meta(name).shape == plain.meta(name).shape
        assert torch.equal(narrow.read(name, torch.device(device)).cpu(), plain.read(name))


def test_experts_chosen_by_token_are_calibrated_on_each_batchs_own_tokens(tmp_path):
    model, rows = original("deepseek_v4", tmp_path), TOKENS.view(4, 16)
    source, seen = Source(Checkpoint(tmp_path), CPU), []
    model.model.layers[0].register_forward_hook(lambda _, __, output: seen.append(output))
    model(rows)
    runner = BlockRunner(Driver(source), rows, Ranks("cpu"), 16)
    with source.loaded(source.names(source.block_paths[0])):
        runner.advance(0)
    torch.testing.assert_close(torch.cat(runner.hidden), seen[0], atol=1e-4, rtol=1e-4)


def assert_refused_early(source, message, **options):
    def only_checks(stage, *_):
        assert stage == "Checking weights"

    with pytest.raises(TailbiteError, match=message):
        tailbite.quantize(source, source.parent / "out", device="cpu", progress=only_checks, **options)


@pytest.mark.parametrize(
    ("family", "name", "change", "message"),
    [
        ("gpt_oss", "model.layers.1.mlp.experts.down_proj_scales", lambda t: None, "is missing"),
        ("gpt_oss", "model.layers.1.mlp.experts.down_proj_scales", lambda t: t[:, 1:].clone(), "implies bytes"),
        ("gpt_oss", "model.layers.1.mlp.experts.down_proj_blocks", lambda t: t.half(), "implies bytes"),
        ("glm4_moe", "model.layers.2.eh_proj.weight", lambda t: t[1:].clone(), "of the draft layer has shape"),
        ("glm4_moe", "model.layers.2.self_attn.o_proj.weight", lambda t: t * torch.nan, "holds NaN"),
    ],
)
def test_bad_tensors_are_named(tmp_path, family, name, change, message):
    file = published(family, tmp_path / "source") / "model.safetensors"
    tensors = load_file(file)
    tensors[name] = change(tensors[name])
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, file)
    assert_refused_early(file.parent, f"{name} .*{message}")


@pytest.mark.parametrize("field", ["num_kv_shared_layers", "hidden_size_per_layer_input"])
def test_the_small_gemma_4_models_are_refused(tmp_path, field):
    file = published("gemma4", tmp_path / "source") / "config.json"
    config = json.loads(file.read_text())
    config["text_config"][field] = 1
    file.write_text(json.dumps(config))
    assert_refused_early(file.parent, field)


@pytest.mark.filterwarnings("error:.*left out", "error:tailbite will run")
def test_glm_5_converts_with_its_shared_indexer_and_its_draft_layer(tmp_path, device):
    """ExLlamaV3's files of it were not recorded, so it is held to those of GLM-4.7-Flash, which has its shapes."""
    source = published("glm_moe_dsa", tmp_path / "source")
    folder = tailbite.quantize(source, tmp_path / "out", bits=8, head_bits=8, effort="fast", device=device).folder
    found = {name: (meta.dtype, list(meta.shape)) for name, meta in Checkpoint(folder).tensors.meta.items()}
    indexer = {name: found.pop(name) for name in list(found) if ".indexer." in name}
    assert whatever_the_rate(found) == whatever_the_rate(recorded("glm4_moe_lite"))
    for block in (0, 2):
        own = {name.partition(".indexer.")[2]: kind for name, (kind, _) in indexer.items() if f".{block}." in name}
        assert own["wk.weight"] == own["weights_proj.weight"] == torch.float16 and "wq_b.trellis" in own
    assert error(folder, original("glm_moe_dsa", tmp_path / "plain")) < 0.025


def test_blocks_that_share_an_indexer_run_apart_as_they_do_together(tmp_path):
    model, rows = original("glm_moe_dsa", tmp_path), TOKENS.repeat(2, 2)
    source = Source(Checkpoint(tmp_path), CPU)
    driver = Driver(source)
    with source.loaded(source.text_names()):
        hidden = driver.block(1, driver.block(0, driver.embed(rows), rows), rows)
        torch.testing.assert_close(driver.logits(hidden), model(rows).logits, atol=1e-4, rtol=1e-4)
        with pytest.raises(TailbiteError, match="pass state to each other in rows of 192"):
            driver.embed(TOKENS.repeat(1, 3))


@pytest.mark.parametrize("family", published_models.FAMILIES)
def test_every_tensor_of_the_source_reaches_the_output(tmp_path, family):
    checkpoint = Checkpoint(published(family, tmp_path))
    plan = ConversionPlan(Source(checkpoint, CPU), EFFORTS["fast"], 4.0, 6.0, "mul1", 0)
    places = plan.source._stored.places
    used = [*plan.copied, *(f"{layer.path}.weight" for layer in plan._all_layers)]
    used += [f"{layer.path}.bias" for layer in plan._all_layers if layer.has_bias]
    dropped = set(checkpoint.tensors) - {name for own in used for name in (places[own].name, places[own].scale)}
    copies = {f"model.layers.2.{name}.weight" for name in ("embed_tokens", "shared_head.head")}
    assert dropped == (copies if family.startswith("glm4") else set())
