import os
import threading

import pytest
import torch
from exl3_checkpoints import edit_tensors, write_exl3
from safetensors.torch import save_file
from tiny_models import tiny_model

import tailbite
from tailbite.bench.loading import load_case
from tailbite.checkpoint import reader, stored_layer
from tailbite.checkpoint.files import TensorFiles
from tailbite.checkpoint.reader import Reader, Wanted
from tailbite.trellis.linear.tensors import unpack_signs

CPU = torch.device("cpu")
EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Two files, with many times more spans than the ring has slots."""
    monkeypatch.setattr(reader, "SPAN_BYTES", 5000)
    monkeypatch.setattr(reader, "GATHERED_BYTES", 100)
    tensors = {f"wide.{i}": torch.randn(37, 101).half() for i in range(60)}
    tensors |= {f"short.{i}": torch.randn(150).bfloat16() for i in range(60)}
    tensors |= {f"one.{i}": torch.tensor(i, dtype=torch.int32) for i in range(2600)}
    tensors |= {"none": torch.ones(0, 3), "flags": torch.rand(999) < 0.5}
    paths = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    for number, path in enumerate(paths):
        save_file(dict(list(tensors.items())[number::2]), path)
    return TensorFiles(paths)


def everything(files, device):
    return {name: Wanted(name, device) for name in files}


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tailbite-reader")]


@pytest.mark.parametrize("scatters", ["whole", "cut short", "never"])
def test_tensors_and_stacks_are_those_that_the_library_reads(files, device, scatters, monkeypatch):
    if scatters == "never":
        monkeypatch.delattr(os, "preadv", raising=False)
    elif scatters == "cut short":
        monkeypatch.setattr(os, "preadv", lambda *_: 1, raising=False)
    stacks = {kind: [name for name in files if name.startswith(kind)][::-1] for kind in ("wide", "short", "one")}
    del stacks["wide"][5::7]
    with Reader(files) as opened:
        single = opened.read(everything(files, device))
        stacked = opened.read({kind: Wanted(names, device) for kind, names in stacks.items()})
    assert {tensor.device.type for tensor in (*single.values(), *stacked.values())} == {device.type}
    assert all(torch.equal(single[name].cpu(), files[name]) for name in files)
    for kind, names in stacks.items():
        assert torch.equal(stacked[kind].cpu(), torch.stack([files[name] for name in names]))
    assert not readers()


@pytest.mark.gpu
def test_a_pinned_buffer_waits_for_a_busy_gpu(files):
    wanted = {name: Wanted(name, torch.device("cuda")) for name in files if name.startswith("wide")}
    with Reader(files) as opened:
        opened.read(wanted)  # pins the buffers, which may itself wait for the GPU
        torch.cuda._sleep(10**9)
        tensors = opened.read(wanted)
    assert all(torch.equal(tensor.cpu(), files[name]) for name, tensor in tensors.items())


@pytest.mark.gpu
def test_a_model_on_a_gpu_has_the_tensors_of_one_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "SPAN_BYTES", 5000)
    monkeypatch.setattr(reader, "GATHERED_BYTES", 1000)
    write_exl3(tmp_path, "qwen3_moe", expert_rates=(4, 4, 4, 3, 4))
    host, card = (tailbite.load(tmp_path, device=each, dtype=torch.bfloat16).state_dict() for each in ("cpu", "cuda"))
    assert host.keys() == card.keys()
    assert all(card[name].is_cuda and torch.equal(card[name].cpu(), host[name]) for name in host)


def test_a_file_that_shrinks_is_named(files, device):
    with files.files[1].open("r+b") as stream:
        stream.truncate(files.files[1].stat().st_size - 1)
    with pytest.raises(tailbite.InputError, match=r"b\.safetensors is truncated"), Reader(files) as opened:
        opened.read(everything(files, device))
    assert not readers()


def test_an_interruption_leaves_no_thread(files, device, monkeypatch):
    def interrupt(slot):
        raise KeyboardInterrupt

    monkeypatch.setattr(reader._Slot, "deliver", interrupt)
    with pytest.raises(KeyboardInterrupt), Reader(files) as opened:
        opened.read(everything(files, device))
    assert not readers()


def test_a_mixture_takes_few_reads_and_no_module_for_each_expert(tmp_path, monkeypatch):
    write_exl3(tmp_path, "qwen3_moe", num_experts=32)
    reads, layers, read, read_layer = [], [], reader._read, stored_layer.read_layer
    monkeypatch.setattr(reader, "_read", lambda *given: reads.append(read(*given)))
    monkeypatch.setattr(stored_layer, "read_layer", lambda key, *a, **k: layers.append(key) or read_layer(key, *a, **k))
    tailbite.load(tmp_path, device="cpu")
    assert len(reads) < 20 and sum(".experts." in key for key in layers) <= 3


def test_each_experts_marker_is_checked(tmp_path):
    write_exl3(tmp_path, "qwen3_moe")
    edit_tensors(tmp_path, lambda tensors: tensors[f"{EXPERTS}.2.down_proj.mul1"].fill_(7))
    with pytest.raises(tailbite.UnsupportedError, match=r"2\.down_proj\.mul1 .* multiplier 0x7"):
        tailbite.load(tmp_path, device="cpu")


def test_experts_may_have_packed_signs(tmp_path):
    write_exl3(tmp_path, "qwen3_moe")
    signs = torch.randint(-(2**15), 2**15, (2, 8), dtype=torch.int16)

    def change(tensors):
        for number, packed in zip((1, 3), signs, strict=True):
            del tensors[f"{EXPERTS}.{number}.up_proj.suh"]
            tensors[f"{EXPERTS}.{number}.up_proj.su"] = packed.clone()

    edit_tensors(tmp_path, change)
    bank = tailbite.load(tmp_path, device="cpu").get_submodule(EXPERTS).banks[1]
    assert bank.numbers.tolist() == [-1, 0, -1, 1]
    assert torch.equal(bank.up_suh, torch.stack([unpack_signs("su", packed) for packed in signs]))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_the_benchmark_writes_loads_and_checks(architecture, device):
    assert load_case(architecture, tiny_model(architecture).config, device).microseconds > 0
