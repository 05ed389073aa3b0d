import pytest
import torch

import tailbite
from tailbite.bench import generate, lora, shapes


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "small", ("llama", (2, 128, 128, 4, 2, 32, 256, 512), {}))
    monkeypatch.setitem(lora.SHAPES, "cpu", "small")
    monkeypatch.setattr(generate, "STEPS", 3)


def test_the_suite_compares_with_the_model_alone():
    results = list(lora.lora(torch.device("cpu")))
    assert [result.case for result in results] == ["small, 1 x 256, rank 16", "small, 4 x 256, rank 16"]
    assert all(result.error < 1e-3 and result.rivals[0].name == "no adapter" for result in results)


def test_a_step_that_drops_the_updates_stops_the_suite(monkeypatch):
    monkeypatch.setattr("tailbite.layers.linear._update", lambda layer: None)
    with pytest.raises(tailbite.TailbiteError, match="is wrong on this device"):
        next(lora.lora(torch.device("cpu")))
