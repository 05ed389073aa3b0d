"""Experts and routers for many rows, against float64."""

from dataclasses import replace

import pytest
import torch
from cuda_emulator import H100, RTX_3090, emulate
from hypothesis import given, settings
from hypothesis import strategies as st
from trellis.test_experts import FORMS, assert_near, choices, expected_mix, mixed_experts, normed, random_norm
from trellis.test_routers import CASES, random_router

from tailbite.bench.random_experts import random_experts
from tailbite.rowwise.reference import Activation
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import compile_program
from tailbite.trellis.experts import cuda as experts_cuda
from tailbite.trellis.experts import plain as experts_plain
from tailbite.trellis.experts import routing
from tailbite.trellis.experts.grouped import launch, plan
from tailbite.trellis.experts.plain import Shared

gpu = pytest.mark.gpu


@pytest.fixture
def card():
    return H100


@pytest.fixture
def where(device, card, monkeypatch):
    if device.type == "cpu":
        emulate(monkeypatch, replace(card, processors=2))
    elif not card.is_hopper:
        monkeypatch.setattr(launch, "card", lambda _device: card)
    return device


@pytest.fixture
def launches(monkeypatch):
    names, real = [], Kernel.launch
    monkeypatch.setattr(Kernel, "launch", lambda self, *given: names.append(self.name) or real(self, *given))
    return names


def mix(module, x, ids, weights, norm=None, residual=None, shared=None):
    for experts in module.stacks():
        assert launch.serves(ids, experts)
        residual = experts_cuda.mix(x, ids, weights, experts, norm, residual, False, shared)
    return residual


@pytest.mark.parametrize(("card", "rows"), [(H100, 340), (RTX_3090, 140)], ids=["own", "portable"])
def test_skewed_choices_with_all_that_surrounds_them(where, rows):
    module = random_experts(5, 120, 200, device=where, **FORMS["GPT-OSS"])
    x, outputs = torch.randn(2, rows, 120, device=where).half()
    ids, weights = torch.randint(2, 5, (rows, 2), device=where), torch.rand(rows, 2, device=where) + 0.1
    ids[:, 0] = 1  # which takes every row, and expert 0 none
    ids[0, 1], ids[1, 1], ids[2] = 2**32 + 1, 1, torch.tensor([-1, 5])
    norm, gates = random_norm(x), torch.rand(rows, device=where)
    y = mix(module, x, ids, weights, norm, x, Shared(outputs, gates))
    assert_near(y, x + outputs.double() * gates[:, None] + expected_mix(module, normed(x, norm), ids, weights))


def test_banks_and_halves_whose_rates_differ(where):
    module, x = mixed_experts().to(where, torch.bfloat16), torch.randn(12, 120, device=where).bfloat16()
    ids, weights = choices(12, 2, 5, where)
    assert_near(mix(module, x, ids.int(), weights), expected_mix(module, x, ids, weights))


def test_rows_of_any_size_keep_their_digits_and_harm_no_other(where):
    module, x = random_experts(2, 120, 200, device=where), torch.randn(20, 120, device=where).bfloat16()
    ids, weights = choices(20, 2, 2, where)
    before = mix(module, x, ids, weights)
    x[:4] *= torch.tensor([1e-12, 1e-6, 1e6, 1e15], device=where)[:, None]
    x[4, 3], x[5], x[6, 0], x[7, 9], x[8] = 1e9, 0, float("nan"), float("inf"), 3e38
    y = mix(module, x, ids, weights)
    assert_near(y[:6], expected_mix(module, x[:6], ids[:6], weights[:6]))
    assert y[6:8].isnan().all()
    assert torch.equal(y[9:], before[9:])


def test_rows_that_are_taken_in_turns_give_the_same_bits(where, launches, monkeypatch):
    module, x = random_experts(2, 120, 200, device=where), torch.randn(20, 120, device=where).bfloat16()
    given = module, x, *choices(20, 2, 2, where), None, x, Shared(x.flip(0), torch.rand(20, device=where))
    at_once = mix(*given)
    monkeypatch.setattr(plan, "_MOST_PAIRS", 15)
    assert torch.equal(mix(*given), at_once) and launches.count("collect") == 1 + 3


RATES = [("mul1", bits) for bits in (1, 1.5, 2.5, 3, 3.5)] + [("mcg", 2), ("mcg", 5), ("mcg", 7), ("3inst", 6)]


@gpu
@pytest.mark.parametrize("card", [H100, RTX_3090], ids=["own", "portable"])
@pytest.mark.parametrize(
    ("codebook", "bits", "rows"),
    [*((*rate, 70) for rate in RATES), ("3inst", 8, 70), ("mcg", 8, 700), ("mul1", 2.5, 700)],
)
def test_every_rate(card, codebook, bits, rows, monkeypatch):
    if not card.is_hopper:
        monkeypatch.setattr(launch, "card", lambda _device: card)
    module = random_experts(4, 384, 256, bits=bits, codebook=codebook, device="cuda")
    x, (ids, weights) = torch.randn(rows, 384, device="cuda").half(), choices(rows, 2, 4, "cuda")
    assert_near(mix(module, x, ids, weights), expected_mix(module, x, ids, weights))


@gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("count", "hidden", "inner", "top_k", "rows", "form"),
    [
        (8, 2880, 2880, 4, 900, FORMS["GPT-OSS"]),
        (16, 2816, 704, 10, 300, {"activation": Activation("gelu_tanh")}),
        (512, 1024, 132, 22, 4000, FORMS["Nemotron-H"]),
        (2, 4224, 8320, 1, 100, {"activation": Activation("silu", limit=1.0)}),
    ],
)
def test_real_widths_give_the_same_bits_every_time(count, hidden, inner, top_k, rows, form, dtype):
    module, x = random_experts(count, hidden, inner, device="cuda", **form), torch.randn(rows, hidden).to("cuda", dtype)
    (ids, weights), norm = choices(rows, top_k, count, "cuda"), random_norm(x)
    y = mix(module, x, ids, weights, norm)
    assert_near(y, expected_mix(module, normed(x, norm), ids, weights))
    assert all(torch.equal(y, mix(module, x, ids, weights, norm)) for _ in range(10))


def form(count=8, hidden=2048, inner=768, top_k=2, bits=4, codebook="mul1"):
    codings = (plan.Coding(bits, codebook, True),) * 3
    return plan.Form(count, count, hidden, inner, top_k, codings, Activation("silu"), True, True)


@settings(max_examples=200)
@given(st.data(), st.integers(1, 1024), st.integers(1, 8), st.integers(1, 1 << 15), st.sampled_from([H100, RTX_3090]))
def test_a_plan_fits_the_card_and_bounds_its_scratch(data, count, bits, rows, card):
    hidden, inner = (4 * data.draw(st.integers(1, plan.MOST_WIDTH // 4)) for _ in range(2))
    given = form(count, hidden, inner, data.draw(st.integers(1, 32)), bits)
    planned = plan.plan(given, min(rows, plan.most_rows(given)), card)
    assert planned.scratch.end <= 512e6
    for kernel, _ in planned.spread, planned.activate, planned.down:
        assert kernel.shared_bytes <= card.shared_bytes and kernel.threads <= 1024
    assert dict(planned.down.kernel.program.constants)["STAGES"] >= 2


@pytest.mark.parametrize(("case", "router_dtype"), [("Gemma 4", torch.float16), ("DeepSeek-V4", torch.float32)])
def test_the_router_follows_the_reference(where, launches, case, router_dtype):
    x, router = (3 * torch.randn(131, 136)).to(where).half(), random_router(case, 136, where, router_dtype)
    norm, tokens = random_norm(x), torch.randint(50, (131,), dtype=torch.int32, device=where)
    if router.rule.kind == "root":
        table = torch.randint(60, (50, 6), device=where)
        router = router._replace(rule=router.rule._replace(table=table), lists_shared=True)
    ids, *rest = routing.route(x, router, norm, tokens)
    expected, *others = experts_plain.route(x.double(), router, norm, tokens)
    assert torch.equal(ids, expected) and launches == ["make_scores", "choose_rows"]
    torch.testing.assert_close(rest, others, rtol=1e-4, atol=0)


@gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_router_leaves_the_reference_only_at_near_ties(case, dtype):
    x, router = torch.randn(3000, 2880).to("cuda", dtype), random_router(case, 2880, "cuda", dtype)
    x[0, 0], norm = float("nan"), random_norm(x)
    ids, weights, gates = routing.route(x, router, norm)
    expected, their_weights, their_gates = experts_plain.route(x[1:].double(), router, norm)
    same = (ids[1:] == expected).all(1)
    assert same.float().mean() > 0.99 and len(ids[0].unique()) == router.top_k
    torch.testing.assert_close(weights[1:][same], their_weights[same], rtol=1e-4, atol=0)
    torch.testing.assert_close(None if gates is None else gates[1:], their_gates, rtol=1e-4, atol=0)


def test_the_hopper_product_compiles():
    pytest.importorskip("cuda.bindings")
    kernel = plan.plan(form(bits=8, codebook="mcg"), 100, H100).down.kernel
    assert compile_program(kernel.program, H100.capability).startswith(b"\x7fELF")
