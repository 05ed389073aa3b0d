import errno
import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import write_tiny_model

from tailbite.checkpoint.folder import Checkpoint
from tailbite.convert import blocks, effort, quantize
from tailbite.convert.output import shards
from tailbite.convert.output.folder import WORK
from tailbite.convert.output.work import Work
from tailbite.errors import CapacityError, InputError

pytestmark = pytest.mark.filterwarnings("ignore:tailbite will run")
JOB = {"bits": 3.25, "effort": "best", "device": "cpu"}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module", autouse=True)
def several_batches_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as the ranks have: the bytes may depend on it
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(blocks._BATCH_TOKENS, "cpu", 288)
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("source"), "qwen3_moe", mlp_only_layers=[1], num_experts=3)


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    """An unbroken run's files, and copies of its folder as a kill would have left it at some moments."""
    root, moments = tmp_path_factory.mktemp("run"), {}

    def note(name):
        if name not in moments:
            moments[name] = shutil.copytree(root / "out", root / name)

    def progress(stage, done, total):
        if stage == "Quantizing" and done:
            note("in block 2")
        elif stage in ("Measuring sensitivity", "Tuning scales") and 2 * done > total:
            note(stage)

    def move(file, target, move=Path.replace):
        if file.name == "config.json":
            note("in the last write")
        return move(file, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", move)
        quantize(source, root / "out", progress=progress, **JOB)
    return contents(root / "out"), moments


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize(
    ("moment", "damaged", "kept"),
    [
        ("Measuring sensitivity", None, 0),
        ("in block 2", None, 1),
        ("Tuning scales", "block-1.piece", 1),
        ("Tuning scales", "model/model.safetensors", 0),
        ("in the last write", None, 2),
    ],
)
def test_a_killed_run_never_loads_and_resumes_to_the_same_bytes(source, run, tmp_path, moment, damaged, kept):
    folder, stages = shutil.copytree(run[1][moment], tmp_path / "out"), set()
    if damaged:
        truncate(folder / WORK / damaged)
    for partial in (folder, folder / WORK):
        with pytest.raises(InputError, match="not a finished model"):
            Checkpoint(partial)
    report = quantize(source, folder, progress=lambda stage, *_: stages.add(stage), **JOB)
    assert contents(folder) == run[0]
    assert report.resumed_blocks == kept
    assert "Writing calibration text" not in stages
    assert ("Measuring sensitivity" in stages) == (moment == "Measuring sensitivity")


def test_sensitivity_that_was_saved_under_other_names_is_measured_again(source, run, tmp_path):
    work = Work(shutil.copytree(run[1]["in block 2"], tmp_path / "out") / WORK)
    piece = work.load("sensitivity-1")
    work.save("sensitivity-1", tuple({f"old.{name}": value for name, value in each.items()} for each in piece))
    assert quantize(source, tmp_path / "out", **JOB).resumed_blocks == 1
    assert contents(tmp_path / "out") == run[0]


def test_another_job_is_refused_by_name_and_loses_nothing(source, run, tmp_path):
    folder, other = shutil.copytree(run[1]["in block 2"], tmp_path / "out"), shutil.copytree(source, tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] += 0.01
    save_file(tensors, other / "model.safetensors")
    (tmp_path / "text.txt").write_text("Other text.")
    pieces = {file: file.read_bytes() for file in folder.rglob("*.piece")}
    for model, changes, message in [
        (other, {}, "weights"),
        (source, {"calibration": tmp_path / "text.txt"}, "calibration text"),
        (source, {"bits": 4, "seed": 1}, r"bits \(3.25, not 4.0\), seed \(0, not 1\)"),
    ]:
        with pytest.raises(InputError, match=f"differs in {message};"):
            quantize(model, folder, **JOB | changes)
    job = folder / WORK / "job.json"
    job.write_text(json.dumps(json.loads(job.read_text()) | {"format": 0}))
    with pytest.raises(InputError, match=r"work folder format \(0, not 1\)"):
        quantize(source, folder, **JOB)
    assert {file: file.read_bytes() for file in folder.rglob("*.piece")} == pieces
    assert quantize(other, folder, overwrite=True, device="cpu").resumed_blocks == 0


@pytest.mark.parametrize(("job", "suffix"), [('{"format": 2}', ".part"), ("{", ".piece")])
def test_work_that_cannot_be_read_is_refused_and_kept(source, run, tmp_path, job, suffix):
    work = shutil.copytree(run[1]["in block 2"], tmp_path / "out") / WORK
    (work / "job.json").write_text(job)
    pieces = [file.replace(file.with_suffix(suffix)) for file in list(work.glob("*.piece"))]
    with pytest.raises(InputError, match="work folder format"):
        quantize(source, work.parent, **JOB)
    assert pieces and all(file.is_file() for file in pieces)


def test_a_stray_file_does_not_stop_a_resume_and_is_never_replaced(source, run, tmp_path):
    folder = shutil.copytree(run[1]["Tuning scales"], tmp_path / "out")
    for name in (".DS_Store", "README.md"):
        (folder / name).write_bytes(b"mine")
    with pytest.raises(InputError, match=r"holds README\.md"):
        quantize(source, folder, **JOB)
    (folder / "README.md").rename(folder / "log.txt")
    assert quantize(source, folder, overwrite=True, **JOB).resumed_blocks == 2
    assert contents(folder) == run[0] | {".DS_Store": b"mine", "log.txt": b"mine"}


def test_a_full_disk_costs_one_block(source, run, tmp_path, monkeypatch):
    def fail(writer, tensors, write=shards.ShardWriter.write):
        write(writer, dict(list(tensors.items())[:2]))
        if "model.layers.1.mlp.up_proj.trellis" in tensors:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(writer, tensors)

    folder, before = shutil.copytree(run[1]["in block 2"], tmp_path / "out"), contents(source)
    with monkeypatch.context() as patch, pytest.raises(CapacityError, match=r"No space left.*resume"):
        patch.setattr(shards.ShardWriter, "write", fail)
        quantize(source, folder, **JOB)
    assert quantize(source, folder, **JOB).resumed_blocks == 1
    assert (contents(folder), contents(source)) == (run[0], before)


def test_a_folder_takes_one_conversion_at_a_time(source, tmp_path):
    def progress(*_):
        with pytest.raises(InputError, match="another conversion"):
            quantize(source, tmp_path / "out", **JOB)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize(source, tmp_path / "out", progress=progress, **JOB)
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forks")
def test_two_ranks_survive_a_kill_and_give_the_bytes_of_one(source, run, tmp_path):
    script, level = Path(__file__).with_name("two_ranks.py"), asdict(effort.EFFORTS["best"])
    job = json.dumps([str(source), str(tmp_path), JOB, level, blocks._BATCH_TOKENS])
    done = subprocess.run([sys.executable, script, job], stdout=subprocess.PIPE, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [[3, 9], [11, 11]]
    assert contents(tmp_path / "0") == run[0]
    assert not (tmp_path / "1").exists()
