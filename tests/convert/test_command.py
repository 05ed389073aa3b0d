import csv
import re
import sys
from importlib import import_module
from xml.etree import ElementTree

import published_models
import pytest
import torch
import typer
from tiny_models import write_tiny_model
from typer.testing import CliRunner

from tailbite.checkpoint.folder import Checkpoint
from tailbite.cli.meter import Meter
from tailbite.convert import LayerReport, Report, estimate
from tailbite.convert.output.card import PLOT, Origin, describe
from tailbite.convert.output.folder import WORK
from tailbite.convert.output.licence import Licence
from tailbite.errors import CapacityError, InputError

command = import_module("tailbite.cli.quantize")  # the package's attribute of that name is the function


def invoke(*arguments):
    app = typer.Typer()
    app.command()(command.quantize)
    return CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"])


@pytest.mark.filterwarnings("default:tailbite will run")
def test_the_command_warns_and_closes_with_a_table(tmp_path):
    folder = tmp_path / "[bold]out"
    source = write_tiny_model(tmp_path / "source", num_hidden_layers=1)
    result = invoke(source, "-o", folder, "--bits", "2.5")
    assert result.exit_code == 0, result.exception
    assert "warning: tailbite will run this model, but ExLlamaV3 will not" in result.stderr
    assert re.search(r"^q_proj +1 +2\.50 .* 0\.0\d+ +0\.0\d+$", result.stdout, re.MULTILINE)
    assert re.search(r"^lm_head +1 +6\.00 ", result.stdout, re.MULTILINE)
    assert "pruned the search" in result.stdout
    assert f"Wrote {folder} at 2.50 bits" in result.stdout
    assert Checkpoint(folder).quantization["bits"] == 2.5

    card = (folder / "README.md").read_text()
    assert "# `source` at 2.50 bits" in card and str(tmp_path) not in card
    rows = list(csv.DictReader((folder / "quantization_report.csv").read_text().splitlines()))
    assert [row["bits"] for row in rows] == ["2.5"] * 7 + ["6"]
    assert f"{float(rows[0]['error']):.4f}"[:5] in result.stdout
    labels = {element.text for element in ElementTree.parse(folder / "quantization_report.svg").iter()}
    assert {"Block", "q_proj", "down_proj"} <= labels and "Bits a weight" not in labels  # all rates are alike


def test_drafts_and_a_packed_embedding_are_foretold_and_reported(tmp_path):
    source = published_models.write("glm4_moe", tmp_path / "source")
    arguments = source, "-o", tmp_path / "out", "--bits", 8, "--embed-bits", 5
    assert re.search(r"^Embedding +5 bits\nDrafts +20 layers at 4 bits$", invoke(*arguments, "--dry-run").stdout, re.M)
    assert re.search(r"^draft layers +20 +4\.00 .*\nembedding +1 +5\.00 ", invoke(*arguments).stdout, re.M)


@pytest.mark.filterwarnings("ignore:tailbite will run")
def test_a_dry_run_foretells_the_size_that_was_asked_for(tmp_path, monkeypatch):
    source = write_tiny_model(tmp_path / "source", "qwen3_moe", num_experts=3, hidden_size=256, num_hidden_layers=1)
    (tmp_path / "text.txt").write_text("Short text.")
    arguments = source, "-o", tmp_path / "out", "--size", "0.55 mb", "--calibration", tmp_path / "text.txt"
    plan = dict(re.findall(r"^(\w+) +(.*)$", invoke(*arguments, "--dry-run").stdout, re.MULTILINE))
    assert {"Model", "Blocks", "Calibration", "Output", "Memory", "Disk", "Time"} <= plan.keys()
    assert not (tmp_path / "out").exists()
    result = invoke(*arguments)
    assert f"at {plan['Blocks'][:4]} bits a weight" in result.stdout
    assert "experts got few tokens or none" in result.stdout
    assert 480_000 < sum(file.stat().st_size for file in (tmp_path / "out").iterdir()) <= 550_000

    monkeypatch.setattr(estimate, "free_bytes", lambda _: 10**6)
    for options in (["--dry-run"], []):
        error = invoke(*arguments, "--overwrite", *options).exception
        assert isinstance(error, CapacityError) and "GB free" in str(error)


def test_a_dry_run_refuses_a_folder_that_the_run_would(tmp_path):
    source = write_tiny_model(tmp_path / "source", num_hidden_layers=1)
    (work := tmp_path / "out" / WORK).mkdir(parents=True)
    (work / "job.json").write_text('{"format": 2}')
    for folder, message in (work.parent, "work folder format"), (source / "config.json" / "out", "is a file"):
        error = invoke(source, "-o", folder, "--dry-run").exception
        assert isinstance(error, InputError) and message in str(error)


def test_names_stay_text_in_the_card_and_the_plot(tmp_path):
    name = "<img src=x>`|\n# [a](b)"
    layers = (LayerReport(f"model.{name}", 0, 4, 1, 1, 0.01, 0.025, 1),)
    report = Report(tmp_path, 4, "fast", False, 1, 1, 1, layers, 0, None)
    files = describe(report, Origin(name, False, name, "mul1", Licence(), "", False))
    assert files["README.md"].count("`_img src_x_____ _a__b_`") == 3 and "<" not in files["README.md"]
    assert name in {element.text for element in ElementTree.fromstring(files[PLOT]).iter()}


def test_the_benchmark_names_what_it_skips(monkeypatch, capsys):
    bench = import_module("tailbite.bench.convert")
    monkeypatch.setattr(bench, "write_source", lambda *_: None)
    monkeypatch.setattr(bench, "convert_source", lambda folder, shape, device: shape)
    monkeypatch.setattr(bench, "free_bytes", lambda _: 13e9)
    assert list(bench.convert(torch.device("cuda"))) == [bench.SMALL, bench.LLAMA_8B]
    skipped = [f"Llama-3.1-70B is skipped: it needs {size} GB, and cuda has 13.0 GB free" for size in (14, 20, 20)]
    assert capsys.readouterr().err.splitlines() == skipped
    assert list(bench.convert(torch.device("cpu"))) == [bench.SMALL]
    assert capsys.readouterr().err.count("is skipped: it needs a GPU") == 4


def test_progress_tells_the_time_left(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr("tailbite.cli.meter.monotonic", lambda: now)
    with Meter() as meter:
        for done in (0, 25, 26, 100):
            now = 60 * done
            meter.show("Quantizing", done, 100)
    assert capsys.readouterr().err == "Quantizing: 25%, 1:15:00 left\nQuantizing: done in 1:40:00\n"


def test_a_terminal_gets_a_bar_that_an_error_clears(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    stream = sys.stderr
    with pytest.raises(KeyboardInterrupt), Meter() as meter:
        meter.show("Quantizing", 0, 100)
        meter.show("Quantizing", 25, 100)
        raise KeyboardInterrupt
    drawn, _, after = capsys.readouterr().err.partition("\x1b[?25h")  # the cursor is shown again
    assert "Quantizing: 25%" in drawn and after.endswith("\x1b[2K") and sys.stderr is stream
