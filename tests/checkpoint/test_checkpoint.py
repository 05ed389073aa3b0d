import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from exl3_checkpoints import edit_config
from tiny_models import tiny_model, write_tiny_model

import tailbite
from tailbite.checkpoint.files import INDEX
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.naming import linear_parts, stored_names
from tailbite.checkpoint.skeleton import empty_model


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "model", shard_size="400KB")


def test_import_is_light_and_exports_resolve():
    code = "import sys, tailbite, torch; assert not ({'numba', 'vllm'} & {*sys.modules} or torch.cuda.is_initialized())"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(callable(getattr(tailbite, name)) for name in tailbite.__all__)


def test_tensors_come_from_every_shard(folder):
    tensors, expected = Checkpoint(folder).tensors, tiny_model().state_dict()
    assert len(tensors.files) > 1
    assert set(tensors) == set(expected)
    assert all(torch.equal(tensors[name], expected[name]) for name in expected)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_truncation_is_found_on_opening(folder, kept):
    file = Checkpoint(folder).tensors.files[-1]
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(tailbite.InputError, match=f"{file.name} is truncated"):
        Checkpoint(folder)


def test_an_index_cannot_point_out_of_its_folder(folder):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": "../model.safetensors"}}))
    with pytest.raises(tailbite.InputError, match="own folder"):
        Checkpoint(folder)


def test_pickles_and_foreign_code_are_not_run(folder, tmp_path):
    edit_config(folder, model_type="homemade", auto_map={"AutoConfig": "code.Config"})
    with pytest.raises(tailbite.UnsupportedError, match="never run"):
        tailbite.load(folder)
    (tmp_path / "config.json").write_text("{}")
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(tailbite.InputError, match="only safetensors"):
        tailbite.load(tmp_path)


def test_a_hub_id_fetches_the_model_and_nothing_else(folder, tmp_path, monkeypatch):
    wanted, snapshot = {file.name for file in folder.iterdir()}, tmp_path / "snapshot"
    snapshot.mkdir()
    for name in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py"):
        (folder / name).touch()

    def download(repo, *, revision, allow_patterns, **options):
        assert (repo, revision) == ("owner/name", "4.0bpw")
        for file in (file for pattern in allow_patterns for file in folder.glob(pattern)):
            shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert {file.name for file in Checkpoint("owner/name@4.0bpw").folder.iterdir()} == wanted


def test_fused_projections_are_cut_by_structure():
    model = empty_model(tiny_model("phi3").config, torch.float32)
    assert linear_parts(model, "model.layers.1.self_attn.qkv_proj") == [
        ("model.layers.1.self_attn.q_proj", 0, 128),
        ("model.layers.1.self_attn.k_proj", 128, 192),
        ("model.layers.1.self_attn.v_proj", 192, 256),
    ]
    assert linear_parts(model, "lm_head") == [("lm_head", 0, 259)]
    assert stored_names(model, ["norm.weight"]) == {"model.norm.weight": "norm.weight"}
