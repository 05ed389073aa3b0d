"""The disk that measuring sensitivity takes."""

import os
import shutil
import tempfile

import pytest
import torch
from tiny_models import VOCABULARY, write_tiny_model

from tailbite.checkpoint.folder import Checkpoint
from tailbite.convert import estimate, quantize
from tailbite.convert.effort import EFFORTS
from tailbite.convert.output.folder import scratch_folder
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.ranks import Ranks
from tailbite.convert.rounding import sensitivity
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.model import Source
from tailbite.convert.stash import Stash
from tailbite.errors import CapacityError


def plan_of(folder, architecture, blocks):
    source = Source(Checkpoint(write_tiny_model(folder, architecture, num_hidden_layers=blocks)), torch.device("cpu"))
    return ConversionPlan(source, EFFORTS["best"], 4.0, 6.0, "mul1", 0)


@pytest.mark.parametrize(("architecture", "blocks", "held"), [("llama", 7, 4), ("qwen3_moe", 4, 3)])
def test_running_blocks_twice_takes_less_disk_and_changes_no_bit(tmp_path, monkeypatch, architecture, blocks, held):
    plan, rows = plan_of(tmp_path, architecture, blocks), torch.randint(VOCABULARY, (2, 64))
    push, sizes, one_block = Stash.push, [], rows.numel() * 128 * 4
    monkeypatch.setattr(Stash, "push", lambda stash, tensors: push(stash, tensors) or sizes.append(stash._file.tell()))

    @torch.no_grad()
    def measured(most):
        sizes.clear()
        pieces = list(sensitivity.measure(plan, Driver(plan.source), rows, Ranks("cpu"), tmp_path, lambda *_: None))
        assert max(sizes) == most * one_block == estimate.needs(plan, estimate.Text(2, 64, 2, 0), 1).scratch
        return pieces

    whole = measured(blocks)
    monkeypatch.setattr(sensitivity, "_STASHED_WHOLE", 0)
    torch.testing.assert_close(measured(held), whole, rtol=0, atol=0)


def test_ranks_that_share_a_disk_need_as_much_of_it_as_one(tmp_path):
    plan, text = plan_of(tmp_path, "llama", 2), estimate.Text(64, 2048, 64, 0)
    assert estimate.needs(plan, text, 4).disk == estimate.needs(plan, text, 1).disk > 64 * 2048 * 128 * 4 * 2


def test_another_rank_checks_its_own_disk_before_it_joins(tmp_path, monkeypatch):
    source, usage = write_tiny_model(tmp_path / "source"), shutil.disk_usage(tmp_path)._replace(free=1000)
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(Ranks, "together", lambda _: pytest.fail("it has gone on"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(CapacityError, match="the disk"):
        quantize(source, tmp_path / "out", device="cpu")


def test_a_rank_without_the_outputs_folder_has_a_place_for_its_files(tmp_path, monkeypatch):
    assert scratch_folder(tmp_path / "models" / "out") == tmp_path
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert str(scratch_folder(tmp_path / "models" / "out")) == tempfile.gettempdir()
