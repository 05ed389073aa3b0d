from dataclasses import replace
from functools import partial

import pytest
import torch
from cuda_emulator import H100, RTX_3090, emulate
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from trellis_cases import random_layer

from tailbite.bench.random_experts import random_experts
from tailbite.errors import InputError, UnsupportedError
from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import compile_program
from tailbite.trellis.experts import cuda as experts_cuda
from tailbite.trellis.experts import ops as experts_ops
from tailbite.trellis.experts import routing
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.plain import RULES, Experts, Router, Shared, Stack
from tailbite.trellis.format.reference import decode_weight
from tailbite.trellis.linear import cuda as linear_cuda
from tailbite.trellis.linear.plan import Format, fused_plan

gpu = pytest.mark.gpu
BOUND = {torch.float16: 2e-3, torch.bfloat16: 1.2e-2}  # four roundings to the type


def normed(x, norm):
    if norm is None:
        return x.double()
    return functional.rms_norm(x.double(), x.shape[1:], norm.weight.double() + norm.offset, norm.epsilon)


def random_norm(x):
    return Norm(torch.randn_like(x[0]) / 4, 0.5, 1.0)


def decoded_product(stack, at, x, width):
    y = x @ decode_weight(*(tensor[at] for tensor in stack[:3]), stack.codebook, torch.float64)[: x.shape[1], :width]
    return y if stack.bias is None else y + stack.bias[at, :width]


def expected_mix(module, x, ids, weights):
    """Every expert on every row, from decoded weights in float64."""
    y = torch.zeros_like(x, dtype=torch.float64)
    for experts in module.stacks():
        for name, at in enumerate(range(experts.known) if experts.numbers is None else experts.numbers.tolist()):
            if at >= 0 and (ids == name).any():
                *firsts, down = (partial(decoded_product, stack, at) for stack in experts.stacks)
                middle = module.activation(*(first(x.double(), module.inner) for first in firsts))
                y += (weights * (ids == name)).sum(1, keepdim=True) * down(middle, module.hidden)
    return y


def choices(rows, top_k, count, device):
    ids = (torch.rand(rows, count) ** torch.linspace(0.2, 2, count)).topk(top_k).indices  # some experts are favourites
    return ids.to(device), torch.rand(rows, top_k, device=device) + 0.1


def assert_near(y, expected):
    assert ((y - expected).norm(dim=1) <= BOUND[y.dtype] * expected.norm(dim=1)).all()


def mixed_experts(activation="silu"):
    rates = [(4, 4, 4), (4, 3, 4), (4, 4, 4), (4, 4, 4), (4, 3, 4)]
    shapes = (120, 200), (120, 200), (200, 120)
    experts = [[random_layer(*shape, bits, "mul1") for shape, bits in zip(shapes, own, strict=True)] for own in rates]
    return TrellisExperts.of(experts, activation=activation)


@pytest.fixture
def where(device, monkeypatch):
    """The CUDA kernels, in the emulator or on a GPU."""
    if device.type == "cpu":
        emulate(monkeypatch, replace(H100, processors=6))
    return device


@pytest.mark.parametrize(
    ("rows", "hidden", "count", "top_k", "normalize", "with_norm"),
    [
        (1, 2180, 61, 4, False, True),
        (3, 128, 8, 2, True, False),
        (1, 64, 300, 32, True, True),
        (129, 64, 5, 5, False, True),
    ],
)
def test_the_router_takes_the_likeliest(where, rows, hidden, count, top_k, normalize, with_norm):
    x, router = (
        torch.randn(rows, hidden, device=where).half(),
        (torch.randn(count, hidden) / hidden**0.5).half().to(where),
    )
    norm = random_norm(x) if with_norm else None
    best, expected = (normed(x, norm) @ router.double().T).softmax(1).topk(top_k)
    ids, weights, _ = routing.route(x, Router(router, top_k, normalize), norm)
    assert torch.equal(ids.long(), expected)
    assert weights.double().allclose(best / best.sum(1, keepdim=True) if normalize else best, rtol=1e-4)


def test_ties_and_nan_still_give_different_experts(where):
    x = torch.tensor([0.0, float("nan"), -float("nan")], device=where).half()[:, None].expand(3, 64)
    ids, weights, _ = routing.route(x, Router(torch.ones(20, 64, device=where).half(), 4, True), None)
    assert ids.tolist() == [[0, 1, 2, 3]] * 3
    assert weights[0].tolist() == [0.25] * 4
    assert weights[1:].isnan().all()


@pytest.mark.parametrize(("rows", "trusted"), [(1, True), (2, False), (11, False)])
def test_kernels_mix_behind_a_norm_and_before_a_residual(where, monkeypatch, rows, trusted):
    monkeypatch.setattr(experts_cuda, "_MOST_PAIRS", 12)
    module, x = random_experts(8, 120, 72, device=where), torch.randn(rows, 240, device=where).half()[:, ::2]
    (ids, weights), norm = choices(rows, 2, 8, where), random_norm(x)
    if not trusted:
        ids[0, 0], ids[-1] = 2**32 + 1, torch.tensor([-1, 8])
    experts = module.stacks()[0]
    y = experts_cuda.mix(x, ids.int() if trusted else ids, weights, experts, norm, x, trusted)
    assert_near(y, x + expected_mix(module, normed(x, norm), ids, weights))


def test_groups_that_are_taken_in_turns_give_the_same_bits(where, monkeypatch):
    module, x = random_experts(5, 120, 72, device=where), torch.randn(10, 120, device=where).half()
    mix = partial(experts_cuda.mix, x, *choices(10, 2, 5, where), module.stacks()[0], None, None, False)
    at_once, seen, launch = mix(), [], Kernel.launch
    monkeypatch.setattr(linear_cuda, "_SCRATCH_BYTES", 1)
    monkeypatch.setattr(linear_cuda, "_LEAST_GROUPS", 2)
    monkeypatch.setattr(Kernel, "launch", lambda self, *given: seen.append(self) or launch(self, *given))
    assert torch.equal(mix(), at_once) and len(seen) == 2 + 2 * 3 * 3  # three turns of each product's three kernels


@pytest.mark.parametrize(("rows", "gated"), [(1, False), (3, True)])
def test_kernels_add_a_shared_expert(where, monkeypatch, rows, gated):
    monkeypatch.setattr(experts_cuda, "_MOST_PAIRS", 2)  # a turn for each row
    module, (x, outputs) = random_experts(8, 120, 72, device=where), torch.randn(2, rows, 120, device=where).half()
    (ids, weights), norm, gates = choices(rows, 2, 8, where), random_norm(x), torch.rand(rows, device=where)
    shared = Shared(outputs, gates if gated else None)
    y = experts_cuda.mix(x, ids.int(), weights, module.stacks()[0], norm, x, True, shared)
    added = outputs.double() * gates[:, None] if gated else outputs.double()
    assert_near(y, x + added + expected_mix(module, normed(x, norm), ids, weights))


@pytest.mark.parametrize(("rows", "top_k", "group_rows"), [(1, 10, 1), (3, 3, 2), (16, 3, 8), (50, 3, 32)])
def test_kernels_take_an_expert_that_lies_apart(where, rows, top_k, group_rows):
    module, x = random_experts(12, 120, 200, device=where), torch.randn(rows, 120)
    whole, count, x = module.stacks()[0], module.num_experts, x.to(where).half()
    others = [Stack(*(tensor[:-1].clone() for tensor in stack[:3]), stack.codebook) for stack in whole[:3]]
    extra = tuple(Stack(*(tensor[-1:].clone() for tensor in stack[:3]), stack.codebook) for stack in whole[:3])
    (ids, weights), norm = choices(rows, top_k, count - 1, where), random_norm(x)
    ids[:, -1] = count - 1
    assert experts_cuda._group_rows(rows * top_k, top_k, count, H100) == group_rows
    y = experts_cuda.mix(x, ids.int(), weights, Experts(*others, *whole[3:6], extra), norm, x, True)
    assert_near(y, x + expected_mix(module, normed(x, norm), ids, weights))


FORMS = {
    "GPT-OSS": {"activation": Activation("silu", limit=1.5, sharpness=1.702, lift=1.0), "biased": True},
    "Nemotron-H": {"activation": Activation("relu2", gated=False), "gated": False},
    "of no kernel": {"activation": lambda gate, up: gate.tanh() * up},
}


@pytest.mark.parametrize(("form", "rows"), [("GPT-OSS", 1), ("GPT-OSS", 5), ("Nemotron-H", 2), ("of no kernel", 1)])
def test_kernels_take_biases_and_other_activations(where, form, rows):
    module, x = random_experts(3, 120, 72, device=where, **FORMS[form]), torch.randn(rows, 120, device=where).half()
    (ids, weights), norm = choices(rows, 2, 3, where), random_norm(x)
    expected = x + expected_mix(module, normed(x, norm), ids, weights)
    assert_near(experts_cuda.mix(x, ids.int(), weights, module.stacks()[0], norm, x, True), expected)
    assert_near(module.mix(x, ids, weights, norm=norm, residual=x), expected)


def test_kernels_mix_banks_of_different_rates(where):
    module, x = mixed_experts().to(where), torch.randn(1, 120, device=where).half()
    ids, weights, y = torch.tensor([[4, 2, 1]], device=where), torch.rand(1, 3, device=where), None
    for experts in module.stacks():
        y = experts_cuda.mix(x, ids, weights, experts, None, y, False)
    assert_near(y, expected_mix(module, x, ids, weights))


@pytest.mark.parametrize(("rows", "activation"), [(0, "silu"), (1, "silu"), (40, "gelu_tanh")])
def test_the_module_with_experts_whose_rates_differ(device, rows, activation):
    module = mixed_experts(activation).to(device, torch.bfloat16)
    x, (ids, weights) = torch.randn(rows, 120, device=device).bfloat16(), choices(rows, 3, 6, device)
    assert len(module.banks) == 2
    y = module(x, ids, weights.bfloat16())
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert_near(y, expected_mix(module, x, ids, weights.bfloat16()))


@gpu
@pytest.mark.parametrize(("rows", "large"), [(1, True), (1500, True), *((rows, False) for rows in (1, 5, 16, 70, 200))])
def test_a_captured_call_follows_new_choices_and_repeats_its_bits(rows, large, monkeypatch):
    monkeypatch.setattr(experts_cuda, "schedule", experts_cuda.schedule.__wrapped__)
    monkeypatch.setattr(experts_cuda, "_LARGE_UNITS", 1 if large else 1024)
    module, router = random_experts(64, 1024, 384, device="cuda"), torch.randn(64, 1024, device="cuda").half() / 32
    x = torch.randn(rows, 1024, device="cuda").half()
    norm, graph = random_norm(x), torch.cuda.CUDAGraph()

    def call():
        ids, weights, _ = experts_ops.route(x, Router(router, 6, True), norm=norm)
        return module.mix(x, ids, weights, norm=norm, residual=x, trusted=True), ids, weights

    call()
    with torch.cuda.graph(graph):
        y, ids, weights = call()
    x.normal_()
    graph.replay()
    assert_near(y, x + expected_mix(module, normed(x, norm), ids, weights))
    assert all(torch.equal(y, call()[0]) for _ in range(20))


def test_the_operators_compile_whole(device):
    module, x = random_experts(4, 128, 128, device=device), torch.randn(3, 128, device=device).half()
    experts, router = module.stacks()[0], torch.randn(4, 128, device=device).half()

    def call(x):
        return experts_ops.mix(x, *experts_ops.route(x, Router(router, 2, True))[:2], experts)

    assert torch.equal(torch.compile(call, fullgraph=True, backend="eager", dynamic=True)(x), call(x))


def test_parameters_that_ask_for_gradients_get_none():
    x, router, norm = torch.randn(2, 128), torch.randn(4, 128), Norm(torch.ones(128, requires_grad=True), 1e-6)
    ids, weights, _ = experts_ops.route(x.requires_grad_(), Router(router.requires_grad_(), 2, True), norm=norm)
    assert not random_experts(4, 128, 128).mix(x, ids, weights, norm=norm, residual=x).requires_grad


def test_bad_arguments_are_named():
    module, x, (ids, weights) = random_experts(4, 128, 128), torch.randn(3, 128), choices(3, 2, 4, "cpu")
    for message, arguments in {
        r"take \[rows, 128\]": (x[:, :64], ids, weights),
        "use float16": (x.double(), ids, weights),
        r"\[3, top_k\]": (x, ids, weights[:, :1]),
        "int32 or int64": (x, weights, ids),
        "ids on meta": (x, ids.to("meta"), weights),
    }.items():
        with pytest.raises(InputError, match=message):
            module(*arguments)
    with pytest.raises(InputError, match="expert 0"):
        TrellisExperts.of([[random_layer(128, 256, 4, "mul1")] * 3])
    with pytest.raises(InputError, match="3 layers each"):
        TrellisExperts.of([[random_layer(128, 128, 4, "mul1")] * 2])
    with pytest.raises(UnsupportedError, match="4 must divide"):
        random_experts(2, 126, 128)
    with pytest.raises(UnsupportedError, match="1024"):
        random_experts(1025, 128, 128, device="meta")


@settings(max_examples=200)
@given(st.data(), st.integers(1, 1024), st.integers(1, 1024), st.integers(1, 160), st.sampled_from([H100, RTX_3090]))
def test_a_schedule_has_groups_for_any_choice(data, rows, count, k_units, card):
    top_k = data.draw(st.integers(1, min(count, 32)))
    products = [(128 * k_units, (768, 768), Format(8, "mul1", False, "norm", True))]
    products += [(768, (128 * k_units,), Format(2, "mul1", False, "silu", True))]
    plan = experts_cuda.schedule(rows * top_k, top_k, count, tuple(map(experts_cuda.Product._make, products)), card)
    assert {each.tiling.rows for each in plan.plans} == {plan.group_rows}
    busy = min(count, rows * top_k)
    worst = busy - 1 + -(-(rows * top_k - busy + 1) // plan.group_rows)  # one pair each, and the rest to one expert
    assert worst <= plan.groups < 2**16


@pytest.mark.parametrize(("dtype", "card"), [(torch.float16, replace(H100, capability=(8, 0))), (torch.bfloat16, H100)])
def test_kernels_compile(dtype, card, tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("TAILBITE_CACHE", str(tmp_path))
    routers = (routing.kernels(dtype, rule == "sigmoid", 256, rule, rule == "root", card).route for rule in RULES)
    form = Format(4, "mul1", dtype == torch.bfloat16, "norm", True, 256)
    products = (fused_plan(rows, 9, 2048, (512, 512), form, card).product for rows in (1, 8, 32))
    other = replace(form, input=FORMS["GPT-OSS" if card.is_hopper else "Nemotron-H"]["activation"])
    activated = fused_plan(1, 4, 2944, (2944,), other, card).product
    for kernel in (experts_cuda.kernels(dtype, card).combine, *routers, *products, activated):
        assert compile_program(kernel.program, card.capability).startswith(b"\x7fELF")


def test_a_backward_pass_through_the_experts_is_refused():
    weights = torch.ones(2, 1, requires_grad=True)
    y = random_experts(4, 128, 128)(torch.randn(2, 128), torch.zeros(2, 1, dtype=torch.int64), weights)
    with pytest.raises(UnsupportedError, match="gradient"):
        y.sum().backward()
