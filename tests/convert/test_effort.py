import pytest
import torch

from tailbite.convert import effort
from tailbite.convert.rounding.matrix import DAMPING, RoundingProblem, solve

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(autouse=True)
def whole_effort(monkeypatch):
    monkeypatch.setitem(effort.EFFORTS, "fast", effort._FAST)


@pytest.mark.parametrize(("widest", "tokens"), [(64, 4096), (1536, 6144), (1600, 6400), (8192, 12288)])
def test_on_a_cpu_the_text_that_is_written_follows_the_models_width(widest, tokens):
    level = effort.choose_effort(None, CPU).for_writing(widest)
    assert level.written_rows * level.length == tokens
    assert level.probed_rows * level.length == 1024


@pytest.mark.parametrize(("name", "device"), [("fast", GPU), ("normal", GPU), ("normal", CPU), ("best", CPU)])
def test_no_other_effort_is_sparing(name, device):
    level = effort.choose_effort(name, device)
    assert level.for_writing(1536) == effort.EFFORTS[name]
    assert level.doubt(1536, 4096) == 0


def test_doubting_a_hessian_of_few_tokens_lowers_the_error_on_others():
    weight, (seen, unseen) = torch.randn(256, 128), torch.randn(2, 384, 256) / torch.arange(1, 257) ** 0.2
    doubts = 0, effort.choose_effort(None, CPU).doubt(256, 384)
    problems = [RoundingProblem(weight, seen.T @ seen / 384, None, 4, 0, doubt=doubt) for doubt in doubts]
    results = solve(problems, "mul1", prune=True)
    trusting, doubting = ((unseen @ (each.layer().weight_matrix() - weight)).square().sum() for each in results)
    assert doubting < 0.9 * trusting
    assert [each.damping for each in results] == [DAMPING] * 2
