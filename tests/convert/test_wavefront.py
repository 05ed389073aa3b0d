import pytest
import torch
from cuda_emulator import H100, emulate

from tailbite.convert.rounding import wavefront_cuda
from tailbite.convert.rounding.factors import factor
from tailbite.convert.rounding.wavefront import Rounding, round_together
from tailbite.runtime.nvrtc import compile_program
from tailbite.trellis.format.packing import from_tiles, pack_states, to_tiles
from tailbite.trellis.format.reference import decode_inner
from tailbite.trellis.search import search_tiles


def feedback(panels, size, device):
    x = torch.randn(panels, 400, size) / torch.arange(1, size + 1) ** 0.7 @ torch.randn(size, size)
    ones = torch.ones(panels, size, device=device)
    return factor((x.mT @ x / 400).to(device), ones, ones, 0.1, ones * 0).lower


def matrices(device, rates):
    """One-sided, in two panels, and in one."""
    result = []
    for (k, n, panel), bits in zip([(256, 128, None), (128, 256, 128), (128, 256, 256)], rates, strict=True):
        sides = feedback(1, k, device)[0], panel and feedback(n // panel, panel, device)
        result.append(Rounding(torch.randn(k, n, device=device), *sides, bits))
    return result


def copies(originals):
    return [matrix._replace(target=matrix.target.clone()) for matrix in originals]


def assert_ldlq(matrix, trellis):
    """Each tile is the best path for the target that the others' errors give it."""
    values = decode_inner(trellis, "mul1").float()
    error = matrix.target - values
    spread = error if matrix.right is None else error @ torch.block_diag(*matrix.right)
    wanted = matrix.target + matrix.left.T @ spread - error
    again = search_tiles(to_tiles(wanted).flatten(0, 1), matrix.bits, "mul1", prune=True)[0]
    least = (from_tiles(again.view(len(wanted) // 16, -1, 256)) - wanted).square().mean()
    assert float((values - wanted).square().mean()) == pytest.approx(float(least), rel=0.01)
    assert error.square().mean() > 1.1 * least


def test_rounding_is_ldlq_by_its_definition_in_any_company(device):
    originals = matrices(device, (3, 4, 3))
    together = round_together(copies(originals), "mul1", prune=True)
    for matrix, trellis in zip(originals, together, strict=True):
        assert_ldlq(matrix, trellis)
        assert torch.equal(round_together(copies([matrix]), "mul1", prune=True)[0], trellis)


def test_the_kernels_logic(monkeypatch):
    originals = matrices("cpu", (3, 3, 3))
    emulate(monkeypatch, H100)
    (found,) = wavefront_cuda.find_states([copies(originals)], "mul1", True)
    for matrix, states in zip(originals, found, strict=True):
        assert_ldlq(matrix, pack_states(states, 3))


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_the_kernels_compile(capability):
    pytest.importorskip("cuda.bindings")
    assert b"settle" in compile_program(wavefront_cuda.kernels()[0].program, capability)
