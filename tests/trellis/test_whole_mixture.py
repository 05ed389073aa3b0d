"""The kernel that runs a whole mixture for few rows, against the definition in float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from cuda_emulator import H100, RTX_3090, emulate

from tailbite.bench.random_experts import random_experts
from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime import device as devices
from tailbite.runtime.nvrtc import compile_program
from tailbite.trellis.experts import plain
from tailbite.trellis.experts.plain import Router, Rule, Shared
from tailbite.trellis.experts.whole import launch as whole
from tailbite.trellis.format.reference import linear_reference

gpu = pytest.mark.gpu
BOUND = {torch.float16: 6e-4, torch.bfloat16: 4e-3}  # under mul1, the result alone is rounded
ROUNDED_INPUTS = 4e-4  # under other codebooks, so are both products' inputs, to fp16
SMALL = replace(H100, processors=7)
CLAMPED = Activation("silu", limit=1.5, sharpness=1.702, lift=1.0)


class Case:
    """`shared` is None, "listed" or "apart". `rule` is a Rule's kind and its fields after the numbers."""

    def __init__(
        self, device, count, hidden, inner, top_k, *, rows=1, rule=None, hashed=False, shared=None, normed=True,
        dtype=torch.float16, wide=False, down_bits=None, **form,
    ):  # fmt: skip
        def bank(count, **other):
            return random_experts(count, hidden, inner, device=device, **form | other).stacks()[0]

        def coded(count, **other):
            experts = bank(count, **other)
            return experts._replace(down=bank(count, **other, bits=down_bits).down) if down_bits else experts

        def randn(*shape):
            return torch.randn(shape, device=device)

        self.experts = coded(count)._replace(extra=coded(1, biased=False).stacks if shared == "listed" else ())
        table = torch.rand(9, count, device=device).topk(top_k).indices if hashed else None
        rule = Rule(rule[0], randn(count) / 4 + 1, *rule[1:], table=table) if rule else Rule()
        weight = (randn(count + 1, hidden) / hidden**0.5).to(torch.float32 if wide else dtype)
        gate = weight[:1] if shared and not wide else None
        self.router = Router(weight[1:], top_k, normed, rule, gate, shared == "listed")
        self.x, residual, outputs = randn(3, rows, hidden).to(dtype)
        router_norm, norm = (Norm((randn(hidden) / 4).to(dtype), epsilon, 1.0) for epsilon in (0.5, 0.1))
        self.options = {"router_norm": router_norm, "norm": norm, "residual": residual} if normed else {}
        self.options["shared"] = outputs if shared == "apart" else None
        self.options["tokens"] = torch.randint(9, (rows,), dtype=torch.int32, device=device) if hashed else None

    def plan(self, card):
        return whole.plan(len(self.x), self.x.dtype, self.router, self.experts, card)

    def run(self):
        card = devices.card(self.x.device) if self.x.is_cuda else SMALL
        if not card.is_hopper:
            pytest.skip("only sm_90 takes this kernel")
        plan = self.plan(card)
        return whole.run(plan, self.x, self.router, self.experts, **self.options)

    def assert_near(self, y, choice=None):
        x, option = self.x.double(), self.options.get
        ids, weights, gates = choice or plain.route(x, self.router, option("router_norm"), option("tokens"))
        shared = None if option("shared") is None else Shared(option("shared"), gates)
        expected = plain.mix(
            linear_reference, x, ids, weights, self.experts, option("norm"), option("residual"), shared
        )
        assert y.dtype == self.x.dtype
        bound = BOUND[y.dtype] + ROUNDED_INPUTS * (self.experts.down.codebook != "mul1")
        assert ((y - expected).norm(dim=1) <= bound * expected.norm(dim=1)).all()


@pytest.fixture
def where(device, monkeypatch):
    if device.type == "cpu":
        emulate(monkeypatch, SMALL)
    return device


SMALL_CASES = {
    "a listed expert, and two rates": ((70, 260, 264, 2), {"shared": "listed", "down_bits": 2.5, "biased": True}),
    "groups, clamps and a shared expert apart": (
        (12, 120, 72, 3),
        {"rows": 2, "rule": ("sigmoid", 1.5, 4, 2), "shared": "apart", "activation": CLAMPED, "codebook": "mcg"},
    ),
    "a table, with no gate and no norm": (
        (5, 900, 72, 2),
        {
            "rule": ("root", 1.5), "hashed": True, "wide": True, "normed": False, "dtype": torch.bfloat16,
            "activation": Activation("relu2", gated=False), "gated": False,
        },
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SMALL_CASES)
def test_the_kernel_follows_the_definition(where, name):
    sizes, options = SMALL_CASES[name]
    case = Case(where, *sizes, **options)
    case.assert_near(case.run())


def test_ties_give_different_experts_and_nan_stays_in_its_row(where):
    case = Case(where, 40, 120, 72, 3, rows=2, normed=False)
    case.router.weight.zero_()[[4, 36]] = (
        case.x[0] / 120
    )  # these two tie for the first place, and all others for the third
    case.x[1, 5] = torch.nan
    y, scores = case.run(), (case.x[:1].double() @ case.router.weight.double().T).softmax(1)
    assert y[1].isnan().all()
    case.x, ids = case.x[:1], torch.tensor([[4, 36, 0]], device=where)
    case.assert_near(y[:1], (ids, scores.gather(1, ids), None))


REAL_CASES = {  # with fewer experts
    "Qwen3-30B-A3B": ((128, 2048, 768, 8), {}),
    "Qwen3.5-35B-A3B": ((256, 2048, 512, 8), {"shared": "listed", "dtype": torch.bfloat16}),
    "Gemma 4": ((32, 2816, 704, 8), {"rule": ("scaled", 0.3), "activation": Activation("gelu_tanh"), "bits": 3}),
    "GPT-OSS": ((8, 2880, 2880, 4), {"rule": ("biased",), "activation": CLAMPED, "biased": True}),
    "GLM": ((16, 2048, 1536, 4), {"rule": ("sigmoid", 1.8), "wide": True, "shared": "listed", "down_bits": 5}),
    "DeepSeek-V4": ((8, 4096, 2048, 6), {"rule": ("root", 1.5), "hashed": True, "shared": "listed"}),
}


@gpu
@pytest.mark.parametrize(("name", "rows"), [*((name, 1) for name in REAL_CASES), ("Qwen3-30B-A3B", 3), ("GLM", 4)])
def test_captured_launches_follow_new_rows_and_repeat_their_bits(name, rows):
    """Each launch finds the mail of the one before, so a letter that was not wiped would show."""
    sizes, options = REAL_CASES[name]
    case, graph = Case(torch.device("cuda"), *sizes, rows=rows, **options), torch.cuda.CUDAGraph()
    inputs = torch.randn(2, *case.x.shape).to(case.x)

    def run(x):
        case.x = x
        return case.run()

    run(inputs[0])
    with torch.cuda.graph(graph):
        outputs = [run(inputs[i % 2]) for i in range(40)]
    for _ in range(50):
        inputs.normal_()
        graph.replay()
        assert all(torch.equal(y, outputs[i % 2]) for i, y in enumerate(outputs))
    case.assert_near(outputs[-1])


def test_what_one_launch_cannot_do_has_no_plan():
    case = partial(Case, torch.device("meta"))
    assert case(128, 2048, 768, 8, rows=4).plan(H100).grid == (4, 8, 4)
    assert case(128, 2048, 768, 8, rows=5).plan(H100) is None
    assert case(128, 2048, 768, 8).plan(SMALL) is None  # each choice needs a processor
    assert case(128, 2048, 768, 8).plan(RTX_3090) is None
    assert case(8, 4096, 14336, 2).plan(H100) is None  # its inputs do not fit
    assert case(8, 128, 128, 2, activation=lambda gate, up: gate * up).plan(H100) is None
    usual, other = case(8, 128, 128, 2), case(8, 128, 128, 2, bits=3, codebook="mcg").experts
    for change in {"numbers": torch.arange(8)}, {"down": other.down}, {"up": other.up._replace(codebook="mul1")}:
        assert whole.plan(1, torch.float16, usual.router, usual.experts._replace(**change), H100) is None


@pytest.mark.parametrize(("name", "capability"), [("Qwen3.5-35B-A3B", (8, 0)), ("GLM", (9, 0))])
def test_the_kernel_compiles(name, capability, tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("TAILBITE_CACHE", str(tmp_path))
    sizes, options = REAL_CASES[name]
    plan = Case(torch.device("meta"), *sizes, **options).plan(H100)
    assert compile_program(plan.kernel.program, capability).startswith(b"\x7fELF")
