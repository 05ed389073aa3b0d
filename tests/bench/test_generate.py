import pytest
import torch

import tailbite
from tailbite.bench import engine, generate, loading, shapes
from tailbite.bench.agreement import error_by_block
from tailbite.checkpoint.skeleton import empty_model
from tailbite.layers.decoder import Decoder
from tailbite.layers.mlp import Mixture

MIXTURES = ("qwen3.5-35b-a3b", "gemma-4-26b-a4b", "gpt-oss-20b", "glm-4.7-flash")
FEWER = {"num_experts": 10, "num_local_experts": 6, "n_routed_experts": 6, "moe_intermediate_size": 128}


@pytest.mark.parametrize(
    ("name", "billions"),
    [("smollm2-135m", 0.163), ("llama-3.2-1b", 1.498), ("llama-3.1-8b", 8.030), ("llama-3.1-70b", 70.554),
     ("gemma-3-12b", 11.766), ("qwen3-30b-a3b", 30.532), ("mixtral-8x7b", 46.703), ("qwen3.5-27b", 26.896),
     ("qwen3.5-35b-a3b", 34.661), ("gemma-4-31b", 30.697), ("gemma-4-26b-a4b", 25.233),
     ("gpt-oss-20b", 20.915), ("glm-4.7-flash", 29.943), ("gemma-4-e2b", 4.629)],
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


def shrink(monkeypatch, name):
    architecture, (_, _, _, _, _, size, *_), others = shapes.SHAPES[name]
    fewer = {field: small for field, small in FEWER.items() if field in others}
    monkeypatch.setitem(shapes.SHAPES, name, (architecture, (4, 128, 128, 2, 2, size, 256, 512), others | fewer))


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_is_checked_block_by_block(device, monkeypatch, name):
    shrink(monkeypatch, name)
    subject = generate.Subject.of(name, device)
    assert subject.error < (2e-3 if device.type == "cpu" else 0.05)
    usual, experts = Mixture.__call__, generate._experts(subject.model.model.layers[2])[0]

    def faulty(self, x, step, **others):
        return usual(self, x, step, **others) * (-1 if self.experts is experts and not step.shape.prompts else 1)

    monkeypatch.setattr(Mixture, "__call__", faulty)
    with pytest.raises(tailbite.TailbiteError, match=f"block 2 of {name} is wrong"):
        error_by_block(name, subject.model)


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixtures_random_checkpoint_loads(monkeypatch, name):
    shrink(monkeypatch, name)
    (result,) = loading.loading(torch.device("cpu"), [name])
    assert result.case.startswith(name) and result.microseconds > 0


def test_deepseek_v4_routes_its_tokens_to_all_experts_and_is_timed_on_fp8(small, monkeypatch):
    architecture, _, others = shapes.SHAPES["deepseek-v4-flash-8"]
    fewer = {"n_routed_experts": 8, "o_groups": 2, "o_lora_rank": 128, "q_lora_rank": 128, "index_n_heads": 8}
    monkeypatch.setitem(shapes.SHAPES, "small", (architecture, (4, 128, 128, 2, 1, 512, 256, 512), others | fewer))
    model = shapes.random_model(shapes.shape_config("small"), torch.device("cpu"))
    assert len(model.model.layers[0].mlp.gate.tid2eid[:, 0].unique()) == 8
    results = list(generate.generate(torch.device("cpu"), ["small"]))
    assert [result.case for result in results] == ["small, prefill of 256", "small, 1 x 256, FP8 cache"]
    assert results[0].error < 0.03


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
