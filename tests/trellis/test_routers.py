"""The router's kernel against its reference in float64. families/test_fused_mixtures.py ties that to transformers."""

from dataclasses import replace

import pytest
import torch
from cuda_emulator import H100, emulate

from tailbite.rowwise.reference import Norm
from tailbite.trellis.experts import ops as experts_ops
from tailbite.trellis.experts import plain as experts_plain
from tailbite.trellis.experts import routing
from tailbite.trellis.experts.plain import Router, Rule

# experts, top_k, normalize, whether a shared expert has a gate, and a Rule's kind, scale, groups and cap
CASES = {
    "Qwen3.5": (256, 8, True, True, None),
    "Qwen3-Next": (512, 10, True, True, None),
    "a gate in the last block of experts": (61, 4, False, True, None),
    "the most experts": (1024, 32, True, True, None),
    "GLM": (64, 4, True, False, ("sigmoid", 1.8)),
    "DeepSeek-V3": (256, 8, True, False, ("sigmoid", 2.5, 8, 4)),
    "groups that straddle the lanes": (60, 7, False, True, ("sigmoid", 1.5, 5, 2)),
    "the most groups, and all of their experts": (64, 6, True, False, ("sigmoid", 1.0, 32, 3)),
    "capped": (64, 8, True, False, ("sigmoid", 2.5, 1, 1, 1.5)),
    "GPT-OSS": (32, 4, True, False, ("biased",)),
    "Gemma 4": (62, 8, True, True, ("scaled", 0.3)),
    "DeepSeek-V4": (60, 6, True, False, ("root", 1.5)),
}


@pytest.fixture
def where(device, monkeypatch):
    if device.type == "cpu":
        emulate(monkeypatch, replace(H100, processors=6))
    return device


def random_router(case, hidden, device, dtype=torch.float16):
    count, top_k, normalize, gated, rule = CASES[case]
    weight = (torch.randn(count + 1, hidden) / hidden**0.5).to(device, dtype)
    rule = (
        Rule(rule[0], (torch.randn(count) / 4 - 1).to(device), *rule[1:]) if rule else Rule()
    )  # most sums are negative
    return Router(weight[1:], top_k, normalize, rule, weight[:1] if gated else None)


def assert_same_choice(actual, expected):
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("case", "dtype", "router_dtype"),
    [
        *((case, torch.float16, torch.float16) for case in CASES),
        ("GLM", torch.float16, torch.float32),
        ("Qwen3.5", torch.bfloat16, torch.float32),
        ("DeepSeek-V3", torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
def test_the_kernel_follows_the_reference(where, case, dtype, router_dtype):
    rows = 3 if CASES[case][0] <= 256 else 1  # the emulator is slow with many blocks
    x, router = (3 * torch.randn(rows, 132)).to(where, dtype), random_router(case, 132, where, router_dtype)
    norm = Norm((torch.randn(132) / 4).to(x), 0.5, 1.0)
    for each in (router, router._replace(lists_shared=True)):
        assert_same_choice(routing.route(x, each, norm), experts_plain.route(x.double(), each, norm))


def test_a_table_chooses_by_the_token(where):
    table, tokens = torch.randint(60, (50, 6), device=where), torch.tensor([49, 0, 7], dtype=torch.int32, device=where)
    router = random_router("DeepSeek-V4", 132, where)
    router = router._replace(rule=router.rule._replace(table=table), lists_shared=True)
    x = (torch.randn(3, 132) * torch.tensor([[1], [10], [25]])).to(where).half()  # both tails of the softplus
    choice = routing.route(x, router, None, tokens)
    assert torch.equal(choice[0][:, :6].long(), table[tokens])
    assert_same_choice(choice, experts_plain.route(x.double(), router, None, tokens))


def test_ties_nan_and_scores_that_underflow_still_give_different_experts(where):
    x = torch.tensor([0.0, -10.0, float("nan")], device=where).half()[:, None].expand(3, 64)
    sigmoid = Rule("sigmoid", torch.zeros(64, device=where), 2.0, 32, 2)
    ids, weights, _ = routing.route(x, Router(torch.ones(64, 64, device=where).half(), 4, True, sigmoid), None)
    assert ids.tolist() == [[0, 1, 2, 3]] * 3
    assert weights[:2].tolist() == [[0.5] * 4, [0.0] * 4]
    assert weights[2].isnan().all()


@pytest.mark.parametrize("rows", [0, 2, 130])
@pytest.mark.parametrize("lists_shared", [False, True])
def test_the_operator_compiles_whole_and_takes_any_rows(device, rows, lists_shared):
    x, router = torch.randn(rows, 64).to(device).half(), random_router("groups that straddle the lanes", 64, device)
    router = router._replace(lists_shared=lists_shared)
    compiled = torch.compile(lambda x: experts_ops.route(x, router), fullgraph=True, backend="eager")
    assert_same_choice(compiled(x), experts_plain.route(x.double(), router, None))
