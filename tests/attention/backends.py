"""The three ways in which the cache and attention run: on a CPU, as Triton kernels in the interpreter, and on a GPU."""

import os

import pytest
import torch

from tailbite.attention.cpu import blocks as attention_cpu
from tailbite.cache import cpu as cache_cpu
from tailbite.runtime.device import Card

SMALL_CARD = Card("small", (8, 6), 2, 101376)  # few processors, so that short requests are cut into few pieces
CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    """The device for the test's tensors. For the interpreter, the kernels take the place of the CPU path."""
    if request.param == "interpreter":
        interpret(monkeypatch)
    return torch.device("cuda", 0) if request.param == "cuda" else CPU


def interpret(monkeypatch, card=SMALL_CARD):
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("the kernels are compiled here")
    pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction

    from tailbite.attention.portable import launch as attention_gpu
    from tailbite.cache import gpu as cache_gpu

    # The interpreter patches triton.language again at each call of a device function, which is most of its time.
    patch_and_call, called = InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function in called:
            return function.rewrite()(*args, **kwargs)
        called.add(function)
        return patch_and_call(function, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)

    monkeypatch.setattr(attention_cpu, "run", lambda *arguments: attention_gpu.run(*arguments, card))
    monkeypatch.setattr(
        attention_cpu,
        "merge_states",
        lambda outs, lses, *results: attention_gpu.plan_merge(outs, lses.contiguous(), *results).run(CPU, card),
    )
    monkeypatch.setattr(cache_cpu, "write", lambda transfer: cache_gpu.plan(True, transfer, card).run(CPU, card))
    monkeypatch.setattr(cache_cpu, "read", lambda transfer: cache_gpu.plan(False, transfer, card).run(CPU, card))
