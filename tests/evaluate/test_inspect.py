"""What `inspect` says before a model is downloaded, converted or loaded, against what then happens."""

import json

import published_models
import pytest
import torch
from exl3_checkpoints import write_exl3
from mock_hub import serving
from tiny_models import tiny_model, write_tiny_model

import tailbite
from tailbite.checkpoint import hub as hub_module
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import weight_bytes
from tailbite.evaluate import fit as fit_module
from tailbite.evaluate.fit import SPARE_BYTES, Hollow
from tailbite.evaluate.survey import survey
from tailbite.memory.page_table import PAGE_SIZE
from tailbite.memory.step import CHUNK_ROWS


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "hub" / "main").mkdir(parents=True)
    with serving(tmp_path / "hub", tmp_path / "cache", monkeypatch) as server:
        yield server


def inspected(command, *arguments):
    status, out, err = command("inspect", *arguments, "--json")
    assert not status, err
    return json.loads(out)


@pytest.mark.parametrize("layout", ["one file", "shards", "no index", "no ranges"])
def test_a_model_on_the_hub_is_described_from_its_headers(command, hub, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(hub_module, "_USUAL_HEADER", 512)  # so that a second request is needed
    folder, hub.takes_ranges = hub.root / "main", layout != "no ranges"
    tiny_model().save_pretrained(folder, max_shard_size="1GB" if layout == "one file" else "500KB")
    if layout == "no index":
        (folder / "model.safetensors.index.json").unlink()
    found, expected = (inspected(command, each, "--memory", "2GB") for each in ("owner/name", folder))
    assert found | {"folder": "", "model": ""} == expected | {"folder": "", "model": ""}
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*")) < 100_000 < found["bytes"]
    assert hub.sent and (max(hub.sent) < 4096 or not hub.takes_ranges)


def test_rate_branches_are_listed_and_sized(command, hub):
    (hub.root / "main" / "README.md").write_text("Each rate has a branch.")
    write_exl3(hub.root / "4.0bpw", "mixtral")
    write_exl3(hub.root / "2.0bpw", "mixtral", expert_rates=(2,))
    found = inspected(command, "owner/name", "--memory", "2GB", "--device", "cpu")
    assert (found["model"], found["bits"], list(found["branches"])) == ("owner/name@4.0bpw", 4, ["2.0bpw", "4.0bpw"])
    for branch in found["branches"]:
        real = weight_bytes(Checkpoint(hub.root / branch), torch.float32)
        assert found["weights"][f"@{branch}"] == pytest.approx(real, abs=200)  # the headers differ a little
    lines = [line.split() for line in command("inspect", "owner/name@2.0bpw", "--memory", "1GB")[1].splitlines()]
    assert ["Fused", "yes"] in lines and lines[-1][0] == "@4.0bpw" and lines[-1][-4:] == ["-"] * 4
    downloaded = Checkpoint("owner/name@2.0bpw")  # into the cache that `inspect` has left
    assert sum(each.nbytes for each in downloaded.tensors.values()) < 0.9 * found["bytes"]


def with_length(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no model.safetensors"),
        (b"", "damaged"),
        (b"<!doctype html>", "damaged"),
        (with_length(b"[]"), "damaged"),
        (with_length(b'{"a": {"dtype": "F16", "shape": [-1]}}'), "impossible shape"),
        (with_length(b'{"a": {"dtype": "F16", "shape": [4000000000, 4000000000]}}'), "impossible shape"),
        (with_length(b'{"\\u001b[2J": {"dtype": "F16", "shape": []}}'), "unprintable"),
    ],
)
def test_a_bad_file_on_the_hub_gives_one_line(command, hub, content, message):
    file = write_tiny_model(hub.root / "main") / "model.safetensors"
    file.unlink() if content is None else file.write_bytes(content)
    status, out, err = command("inspect", "owner/name")
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_a_name_that_the_hub_lacks_gives_one_line(command, hub):
    write_tiny_model(hub.root / "main")
    assert "check its spelling" in command("inspect", "owner/other")[2]
    assert "no branch or revision '3bpw'" in command("inspect", "owner/name@3bpw")[2]


@pytest.mark.parametrize("family", published_models.FAMILIES)
def test_the_verdict_and_the_caches_bytes_are_an_engines(tmp_path, family):
    folder = published_models.write(family, tmp_path, plain=True)
    hollow, model = Hollow(Checkpoint(folder), "cpu"), tailbite.load(folder, device="cpu")
    with tailbite.Engine(model) as engine:
        assert engine.is_fused == (hollow.not_fused is None)
    for bits, tokens in ((16, 300), (4, 3000)) if engine.is_fused else ():
        with tailbite.Engine(model, cache_bits=bits, cache_tokens=tokens, max_batch=1, draft="auto") as engine:
            real = engine.statistics().cache_bytes
        assert real <= hollow.cache_bytes(bits, tokens) <= 1.01 * real


def test_on_a_gpu_a_draft_layer_and_a_tower_are_counted(tmp_path, monkeypatch):
    monkeypatch.setitem(CHUNK_ROWS, "cuda", CHUNK_ROWS["cpu"])
    monkeypatch.setitem(fit_module._DTYPES, "cuda", torch.float32)
    folder = published_models.write("qwen3_5", tmp_path, plain=True)
    checkpoint, model = Checkpoint(folder), tailbite.load(folder, device="cpu")
    with tailbite.Engine(model, cache_tokens=3000, max_batch=1, draft="mtp") as engine:
        real = engine.statistics().cache_bytes
    assert real <= Hollow(checkpoint, "cuda").cache_bytes(16, 3000) <= 1.01 * real
    stored = sum(meta.numel() for meta in checkpoint.tensors.meta.values())
    assert survey(str(folder), SPARE_BYTES, "cuda").weights["as it is"] >= 4 * stored


@pytest.mark.filterwarnings("ignore:the calibration text")
def test_a_source_is_sized_as_its_conversion_turns_out(tmp_path):
    source = published_models.write("minimax_m2", tmp_path / "source")  # in FP8, which cannot be run as it is
    (tmp_path / "text").write_text("Some text. " * 10)
    folder = tailbite.quantize(source, tmp_path / "out", bits=3, calibration=tmp_path / "text", device="cpu").folder
    room = 1_000_000
    memory = SPARE_BYTES + weight_bytes(Checkpoint(folder), torch.bfloat16) + room
    before, after = (survey(str(each), memory, "cuda") for each in (source, folder))
    assert (before.summary.format, "as it is" in before.weights) == ("fp8", False)
    assert before.weights["--bits 3"] == after.weights["as it is"]
    fits = [fit for fit in before.fits if fit.weights == "--bits 3"]
    assert [(fit.context, fit.cache_bytes) for fit in fits] == [(fit.context, fit.cache_bytes) for fit in after.fits]
    hollow = Hollow(Checkpoint(folder), "cuda")
    for fit in fits:
        assert 0 < fit.cache_bytes <= room < hollow.cache_bytes(fit.cache_bits, fit.context + PAGE_SIZE)


def test_a_model_that_is_not_fused_says_why(command, tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"is_causal": False}))
    found = inspected(command, folder, "--memory", "2GB")
    assert (found["fused"], found["not_fused"]) == (False, "its attention looks both ways")
    assert "no, since its attention looks both ways" in command("inspect", folder)[1]
    assert "is not a size" in command("inspect", folder, "--memory", "lots")[2]
    assert "give a unit" in command("inspect", folder, "--memory", "24")[2]
