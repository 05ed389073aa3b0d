"""Conversions that an earlier release began are finished by this one."""

import errno
import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from tiny_models import write_tiny_model

import tailbite
from tailbite.checkpoint.folder import Checkpoint
from tailbite.convert import effort, plan
from tailbite.convert.calibration.text import Passages
from tailbite.convert.output import shards
from tailbite.convert.output.folder import WORK
from tailbite.convert.output.work import Work
from tailbite.convert.source.stored import checksum
from tailbite.errors import CapacityError, InputError

RELEASED = Path(__file__).parents[1] / "released"


@pytest.mark.filterwarnings("ignore:tailbite will run", "ignore:the calibration text")
@pytest.mark.parametrize("release", sorted(folder.parent.name for folder in RELEASED.glob("*/unfinished")))
def test_an_unfinished_conversion_resumes_after_an_upgrade(tmp_path, monkeypatch, release):
    monkeypatch.setitem(effort.EFFORTS, "fast", effort._FAST)  # as released, not lessened
    source, folder = RELEASED / release / "source", shutil.copytree(RELEASED / release / "unfinished", tmp_path / "out")
    job = folder / ".tailbite-partial" / "job.json"
    job.write_text(json.dumps(json.loads(job.read_text()) | {"tailbite version": "0.0.1"}))  # unlike ours for ever
    report = tailbite.quantize(
        source, folder, bits=4, calibration=source.parent / "text.txt", effort="fast", device="cpu"
    )
    assert report.resumed_blocks == 1
    tokens = torch.randint(200, (2, 24))
    expected, found = (tailbite.load(each, device="cpu")(tokens).logits for each in (source, folder))
    assert (found - expected).norm() < 0.25 * expected.norm()


@pytest.mark.filterwarnings("ignore:tailbite will run")
def test_a_mixture_begun_with_its_routers_in_bf16_keeps_its_blocks(tmp_path, monkeypatch):
    def stop(stage, done, _):
        if stage == "Quantizing" and done:
            raise KeyboardInterrupt

    source = write_tiny_model(tmp_path / "source", "qwen3_moe", num_hidden_layers=3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(plan, "stored_type", lambda *_, **__: torch.bfloat16)  # which takes a letter more in a header
        tailbite.quantize(source, tmp_path / "out", bits=8, device="cpu", progress=stop)
    assert tailbite.quantize(source, tmp_path / "out", bits=8, device="cpu").resumed_blocks == 1
    tokens = torch.arange(3, 27)[None]
    expected, found = (tailbite.load(each, device="cpu")(tokens).logits for each in (source, tmp_path / "out"))
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.1


CHANGED = RELEASED / "f5f485b" / "changed_layers"  # begun with the lessened efforts, and output Hessians of one channel
JOBS = {
    "qwen3_5-size": ({"size": 480_000, "effort": "fast"}, 1),
    "qwen3_5-tuning": ({"bits": 4.3, "effort": "best"}, 3),
    "minimax_m2-bits": ({"bits": 4.3, "effort": "fast"}, 1),
}


def resume(name, folder, **changes):
    options = JOBS[name][0] | {"calibration": CHANGED.parent / "text.txt", "device": "cpu"} | changes
    return tailbite.quantize(CHANGED / name.partition("-")[0], folder, **options)


def saved_checksums(folder):
    pieces = (Work(folder / WORK).load(file.stem) for file in (folder / WORK).glob("block-*.piece"))
    return {name: crc for piece in pieces for name, crc in piece[1]["checksums"].items()}


@pytest.mark.filterwarnings("ignore:tailbite will run", "ignore:the calibration text", "error:with the blocks")
@pytest.mark.parametrize("name", JOBS)
def test_work_begun_with_other_layers_packed_or_other_types_loses_nothing(tmp_path, name):
    folder, steps = shutil.copytree(CHANGED / name, tmp_path / "out"), []
    saved = {key: crc for key, crc in saved_checksums(folder).items() if not re.search(r"in_proj_[ab]\.", key)}
    report = resume(name, folder, progress=lambda stage, done, _: steps.append(done * (stage == "Tuning scales")))
    tensors = Checkpoint(folder).tensors
    assert report.resumed_blocks == JOBS[name][1]
    assert {key: checksum([tensors[key]]) for key in saved} == saved
    assert [step for step in steps if step] == ([5, 6, 7, 8] if "tuning" in name else [])
    assert not [key for key in tensors if re.search(r"in_proj_[ab]\.(trellis|suh)", key)]
    if "size" in name:
        assert sum(file.stat().st_size for file in folder.iterdir()) <= 480_000
    elif "bits" in name:  # some blocks were left, to meet the mean with
        assert 4.2 < report.bits <= 4.3
    tokens, source = torch.arange(3, 51)[None], CHANGED / name.partition("-")[0]
    expected, found = (tailbite.load(each, device="cpu")(tokens).logits for each in (source, folder))
    assert (found - expected).norm() < 0.15 * expected.norm()


@pytest.mark.filterwarnings("ignore:tailbite will run", "ignore:the calibration text")
def test_moving_the_saved_blocks_into_several_files_survives_a_full_disk(tmp_path, monkeypatch):
    def fail(writer, tensors, write=shards.ShardWriter.write):
        if any(key.endswith("layers.1.mlp.up_proj.trellis") for key in tensors):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(writer, tensors)

    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    whole, cut = (shutil.copytree(CHANGED / "qwen3_5-tuning", tmp_path / name) for name in ("whole", "cut"))
    with monkeypatch.context() as patch, pytest.raises(CapacityError):
        patch.setattr(shards.ShardWriter, "write", fail)
        resume("qwen3_5-tuning", cut)
    assert [resume("qwen3_5-tuning", folder).resumed_blocks for folder in (whole, cut)] == [3, 3]
    files = [{file.name: file.read_bytes() for file in folder.iterdir()} for folder in (whole, cut)]
    assert files[0] == files[1] and "model.safetensors.index.json" in files[0]


def test_a_size_far_from_the_one_that_was_begun_is_another_job(tmp_path):
    with pytest.raises(InputError, match="differs in bits"):
        resume("qwen3_5-size", shutil.copytree(CHANGED / "qwen3_5-size", tmp_path / "out"), size=650_000)


def test_passages_are_drawn_in_the_order_that_saved_work_expects(tmp_path):
    texts = [str(number) for number in range(500)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, texts)))
    assert list(Passages(tmp_path / "a.jsonl").shuffled(7, 10)) == random.Random(7).sample(texts, 500)
