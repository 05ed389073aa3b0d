from dataclasses import replace

import pytest
import torch
from tiny_models import write_tiny_model

from tailbite.checkpoint.folder import Checkpoint
from tailbite.convert import quantize
from tailbite.convert.effort import EFFORTS
from tailbite.convert.rounding import tuning
from tailbite.convert.rounding.correction import Correction
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.model import Source

pytestmark = pytest.mark.filterwarnings("ignore:tailbite will run")


def corrected(weight, x, shortfall, by_outputs):
    correction = Correction(len(weight), weight.shape[1] if by_outputs else None, x.device)
    for batch, (inputs, missing) in enumerate(zip(x, shortfall, strict=True)):
        correction.add(batch, inputs, correction.limited(missing))
    rows = x.flatten(0, 1)
    correction.solve(rows.T @ rows / len(rows), len(rows))
    return correction.applied(weight)


@pytest.mark.parametrize("by_outputs", [False, True])
def test_a_linear_error_is_undone_whatever_a_few_huge_tokens_say(device, by_outputs):
    x, mixing, weight = (torch.randn(shape).to(device) for shape in ((4, 1000, 64), (64, 64), (64, 48)))
    weight[3], weight[:, 5] = 0, 0
    shortfall = x @ mixing / 80
    wanted = (x + shortfall) @ weight
    shortfall[:, 0] = 1e3
    found = corrected(weight, x, shortfall @ weight if by_outputs else shortfall, by_outputs)
    assert (x @ found - wanted).norm() < 0.25 * (x @ weight - wanted).norm()
    assert not found[3].any() and not found[:, 5].any()


@pytest.mark.parametrize(("batches", "size"), [(4, 1.0), (1, 1.0), (4, 0.0)])
def test_chance_is_not_learnt(device, batches, size):
    x, noise, weight = (torch.randn(s).to(device) for s in ((batches, 256, 256), (batches, 256, 32), (256, 32)))
    plain = torch.linalg.pinv(x.flatten(0, 1)) @ noise.flatten(0, 1) * size
    assert (corrected(weight, x, noise * size, True) - weight).norm() <= 0.15 * plain.norm()


@pytest.mark.parametrize(
    ("architecture", "expected"), [("llama", ["o_proj", "down_proj"]), ("qwen3_moe", ["o_proj"]), ("gemma3_text", [])]
)
def test_only_layers_that_add_straight_to_the_stream_cancel_its_drift(tmp_path, device, architecture, expected):
    source = Source(Checkpoint(write_tiny_model(tmp_path, architecture)), torch.device(device))
    driver, layers = Driver(source), [layer for layer in source.blocks[1] if not layer.is_expert]
    with source.loaded(source.names(source.block_paths[1])):
        assert [layer.key.rpartition(".")[2] for layer in driver.writers(1, layers)] == expected


def test_corrections_lower_the_drift_on_held_out_text(tmp_path, device, monkeypatch):
    source, drifts = write_tiny_model(tmp_path / "source", num_hidden_layers=3), []
    monkeypatch.setattr("tailbite.convert.blocks._BATCH_TOKENS", {"cpu": 1024, "cuda": 1024})
    for corrects in (False, True):
        monkeypatch.setitem(EFFORTS, "fast", replace(EFFORTS["normal"], written_rows=64, corrects=corrects))
        report = quantize(source, tmp_path / str(corrects), bits=3, head_bits=16, effort="fast", device=device)
        drifts.append(report.drift[-1])
    assert drifts[1] < 0.85 * drifts[0]


def test_tuning_mends_wrong_scales_and_gives_the_same_bytes_with_its_states_in_a_file(tmp_path, device, monkeypatch):
    def tune(plan, driver, rows, ranks, work, writer, advance):
        writer.write({name: writer.read(name) * 1.1 for name in tuning.factor_sizes(plan)})
        return tuning.tune(plan, driver, rows, ranks, work, writer, advance)

    monkeypatch.setattr("tailbite.convert.job.tune", tune)
    source, files = write_tiny_model(tmp_path / "source"), []
    for limit in (tuning.STASH_ON_DEVICE, 0):
        monkeypatch.setattr(tuning, "STASH_ON_DEVICE", limit)
        report = quantize(source, tmp_path / str(limit), bits=2, effort="best", device=device)
        files.append((report.folder / "model.safetensors").read_bytes())
        assert report.tuned_kl[1] < 0.95 * report.tuned_kl[0]
    assert files[0] == files[1]
