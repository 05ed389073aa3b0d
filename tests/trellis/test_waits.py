"""Blocks wait for those of lower index. Were they started in another order, the launch would fail and not hang."""

import ctypes
from dataclasses import replace

import pytest
import torch
from cuda_emulator import H100, emulate, library
from trellis_cases import operands, random_layer

from tailbite.runtime import launch
from tailbite.trellis.experts import routing
from tailbite.trellis.experts.plain import Router
from tailbite.trellis.linear import cuda as linear_cuda

TRAPPED = 3  # emulator/machine.h


def product():
    linear_cuda.linear(torch.randn(1, 890).half(), *operands(random_layer(890, 260, 4, "mul1")))


def route():
    routing.route(torch.randn(1, 64).half(), Router(torch.randn(64, 64).half(), 2, True), None)


@pytest.mark.parametrize("call", [product, route])
def test_a_block_that_waits_in_vain_traps(monkeypatch, call):
    emulate(monkeypatch, replace(H100, processors=5))
    statuses = []

    def run_backwards(kernel, _device, grid, fields):
        compiled = library(kernel.program)
        backwards = ctypes.c_bool.in_dll(compiled, "backwards")
        shape = (ctypes.c_int * 6)(*grid, kernel.threads, kernel.shared_bytes, len(fields))
        backwards.value = True
        statuses.append(getattr(compiled, f"run_{kernel.name}")(fields, shape))
        backwards.value = False

    monkeypatch.setattr(launch, "_launch", run_backwards)
    call()
    assert statuses == [TRAPPED]
