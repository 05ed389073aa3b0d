"""The CPU's kernels for experts, against the definition on the reference product."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from trellis_cases import TOLERANCE, random_layer

from tailbite.bench.random_experts import random_experts
from tailbite.rowwise.reference import Norm
from tailbite.runtime.recording import record
from tailbite.trellis.experts import cpu, plain
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.ops import mix, route
from tailbite.trellis.format.reference import linear_reference


def assert_follows_the_definition(y, x, ids, weights, experts, norm=None, residual=None, shared=None):
    expected = plain.mix(linear_reference, x.double(), ids, weights, experts, norm, residual, shared)
    assert ((y - expected).norm(dim=1) <= TOLERANCE[y.dtype] * expected.norm(dim=1)).all()


@given(st.integers(1, 40), st.integers(1, 3), st.booleans(), st.sampled_from([torch.int32, torch.int64]))
def test_any_choices_with_all_that_a_mixture_adds(rows, top_k, biased, kind):
    (experts,), x = random_experts(3, 136, 72, biased=biased).stacks(), torch.randn(rows, 136)
    ids, weights = torch.randint(-1, 5, (rows, top_k), dtype=kind), torch.rand(rows, top_k)  # some name no expert
    norm, shared = Norm(torch.randn(136), 0.5, 1.0), plain.Shared(torch.randn_like(x), torch.rand(rows))
    y = mix(x, ids, weights, experts, norm=norm, residual=x, shared=shared)
    assert_follows_the_definition(y, x, ids, weights, experts, norm, x, shared)


@pytest.mark.parametrize("turn", [1000, 70])
def test_more_rows_for_an_expert_than_a_group_holds(turn, monkeypatch):
    monkeypatch.setattr(cpu, "_PAIR_BYTES", 4 * 2 * 128 * turn)
    (experts,), x = random_experts(2, 128, 128).stacks(), torch.randn(300, 128)
    ids, weights = (torch.rand(300, 2) < 0.1).long(), torch.rand(300, 2)
    y = cpu.mix(x, ids, weights, experts, None, x, None)
    assert_follows_the_definition(y, x, ids, weights, experts, None, x)
    assert torch.equal(y[-1:], mix(x[-1:], ids[-1:], weights[-1:], experts, residual=x[-1:]))


def test_projections_of_different_formats_and_a_bad_row():
    formats = (4, "mcg"), (3, "mul1"), (4, "mul1")
    (experts,) = TrellisExperts.of([[random_layer(128, 128, *each) for each in formats] for _ in range(2)]).stacks()
    x, ids, weights = torch.randn(4, 128), torch.tensor([[0], [1], [0], [2**32]]), torch.ones(4, 1)
    x[0, 5] = torch.inf
    y = mix(x, ids, weights, experts)
    assert y[0].isnan().all() and not y[3].any()
    assert_follows_the_definition(y[1:], x[1:], ids[1:], weights[1:], experts)


def test_a_replay_follows_new_choices():
    (experts,), x = random_experts(8, 128, 128).stacks(), torch.randn(6, 128)
    router = plain.Router(torch.randn(8, 128), 2, True)
    y, replay = record(lambda: mix(x, *route(x, router)[:2], experts))
    x.normal_()
    replay()
    assert_follows_the_definition(y, x, *route(x, router)[:2], experts)
