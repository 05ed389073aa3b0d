import os
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from cuda_emulator import H100, RTX_3090, emulate
from recurrent.delta_cases import expected, random_case
from torch.nn import functional

from tailbite.recurrent import delta, reference
from tailbite.recurrent.log import Log
from tailbite.recurrent.rule import Batch, Gates, GateWeights, Sizes, States, Tokens
from tailbite.rowwise.reference import Norm

QWEN, ODD, NO_HISTORY = Sizes(1, 2, 128, 128, 4), Sizes(2, 3, 20, 34, 3), Sizes(2, 1, 16, 8, 1)
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-sm_80")]


@pytest.fixture(params=["cpu", "emulated", *GPUS])
def backend(request, monkeypatch):
    """The operator, and the device for its tensors."""
    if request.param == "cpu":
        return delta.advance, torch.device("cpu")
    prompts = pytest.importorskip("tailbite.recurrent.prompts")
    if request.param == "emulated":
        if torch.cuda.is_available():
            pytest.skip("Triton does not interpret where there is a GPU")
        emulate(monkeypatch, H100)
        return delta.advance_on_gpu, torch.device("cpu")
    if request.param == "cuda-sm_80":
        for module in prompts, delta.serial:
            monkeypatch.setattr(module, "card", lambda _device: RTX_3090)
    return delta.advance, torch.device("cuda", 0)


def check(advance, case, gates=None, roundings=8):
    """Each head of each row, and each matrix, is judged alone, by its own length or else its head's usual one."""
    (out, states), before = expected(case), [each.clone() for each in case.states]
    found = advance(*case._replace(gates=gates or case.gates))
    assert found.dtype == case.tokens.q.dtype
    # A single token is rounded once. A prompt's passes through about eight roundings, which the interpreter truncates.
    limit = max((roundings if len(case.batch.prompt_seats) else 1) * torch.finfo(found.dtype).eps, 1e-4)
    heads = found.unflatten(1, (case.rule.sizes.heads, -1))
    for ours, theirs in (heads, out.view_as(heads)), (case.states.matrices.flatten(2), states.matrices.flatten(2)):
        lengths = theirs.norm(dim=2)
        assert ((ours - theirs).norm(dim=2) / lengths.maximum(lengths.mean(0))).max().item() <= limit
    assert not found[~out.any(1)].any()
    assert torch.equal(case.states.recent, states.recent.float())
    assert all(torch.equal(now[-1], then[-1]) for now, then in zip(case.states, before, strict=True))


@pytest.mark.parametrize(
    ("sizes", "dtype", "singles", "prompts", "interleaved"),
    [
        (QWEN, torch.float16, [1, 1, 0], [], False),
        (QWEN, torch.float16, [1, 0, 0], [131, 2, 0], False),
        (QWEN, torch.bfloat16, [], [64, 65], True),
        (ODD, torch.float32, [1, 1, 0], [35, 1], True),
        (NO_HISTORY, torch.bfloat16, [1], [70], False),
    ],
)
def test_a_step_follows_the_reference(backend, sizes, dtype, singles, prompts, interleaved):
    advance, device = backend
    idle_rows = 3 if prompts else 0
    check(advance, random_case(sizes, dtype, device, singles, prompts, idle_rows=idle_rows, interleaved=interleaved))


@pytest.mark.parametrize("normed", [True, False])
def test_singles_work_out_their_gates(backend, normed):
    advance, device = backend
    dtype, hidden = torch.float32 if device.type == "cpu" and advance is delta.advance else torch.bfloat16, 2056
    case = random_case(Sizes(2, 2, 32, 32, 4), dtype, device, [1, 1, 0])
    x, norm = (3 * torch.randn(3, hidden, device=device)).to(dtype), torch.randn(hidden, device=device).to(dtype)
    weights = (torch.randn(2, 2, 2, hidden, device=device) / hidden**0.5).to(dtype)
    inputs = functional.rms_norm(x.double(), [hidden], norm.double() + 1, 0.5) if normed else x.double()
    gates = Gates(*torch.einsum("rh,gkmh->grkm", inputs, weights.double()))
    weights = GateWeights(x, Norm(norm, 0.5, 1.0) if normed else None, *weights)
    log = Log.empty(torch.zeros(3, device=device), 4, case.rule.sizes.record).widened(1)
    logged = advance(*case._replace(gates=weights), log)  # which leaves the states as they are
    torch.testing.assert_close(logged, expected(case._replace(gates=gates))[0].to(dtype), atol=1e-4, rtol=0.01)
    check(advance, case._replace(gates=gates), weights)


def test_drafts_work_out_their_gates(backend):
    advance, device = backend
    if device.type == "cpu" and advance is delta.advance:
        pytest.skip("a CPU is given the gates")
    case = random_case(Sizes(2, 2, 32, 32, 4), torch.float16, device, prompts=[5, 3, 0], idle_rows=2)
    x, norm = (3 * torch.randn(10, 4096, device=device)).half(), torch.randn(4096, device=device).half()
    weights, inputs = (
        (torch.randn(2, 2, 2, 4096, device=device) / 64).half(),
        functional.rms_norm(x.double(), [4096], norm.double() + 1, 0.5),
    )
    gates = Gates(*torch.einsum("rh,gkmh->grkm", inputs, weights.double()))
    log = Log.empty(torch.zeros(3, device=device), 4, case.rule.sizes.record).widened(5)
    assert delta.takes_weights(x, [], case.batch, log) == x.is_cuda
    found = advance(*case._replace(gates=GateWeights(x, Norm(norm, 0.5, 1.0), *weights)), log)
    torch.testing.assert_close(found, expected(case._replace(gates=gates))[0].half(), atol=1e-4, rtol=0.01)


@pytest.mark.parametrize("hardship", ["one key", "erasures"])
def test_prompts_that_strain_a_chunk(backend, hardship):
    advance, device = backend
    case = random_case(Sizes(1, 2, 32, 32, 4), torch.float16, device, prompts=[150])
    if hardship == "one key":  # at nearly full strength and with no decay, where the powers of A reach 1e18
        case.tokens.k[:] = case.tokens.q[:] = case.tokens.k[0].clone()
        case.gates.b[:], case.gates.a[:] = 4, -30
    else:
        case.tokens.q[:] = case.tokens.k
        case.rule.convolution[..., :32] = case.rule.convolution[..., 32:64]
        case.gates.a[::3] = 60000
    # Under one key the 64 changes of a chunk all but cancel, and their roundings do not.
    check(advance, case, roundings=16 if hardship == "one key" else 8)


# In each step, each of three sequences takes back so many tokens and then brings so many. A number widens the log.
DRAFTS = [
    [(0, 1), (0, 4), (0, 21)],
    [(1, 1), (3, 2), (2, 3)],
    [(0, 1), (0, 1), (1, 0)],
    [(2, 3), (3, 1), (2, 9)],
    5,
    [(3, 5), (0, 1), (1, 1)],
    [(5, 1), (2, 2), (0, 1)],
    12,
    [(0, 12), (1, 7), (0, 0)],
    [(1, 6), (0, 1), (0, 0)],
]


@pytest.mark.parametrize(("sizes", "dtype"), [(QWEN, torch.float16), (ODD, torch.float32)])
def test_tokens_that_are_taken_back_leave_no_trace(backend, sizes, dtype):
    check_drafts(*backend, sizes, dtype)


def test_the_reference_takes_tokens_back():
    check_drafts(reference.advance, torch.device("cpu"), ODD, torch.float32)


def check_drafts(advance, device, sizes, dtype):
    """Each result is that of a plain run over the tokens that were kept."""
    rule, _, _, states, _ = random_case(sizes, dtype, device, [1, 1, 1])
    _, tokens, gates, *_ = random_case(sizes, dtype, device, prompts=[99])
    fresh, texts, unused = States(*(each.double() for each in states)), [[], [], []], iter(range(99))
    log = Log.empty(torch.zeros(4, device=device), sizes.heads, sizes.record).widened(3)

    def of(rows):
        return Tokens(*(each[rows] for each in tokens)), Gates(*(each[rows] for each in gates))

    def batch_of(*lists, longest):
        return Batch(*(torch.tensor(each, device=device).int() for each in lists), longest)

    for step in DRAFTS:
        if isinstance(step, int):
            log = log.widened(step)
            continue
        for text, (back, count) in zip(texts, step, strict=True):
            text[len(text) - back :] = [next(unused) for _ in range(count)]
        singles, prompts = ([n for n, (_, count) in enumerate(step) if min(count, 2) == kind] for kind in (1, 2))
        counts = [step[n][1] for n in prompts]
        starts = [*accumulate([*counts, 0], initial=len(singles))]  # one of each kind is idle, and so is the last row
        lengths = [[*(len(texts[n]) for n in each), 0] for each in (singles, prompts)]
        batch = batch_of(lengths[0], [*singles, 0], starts, [*prompts, 0], lengths[1], longest=max(counts, default=2))
        rows = [row for n in singles + prompts for row in texts[n][-step[n][1] :]]
        found, wanted = advance(rule, *of([*rows, 0]), states, batch, log), []
        for n in singles + prompts:
            whole = batch_of([], [], [0, len(texts[n])], [n], [len(texts[n])], longest=80)
            plain = reference.advance(rule, *of(texts[n]), States(*(each.clone() for each in fresh)), whole)
            wanted.append(plain[-step[n][1] :].float())
        wanted = torch.cat(wanted)
        errors = (found[:-1] - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert errors.max() <= max(8 * torch.finfo(dtype).eps, 1e-4) and not found[-1].any()
    assert all(torch.equal(now[-1].double(), then[-1]) for now, then in zip(states, fresh, strict=True))


def test_the_kernels_compile():
    pytest.importorskip("cuda.bindings")
    script = Path(__file__).with_name("compile_delta.py")
    assert subprocess.run([sys.executable, script], env=os.environ | {"TRITON_INTERPRET": "0"}).returncode == 0
