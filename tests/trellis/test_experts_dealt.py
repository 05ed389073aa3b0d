"""The kernel that runs both products of the experts for a batch of decodes, against the definition in float64."""

from dataclasses import replace

import pytest
import torch
from cuda_emulator import H100, RTX_3090, emulate

from tailbite.bench.random_experts import random_experts
from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime import device as devices
from tailbite.runtime.nvrtc import compile_program
from tailbite.trellis.experts import cuda as experts_cuda
from tailbite.trellis.experts import plain
from tailbite.trellis.experts.dealt import launch as dealt
from tailbite.trellis.experts.grouped import launch as grouped
from tailbite.trellis.format.reference import linear_reference

gpu = pytest.mark.gpu
BOUND = {torch.float16: 1.2e-3, torch.bfloat16: 8e-3}  # three roundings to the type
SMALL = replace(H100, processors=3)
CLAMPED = Activation("silu", limit=1.5, sharpness=1.702, lift=1.0)


class Case:
    """With `listed`, each row's last choice is an expert that lies apart. With `absent`, a third are in no stack."""

    def __init__(
        self, device, count, hidden, inner, top_k, rows, *, listed=False, absent=False, normed=True,
        dtype=torch.float16, down_bits=None, **form,
    ):  # fmt: skip
        def coded(count, **other):
            experts = random_experts(count, hidden, inner, device=device, **form | other).stacks()[0]
            if down_bits and "bits" not in other:
                return experts._replace(down=coded(count, **other, bits=down_bits).down)
            return experts

        numbers = (torch.randperm(count + count // 2) - count // 2).clamp(min=-1).int().to(device) if absent else None
        self.experts = coded(count)._replace(numbers=numbers, extra=coded(1, biased=False).stacks if listed else ())
        self.x, self.residual = torch.empty(2, rows, hidden, dtype=dtype, device=device)
        self.ids = torch.empty(rows, top_k + listed, dtype=torch.int64 if absent else torch.int32, device=device)
        self.weights = torch.rand(rows, top_k + listed, device=device) + 0.1
        self.norm = Norm((torch.randn(hidden, device=device) / 4).to(dtype), 0.1, 1.0) if normed else None
        self.draw()

    def draw(self, skew=1):
        """New rows and choices. The greater the `skew`, the more they favour some experts."""
        listed = bool(self.experts.extra)
        rows, top_k, count = len(self.x), self.ids.shape[1] - listed, self.experts.known - listed
        self.x.normal_(), self.residual.normal_(0, 0.1), self.ids.fill_(count)
        self.ids[:, :top_k] = (torch.rand(rows, count) + torch.linspace(0, skew, count)).topk(top_k).indices

    def plan(self, card):
        return dealt.plan(self.x, self.ids.numel(), self.experts, self.norm, card)

    def run(self):
        card = devices.card(self.x.device) if self.x.is_cuda else SMALL
        if not card.is_hopper:
            pytest.skip("only sm_90 takes this kernel")
        assert self.plan(card) and not grouped.serves(self.ids, self.experts)
        return experts_cuda.mix(self.x, self.ids, self.weights, self.experts, self.norm, self.residual, False)

    def assert_near(self, y, rows=slice(None)):
        x, ids, weights, residual = (each[rows] for each in (self.x.double(), self.ids, self.weights, self.residual))
        expected = plain.mix(linear_reference, x, ids, weights, self.experts, self.norm, residual)
        assert y.dtype == self.x.dtype
        assert ((y[rows] - expected).norm(dim=1) <= BOUND[y.dtype] * expected.norm(dim=1)).all()


@pytest.fixture
def where(device, monkeypatch):
    """Where the kernel also takes experts that are too small for it to be quick."""
    monkeypatch.setattr(dealt, "_LEAST_WIDTH", 0)
    monkeypatch.setattr(dealt, "_LEAST_JOBS", 0)
    if device.type == "cpu":
        emulate(monkeypatch, SMALL)
    return device


SMALL_CASES = {
    "a listed expert, biases and two rates": (
        (2, 260, 136, 1, 5),
        {"listed": True, "biased": True, "down_bits": 2.5, "activation": CLAMPED},
    ),
    "absent experts, with no gate and no norm": (
        (2, 72, 600, 2, 2),
        {
            "absent": True, "normed": False, "dtype": torch.bfloat16, "codebook": "mcg",
            "activation": Activation("relu2", gated=False), "gated": False,
        },
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SMALL_CASES)
def test_the_kernel_follows_the_definition(where, name):
    sizes, options = SMALL_CASES[name]
    case = Case(where, *sizes, **options)
    case.assert_near(case.run())


def test_odd_rows_and_choices_stay_in_their_rows(where):
    case = Case(where, 3, 120, 72, 3, 4, dtype=torch.bfloat16)
    case.ids.copy_(torch.tensor([[1, 1, 1], [1, 0, -1], [3, -5, 1 << 20], [1, 0, 1]]))
    case.x[1, 7], case.x[3] = torch.nan, case.x[3] * 1e15
    y = case.run()
    assert y[1].isnan().all() and torch.equal(y[2], case.residual[2])
    case.assert_near(y, [0, 3])
    case.ids.fill_(-1)
    assert torch.equal(case.run(), case.residual)


REAL_CASES = {  # some with fewer experts
    "Qwen3-30B-A3B": ((128, 2048, 768, 8, 16), {}),
    "the most pairs, and absent experts": ((200, 2048, 512, 8, 128), {"absent": True}),
    "Qwen3.5-35B-A3B": ((256, 2048, 512, 8, 7), {"listed": True, "dtype": torch.bfloat16}),
    "Gemma 4": ((64, 2816, 704, 8, 9), {"activation": Activation("gelu_tanh"), "bits": 3, "codebook": "mcg"}),
    "GPT-OSS": ((12, 2880, 2880, 4, 6), {"activation": CLAMPED, "biased": True}),
    "GLM": ((24, 2048, 1536, 4, 13), {"listed": True, "down_bits": 5}),
}


@gpu
@pytest.mark.parametrize("name", REAL_CASES)
def test_captured_launches_follow_new_choices_and_repeat_their_bits(name):
    """Each launch finds the scratch of the one before, so a letter that was not wiped would show."""
    sizes, options = REAL_CASES[name]
    case, graph = Case(torch.device("cuda"), *sizes, **options), torch.cuda.CUDAGraph()

    def run():
        case.x.neg_(), case.ids.copy_(case.ids.flip(0))
        outputs.append(case.run())

    outputs = []
    run(), outputs.clear()
    with torch.cuda.graph(graph):
        for _ in range(12):
            run()
    for skew in 0, 100, 0.3:
        for _ in range(10):
            case.draw(skew)
            graph.replay()
            assert all(torch.equal(y, outputs[i % 2]) for i, y in enumerate(outputs))
        case.assert_near(outputs[-1], slice(-3, None))


def test_an_interrupted_call_leaves_no_letters_in_its_scratch(where, monkeypatch):
    left = []

    def interrupted(*arguments):
        left.append(letters := arguments[-1])
        assert letters.any()
        raise KeyboardInterrupt

    monkeypatch.setattr(experts_cuda, "_combine", interrupted)
    sizes, options = SMALL_CASES["absent experts, with no gate and no norm"]
    with pytest.raises(KeyboardInterrupt):
        Case(where, *sizes, **options | {"absent": False}).run()
    assert not left[0].any()


def test_what_the_kernel_cannot_do_or_does_slowly_has_no_plan():
    def plan(*sizes, card=H100, **options):
        return Case(torch.device("meta"), *sizes, **options).plan(card)

    assert plan(256, 2048, 512, 8, 128) and plan(128, 2048, 768, 8, 16, bits=8)
    assert plan(256, 2048, 512, 8, 129) is None  # a block's table of pairs would overflow
    assert plan(128, 2048, 768, 8, 16, card=SMALL) is None  # and here that of jobs
    assert plan(128, 2048, 768, 8, 4) is None
    assert plan(128, 2048, 768, 8, 16, card=RTX_3090) is None
    assert plan(8, 4096, 14336, 2, 16) is None
    assert plan(128, 2048, 768, 8, 16, activation=lambda gate, up: gate * up) is None


def test_the_kernel_compiles(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("TAILBITE_CACHE", str(tmp_path))
    sizes, options = REAL_CASES["GLM"]
    kernel = Case(torch.device("meta"), *sizes, **options).plan(H100)
    assert compile_program(kernel.program, H100.capability).startswith(b"\x7fELF")
