"""`append_and_attend`, and the CUDA kernels that serve a few queries a request."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from attention.batches import check, check_seats, ints, padded, paged_batch, seated
from cuda_emulator import H100, RTX_3090, emulate
from hypothesis import given, settings
from hypothesis import strategies as st

from tailbite.attention import PagedKV, append_and_attend, attend, ops
from tailbite.attention.checks import describe
from tailbite.attention.decode import launch as decode
from tailbite.attention.reference import attend_reference
from tailbite.cache import Pages, Rotary, codes
from tailbite.errors import InputError
from tailbite.runtime import launch
from tailbite.runtime.device import Card, card
from tailbite.runtime.nvrtc import compile_program

A100, SMALL_CARD = Card("A100", (8, 0), 108, 163 << 10), Card("small", (9, 0), 8, 99 << 10)
KEPT = {"exact": (4, 32), "centred": True, "page_size": 64}
LATENT = {"latent": True, "size": 64, "value_size": 512, "turned": 64, "adjacent": True}
CASES = {
    "default": {"bits": (4, 4), **KEPT, "heads": 2, "turned": 128},
    "plain": {"size": 64, "group": 3, "dtype": torch.bfloat16, "turned": 64, "normed": True, "window": 50, "cap": 2.0},
    "planes": {"bits": (7, 3), **KEPT, "size": 64, "group": 9, "turned": 32, "window": 200, "sinks": True},
    "narrow": {"bits": (3, 2), **KEPT, "size": 64, "turned": 64},
    "wide": {"bits": (2, 8), "exact": (0, 70), "size": 256, "group": 1, "flat_table": True},
    "adjacent": {"bits": (4, 4), **KEPT, "size": 64, "turned": 32, "normed": True, "adjacent": True},
    "widest": {"bits": (4, 7), **KEPT, "size": 512, "group": 8, "turned": 512, "normed": True},
    "latent": {"bits": (16, 4), **KEPT, **LATENT, "group": 10},
    "plain latent": {**LATENT, "dtype": torch.bfloat16},
}
LENGTHS = [290, 1, 0, 37]


def batch(
    device, *, turned=0, normed=False, adjacent=False, cap=None, sinks=False, lengths=LENGTHS, seats=None, queries=1,
    **layout,
):  # fmt: skip
    """The arguments of one step. The request of length 0 is padding."""
    q, kv, options = paged_batch(device, [queries] * len(lengths), lengths, **({"heads": 1, "group": 2} | layout))
    pages, requests = kv.pages, torch.arange(len(lengths), device=device).repeat_interleave(queries)
    last = (kv.lengths[:, None] + torch.arange(-queries, 0, device=device, dtype=torch.int32)).flatten()
    last, idle = last.clamp(min=0), last < 0
    k, v = torch.randn(len(q), 2, pages.heads, pages.values.size).to(q).unbind(1)
    k = k[..., : q.shape[2]]
    starts = requests * kv.table.stride(0) if kv.table_starts is None else kv.table_starts[requests]
    slots = kv.table.flatten()[starts + last // pages.page_size] * pages.page_size + last % pages.page_size
    options |= {"soft_cap": cap, "sinks": torch.randn(q.shape[1]).to(q) if sinks else None, "v_scale": 0.5}
    written = {}
    if seats:
        kv = seated(kv, seats)
        requests = kv.seats[requests]
    if kv.centring:
        kv, written["requests"] = replace(kv, centring=replace(kv.centring, gains=(1.1, 1.2))), requests.int()
    if kv.exact:
        written["exact_slots"] = kv.exact.slots(requests, last).int().masked_fill(idle, -1)
    if turned:
        angles, weights = torch.rand(len(q), turned).to(device) * 6, torch.rand(2, q.shape[2]).to(q) + 0.5
        norms = {"query_norm": weights[0], "key_norm": weights[1].float(), "eps": 1e-2} if normed else {}
        if adjacent:
            norms |= {"adjacent": True, "value_norm": torch.rand(v.shape[2]).to(q) + 0.5}
        written["rotary"] = Rotary(q, angles.cos().to(q), angles.sin().to(q), **norms)
    return (q, k, v, slots.masked_fill(idle, -1), kv), written, options


def expected_step(q, k, v, slots, kv, *, requests=None, exact_slots=None, rotary=None):
    """The turned queries and the view after the step, in plain torch."""
    kv = deepcopy(kv)
    if rotary:
        q, k = rotary.apply(q, rotary.query_norm), rotary.apply(k, rotary.key_norm)
        v = rotary.normed(v, rotary.value_norm)
    targets = [(kv.exact.pages, exact_slots, k, v)] if kv.exact else []
    if centring := kv.centring:
        k = (k - centring.key_mean[requests]) / centring.key_spread[requests] * centring.gains[0]
        v = (v - centring.value_mean[requests]) * centring.gains[1]
    for pages, at, *sides in [*targets, (kv.pages, slots, k, v)]:
        for store, rows in zip((pages.keys, pages.values), sides, strict=True):
            steered = centring is not None and store is kv.pages.keys
            parts = codes.encode(rows, store.bits, steered=steered) if store.bits else [rows]
            for tensor, part in zip(store.tensors, parts, strict=True):
                tensor[at[at >= 0] // pages.page_size, at[at >= 0] % pages.page_size] = part[at >= 0].to(tensor.dtype)
    return q.clone(), kv


def assert_same_pages(actual, expected):
    slots = torch.arange(actual.count * actual.page_size, device=actual.device)
    for store, other in zip((actual.keys, actual.values), (expected.keys, expected.values), strict=True):
        have, want = (
            (codes.decode_rotated(*s.tensors) if s.bits else s.data.float()).flatten(0, 1)[slots]
            for s in (store, other)
        )
        assert torch.equal(have.isnan(), want.isnan())
        # A fused multiply-add may move the odd value that lies on the edge of a cell.
        assert (~torch.isclose(have, want, atol=1e-5, rtol=2e-3, equal_nan=True)).sum() <= 2


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """The device for the test's tensors. Off the CPU path, calls must be served by decode.cu."""
    if request.param == "emulator":
        emulate(monkeypatch, SMALL_CARD)
        send_to_kernels(monkeypatch, SMALL_CARD)
    elif request.param == "cuda":
        send_to_kernels(monkeypatch, card(torch.device("cuda", 0)))
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


def send_to_kernels(monkeypatch, target):
    def run(problem, out, lse, transfer=None):
        assert decode.serves(problem, out, lse, transfer)
        decode.run(problem, out, lse, target, transfer)

    monkeypatch.setattr(ops, "run", run)
    monkeypatch.setattr(ops, "append_and_run", lambda transfer, problem, out: run(problem, out, None, transfer))


def test_many_requests_and_many_pieces(place, monkeypatch):
    """More of each than a warp has lanes."""
    if ops.run.__module__ != ops.__name__ and place.type == "cpu":
        send_to_kernels(monkeypatch, replace(SMALL_CARD, processors=18))
    for lengths in ([0] * 31 + [5, 300, 17], [4500]):
        q, kv, _ = paged_batch(place, [1] * len(lengths), lengths, bits=(5, 6), size=64, heads=1, group=1)
        check(q * 3, kv, scale=-0.2)


@pytest.mark.parametrize(("processors", "lengths"), [(1, [70, 300, 1]), (18, [0] * 33 + [2900, 40]), (32, [6500])])
def test_pieces_are_merged_with_the_exact_tokens(place, monkeypatch, processors, lengths):
    """One small block for each request, a tree of two levels, and a second launch that collects in two rounds."""
    if ops.run.__module__ != ops.__name__:
        send_to_kernels(monkeypatch, replace(H100, processors=processors))
    check_step(*batch(place, **CASES["default"] | {"heads": 1, "group": 8}, lengths=lengths))


@pytest.mark.parametrize("place", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_no_scratch_memory_is_left_with_a_stamp(place, monkeypatch):
    """A later launch that is given the same memory would take it for a result."""
    send_to_kernels(monkeypatch, replace(SMALL_CARD, processors=18))
    allocate, scratch = torch.Tensor.new_empty, []
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda *a, **k: scratch.append(allocate(*a, **k).zero_()) or scratch[-1]
    )
    for lengths in [257, 16, 0, 17], [1500]:
        arguments, written, options = batch(
            place, **CASES["default"], queries=3, lengths=lengths, seats=[5, 2, 0, 3][: len(lengths)]
        )
        check_step(arguments, written, options)
    assert [bool(each.any()) for each in scratch if each.dtype == torch.uint8] == [False, False]


@pytest.mark.parametrize("place", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_call_interrupted_before_its_merge_leaves_no_stamp(place, monkeypatch):
    monkeypatch.setattr(decode, "_merges_apart", lambda *_: True)
    start, left = launch.Kernel.launch, []

    def interrupted(kernel, device, grid, arguments):
        if kernel.name == "attend_pieces":
            return start(kernel, device, grid, arguments)
        left.append(arguments.boxes)
        assert arguments.boxes.any()
        raise KeyboardInterrupt

    monkeypatch.setattr(launch.Kernel, "launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        check_step(*batch(place, **CASES["default"], lengths=[300]))
    assert not left[0].any()


@pytest.mark.parametrize("case", CASES)
def test_a_step_stores_its_token_and_attends(place, case):
    check_step(*batch(place, **CASES[case]))


@pytest.mark.parametrize(("case", "queries"), [("default", 16), ("plain", 5), ("planes", 3), ("latent", 2)])
def test_a_step_stores_several_tokens_and_each_sees_those_before_it(place, case, queries):
    """The new tokens of the first request lie across two pages, and those of the last across two tiles."""
    check_step(*batch(place, **CASES[case], queries=queries, lengths=[257, queries, 0, 17], seats=[5, 2, 0, 3]))


@settings(max_examples=4)
@given(
    requests=st.lists(st.tuples(st.integers(0, 16), st.integers(0, 200)), min_size=1, max_size=3),
    exact=st.tuples(st.integers(0, 20), st.integers(1, 40)),
    window=st.none() | st.integers(1, 100),
)
def test_a_ragged_batch_of_few_queries(place, requests, exact, window):
    queries, lengths = zip((2, 60), (1, 9), *((count, count + cached) for count, cached in requests), strict=True)
    layout = {**KEPT, "exact": exact, "bits": (2, 8), "size": 64, "heads": 2, "group": 3, "flat_table": True}
    q, kv, options = paged_batch(place, queries, lengths, **layout, window=window)
    check(q, kv, **options, most_queries=16)
    q, kv, options = padded(q, kv, options)
    check_seats(q, kv, list(range(len(queries)))[::-1], **options, most_queries=16)


def test_a_request_with_more_queries_than_promised_is_refused():
    q, kv, options = paged_batch("cpu", [1, 3], [9, 9])
    with pytest.raises(InputError, match="request 1 has 3 queries, but most_queries is 2"):
        attend(q, kv, **options, most_queries=2)


def test_several_queries_without_exact_tokens(place):
    q, kv, options = paged_batch(place, [7] * 3, [150, 7, 0], bits=(5, 6), size=64, heads=1, group=1, window=40)
    check(q, kv, **options)


@pytest.mark.parametrize("idle_page", [0, -1])
def test_a_step_uses_its_seats(place, idle_page):
    """More requests than a warp has lanes, most of them idle."""
    for lengths, seats in [(LENGTHS, [5, 2, 0, 3]), ([0] * 32 + [70, 0, 5], [0] * 32 + [3, 0, 1])]:
        arguments, written, options = batch(place, **CASES["default"], lengths=lengths, seats=seats)
        arguments[4].table[arguments[4].lengths == 0] = idle_page
        check_step(arguments, written, options)


@pytest.mark.gpu
def test_overlapped_steps_see_new_seats():
    q, kv, _ = paged_batch("cuda", [1, 1], [2000, 700], bits=(4, 4), **KEPT)
    view, expected = seated(kv, [2, 1]), attend(q, kv)
    seats, graph, outs = view.seats.clone(), torch.cuda.CUDAGraph(), []
    assert decode.suits(describe(q, view), q, None, card(q.device))
    attend(q, view)
    with torch.cuda.graph(graph):
        for _ in range(10):
            view.seats.fill_(2**30)
            torch.add(seats, 0, out=view.seats)
            outs.append(attend(q, view))
    graph.replay()
    assert all(torch.equal(out, expected) for out in outs)


@settings(max_examples=10)
@given(
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=3).filter(any),
    exact=st.tuples(st.integers(0, 20), st.integers(1, 40)),
    window=st.none() | st.integers(1, 200),
)
def test_any_lengths_window_and_exact_tokens(place, lengths, exact, window):
    check_step(*batch(place, **CASES["default"] | {"exact": exact, "heads": 1}, lengths=lengths, window=window))


def check_step(arguments, written, options):
    q, kv = expected_step(*arguments, **written)
    expected = attend_reference(q, kv, **options)[0]
    out = append_and_attend(*arguments, **written, **options, out=q.new_full(expected.shape, torch.nan))
    unit = 2**-8 if q.dtype == torch.bfloat16 else 2**-11
    assert ((out - expected).norm(dim=2) <= 2 * unit * expected.norm(dim=2)).all()
    assert_same_pages(arguments[4].pages, kv.pages)
    if kv.exact:
        assert_same_pages(arguments[4].exact.pages, kv.exact.pages)


def test_only_the_shapes_that_they_are_quickest_at_go_to_these_kernels():
    def suits(requests, length, bits, queries=1):
        pages = Pages.allocate(1, 64, 8, 128, bits=bits, device="meta")
        table = torch.empty(requests, length // 64, dtype=torch.int32, device="meta")
        q = torch.empty(requests * queries, 32, 128, dtype=torch.float16, device="meta")
        return decode.suits(describe(q, PagedKV(pages, table, table[:, 0].contiguous())), q, None, H100)

    assert suits(1, 512, 16) and suits(16, 4096, 4) and suits(32, 8192, 7)
    assert not any([suits(1, 8192, 16), suits(32, 8192, 4), suits(128, 64, 4), suits(1, 512, "fp8")])
    assert suits(1, 4096, 4, queries=16) and suits(8, 4096, 4, queries=4)
    assert not any([suits(1, 4096, 4, queries=17), suits(1, 65536, 4, queries=16), suits(32, 512, 4, queries=4)])


def test_large_batches_go_to_these_kernels_if_they_have_exact_tokens():
    q, kv, _ = paged_batch("cpu", [1] * 300, [0] * 299 + [1], bits=(4, 4), size=64, heads=1, group=1, exact=(4, 32))
    assert decode.suits(describe(q, kv), q, None, H100)
    assert not decode.suits(describe(q, replace(kv, exact=None)), q, None, H100)


def test_a_nan_stays_in_its_request(place):
    arguments, written, options = batch(place, **CASES["default"], lengths=[70, 70, 40])
    arguments[4].pages.values.scales[arguments[4].table[0, 0], 9] = arguments[1][1] = torch.nan
    out = append_and_attend(*arguments, **written, **options)
    assert out[:2].isnan().all() and out[2].isfinite().all()


@pytest.mark.gpu
def test_overlapped_steps_see_what_came_before():
    arguments, written, options = batch("cuda", **CASES["default"], lengths=[2000, 700])
    lengths, longest = arguments[4].lengths, arguments[4].lengths.clone()

    def steps():
        outs = []
        for i in range(20):
            if i % 3:
                torch.sub(longest, 32 * i, out=lengths)
            outs.append(append_and_attend(*arguments, **written, **options))
        return torch.stack(outs)

    steps()
    lengths.copy_(longest)
    expected, graph = steps(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = steps()
    for _ in range(3):
        lengths.copy_(longest)
        graph.replay()
        torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("case", "seats", "queries", "target"),
    [
        ("default", None, 1, H100),
        ("default", [5, 2, 0, 3], 1, H100),
        ("plain", None, 1, A100),
        ("latent", None, 4, RTX_3090),
    ],
)
def test_the_kernels_compile(monkeypatch, case, seats, queries, target):
    pytest.importorskip("cuda.bindings")
    kernels = []
    monkeypatch.setattr(launch, "_launch", lambda kernel, *_: kernels.append(kernel))
    send_to_kernels(monkeypatch, target)
    arguments, written, options = batch("cpu", **CASES[case], seats=seats, queries=queries)
    append_and_attend(*arguments, **written, **options)
    assert compile_program(kernels[0].program, target.capability).startswith(b"\x7fELF")


def test_a_refused_step_writes_nothing():
    (q, k, v, slots, kv), written, options = batch("cpu", **CASES["default"])
    before = deepcopy(kv)
    for changes, cause in [
        ({"window": 0}, "window"),
        ({"most_queries": 0}, "most_queries"),
        ({"exact_slots": None}, "exact_slots"),
        ({"exact_slots": ints([0, 1, 2, 999], "cpu")}, "slots holds 999"),
        ({"rotary": replace(written["rotary"], queries=q.clone())}, "rotary.queries"),
    ]:
        with pytest.raises(InputError, match=cause):
            append_and_attend(q, k, v, slots, kv, **written | options | changes)
    assert all(map(torch.equal, *([t.view(torch.uint8) for t in view.pages.tensors] for view in (kv, before))))
