"""What is unusual in converting some families. `families/test_published.py` converts them all."""

import published_models
import pytest
import torch
from published_models import original
from safetensors.torch import load_file, save_file

import tailbite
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


def published(family, folder):
    return published_models.write(family, folder)


def error(folder, model):
    expected, found = model(TOKENS).logits, tailbite.load(folder, device="cpu")(TOKENS).logits
    return float((found - expected).norm() / expected.norm())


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
