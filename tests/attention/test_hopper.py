"""The Hopper prefill kernel in the emulator and on a GPU, where the portable kernel takes the same tests."""

from dataclasses import replace

import pytest
import torch
from attention.backends import CPU, interpret
from attention.batches import check, check_seats, ints, padded, paged_batch, poison, random_mask, starts
from cuda_emulator import H100, RTX_3090, emulate
from hypothesis import given, settings
from hypothesis import strategies as st

from tailbite.attention import PagedKV, RaggedKV, Rope, alibi_slopes, attend, precompile
from tailbite.attention.checks import describe
from tailbite.attention.decode import launch as decode
from tailbite.attention.hopper import launch as hopper
from tailbite.attention.latent import Expansion
from tailbite.attention.portable import unpacking
from tailbite.attention.reference import attend_reference
from tailbite.cache import Pages
from tailbite.runtime import replay
from tailbite.runtime.device import card
from tailbite.runtime.nvrtc import compile_program

# Each is one binary, and between them they take every branch that is decided at compile time.
PLAIN = {"size": 128, "group": 4}
CAPPED = {"size": 64, "group": 7, "dtype": torch.bfloat16}
EXACT = {"size": 256, "group": 2}
RAGGED = ([70, 0, 1, 9], [300, 20, 200, 5])

gpu = pytest.mark.gpu


def need_hopper():
    if card(torch.device("cuda")).capability != (9, 0):
        pytest.skip("needs an sm_90 GPU")


@pytest.fixture(params=["emulator", pytest.param("hopper", marks=gpu), pytest.param("portable", marks=gpu)])
def where(request, monkeypatch):
    """The device for the test's tensors. Unless the portable kernel is forced, the Hopper one must have run."""
    monkeypatch.setattr(decode, "suits", lambda *_: False)  # or it would take the requests of few queries
    if request.param == "portable":
        monkeypatch.setattr(hopper, "takes", lambda *_: False)
        yield torch.device("cuda", 0)
        return
    if request.param == "emulator":
        small = replace(H100, processors=2)
        emulate(monkeypatch, small)
        interpret(monkeypatch, small)
    else:
        need_hopper()
    run, runs = hopper.Prefill.run, []
    monkeypatch.setattr(hopper.Prefill, "run", lambda *arguments: runs.append(run(*arguments)))
    yield CPU if request.param == "emulator" else torch.device("cuda", 0)
    assert runs


def test_expanded_latents_give_what_absorbed_queries_do(where):
    """With the head sizes of GLM-4.7-Flash."""
    layout = {"bits": (16, 4), "exact": (4, 32), "centred": True, "page_size": 64, "flat_table": True}
    turned, kv, options = paged_batch(
        where, [70, 0, 33], [130, 0, 33], heads=1, group=2, size=64, value_size=512, **layout
    )
    up = Expansion(*(torch.randn(2, 448, 512) / 32).to(turned).split([192, 256], 1), stored_scale=2.0)
    q, out = torch.cat([torch.randn(103, 2, 192).to(turned), turned], 2), turned.new_empty(103, 2, 256)
    up.attend_expanded(q, kv, out, scale=0.1, **options)
    sums = attend_reference(turned, kv, value_queries=up.absorb(q), scale=0.1, **options)[0]
    expected = torch.einsum("ihl,hvl->ihv", sums, up.value_up.double()) / 2
    assert (out - expected).norm() < 4 * 2**-11 * expected.norm()


@pytest.mark.parametrize("causal", [True, False])
def test_ragged_requests_with_partial_pages(where, causal):
    q, kv, options = paged_batch(where, [70, 0, 1, 9, 3], [300, 20, 200, 5, 0], flat_table=causal, **PLAIN)
    check(q, kv, causal=causal, **options)


def test_equal_requests_with_a_window_and_wide_indices(where):
    q, kv, options = paged_batch(where, [40] * 3, [290, 40, 171], heads=1, page_size=48, window=150, **PLAIN)
    kv = PagedKV(kv.pages, kv.table.long(), kv.lengths.long())
    check(q, kv, sinks=torch.randn(4).to(where, torch.float16), v_scale=0.5, **options)


@pytest.mark.parametrize("page_size", [17, 24])
def test_cap_and_sinks_on_odd_pages(where, page_size):
    q, kv, options = paged_batch(where, *RAGGED, heads=1, page_size=page_size, window=180, **CAPPED)
    check(q, kv, soft_cap=2.0, sinks=torch.randn(7).to(where, torch.bfloat16), **options)


@pytest.mark.parametrize("k_scale", [0.7, -1.5, 0.0])
def test_scales_in_tensors(where, k_scale):
    q, kv, options = paged_batch(where, [70, 9], [200, 9], heads=1)
    q_scale, k_scale, v_scale = torch.tensor([0.9, k_scale, -2.5], device=where)
    check(q, kv, q_scale=q_scale.half(), k_scale=k_scale, v_scale=v_scale, **options)


@pytest.mark.parametrize(("exact", "window"), [((4, 32), None), ((19, 100), 120), ((0, 1), 1)])
def test_exact_tokens_and_centring(where, exact, window):
    q, kv, options = paged_batch(
        where, [70, 9], [200, 5], heads=1, exact=exact, centred=exact[0], window=window, **EXACT
    )
    check(q, kv, sinks=torch.randn(2).to(where), **options)


@pytest.mark.parametrize("window", [None, 50])
def test_heads_of_512_are_summed_in_halves(where, window):
    layout = {"heads": 2, "group": 2, "size": 512, "exact": (4, 32), "centred": True, "window": window}
    q, kv, options = paged_batch(where, [70, 9], [110, 5], **layout)
    check(q, kv, **options)


@pytest.mark.parametrize(("bits", "flat_table"), [(("fp8", "fp8"), True), ((16, torch.float8_e5m2), False)])
def test_fp8_pages_are_widened_for_it(where, monkeypatch, bits, flat_table):
    monkeypatch.setattr(unpacking, "LEAST_ROWS", 40)
    q, kv, options = paged_batch(where, [30, 9], [70, 9], bits=bits, heads=1, flat_table=flat_table, **PLAIN)
    check(q, kv, k_scale=0.5, v_scale=2.0, **options)


def test_packed_pages_are_unpacked_for_it(where, monkeypatch):
    monkeypatch.setattr(unpacking, "LEAST_ROWS", 40)
    q, kv, options = paged_batch(where, [20], [70], bits=(4, 4), heads=1, exact=(4, 32), centred=True, **PLAIN)
    check(q, kv, soft_cap=5.0, **options)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_padded_batch_reads_its_seats(where, monkeypatch, dtype):
    monkeypatch.setattr(unpacking, "LEAST_ROWS", 1)
    layout = {"bits": (4, 4), "heads": 2, "exact": (4, 32), "centred": True, "flat_table": True, **EXACT}
    q, kv, options = padded(*paged_batch(where, [1, 0, 40, 0], [50, 0, 90, 0], **layout))
    check_seats(q, kv, [4, 0, 1, 0], dtype, **options)


def test_keys_that_are_not_paged_and_views_of_larger_tensors(where):
    q, k, v = torch.randn(150, 12, 128).to(where, torch.float16).split([8, 2, 2], 1)
    v = v.transpose(0, 1).contiguous().transpose(0, 1)
    check(q[:20], (k, v))
    check(q[:45], RaggedKV(k, v, ints([3, 50, 50, 141], where)), query_starts=starts([30, 2, 13], where))


def test_rows_that_no_request_owns_are_left_alone(where):
    queries = [0] * 40 + [400] + [0] * 3  # more requests than the scheduler examines at once
    q, kv, options = paged_batch(where, queries, [0] * 40 + [9] + [0] * 3, heads=1, **PLAIN)
    out, lse = torch.full_like(q, 7), torch.full((4, 400), 7.0, device=where).T
    options["query_starts"] = options["query_starts"].clamp(1, 20)
    attend(q, kv, out=out, lse=lse, **options)
    expected, expected_lse = attend_reference(q, kv, **options)
    assert all((result[0] == 7).all() and (result[20:] == 7).all() for result in (out, lse))
    torch.testing.assert_close(out[1:20].double(), expected[1:20], atol=3e-3, rtol=0)
    torch.testing.assert_close(lse[1:20].double(), expected_lse[1:20], atol=2e-3, rtol=0)


def test_very_low_scores_count_and_a_nan_stays_in_its_request(where):
    q, kv, _ = paged_batch(where, [9] * 5, [140] * 5, heads=1, **PLAIN)
    q.fill_(1)
    kv.pages.keys.data.fill_(-512)
    before = attend(q, kv, scale=1.0)
    torch.testing.assert_close(before.double(), attend_reference(q, kv, scale=1.0)[0], atol=1e-3, rtol=0)
    kv.pages.values.data[kv.table[0, 0]] = torch.nan
    after = attend(q, kv, scale=1.0)
    assert after[:9].isnan().all() and torch.equal(after[9:], before[9:])


def test_without_splitting_a_request_has_the_same_bits_in_any_batch(where):
    q, kv, options = paged_batch(where, [12, 1], [150, 30], heads=1, **PLAIN)
    together = attend(q, kv, split=False, **options)
    for r, rows in enumerate([slice(12), slice(12, 13)]):
        alone = PagedKV(kv.pages, kv.table[r : r + 1], kv.lengths[r : r + 1])
        assert torch.equal(together[rows], attend(q[rows], alone, split=False))


def test_decodes_beside_a_prompt_go_to_the_portable_kernel(where, monkeypatch):
    monkeypatch.setattr(hopper, "may_straggle", lambda _: True)
    q, kv, options = paged_batch(where, [1, 30, 8, 9], [140, 30, 8, 20], heads=1, **PLAIN)
    check(q, kv, **options)


@settings(max_examples=8)
@given(data=st.data())
def test_any_batch(where, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    queries = [draw(32, 33, 64), *data.draw(st.lists(st.sampled_from([0, 1, 31]), max_size=2))]
    lengths = [draw(128, 0, 1, 16, 127, 129, 257) for _ in queries]
    layout = {"page_size": draw(16, 32, 256), "flat_table": draw(False, True), "window": draw(None, 1, 17, 128)}
    q, kv, options = paged_batch(where, queries, lengths, heads=1, **layout, **PLAIN)
    check(q, kv, causal=draw(True, False), **options)


def test_other_calls_are_left_to_the_portable_kernel():
    def chosen(q, kv, card=H100, out=None, **options):
        problem = describe(q, kv, **options)
        return hopper.suits(problem, card, 8) and hopper.takes(problem, q if out is None else out, card)

    q, kv, _ = paged_batch(CPU, [40], [90])
    k = torch.randn(90, 2, 131).half()
    assert chosen(q, kv) and chosen(q, (k[..., 3:].contiguous(),) * 2)
    assert not chosen(q, (k[..., 3:],) * 2) and not chosen(q, (k[:1, :, 3:].contiguous().expand(90, 2, 128),) * 2)
    assert not chosen(q, kv, RTX_3090) and not chosen(q[:8], kv) and not chosen(q, kv, out=q.float())
    for layout in ({"size": 96}, {"value_size": 64}, {"page_size": 8}, {"bits": (16, "fp8")}, {"centred": True}):
        assert not chosen(*paged_batch(CPU, [40], [90], **layout)[:2])
    mask = random_mask([40], [90], CPU, packed=False)
    for name, value in {"mask": mask, "alibi": alibi_slopes(8), "rope": Rope(), "scale": -1.0}.items():
        assert not chosen(q, kv, **{name: value})
    long = PagedKV(kv.pages, torch.zeros(1, 4096, dtype=torch.int32), kv.lengths)
    assert not chosen(q, long) and chosen(q, long, split=False)


@pytest.mark.parametrize(("size", "options"), [(128, (False,) * 3), (64, (True,) * 3), (512, (False, False, True))])
def test_it_compiles(size, options):
    pytest.importorskip("cuda.bindings")
    _, kernel = hopper.kernels(size, 4, 16, *options)
    assert compile_program(kernel.program, (9, 0)).startswith(b"\x7fELF")
    assert kernel.shared_bytes <= H100.shared_bytes


@gpu
@pytest.mark.parametrize(
    ("size", "dtype"), [(64, torch.float16), (128, torch.float16), (256, torch.bfloat16), (512, torch.float16)], ids=str
)
def test_a_large_batch_is_as_accurate_as_the_portable_kernels(size, dtype, monkeypatch):
    need_hopper()
    layout = {"heads": 8, "size": size, "dtype": dtype, "flat_table": True}
    q, kv, options = paged_batch("cuda", [700, 0, 1500, 9, 333], [900, 20, 1500, 5, 2000], **layout)
    assert hopper.takes(describe(q, kv, **options), q, H100)
    queries = q, 5 * q  # flat and peaked weights
    ours = [check(q, kv, **options)[0] for q in queries]
    assert torch.equal(ours[0], attend(q, kv, **options))
    monkeypatch.setattr(hopper, "takes", lambda *_: False)
    replay._known.calls.clear()
    for q, out in zip(queries, ours, strict=True):
        expected = attend_reference(q, kv, **options)[0]
        assert (out - expected).norm() <= 1.2 * (attend(q, kv, **options) - expected).norm()


@gpu
def test_a_captured_prefill_follows_new_lengths():
    q, kv, options = paged_batch("cuda", [900, 50, 50], [3000, 3000, 3000], heads=8)
    precompile(q, kv, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(q, kv, **options)
    for queries, lengths in [([1, 999, 0], [3000, 999, 5]), ([300, 300, 400], [17, 2999, 0])]:
        options["query_starts"].copy_(starts(queries, "cuda"))
        kv.lengths.copy_(ints(lengths, "cuda"))
        graph.replay()
        torch.testing.assert_close(out.double(), attend_reference(q, kv, **options)[0], atol=3e-3, rtol=2e-3)


def test_pages_and_queries_past_32_bit_offsets(where):
    data = torch.empty(2**31 + 2048, dtype=torch.float16, device=where)  # untouched, it costs nothing on a CPU
    pages, q = data.view(-1, 16, 1, 128), data.as_strided((9, 4, 128), (2**28, 128, 1))
    poison(Pages(pages[-1:], pages[-1:]))
    pages[-1, :13].normal_()
    q.normal_()
    check(q, PagedKV(Pages(pages, pages), ints([[len(pages) - 1]], where), ints([13], where)))
