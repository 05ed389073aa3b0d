import pytest
import torch
from attention.backends import interpret
from attention.batches import check, ints, paged_batch, random_mask, starts
from hypothesis import given, settings
from hypothesis import strategies as st

from tailbite.attention import PagedKV, RaggedKV, Rope, alibi_slopes, attend, merge_states
from tailbite.attention.cpu import blocks as attention_cpu
from tailbite.attention.decode import launch as decode
from tailbite.attention.hopper import launch as hopper
from tailbite.attention.portable import unpacking
from tailbite.attention.reference import attend_reference
from tailbite.cache import Pages, Store
from tailbite.runtime.device import Card

DECODE = ([1, 1, 1], [170, 1, 40])
MIXED = ([70, 0, 1, 9], [110, 20, 530, 9])
PHASES = pytest.mark.parametrize("shape", [DECODE, MIXED], ids=["decode", "mixed"])


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    """The CUDA kernels that stand in front of Triton's have their own tests."""
    monkeypatch.setattr(decode, "serves", lambda *_: False)
    monkeypatch.setattr(hopper, "takes", lambda *_: False)


def test_the_reference_is_torchs_attention():
    q, k, v = torch.randn(5, 6, 32), torch.randn(9, 2, 32), torch.randn(9, 2, 24)
    age = torch.arange(4, 9)[:, None] - torch.arange(9)
    slopes = alibi_slopes(6)
    bias = (-slopes[:, None, None] * age).masked_fill((age < 0) | (age >= 3), -torch.inf).double()
    by_head = [x.transpose(0, 1).double() for x in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, attn_mask=bias, enable_gqa=True)
    torch.testing.assert_close(attend_reference(q, (k, v), window=3, alibi=slopes)[0], expected.transpose(0, 1))
    assert slopes.log2().tolist() == [-2, -4, -6, -8, -1, -3]


@pytest.mark.parametrize("bits", [(16, 16), (4, 4), (2, 3), (5, 6), (7, 8), ("fp8", torch.float8_e5m2)], ids=str)
def test_decode_reads_every_format(backend, bits):
    q, kv, options = paged_batch(backend, *DECODE, bits=bits, heads=1)
    check(q, kv, **options)


@pytest.mark.parametrize("bits", [(16, 16), (3, "fp8")], ids=str)
def test_prefill_and_decode_share_a_batch(backend, bits):
    q, kv, options = paged_batch(backend, *MIXED, bits=bits, heads=1, flat_table=True, dtype=torch.bfloat16)
    check(q, kv, **options)


@PHASES
def test_exact_tokens_and_centring(backend, shape):
    q, kv, options = paged_batch(
        backend, *shape, bits=(4, 4), heads=1, size=64, page_size=64, exact=(4, 32), centred=True
    )
    check(q, kv, **options)


@PHASES
def test_window_cap_and_sinks(backend, shape):
    q, kv, options = paged_batch(backend, *shape, heads=1, group=3, size=80, value_size=48, page_size=5, window=45)
    check(q, kv, soft_cap=2.0, sinks=torch.randn(3).to(backend), **options)


@pytest.mark.parametrize("layout", [{}, {"exact": (4, 32), "centred": True, "bits": (4, 4)}], ids=["plain", "kept"])
@pytest.mark.parametrize("window", [None, 20])
def test_queries_that_see_ahead(backend, layout, window):
    q, kv, options = paged_batch(backend, [70, 2, 9], [110, 40, 9], heads=1, group=2, size=32, window=window, **layout)
    ahead = ints([0] * 5 + [*range(59, -1, -1)] + [2, 1, 0, -3, 99] + [1, 0] + [8] * 9, backend)
    check(q, kv, ahead=ahead, **options)


def test_seeing_ahead_is_a_mask_of_blocks_within_the_window():
    q, k, v = torch.randn(3, 12, 2, 8)
    image, age = torch.tensor([0, 0, 1, 1, 1, 1, 1, 0, 2, 2, 2, 0]), torch.arange(12)[:, None] - torch.arange(12)
    mask = ((age >= 0) | ((image[:, None] == image) & (image > 0))) & (age < 3)
    out = attend(q, (k, v), ahead=torch.tensor([0, 0, 4, 3, 2, 1, 0, 0, 2, 1, 0, 0]), window=3)
    torch.testing.assert_close(out, attend(q, (k, v), causal=False, mask=mask))


@pytest.mark.parametrize(("bits", "queries"), [((4, 7), 1), ((3, "fp8"), 5)], ids=str)
def test_heads_of_512_with_exact_tokens_and_centring(backend, bits, queries):
    layout = {"heads": 1, "group": 8, "size": 512, "page_size": 64, "exact": (4, 32), "centred": True}
    q, kv, options = paged_batch(backend, [queries], [75], bits=bits, **layout)
    check(q, kv, **options)


@pytest.mark.parametrize(
    ("bits", "shape", "sizes", "dtype"),
    [
        ((4, 3), ([1, 1], [70, 5]), (64, 512), torch.float16),
        ((16, 6), ([9, 1], [90, 40]), (16, 72), torch.bfloat16),
        ((5, "fp8"), ([9, 1], [90, 40]), (32, 64), torch.bfloat16),
    ],
    ids=str,
)
def test_values_that_are_also_keys(backend, bits, shape, sizes, dtype, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)  # so that a CPU divides the group
    layout = {"heads": 1, "group": 10, "size": sizes[0], "value_size": sizes[1], "exact": (4, 32), "centred": True}
    q, kv, options = paged_batch(backend, *shape, bits=bits, dtype=dtype, latent=True, **layout)
    check(q, kv, **options)


def test_value_queries_lengthen_the_keys():
    q, k, v = torch.randn(5, 4, 24), torch.randn(9, 2, 8), torch.randn(9, 2, 16)
    expected = attend_reference(q, (torch.cat([k, v], 2), v))
    torch.testing.assert_close(attend_reference(q[..., :8], (k, v), value_queries=q[..., 8:]), expected)


def test_alibi_from_the_row_inside_a_soft_cap(backend):
    q, kv, options = paged_batch(backend, *MIXED, heads=1, group=3, size=32)
    check(q, kv, alibi=alibi_slopes(3, backend), alibi_from_row=True, soft_cap=3.0, **options)


@pytest.mark.parametrize(("bits", "shape"), [((16, 16), MIXED), ((6, 4), DECODE)], ids=["plain", "packed"])
def test_rope_alibi_and_scales(backend, bits, shape):
    q, kv, options = paged_batch(backend, *shape, bits=bits, heads=1, group=3, size=96, page_size=1)
    scales = {
        "q_scale": torch.tensor(-0.5, device=backend),
        "k_scale": 1.5,
        "v_scale": torch.tensor([3.0], device=backend),
    }
    check(q, kv, rope=Rope(theta=500.0, scale=2.0), alibi=alibi_slopes(3, backend), **scales, **options)


@pytest.mark.parametrize("packed", [False, True])
def test_masks_on_ragged_keys(backend, packed):
    queries, lengths = [3, 0, 40], [77, 5, 21]
    q, k, v = (torch.randn(rows, 2, 32).to(backend, torch.float16) for rows in (43, 103, 103))
    mask = random_mask(queries, lengths, backend, packed=packed)
    check(q, RaggedKV(k, v, starts(lengths, backend)), query_starts=starts(queries, backend), causal=False, mask=mask)


@pytest.mark.parametrize(
    ("size", "dtype", "queries"),
    [
        (512, torch.float16, 1),
        (512, torch.float16, 40),
        (256, torch.bfloat16, 40),
        (7, torch.float16, 1),
        (64, torch.float32, 40),
    ],
)
def test_single_requests_of_any_head_size(backend, size, dtype, queries):
    q, k, v = (torch.randn(rows, 1, size).to(backend, dtype) for rows in (queries, 150, 150))
    check(q, (k, v))


def test_more_requests_than_the_scheduler_examines_at_once(backend):
    queries = [0] * 127 + [3, 2, 0, 1]
    q, kv, options = paged_batch(backend, queries, [0] * 127 + [70, 30, 9, 100], heads=1, size=16)
    check(q, kv, **options)


@pytest.mark.parametrize("flat_table", [False, True])
def test_a_long_prefill_unpacks_some_heads_at_a_time(backend, monkeypatch, flat_table):
    monkeypatch.setattr(unpacking, "SCRATCH_BYTES", 1 << 16)
    monkeypatch.setattr(unpacking, "LEAST_ROWS", 40)
    layout = {"bits": (4, 4), "heads": 3, "size": 32, "exact": (4, 32), "centred": True, "window": 50}
    q, kv, options = paged_batch(backend, [15, 6], [90, 40], flat_table=flat_table, **layout)
    check(q, kv, sinks=torch.randn(12).to(backend), **options)


def test_one_long_request_is_cut_into_many_pieces(backend, monkeypatch):
    if attention_cpu.run.__module__ != attention_cpu.__name__:
        interpret(monkeypatch, Card("wider", (8, 6), 4, 101376))
    q, kv, options = paged_batch(backend, [1], [1100], heads=1, group=2, size=16)
    check(q, kv, **options)


def test_codes_and_scales_may_share_one_buffer(backend):
    q, kv, options = paged_batch(backend, [1], [70], bits=(4, 3))
    parts = [tensor.view(torch.uint8) for tensor in kv.pages.tensors]
    buffer = torch.cat(parts, -1).transpose(1, 2).contiguous().transpose(1, 2)
    views = [
        view.view(tensor.dtype)
        for view, tensor in zip(buffer.split([part.shape[3] for part in parts], -1), kv.pages.tensors, strict=True)
    ]
    joined = PagedKV(Pages(Store(*views[:2]), Store(*views[2:])), kv.table, kv.lengths)
    check(q, joined, **options)


def test_rows_that_no_request_owns_are_left_alone(backend):
    q, kv, _ = paged_batch(backend, [2, 3], [9, 200], heads=1, size=16)
    out, lse = torch.full_like(q, 7), torch.full((4, 5), 7.0, device=backend).T
    options = {"query_starts": ints([1, 2, 4], backend)}
    attend(q, kv, out=out, lse=lse, **options)
    expected, expected_lse = attend_reference(q, kv, **options)
    assert (out[[0, 4]] == 7).all() and (lse[[0, 4]] == 7).all()
    torch.testing.assert_close(out[1:4].double(), expected[1:4], atol=2e-3, rtol=0)
    torch.testing.assert_close(lse[1:4].double(), expected_lse[1:4], atol=2e-3, rtol=0)


def test_without_splitting_a_request_has_the_same_bits_in_any_batch(backend):
    q, kv, options = paged_batch(backend, [1, 20, 1], [170, 70, 9], heads=1)
    together = attend(q, kv, split=False, **options)
    for r, rows in enumerate([slice(0, 1), slice(1, 21)]):
        alone = attend(q[rows], PagedKV(kv.pages, kv.table[r : r + 1], kv.lengths[r : r + 1]), split=False)
        assert torch.equal(together[rows], alone)


def test_fp32_queries_read_exact_tokens_in_fp16(backend):
    q, kv, _ = paged_batch(backend, [1], [60], bits=(4, 4), heads=1, size=32, exact=(4, 32))
    check(q.float(), kv)


def test_merged_states_equal_attention_over_all_keys(backend):
    q, k, v = (torch.randn(rows, 2, 24).to(backend, torch.float16) for rows in (3, 50, 50))
    cuts = [0, 7, 7, 20, 21, 40, 50]
    states = [attend_reference(q, (k[a:b], v[a:b]), causal=False) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    outs, lses = (torch.stack(parts, 1).float() for parts in zip(*states, strict=True))
    outs[:, 1] = torch.nan  # the empty state
    for actual, expected in zip(merge_states(outs, lses), attend_reference(q, (k, v), causal=False), strict=True):
        torch.testing.assert_close(actual, expected.float())
    out, lse = merge_states(outs[:, 1:2], lses[:, 1:2])
    assert not out.any() and lse.isneginf().all()


def test_any_batch_with_any_options(backend):
    examples = 60 if attention_cpu.run.__module__ == attention_cpu.__name__ and backend.type == "cpu" else 6

    @settings(max_examples=examples)  # off the CPU path, each example is a compile or seconds of interpreting
    @given(data=st.data())
    def holds(data):
        check_any_batch(backend, data)

    holds()


def check_any_batch(backend, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    widths = (16, "fp8", 2, 3, 4, 5, 6, 7, 8)
    layout = {
        "bits": (draw(*widths), draw(*widths)), "dtype": draw(torch.float16, torch.bfloat16), "heads": draw(1, 2),
        "group": draw(1, 2, 5, 20), "size": draw(16, 40, 64), "value_size": draw(None, 24),
        "page_size": draw(1, 3, 8, 16, 256), "flat_table": draw(False, True), "exact": draw(None, (0, 1), (3, 17)),
        "centred": draw(False, True), "window": draw(None, 1, 10, 100),
    }  # fmt: skip
    queries = data.draw(st.lists(st.sampled_from([1, 0, 2, 5, 19]), min_size=1, max_size=3))
    lengths = [draw(33, 0, 1, 31, 32, 64, 150, 290) for _ in queries]
    q, kv, options = paged_batch(backend, queries, lengths, **layout)
    heads = q.shape[1]
    options |= {
        "causal": layout["exact"] is not None or draw(True, False), "soft_cap": draw(None, 5.0),
        "sinks": draw(None, torch.randn(heads).to(backend)), "alibi": draw(None, alibi_slopes(heads, backend)),
        "rope": draw(None, None, Rope()), "scale": draw(None, -0.1), "v_scale": draw(None, 0.5),
        "mask": draw(None, None, random_mask(queries, lengths, backend, packed=True)),
    }  # fmt: skip
    check(q, kv, **options)
