"""Machines that we do not have, as torch, the driver and the file system would report them."""

import ctypes
import functools
import logging
import shutil
import subprocess
import sys
import sysconfig
import warnings
from types import SimpleNamespace

import psutil
import pytest
import torch

from tailbite.checkpoint.placement import requested
from tailbite.errors import UnsupportedError
from tailbite.runtime import launch
from tailbite.runtime.device import card, free_bytes, resolve_device
from tailbite.runtime.nvrtc import Program, compile_program

CPU, GPUS = torch.device("cpu"), [torch.device("cuda", index) for index in range(3)]
PASCAL, TURING, AMPERE = (6, 1), (7, 5), (8, 6)


def forget():
    for name in "device", "driver", "toolchain":
        module = sys.modules.get(f"tailbite.runtime.{name}")
        for value in vars(module).values() if module else ():
            getattr(value, "cache_clear", lambda: None)()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets one up. By default it has no GPU and no driver, and all that Triton needs."""

    def set_up(*cards, cuda="13.0", hip=None, driver=None, programs=("gcc",), headers=True, integrated=False):
        def properties(place):
            major, minor = cards[getattr(place, "index", place)]
            facts = {"name": "Card", "multi_processor_count": 9, "is_integrated": integrated}
            return SimpleNamespace(major=major, minor=minor, **facts, **{} if hip else shared)

        def library(name):
            if driver is None:
                raise OSError(name)
            return SimpleNamespace(cuDriverGetVersion=lambda pointer: setattr(pointer._obj, "value", driver))

        shared, real = {"shared_memory_per_block_optin": 99 << 10}, ctypes.CDLL
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(ctypes, "CDLL", lambda name: library(name) if "cuda" in name else real(name))
        monkeypatch.setattr(shutil, "which", lambda name: name if name in programs else None)
        monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: {"include": tmp_path})
        monkeypatch.setattr(sys, "platform", "linux")
        if headers:
            (tmp_path / "Python.h").touch()

    for name in "CC", "CUDA_VISIBLE_DEVICES", "TAILBITE_CARD":
        monkeypatch.delenv(name, raising=False)
    forget()
    yield set_up
    forget()


@pytest.fixture
def remarks(caplog):
    caplog.set_level(logging.WARNING, "tailbite")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "tailbite"]


def refusal(call, *arguments):
    with pytest.raises(UnsupportedError) as caught:
        call(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"cuda": None, "driver": 13000}, ["built without CUDA", "pytorch.org"]),
        ({"cuda": None, "programs": ["nvidia-smi"]}, ["built without CUDA", "pytorch.org"]),
        ({"driver": 12040}, ["too old", "12.4", "to 580 or later"]),
        ({"cuda": "12.8", "driver": 11080}, ["too old", "11.8", "to 525 or later"]),
    ],
    ids=["cpu torch", "cpu torch and nvidia-smi", "old driver", "older driver"],
)
def test_a_gpu_that_torch_cannot_use_is_named_once_with_the_mend(machine, remarks, facts, words):
    machine(**facts)
    assert resolve_device("cpu") == CPU and not remarks()
    assert [resolve_device(), resolve_device(), *requested(None, "auto")] == [CPU] * 3
    (remark,) = remarks()
    assert "\n" not in remark
    assert all(word in line for word in words for line in (remark, refusal(resolve_device, "cuda")))


@pytest.mark.parametrize(
    ("complaint", "mend"),
    [
        ("The NVIDIA driver on your system is too old (found version 12020). Please\nupdate", "580"),
        ("Error 803: system has unsupported\ndisplay driver (Triggered internally at a file)", "nvidia-smi"),
    ],
)
def test_torchs_warning_becomes_our_one_line(machine, remarks, monkeypatch, recwarn, complaint, mend):
    machine()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(warnings.warn(complaint, stacklevel=1)))
    assert resolve_device() == CPU
    (remark,) = remarks()
    assert mend in remark and "\n" not in remark and not recwarn


@pytest.mark.parametrize("facts", [{}, {"cuda": None}, {"driver": 13000}, {"cuda": None, "hip": "7.1"}], ids=str)
def test_a_machine_without_a_gpu_gets_no_remark(machine, remarks, facts):
    machine(**facts)
    assert resolve_device() == CPU and not remarks()
    assert "finds no CUDA GPU: use --device cpu" in refusal(resolve_device, "cuda")


def test_hidden_gpus_get_no_remark(machine, remarks, monkeypatch):
    machine(cuda=None, driver=13000)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_device() == CPU and not remarks()


def test_an_amd_card_is_passed_over_or_refused(machine, remarks):
    machine((11, 0), cuda=None, hip="7.1")
    assert [resolve_device(), *requested(None, "auto")] == [CPU] * 2
    (remark,) = remarks()
    assert "AMD" in remark and "using the CPU" in remark
    for call in resolve_device, functools.partial(requested, None):
        assert "NVIDIA card: use --device cpu" in refusal(call, GPUS[0])
    assert "--device cpu" in refusal(card, GPUS[0])


def test_old_cards_beside_a_new_one_are_left_out(machine, remarks):
    machine(TURING, AMPERE, PASCAL)
    assert requested(None, {"": 1}) == {"": GPUS[1]} and not remarks()
    assert [resolve_device(), resolve_device("cuda"), *requested(None, "auto")] == [GPUS[1]] * 3
    assert requested(None, {"model.layers.0": "cpu"})[""] == GPUS[1]
    assert ["sm_75" in remarks()[0], "sm_61" in remarks()[1], len(remarks())] == [True, True, 2]
    assert refusal(resolve_device, 0).endswith("use --device cuda:1")


def test_old_cards_alone_are_refused_unless_the_cpu_is_named(machine):
    machine(TURING, PASCAL)
    assert refusal(resolve_device).endswith("use --device cpu")
    assert refusal(requested, None, "auto").endswith("use --device cpu")
    assert requested(None, {"": "cpu"}) == {"": CPU}


@pytest.mark.parametrize(("integrated", "expected"), [(True, 105), (False, 15)])
def test_an_integrated_gpu_has_the_hosts_memory(machine, monkeypatch, integrated, expected):
    machine((12, 1), integrated=integrated)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    for name, value in {"mem_get_info": (10, 128), "memory_reserved": 7, "memory_allocated": 2}.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert free_bytes(GPUS[0]) == expected


@pytest.mark.parametrize(
    ("facts", "named", "mend"),
    [
        ({}, None, None),
        ({"programs": ["clang"]}, None, None),
        ({"programs": ["tcc"]}, "tcc", None),
        ({"programs": []}, None, "install gcc"),
        ({"headers": False}, None, "install python3-dev"),
        ({"programs": [], "headers": False}, None, "install gcc and python3-dev"),
        ({}, "gcc-99", "CC='gcc-99'"),
    ],
)
def test_what_triton_lacks_is_named_when_a_gpu_is_chosen(machine, remarks, monkeypatch, facts, named, mend):
    machine(AMPERE, **facts)
    if named:
        monkeypatch.setenv("CC", named)
    assert resolve_device("cpu") == CPU and not remarks()
    assert resolve_device() == resolve_device(0) == GPUS[0]
    assert [mend in remark for remark in remarks()] == [True] * bool(mend)


@pytest.mark.parametrize(
    ("facts", "failure", "expected", "message"),
    [
        ({"programs": []}, RuntimeError("Failed to find C compiler"), UnsupportedError, "install gcc"),
        ({"headers": False}, subprocess.CalledProcessError(1, "gcc"), UnsupportedError, "install python3-dev"),
        ({}, RuntimeError("another cause"), RuntimeError, "another cause"),
    ],
)
def test_a_launcher_that_triton_cannot_build_is_explained(machine, monkeypatch, facts, failure, expected, message):
    pytest.importorskip("triton")
    from tailbite.runtime import triton_launch

    class Binary:
        def __getitem__(self, grid):
            raise failure

    machine(AMPERE, **facts)
    monkeypatch.setattr(triton_launch, "INTERPRETED", False)
    monkeypatch.setattr(triton_launch, "_binaries", {})
    monkeypatch.setattr(triton_launch.Launch, "compile", lambda *_: Binary())
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: AMPERE)
    with pytest.raises(expected, match=message):
        triton_launch.Launch(None, (1, 1, 1), (), None, 1).run(GPUS[0], card(GPUS[0]))


def test_missing_bindings_are_named(machine, monkeypatch):
    machine(AMPERE, cuda="12.8")
    for name in "cuda", "cuda.bindings", "cuda.bindings.driver", "cuda.bindings.nvrtc":
        monkeypatch.setitem(sys.modules, name, None)
    program = Program.of("trellis/experts/experts.cu")
    for call in (
        lambda: launch.Kernel(program, "route", 32).launch(GPUS[0], (1,), 0),
        lambda: compile_program(program, AMPERE),
        lambda: card(GPUS[0]),
    ):
        assert 'pip install "cuda-bindings==12.*"' in refusal(call)


def test_bindings_without_their_nvrtc_are_named(machine, monkeypatch):
    def version():
        raise RuntimeError('Failure finding "nvrtc64_130_0.dll"')

    machine(AMPERE, cuda="12.8")
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", SimpleNamespace(nvrtcVersion=version))
    assert "cuda-bindings==12.*" in refusal(compile_program, Program.of("trellis/experts/experts.cu"), AMPERE)


@pytest.mark.parametrize(("platform", "package"), [("linux", "triton,"), ("win32", "triton-windows,")])
def test_missing_triton_is_named(machine, monkeypatch, platform, package):
    machine(AMPERE)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(sys, "platform", platform)
    assert f"pip install {package}" in refusal(card, GPUS[0])
