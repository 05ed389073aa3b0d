"""Low-rank updates in the fused products, on the CPU and on a GPU or its emulator."""

import re
from dataclasses import replace

import pytest
import torch
from cuda_emulator import H100, RTX_3090, emulate
from torch.nn import functional
from trellis_cases import operands, random_layer

from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime import launch
from tailbite.runtime.device import Card
from tailbite.runtime.nvrtc import PACKAGE, compile_program
from tailbite.runtime.recording import record
from tailbite.trellis.format.reference import linear_reference
from tailbite.trellis.linear import cuda
from tailbite.trellis.linear.arguments import UpdateArguments, UpdatesArguments
from tailbite.trellis.linear.cpu_fused import Product
from tailbite.trellis.linear.cpu_low_rank import AdaptedProduct
from tailbite.trellis.linear.low_rank import AdaptedLinear
from tailbite.trellis.linear.plan import Format, adapted_plan


class Case:
    """`kind` is "norm", or "gate" with a residual. A rank of 0 leaves its layer without an update."""

    def __init__(self, rows, inputs, widths, ranks, kind, dtype, device="cpu"):
        def noise(*shape, size=1.0):
            return (torch.randn(shape) * size).to(device, dtype)

        self.layers = [random_layer(inputs, n, 4, "mul1", bias=True).to(device) for n in widths]
        self.pairs = [
            (noise(r, inputs, size=inputs**-0.5), noise(r, n, size=0.5)) for r, n in zip(ranks, widths, strict=True)
        ]
        self.updates = [
            AdaptedLinear(torch.nn.Identity(), *pair).update if len(pair[0]) else None for pair in self.pairs
        ]
        self.matrices = [cuda.Matrix(*operands(layer)[:4], layer.out_features) for layer in self.layers]
        self.x = noise(rows, inputs * (2 if kind == "gate" else 1), size=3)
        self.options = {"gate": Activation("silu")} if kind == "gate" else {"norm": Norm(noise(inputs), 5.0, 1.0)}
        self.residual = noise(rows, sum(widths)) if kind == "gate" else None

    def check(self, y):
        x = self.x.double()
        if norm := self.options.get("norm"):
            x = functional.rms_norm(x, x.shape[1:], norm.weight.double() + 1, 5.0)
        else:
            x = self.options["gate"](*x.chunk(2, 1))
        parts = zip(self.layers, self.pairs, strict=True)
        expected = torch.cat(
            [linear_reference(x, *operands(w)) + x @ a.double().T @ b.double() for w, (a, b) in parts], 1
        )
        expected += 0 if self.residual is None else self.residual
        limit = 4e-3 if y.dtype == torch.bfloat16 else 1e-3
        assert y.dtype == self.x.dtype and ((y - expected).norm(dim=1) < limit * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("rows", "inputs", "widths", "ranks", "kind", "dtype", "one_launch"),
    [
        (3, 576, (576, 190, 64), (16, 0, 5), "norm", torch.float16, True),
        (3, 576, (576, 190, 64), (1, 0, 20), "norm", torch.float16, True),
        (3, 576, (576, 190, 64), (0, 129, 2), "norm", torch.float16, False),
        (1, 8456, (132,), (16,), "gate", torch.bfloat16, True),
        (1, 200, (2100,), (3,), "gate", torch.bfloat16, True),
        (1, 200, (132,), (128,), "gate", torch.bfloat16, True),
        (5, 200, (132,), (16,), "gate", torch.float16, False),
        (9, 200, (132,), (250,), "gate", torch.float16, False),
    ],
)
def test_on_a_gpu(rows, inputs, widths, ranks, kind, dtype, one_launch, device, monkeypatch):
    if device.type == "cpu":
        emulate(monkeypatch, replace(H100, processors=8))
    launches, run = [], launch._launch
    monkeypatch.setattr(launch, "_launch", lambda *arguments: (launches.append(arguments), run(*arguments)))
    case = Case(rows, inputs, widths, ranks, kind, dtype, device)
    for _ in range(2):  # the second call may get the first one's scratch, and must find no letter in it
        before = case.x.normal_(0, 3).clone()
        case.check(cuda.adapted(case.x, case.matrices, "mul1", case.updates, residual=case.residual, **case.options))
        assert torch.equal(case.x, before)
    assert (len(launches) == 2) == one_launch


@pytest.mark.parametrize(
    ("widths", "ranks", "kind", "dtype"),
    [
        ((576, 190, 64), (16, 0, 5), "norm", torch.float32),
        ((1100,), (130,), "gate", torch.float32),
        ((64, 64), (0, 1), "gate", torch.bfloat16),
    ],
)
def test_on_a_cpu(widths, ranks, kind, dtype):
    case = Case(3, 300, widths, ranks, kind, dtype)
    product = AdaptedProduct(Product(case.matrices, "mul1", **case.options), case.updates, widths)
    case.check(product(case.x, case.residual))


def test_a_replay_reads_the_inputs_anew():
    case = Case(2, 256, (256,), (8,), "norm", torch.float32)
    product = AdaptedProduct(Product(case.matrices, "mul1", **case.options), case.updates, [256])
    y, replay = record(lambda: product(case.x))
    case.x.normal_()
    replay()
    case.check(y)


@pytest.mark.parametrize(
    "card", [RTX_3090, H100, Card("B200", (10, 0), 148, 227 << 10), Card("RTX 5090", (12, 0), 170, 99 << 10)], ids=str
)
def test_one_launch_serves_a_llama_and_compiles(card):
    pytest.importorskip("cuda.bindings")
    shapes = (4096, (4096,), "bare"), (4096, (14336, 14336), "norm"), (14336, (4096,), "silu")
    for k, widths, kind in (*shapes, (4096, (4096, 1024, 1024), "norm")):
        plan = adapted_plan(1, k, widths, (16,) * len(widths), Format(4, "mul1", True, kind), card)
        assert plan.shares[-1][0] == card.processors and plan.product.shared_bytes <= card.shared_bytes
    assert compile_program(plan.product.program, card.capability).startswith(b"\x7fELF")


@pytest.mark.parametrize(("fields", "name"), [(UpdateArguments, "Update"), (UpdatesArguments, "Updates")])
def test_a_record_has_the_fields_of_its_struct(fields, name):
    source = re.sub("//.*", "", (PACKAGE / "trellis/linear/low_rank.cuh").read_text(encoding="utf-8"))
    body = re.search(rf"struct {name} {{(.*?)}}", source, re.DOTALL)[1]
    assert tuple(re.findall(r"(\w+)(?:\[\w+\])?[,;]", body)) == fields._fields
