"""The kernels of the four streams against their reference in float64. The family's tests hold that to transformers."""

import pytest
import torch
from cuda_emulator import H100, RTX_3090, emulate

from tailbite.rowwise.reference import Norm
from tailbite.rowwise.streams import api, cuda, reference
from tailbite.rowwise.streams.reference import MIX, Gates, Update
from tailbite.runtime.nvrtc import compile_program

BACKENDS = [("cpu", torch.float32), ("cpu", torch.bfloat16), ("emulated", torch.float16), ("emulated", torch.bfloat16)]
BACKENDS += [pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in (torch.float16, torch.bfloat16)]
LIMITS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def gates_for(hidden, count, device):
    tensors = torch.randn(count, 4 * hidden) / hidden**0.5, torch.randn(count), torch.rand(3 if count > 4 else 1) + 0.5
    norm = Norm((torch.rand(hidden) + 0.5).to(device), 0.02)
    return Gates(*(tensor.to(device) for tensor in tensors), 0.1, 0.01, 3 if hidden < 100 else 20, norm)


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS, ids=str)
@pytest.mark.parametrize(("rows", "hidden"), [(1, 4104), (3, 136), (11, 8)])
def test_a_block_and_the_head_follow_the_reference(monkeypatch, backend, dtype, rows, hidden):
    if backend == "emulated":  # with one processor, a block takes several rows
        emulate(monkeypatch, type(H100)("small", H100.capability, 1, H100.shared_bytes))
        monkeypatch.setattr(api, "_kernels", lambda _: cuda)
    device = torch.device("cuda" if backend == "cuda" else "cpu")
    streams, update = torch.randn(rows, 4, hidden).to(device, dtype), None

    def assert_near(found, wanted):
        assert ((found - wanted).flatten(1).norm(dim=1) <= LIMITS[dtype] * wanted.flatten(1).norm(dim=1)).all()

    for count in 24, 24, 4:
        gates, exact = gates_for(hidden, count, device), streams.double()
        wanted = exact.new_empty(rows, hidden), exact.new_empty(rows, MIX)
        if update:
            alone = api.merge(streams.clone(), update)
            reference.merge(exact, Update(*(tensor.double() for tensor in update)))
            assert_near(alone, exact)
        x, mix = api.read(streams, gates, update)
        assert update is None or torch.equal(streams, alone)
        reference.read(streams.double(), None, gates, *wanted)
        assert_near(x, wanted[0])
        assert not gates.mixes or (mix - wanted[1]).abs().max() < LIMITS[dtype]
        update = Update(torch.randn_like(x), mix)


@pytest.mark.parametrize("card", [H100, RTX_3090], ids=["sm_90", "sm_86"])
def test_the_kernels_compile(card):
    pytest.importorskip("cuda.bindings")
    assert compile_program(cuda.kernels(torch.float16, card)["merge"].program, card.capability).startswith(b"\x7fELF")
