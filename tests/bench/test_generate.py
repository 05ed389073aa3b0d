import pytest
import torch

import tailbite
from tailbite.bench import engine, generate, shapes
from tailbite.checkpoint.skeleton import empty_model
from tailbite.layers.decoder import Decoder


@pytest.mark.parametrize(
    ("name", "billions"),
    [("smollm2-135m", 0.163), ("llama-3.2-1b", 1.498), ("llama-3.1-8b", 8.030), ("llama-3.1-70b", 70.554),
     ("gemma-3-12b", 11.766), ("qwen3-30b-a3b", 30.532), ("mixtral-8x7b", 46.703)],
)  # fmt: skip
def test_shapes_have_the_published_sizes(name, billions):
    """The two small ones count their heads apart from their embeddings, as a packed head is."""
    assert round(empty_model(shapes.shape_config(name), torch.float16).num_parameters() / 1e9, 3) == billions


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "small", ("llama", (2, 128, 128, 4, 2, 32, 256, 512), {}))
    monkeypatch.setattr(generate, "STEPS", 3)


def test_the_suite_times_a_prefill_and_the_steps_that_fit_the_context(small):
    results = list(generate.generate(torch.device("cpu"), ["small"]))
    cases = ["prefill of 256", "1 x 256, 16-bit cache", "1 x 256, 4-bit cache"]
    assert [result.case for result in results] == [f"small, {case}" for case in cases]
    assert all(result.error < 1e-3 and result.rivals[0].name == "transformers fp32" for result in results)


def test_wrong_logits_stop_the_suite(small, monkeypatch):
    monkeypatch.setattr(Decoder, "capped", lambda self, logits: logits * 1.1)
    with pytest.raises(tailbite.TailbiteError, match="is wrong on this device"):
        next(generate.generate(torch.device("cpu"), ["small"]))


def test_shapes_that_are_unknown_or_too_large_are_refused(monkeypatch):
    with pytest.raises(tailbite.InputError, match=r"choose from .*llama-3\.1-8b"):
        shapes.shape_config("llama")
    monkeypatch.setattr("tailbite.checkpoint.placement.free_bytes", lambda device: 10**9)
    with pytest.raises(tailbite.CapacityError, match=r"need 5\.99 GB, but cpu has 1\.00 GB"):
        next(generate.generate(torch.device("cpu"), ["llama-3.1-8b"]))


def test_the_engines_suite_runs_every_load(small, monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "small", ("llama", (1, 128, 128, 4, 2, 32, 384, 512), {}))
    monkeypatch.setitem(engine.LOADS, "cpu", engine.Load("small", 3, 2, 40, 300, 3, 4))
    results = list(engine.engine(torch.device("cpu")))
    assert len(results) == 11 and all(result.microseconds > 0 for result in results)
    assert [result.note for result in results[8:10]] == ["200 cached"] * 2
