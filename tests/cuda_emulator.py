"""Runs the package's CUDA kernels on CPU tensors, compiled as C++ against the twins in emulator/.

It checks their logic: indexing, barriers, alignment and waits. It says nothing of a GPU's memory order.
"""

import ctypes
import functools
import math
import platform
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tailbite.runtime import device, launch, tensor_map
from tailbite.runtime.nvrtc import PACKAGE

H100 = device.Card("H100", (9, 0), 132, 227 << 10)
RTX_3090 = device.Card("RTX 3090", (8, 6), 82, 99 << 10)

# -Bsymbolic: or a kernel would give way to a function of its name in Python's process, such as zlib's `compress`.
FLAGS = "-std=c++17 -O1 -mf16c -shared -fPIC -Wl,-Bsymbolic -w -Wno-psabi -fno-strict-aliasing -fno-gnu-unique"
TRAPS = "-fsanitize=alignment -fsanitize-undefined-trap-on-error"


@functools.cache
def library(program):
    source = (PACKAGE / program.path).read_text()
    entries = "".join(
        f'extern "C" int run_{name}(const void* fields, const int* shape) {{ return run({name}, fields, shape); }}\n'
        for name in re.findall(r"__launch_bounds__\(.*?\)\s+(\w+)\(", source + _included(source))
    )
    includes = f"-I{Path(__file__).parent / 'emulator'}", f"-I{PACKAGE}"
    with tempfile.TemporaryDirectory() as folder:
        output = f"{folder}/kernels.so"
        command = ["g++", *FLAGS.split(), *TRAPS.split(), *includes, *program.defines, "-xc++", "-", "-o", output]
        subprocess.run(command, input=source + entries, text=True, check=True)
        return ctypes.CDLL(output)


def _included(source):
    return "".join((PACKAGE / name).read_text() for name in re.findall(r'#include "(.*)"', source))


def _tensor_map(_device, address, sizes, strides, box, swizzled):
    """The twin's TensorMap, within the limits that the driver sets."""
    assert address % 16 == 0 and box[0] * strides[0] % 16 == 0
    assert all(0 < size <= 2**32 for size in sizes) and all(0 < size <= 256 for size in box)
    assert all(stride % 16 == 0 and 0 <= stride < 2**40 for stride in strides[1:])
    return struct.pack("11q6i16x", address, *sizes, *strides, *box, swizzled)


def emulate(monkeypatch, card):
    """Sends launches to the emulator, and has every module of the package take the CPU for `card`."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or not shutil.which("g++"):
        pytest.skip("the emulator needs g++ on x86-64 Linux")

    def run(kernel, _device, grid, fields):
        assert kernel.shared_bytes <= card.shared_bytes
        shape = (ctypes.c_int * 6)(*grid, kernel.threads, kernel.shared_bytes, len(fields))
        assert not kernel.together or math.prod(grid) <= card.processors
        ctypes.c_bool.in_dll(library(kernel.program), "together").value = kernel.together
        assert getattr(library(kernel.program), f"run_{kernel.name}")(fields, shape) == 0

    monkeypatch.setattr(launch, "_launch", run)
    monkeypatch.setattr(tensor_map, "_encode", _tensor_map)
    real = device.card
    for name, module in list(sys.modules.items()):
        if name.startswith("tailbite.") and vars(module).get("card") is real:
            monkeypatch.setattr(module, "card", lambda _device: card)
