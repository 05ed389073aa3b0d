import pytest
import torch
from cuda_emulator import H100, emulate

from tailbite.rowwise import inputs


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request, monkeypatch):
    if request.param == "emulated":
        emulate(monkeypatch, H100)
    return torch.device("cuda:0" if request.param == "cuda" else "cpu")


@pytest.mark.parametrize(("width", "dtype"), [(8, torch.float32), (10248, torch.bfloat16)])
def test_rows_are_looked_up(card, width, dtype):
    table, ids = torch.randn(7, width).to(card, dtype), torch.tensor([6, 1, 0, 1, 6, 1]).int().to(card)[::2]
    assert torch.equal(inputs.embed_on_gpu(table, ids), table[ids])


def test_turns_are_those_of_torch_far_into_a_text(card):
    positions, rates = torch.tensor([[0], [3], [4097], [(1 << 24) + 1]]).int().to(card), torch.rand(300).to(card) ** 4
    angles = (positions * rates).double()
    wanted = torch.stack([angles.cos(), angles.sin()]).float() * 1.5
    torch.testing.assert_close(torch.stack(inputs.turn_on_gpu(positions, rates, 1.5)), wanted, atol=5e-7, rtol=0)
