import gc
import json
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import ARCHITECTURES, VOCABULARY, write_tiny_model

from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import load
from tailbite.convert import job, quantize
from tailbite.convert.effort import EFFORTS
from tailbite.convert.output import shards
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.rounding.sensitivity import Measured
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.model import Source
from tailbite.trellis.linear.module import TrellisLinear

pytestmark = pytest.mark.filterwarnings("ignore:tailbite will run")
TOKENS = torch.randint(VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(0))


def logit_error(source, output):
    original, converted = (load(folder, device="cpu")(TOKENS).logits for folder in (source, output))
    return float((converted - original).norm() / original.norm())


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_converts_and_runs(tmp_path, device, architecture):
    source = write_tiny_model(tmp_path / "source", architecture, dtype=torch.bfloat16, shard_size="200KB")
    report = quantize(source, tmp_path / "out", bits=6, device=device)
    assert logit_error(source, report.folder) < 0.1
    leaves = [layer.key.rpartition(".")[2] for layer in report.layers]
    assert sorted(leaves) == sorted(["lm_head", *(f"{n}_proj" for n in ("q", "k", "v", "o", "gate", "up", "down") * 2)])
    assert all(0 < layer.error < 1e-3 for layer in report.layers)
    tensors = Checkpoint(report.folder).tensors.meta
    assert report.size == sum(tensor.nbytes for tensor in tensors.values())
    assert tensors["model.embed_tokens.weight"].dtype == torch.bfloat16
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (report.folder / name).read_bytes() == (source / name).read_bytes()


def test_the_layout_is_the_peers(tmp_path, shared):
    golden = Checkpoint(shared / "golden" / "exl3-checkpoint")
    widths = {"hidden_size": 640, "intermediate_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 4}
    folder = write_tiny_model(tmp_path, "mistral", head_dim=64, vocab_size=1024, tie_word_embeddings=True, **widths)
    source = Source(Checkpoint(folder), torch.device("cpu"))
    plan = ConversionPlan(source, EFFORTS["normal"], 3.5, 6, "mul1", 0)
    ours = {name: (t.shape, t.dtype) for tensors in plan.modules.values() for name, t in tensors.items()}
    assert ours == {name: (t.shape, t.dtype) for name, t in golden.tensors.meta.items()}
    config = plan.files(torch.zeros(40, 2048))["config.json"]
    assert config["tie_word_embeddings"] is False
    kinds = [
        {key: type(value) for key, value in q.items()} for q in (config["quantization_config"], golden.quantization)
    ]
    assert kinds[0] == kinds[1]
    assert config["quantization_config"]["calibration"] == golden.quantization["calibration"]
    assert source.exllamav3_obstacle() is None


def test_the_callers_settings_of_torch_change_nothing(tmp_path):
    source, options = write_tiny_model(tmp_path / "source", num_hidden_layers=1), {"effort": "best", "device": "cpu"}
    usual = quantize(source, tmp_path / "usual", **options).folder
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
            other = quantize(source, tmp_path / "other", **options).folder
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert contents(other) == contents(usual)


@pytest.mark.parametrize(("tied", "head_bits"), [(True, 6), (True, 16), (False, 16)])
def test_heads(tmp_path, tied, head_bits):
    source = write_tiny_model(tmp_path / "source", tie_word_embeddings=tied, num_hidden_layers=1)
    folder = quantize(source, tmp_path / "out", bits=6, head_bits=head_bits, device="cpu").folder
    checkpoint = Checkpoint(folder)
    assert checkpoint.raw_config["tie_word_embeddings"] == (tied and head_bits == 16)
    assert ("lm_head.weight" in checkpoint.tensors) == (not tied)
    assert isinstance(load(folder, device="cpu").lm_head, TrellisLinear) == (head_bits == 6)
    assert logit_error(source, folder) < 0.1


def test_odd_widths_fractional_bits_another_codebook_and_shards(tmp_path, monkeypatch, device):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    source = write_tiny_model(tmp_path / "source", "qwen2", hidden_size=96, intermediate_size=136)
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 4)
    with pytest.warns(UserWarning, match="ExLlamaV3 will not.*hidden size is 96.*k_proj is 64"):
        report = quantize(
            source, tmp_path / "out", bits=6.25, codebook="mcg", calibration=tmp_path / "text.txt", device=device
        )
    assert {layer.bits for layer in report.layers} == {6, 7}
    assert logit_error(source, report.folder) < 0.15
    checkpoint = Checkpoint(report.folder)
    assert checkpoint.quantization["bits"] == 6.25
    assert checkpoint.quantization["calibration"] == {"rows": 2, "cols": 89}
    files = checkpoint.tensors.files
    assert files[-1].name == f"model-{len(files):05}-of-{len(files):05}.safetensors"
    index = json.loads((report.folder / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file.name for file in files for name in load_file(file)}
    storage = json.loads((report.folder / "quantization_config.json").read_text())["tensor_storage"]
    assert {name for entry in storage.values() for name in entry["stored_tensors"]} == set(checkpoint.tensors)
    assert storage["lm_head"]["mcg_multiplier"] == 0xCBAC1FED


class Unmeasured(Measured):
    """For plain LDLQ."""

    def __init__(self, tensors):
        super().__init__({})

    def output_hessian(self, key, device):
        return None


def test_sensitivity_and_then_best_lower_the_kl_in_the_same_bytes(tmp_path, device, monkeypatch):
    source, errors, sizes = write_tiny_model(tmp_path / "source", initializer_range=0.05), [], set()
    tensors = load_file(source / "model.safetensors")
    for name, tensor in tensors.items():  # as in a trained model, some outputs and some layers matter more than others
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            tensor *= torch.randn(128).exp() / 2
    save_file(tensors, source / "model.safetensors")
    rows = torch.randint(VOCABULARY, (16, 96))
    original = load(source, device="cpu")(rows).logits.log_softmax(-1)
    (tmp_path / "text.txt").write_text("".join(map(chr, torch.randint(32, 2048, (900,)).tolist())), encoding="utf-8")
    monkeypatch.setitem(EFFORTS, "fast", EFFORTS["normal"])
    for effort in EFFORTS:
        monkeypatch.setattr(job, "Measured", Unmeasured if effort == "fast" else Measured)
        options = {"bits": 3, "effort": effort, "calibration": tmp_path / "text.txt", "device": device}
        report = quantize(source, tmp_path / effort, **options)
        found = load(report.folder, device="cpu")(rows).logits.log_softmax(-1)
        errors.append(float((original.exp() * (original - found)).sum(-1).mean()))
        sizes.add(report.size)
    assert errors[0] > errors[1] > errors[2], errors
    assert max(sizes) - report.size <= 128 * 128 / 8
    assert len({layer.bits for layer in report.layers[:-1]}) > 2
    assert 0 < report.tuned_kl[1] <= report.tuned_kl[0]


def test_the_seed_alone_decides_the_bytes(tmp_path, device):
    source = write_tiny_model(tmp_path / "source", num_hidden_layers=1)
    results = []
    for index, seed in enumerate((0, 0, 1)):
        torch.manual_seed(index)
        results.append(
            contents(quantize(source, tmp_path / str(index), seed=seed, effort="best", device=device).folder)
        )
    assert results[0] == results[1] != results[2]


def test_progress_runs_to_the_end_of_each_stage(tmp_path):
    source, stages = write_tiny_model(tmp_path / "source", num_hidden_layers=1), {}
    quantize(
        source,
        tmp_path / "out",
        effort="best",
        progress=lambda stage, n, of: stages.setdefault(stage, []).append(n / of),
    )
    assert list(stages) == [
        "Checking weights",
        "Writing calibration text",
        "Measuring sensitivity",
        "Quantizing",
        "Tuning scales",
        "Measuring quality",
    ]
    assert all(shares == sorted(shares) and shares[-1] == 1 for shares in stages.values())


@pytest.mark.parametrize("effort", ["normal", "best"])
def test_no_tensor_is_kept_for_each_block(tmp_path, monkeypatch, effort):
    class Prompt(ThreadPoolExecutor):
        """The next block has always been read when the tensors are counted, and not only most times."""

        def submit(self, *work):
            wait([future := super().submit(*work)])
            return future

    monkeypatch.setattr("tailbite.convert.source.model.ThreadPoolExecutor", Prompt)
    source, held = write_tiny_model(tmp_path / "source", num_hidden_layers=4), {}
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 4)

    def measure(stage, done, total):
        if stage != "Checking weights":
            tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and x.device.type == "cpu"]
            sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
            held.setdefault(stage, []).append(sum(sizes.values()))

    gc.collect()
    gc.freeze()  # hides what other tests have left
    try:
        quantize(
            source, tmp_path / "out", calibration=tmp_path / "text.txt", effort=effort, device="cpu", progress=measure
        )
    finally:
        gc.unfreeze()
    measuring, quantizing = held["Measuring sensitivity"], held["Quantizing"]
    assert max(measuring[2] - measuring[1], measuring[6] - measuring[5], quantizing[3] - quantizing[2]) < 4096


def test_tuning_holds_one_block_at_a_time(tmp_path, monkeypatch):
    held = {}

    def block(driver, *arguments, run=Driver.block):
        if stages[-1:] == ["Tuning scales"]:
            tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and x.device.type == "cpu"]
            sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
            held[count] = max(held.get(count, 0), sum(sizes.values()))
        return run(driver, *arguments)

    monkeypatch.setattr(Driver, "block", block)
    monkeypatch.setattr("tailbite.convert.rounding.tuning.STASH_ON_DEVICE", 0)
    monkeypatch.setitem(EFFORTS, "best", replace(EFFORTS["best"], tuning_steps=1))
    for count in (2, 4):
        source, stages = write_tiny_model(tmp_path / f"source{count}", num_hidden_layers=count), []
        gc.collect()
        gc.freeze()
        try:
            note = lambda stage, *_, stages=stages: stages.append(stage)  # noqa: E731
            report = quantize(source, tmp_path / str(count), effort="best", device="cpu", progress=note)
        finally:
            gc.unfreeze()
    # Adam's state grows with the scales. Two more blocks would take eight bytes for each weight of one.
    assert held[4] - held[2] < sum(layer.weights for layer in report.layers if layer.block == 0)


def test_activations_beyond_fp16(tmp_path, device):
    source = write_tiny_model(tmp_path / "source", dtype=torch.bfloat16)
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"] *= 1e3
    tensors["model.layers.0.mlp.down_proj.weight"] *= 1e3
    save_file(tensors, source / "model.safetensors")
    assert load(source, device="cpu")(TOKENS, output_hidden_states=True).hidden_states[1].abs().max() > 1e5
    folder = quantize(source, tmp_path / "out", bits=6, device=device).folder
    assert logit_error(source, folder) < 0.1
