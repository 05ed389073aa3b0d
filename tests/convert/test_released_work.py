"""Conversions that an earlier release began are finished by this one."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from tiny_models import write_tiny_model

import tailbite
from tailbite.convert import effort, plan
from tailbite.convert.calibration.text import Passages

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


def test_passages_are_drawn_in_the_order_that_saved_work_expects(tmp_path):
    texts = [str(number) for number in range(500)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, texts)))
    assert list(Passages(tmp_path / "a.jsonl").shuffled(7, 10)) == random.Random(7).sample(texts, 500)
