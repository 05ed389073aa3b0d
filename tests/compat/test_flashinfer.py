"""FlashInfer's calls against the float64 oracle. Slots and buffers that no request owns hold NaN."""

import math
import warnings
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tailbite.attention import Rope, alibi_slopes
from tailbite.attention.reference import attend_reference
from tailbite.compat import flashinfer

HEADS, KV_HEADS, SIZE, PAGE = 6, 2, 64, 16
POOL = 96  # pages
Paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper
Ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper
Decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper


def ints(values, device="cpu"):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def workspace(device):
    return torch.empty(16, dtype=torch.int8, device=device)


class Case:
    """Requests of (queries, keys): apart on the host for the oracle, and laid out in FlashInfer's ways."""

    def __init__(self, requests, device, *, page=PAGE, dtype=torch.float16, kv_dtype=None, value_size=SIZE):
        self.device, self.page = device, page
        self.qs = [torch.randn(queries, HEADS, SIZE).to(dtype) for queries, _ in requests]
        self.ks = [torch.randn(keys, KV_HEADS, SIZE).to(kv_dtype or dtype) for _, keys in requests]
        self.vs = [torch.randn(keys, KV_HEADS, value_size).to(kv_dtype or dtype) for _, keys in requests]
        self.masks = [torch.rand(shape) < 0.6 for shape in requests]
        self.q, self.k, self.v = (torch.cat(parts).to(device) for parts in (self.qs, self.ks, self.vs))
        self.mask = torch.cat([mask.flatten() for mask in self.masks]).to(device)
        self.qo_indptr, self.kv_indptr = (ints(accumulate(n, initial=0)) for n in zip(*requests, strict=True))
        self.indptr = ints(accumulate((-(-keys // page) for _, keys in requests), initial=0))
        pool = max(POOL, int(self.indptr[-1]) + 1)
        self.indices = torch.randperm(pool, dtype=torch.int32)[: self.indptr[-1]]
        self.table = self.indptr, self.indices, ints((keys - 1) % page + 1 if keys else 0 for _, keys in requests)
        self.cache = tuple(self._paged(parts, pool).to(device) for parts in (self.ks, self.vs))

    def _paged(self, parts, pool):
        pages = torch.full((pool, self.page, *parts[0].shape[1:]), torch.nan)
        for part, start in zip(parts, self.indptr, strict=False):
            token = torch.arange(len(part))
            pages[self.indices[start + token // self.page], token % self.page] = part.float()
        return pages.to(parts[0].dtype)

    def check(self, result, *, masked=False, **options):
        masks = self.masks if masked else [None] * len(self.qs)
        parts = [oracle(*each, **options) for each in zip(self.qs, self.ks, self.vs, masks, strict=True)]
        out, lse = result if isinstance(result, tuple) else (result, None)
        tolerance = 2e-2 if self.q.dtype == torch.bfloat16 else 3e-3
        close(out, torch.cat([part[0] for part in parts]), tolerance)
        if lse is not None:
            assert lse.dtype == torch.float32
            close(lse, torch.cat([part[1] for part in parts]), 3e-3)


def close(actual, expected, tolerance):
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), rtol=0, atol=tolerance)


def oracle(
    q, k, v, mask=None, *, causal=False, pos_encoding_mode="NONE", window_left=-1, logits_soft_cap=None,
    sm_scale=None, rope_scale=1.0, rope_theta=1e4, sinks=None, **scales,
):  # fmt: skip
    """One request by FlashInfer's definitions, with its LSE in base 2."""
    slopes = alibi_slopes(HEADS) if pos_encoding_mode == "ALIBI" else None
    lift = 0 if slopes is None else slopes * (len(k) - len(q))  # from slope * (j - position) to slope * (j - row)
    out, lse = attend_reference(
        q, (k, v), causal=causal and mask is None, mask=mask, window=window_left + 1 if window_left >= 0 else None,
        soft_cap=logits_soft_cap or None, scale=sm_scale, alibi=slopes,
        sinks=None if sinks is None else sinks.cpu() - lift,
        rope=Rope(theta=rope_theta, scale=rope_scale) if pos_encoding_mode == "ROPE_LLAMA" else None,
        **{name: float(scale) for name, scale in scales.items()},
    )  # fmt: skip
    return out, (lse + lift) / math.log(2)


MIXED = [(5, 37), (0, 9), (3, 0), (4, 2), (19, 32), (1, 1)]
EVERYTHING = {"pos_encoding_mode": "ROPE_LLAMA", "rope_scale": 2.0, "rope_theta": 500.0, "window_left": 7}
EVERYTHING |= {"logits_soft_cap": 3.0, "sm_scale": 0.2}


def test_matches_flashinfers_recorded_output(device, shared):
    t = load_file(shared / "golden" / "flashinfer.safetensors", device=str(device))
    wrapper = Paged(workspace(device))
    wrapper.plan(t["qo_indptr"], t["kv_indptr"], t["kv_indices"], t["last_page_len"], 6, 2, 128, 16, causal=True)
    out, lse = wrapper.run(t["q"], t["kv"], k_scale=0.7, v_scale=1.5, return_lse=True)
    close(out, t["out"], 5e-3)
    close(lse, t["lse"], 5e-3)


@given(
    requests=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 40)), min_size=1, max_size=4),
    page=st.sampled_from([1, 5, 16]),
    layout=st.sampled_from(["NHD", "HND"]),
    stacked=st.booleans(),
    masked=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "causal": st.booleans(),
            "window_left": st.sampled_from([-1, 0, 6]),
            "pos_encoding_mode": st.sampled_from(["NONE", "ALIBI", "ROPE_LLAMA"]),
            "sm_scale": st.sampled_from([None, 0.05]),
        }
    ),
)
def test_prefill_wrappers_over_layouts_and_options(requests, page, layout, stacked, masked, options):
    case = Case(requests, "cpu", page=page)
    planned = {"custom_mask": case.mask if masked else None, **options}
    extras = {"sinks": torch.randn(HEADS), "q_scale": 1.5, "k_scale": torch.tensor(0.5), "v_scale": 0.75}
    cache, kv = case.cache, (case.k, case.v)
    if layout == "HND":
        cache, kv = (tuple(x.transpose(-3, -2).contiguous() for x in pair) for pair in (cache, kv))
    paged, ragged = Paged(workspace("cpu"), layout), Ragged(workspace("cpu"), layout)
    paged.plan(case.qo_indptr, *case.table, HEADS, KV_HEADS, SIZE, page, **planned)
    ragged.plan(case.qo_indptr, case.kv_indptr, HEADS, KV_HEADS, SIZE, **planned)
    for result in (
        paged.run_return_lse(case.q, torch.stack(cache, 1) if stacked else cache, **extras),
        ragged.run_return_lse(case.q, *kv, **extras),
    ):
        case.check(result, masked=masked, **options, **extras)


def test_paged_prefill_takes_its_options_in_order(device):
    case, wrapper = Case(MIXED, device, value_size=32), Paged(workspace(device))
    table = [array.to(device) for array in (case.qo_indptr, *case.table)]
    wrapper.begin_forward(
        *table, HEADS, KV_HEADS, SIZE, PAGE, 32, None, None, True, "ROPE_LLAMA", False, 0.2, 7, 3.0, 2.0, 500.0,
    )  # fmt: skip
    case.check(wrapper.run_return_lse(case.q, case.cache, window_left=7), causal=True, **EVERYTHING)
    result = wrapper.forward_return_lse(
        case.q, case.cache, True, "ROPE_LLAMA", False, 0.5, 0.8, 7, 3.0, 0.2, 2.0, 500.0
    )
    case.check(result, causal=True, k_scale=0.5, v_scale=0.8, **EVERYTHING)
    wrapper.end_forward()


def test_ragged_prefill_takes_its_options_in_order():
    case, wrapper = Case(MIXED, "cpu"), Ragged(workspace("cpu"))
    wrapper.plan(
        case.qo_indptr, case.kv_indptr, HEADS, KV_HEADS, SIZE, None, None, None, True, "ROPE_LLAMA", False, 7, 3.0, 0.2,
        2.0, 500.0,
    )  # fmt: skip
    case.check(wrapper.run(case.q, case.k, case.v, o_scale=1.0), causal=True, **EVERYTHING)
    result = wrapper.forward_return_lse(case.q, case.k, case.v, True, "ROPE_LLAMA", False, 7, 3.0, 0.2, 2.0, 500.0)
    case.check(result, causal=True, **EVERYTHING)


def test_decode_takes_its_options_in_order_and_warns():
    case, wrapper = Case([(1, 37), (1, 0), (1, 16)], "cpu"), Decode(workspace("cpu"))
    with pytest.warns(DeprecationWarning, match="keyword"):
        wrapper.plan(
            *case.table, HEADS, KV_HEADS, SIZE, PAGE, "ROPE_LLAMA", 7, 3.0, "float16", None, None, None, 0.2, 2.0,
            500.0,
        )  # fmt: skip
    case.check(wrapper.run_return_lse(case.q, case.cache), **EVERYTHING)
    with warnings.catch_warnings(action="error"):
        wrapper.plan(*case.table, HEADS, KV_HEADS, SIZE, PAGE, logits_soft_cap=0.0)
    result = wrapper.forward_return_lse(case.q, case.cache, "ROPE_LLAMA", 1.5, 0.5, 0.8, 7, 3.0, 0.2, 2.0, 500.0)
    case.check(result, q_scale=1.5, k_scale=0.5, v_scale=0.8, **EVERYTHING)


def test_single_calls_take_their_options_in_order():
    case = Case([(5, 37)], "cpu")
    k, v = case.k.transpose(0, 1), case.v.transpose(0, 1)
    result = flashinfer.prefill.single_prefill_with_kv_cache(
        case.q, k, v, None, None, None, torch.float32, None, None, True, "HND", "ROPE_LLAMA", False, 0.2, 7, 3.0, 2.0,
        500.0, "fa3", True, None, 0.5, 0.8,
    )  # fmt: skip
    assert result[0].dtype == torch.float32
    case.check(result, causal=True, k_scale=0.5, v_scale=0.8, **EVERYTHING)
    case = Case([(1, 37)], "cpu")
    k, v = case.k.transpose(0, 1), case.v.transpose(0, 1)
    out, lse = flashinfer.decode.single_decode_with_kv_cache(
        case.q[0], k, v, "HND", "ROPE_LLAMA", True, 1.5, 0.5, 0.8, 7, 3.0, 0.2, 2.0, 500.0, True,
    )  # fmt: skip
    case.check((out[None], lse[None]), q_scale=1.5, k_scale=0.5, v_scale=0.8, **EVERYTHING)


def test_windows_and_alibi_follow_flashinfers_definitions():
    # Equal scores: the LSE counts the visible keys, and with ALiBi is log2 of the sum of exp(slope * (j - row)).
    q, k = torch.zeros(2, 1, 8).half(), torch.ones(9, 1, 8).half()
    _, lse = flashinfer.single_prefill_with_kv_cache_return_lse(q, k, k, causal=True, window_left=3)
    close(lse, torch.full((2, 1), 2.0), 1e-5)
    _, lse = flashinfer.single_prefill_with_kv_cache_return_lse(q, k, k, pos_encoding_mode="ALIBI")
    expected = torch.tensor([[math.log2(sum(math.exp((j - row) / 256) for j in range(9)))] for row in range(2)])
    close(lse, expected, 1e-5)
    _, lse = flashinfer.single_decode_with_kv_cache(q[0], k, k, pos_encoding_mode="ALIBI", return_lse=True)
    close(lse, expected[0], 1e-5)


def capped_alibi(case, causal, cap, sinks=None):
    """Written out, apart from our reference: cap * tanh((q . k * scale + slope * (j - row)) / cap)."""
    outs, lses = [], []
    for q, k, v in zip(case.qs, case.ks, case.vs, strict=True):
        k, v = (x.double().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
        distance = torch.arange(len(k)) - torch.arange(len(q))[:, None, None]
        scores = torch.einsum("ihd,jhd->ihj", q.double(), k) / SIZE**0.5 + alibi_slopes(HEADS)[:, None] * distance
        weights = (cap * torch.tanh(scores / cap)).exp() * ((distance <= len(k) - len(q)) | (not causal))
        total = weights.sum(2) + (0 if sinks is None else sinks.cpu().exp())
        outs.append(torch.einsum("ihj,jhd->ihd", weights, v) / total.clamp(min=1e-300)[..., None])
        lses.append(total.log2())
    return torch.cat(outs), torch.cat(lses)


@pytest.mark.parametrize("cap", [3.0, 30.0])
@pytest.mark.parametrize("causal", [False, True])
def test_alibi_lies_inside_the_soft_cap_in_every_call(device, causal, cap):
    def check(result, expected):
        close(result[0].view(expected[0].shape), expected[0], 3e-3)
        close(result[1].view(expected[1].shape), expected[1], 3e-3)

    options, sinks = {"pos_encoding_mode": "ALIBI", "logits_soft_cap": cap}, torch.randn(HEADS, device=device)
    case, paged, ragged = Case([*MIXED, (70, 300)], device), Paged(workspace(device)), Ragged(workspace(device))
    paged.plan(case.qo_indptr, *case.table, HEADS, KV_HEADS, SIZE, PAGE, causal=causal, **options)
    check(paged.run_return_lse(case.q, case.cache, sinks=sinks), capped_alibi(case, causal, cap, sinks))
    ragged.plan(case.qo_indptr, case.kv_indptr, HEADS, KV_HEADS, SIZE)
    check(ragged.forward_return_lse(case.q, case.k, case.v, causal=causal, **options), capped_alibi(case, causal, cap))
    case = Case([(9, 50)], device)
    result = flashinfer.single_prefill_with_kv_cache_return_lse(case.q, case.k, case.v, causal=causal, **options)
    check(result, capped_alibi(case, causal, cap))

    queries = 3 if causal else 1
    case, decode = Case([(queries, keys) for keys in (700, 0, 3)], device), Decode(workspace(device))
    decode.plan(*case.table, HEADS, KV_HEADS, SIZE, PAGE, q_len_per_req=queries, **options)
    check(decode.run_return_lse(case.q, case.cache), capped_alibi(case, True, cap))
    case = Case([(1, 50)], device)
    result = flashinfer.single_decode_with_kv_cache(case.q[0], case.k, case.v, return_lse=True, **options)
    check(result, capped_alibi(case, True, cap))


def test_forward_overwrites_the_plan_for_later_runs_too():
    case, wrapper = Case(MIXED, "cpu"), Paged(workspace("cpu"))
    wrapper.plan(case.qo_indptr, *case.table, HEADS, KV_HEADS, SIZE, PAGE, causal=True, window_left=2, sm_scale=0.3)
    case.check(wrapper.forward(case.q, case.cache))
    case.check(wrapper.run(case.q, case.cache))


def test_a_plan_keeps_its_own_copy_of_the_arrays():
    case, wrapper = Case(MIXED, "cpu"), Paged(workspace("cpu"))
    wrapper.plan(case.qo_indptr, *case.table, HEADS, KV_HEADS, SIZE, PAGE, custom_mask=case.mask)
    for array in (case.qo_indptr, *case.table, case.mask):
        array.zero_()
    case.check(wrapper.run(case.q, case.cache), masked=True)


def test_packed_masks_start_each_request_on_a_new_byte_and_win():
    case, wrapper = Case(MIXED, "cpu"), Ragged(workspace("cpu"))
    packed = [torch.from_numpy(np.packbits(mask.numpy(), bitorder="little")) for mask in case.masks]
    masks = {"custom_mask": ~case.mask, "packed_custom_mask": torch.cat(packed)}
    wrapper.plan(case.qo_indptr, case.kv_indptr, HEADS, KV_HEADS, SIZE, causal=True, **masks)
    case.check(wrapper.run(case.q, case.k, case.v), masked=True)
    one = case.qs[0], case.ks[0], case.vs[0]
    for masks in ({"custom_mask": case.masks[0]}, {"custom_mask": ~case.masks[0], "packed_custom_mask": packed[0]}):
        close(flashinfer.single_prefill_with_kv_cache(*one, causal=True, **masks), oracle(*one, case.masks[0])[0], 3e-3)


@pytest.mark.parametrize("bitorder", ["big", "little"])
def test_packbits_matches_numpy(device, bitorder):
    x, starts = torch.rand(43) < 0.5, [2, 13, 13, 29, 40]
    assert flashinfer.packbits(x.to(device), bitorder).tolist() == np.packbits(x, bitorder=bitorder).tolist()
    packed, indptr = flashinfer.segment_packbits(x.to(device), ints(starts, device), bitorder)
    assert packed.tolist() == [byte for a, b in pairwise(starts) for byte in np.packbits(x[a:b], bitorder=bitorder)]
    assert indptr.tolist() == [0, 2, 2, 4, 6]


def test_given_buffers_are_filled_in_the_base_and_layout_asked_for():
    case, wrapper = Case(MIXED, "cpu", dtype=torch.bfloat16), Paged(workspace("cpu"))
    options = {"causal": True, "pos_encoding_mode": "ALIBI"}
    wrapper.plan(case.qo_indptr, *case.table, HEADS, KV_HEADS, SIZE, PAGE, q_data_type="bfloat16", **options)
    out, lse = torch.full_like(case.q, torch.nan), torch.full((HEADS, len(case.q)), torch.nan)
    assert wrapper.run(case.q, case.cache, out=out, lse=lse, lse_base="ln", lse_layout="HN") is out
    case.check((out, lse.T / math.log(2)), **options)
    case.check((out, wrapper.run_return_lse(case.q, case.cache, lse_layout="HN")[1].T), **options)


@pytest.mark.parametrize(("queries", "kv_dtype"), [(1, torch.float8_e4m3fn), (3, torch.float8_e5m2)])
def test_decode_of_fp8_pages_with_scales_sinks_and_alibi(device, queries, kv_dtype):
    case, wrapper = Case([(queries, n) for n in (70, 0, 2, 16)], device, kv_dtype=kv_dtype), Decode(workspace(device))
    indptr, indices, last = case.table
    wrapper.plan(
        indptr, indices.to(device), last, HEADS, KV_HEADS, SIZE, PAGE, data_type=kv_dtype, q_len_per_req=queries,
        pos_encoding_mode="ALIBI", seq_lens=flashinfer.get_seq_lens(indptr, last, PAGE),
    )  # fmt: skip
    extras = {"sinks": torch.randn(HEADS, device=device), "k_scale": torch.tensor(0.5, device=device), "v_scale": 0.8}
    case.check(wrapper.run_return_lse(case.q, case.cache, **extras), causal=True, pos_encoding_mode="ALIBI", **extras)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_pages_of_one_token_may_lack_that_axis(layout):
    case, wrapper = Case([(1, 7), (1, 3)], "cpu", page=1, dtype=torch.bfloat16), Decode(workspace("cpu"), layout)
    wrapper.plan(*case.table, HEADS, KV_HEADS, SIZE, 1, q_data_type=None, data_type=torch.bfloat16)
    cache = tuple(pages[:, 0] for pages in case.cache)
    case.check(wrapper.run(case.q, cache))
    case.check(wrapper.run(case.q, torch.stack(cache, 1)))


def test_fp8_queries_with_a_scale_for_each_head(device):
    q, k, v = (torch.randn(n, heads, SIZE) for n, heads in ((9, HEADS), (30, KV_HEADS), (30, KV_HEADS)))
    scales = [x.abs().amax((0, 2)) / 448 for x in (q, k, v)]
    stored = [(x / scale[:, None]).to(torch.float8_e4m3fn) for x, scale in zip((q, k, v), scales, strict=True)]
    expected = oracle(*(x.float() * scale[:, None] for x, scale in zip(stored, scales, strict=True)), causal=True)
    arguments = [x.to(device) for x in (*stored, *scales)]
    out, lse = flashinfer.single_prefill_with_kv_cache_return_lse(*arguments, torch.float16, causal=True)
    assert out.dtype == torch.float16
    close(out, expected[0], 3e-3)
    close(lse, expected[1], 3e-3)


def test_an_empty_batch():
    wrapper, none = Decode(workspace("cpu")), ints([])
    wrapper.plan(ints([0]), none, none, HEADS, KV_HEADS, SIZE, PAGE, pos_encoding_mode="ALIBI")
    out, lse = wrapper.run_return_lse(torch.empty(0, HEADS, SIZE).half(), Case([(1, 1)], "cpu").cache)
    assert (out.shape, lse.shape) == ((0, HEADS, SIZE), (0, HEADS))


def test_a_fixed_split_size_gives_the_same_bits_in_any_batch(device):
    case, wrapper = Case([(1, 900), (1, 30), (1, 300)], device), Decode(workspace(device))
    wrapper.plan(*case.table, HEADS, KV_HEADS, SIZE, PAGE, fixed_split_size=8)
    together = wrapper.run_return_lse(case.q, case.cache)
    case.check(together)
    wrapper.plan(case.indptr[:2], case.indices, case.table[2][:1], HEADS, KV_HEADS, SIZE, PAGE, fixed_split_size=8)
    for alone, both in zip(wrapper.run_return_lse(case.q[:1], case.cache), together, strict=True):
        assert torch.equal(alone, both[:1])


def replayable(call, device):
    """On a GPU, a replay of `call` from a CUDA graph; on a CPU, the call itself."""
    if device.type == "cpu":
        return call
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return lambda: graph.replay() or result


def refill(buffers, tensors):
    for buffer, tensor in zip(buffers, tensors, strict=True):
        buffer.fill_(torch.nan)[: len(tensor)] = tensor


def test_a_decode_graph_follows_later_plans(device):
    buffers = [ints([-5] * n, device) for n in (4, POOL, 3)]
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace(device), *buffers)
    assert wrapper.is_cuda_graph_enabled
    cases = [Case([(1, n) for n in lengths], device) for lengths in ([1, 2, 3], [1100, 0, 17], [16, 300, 299])]
    q, *cache = static = [x.clone() for x in (cases[0].q, *cases[0].cache)]
    wrapper.plan(*cases[0].table, HEADS, KV_HEADS, SIZE, PAGE)
    replay = replayable(lambda: wrapper.run_return_lse(q, tuple(cache)), device)
    for case in cases[::-1]:
        wrapper.plan(*case.table, HEADS, KV_HEADS, SIZE, PAGE)
        refill(static, (case.q, *case.cache))
        case.check(replay())
        assert buffers[0].tolist() == case.indptr.tolist()

    with pytest.raises(ValueError, match="q_len_per_req"):
        wrapper.plan(*cases[1].table, HEADS, KV_HEADS, SIZE, PAGE, q_len_per_req=2)
    if device.type == "cuda":
        with pytest.raises(ValueError, match=f"indices lists page {POOL}"):
            wrapper.plan(ints([0, 1, 2, 3]), ints([0, POOL, 1]), ints([1, 1, 1]), HEADS, KV_HEADS, SIZE, PAGE)
    cases[0].check(replay())  # a refused plan changes nothing


@pytest.mark.parametrize("paged", [True, False])
def test_a_prefill_graph_follows_later_plans(device, paged):
    """The paged one has masks, and the ragged one ALiBi, whose LSE depends on the planned lengths."""
    shapes = [(30, 30), (20, 20), (20, 20)], [(1, 700), (0, 5), (40, 33)], [(2, 0), (67, 90), (1, 600)]
    cases = [Case(requests, device) for requests in shapes]
    qo_buffer, kv_buffer, mask_starts = (ints([-5] * 4, device) for _ in range(3))
    if paged:
        table_buffers = kv_buffer, ints([-5] * POOL, device), ints([-5] * 3, device)
        mask_buffer = torch.empty(1000, dtype=torch.uint8, device=device)
        wrapper = Paged(workspace(device), "NHD", True, qo_buffer, *table_buffers, mask_buffer, mask_starts)
        q, *kv = static = [x.clone() for x in (cases[0].q, *cases[0].cache)]
        options, arguments = {}, [tuple(kv)]
    else:
        wrapper = Ragged(workspace(device), "NHD", True, qo_buffer, kv_buffer)
        q, *arguments = static = [cases[0].q.clone(), *(cases[0].k.new_zeros(800, KV_HEADS, SIZE) for _ in "kv")]
        options = {"causal": True, "pos_encoding_mode": "ALIBI"}

    def plan(case):
        if paged:
            wrapper.plan(case.qo_indptr, *case.table, HEADS, KV_HEADS, SIZE, PAGE, custom_mask=case.mask)
        else:
            wrapper.plan(case.qo_indptr, case.kv_indptr, HEADS, KV_HEADS, SIZE, **options)
        refill(static, (case.q, *case.cache) if paged else (case.q, case.k, case.v))

    plan(cases[0])
    replay = replayable(lambda: wrapper.run_return_lse(q, *arguments), device)
    for case in cases[::-1]:
        plan(case)
        case.check(tuple(x[: len(case.q)] for x in replay()), masked=paged, **options)


def test_positions_of_appended_rows(device):
    lengths = flashinfer.page.get_seq_lens(ints([0, 2, 2, 3], device), ints([3, 0, 16], device), 16)
    assert lengths.tolist() == [19, 0, 16]
    buffer = ints([7] * 7, device)
    requests, positions = flashinfer.get_batch_indices_positions(ints([0, 2, 2, 5], device), lengths, 7, None, buffer)
    assert positions is buffer
    assert requests.dtype == torch.int32
    assert (requests.tolist(), positions.tolist()) == ([0, 0, 2, 2, 2, -1, -1], [17, 18, 13, 14, 15, 0, 0])


@pytest.mark.parametrize(("layout", "dtype"), [("NHD", torch.float16), ("HND", torch.float8_e4m3fn)])
def test_append_writes_its_rows_and_nothing_else(device, layout, dtype):
    case = Case([(0, 37), (0, 0), (0, 16)], device, kv_dtype=dtype)
    expected = torch.stack(case.cache, 1)
    expected = expected if layout == "NHD" else expected.transpose(2, 3).contiguous()
    cache = torch.full(expected.shape, torch.nan).to(dtype).to(device)
    indptr, indices, last = (array.to(device) for array in case.table)
    k, v = (torch.cat([x, x[:3]]) for x in (case.k, case.v))  # three rows of padding
    starts = case.kv_indptr.to(device)

    def append():
        where = flashinfer.get_batch_indices_positions(starts, flashinfer.get_seq_lens(indptr, last, PAGE), len(k))
        flashinfer.append_paged_kv_cache(k, v, *where, cache, indices, indptr, last, layout)

    replay = replayable(append, device)
    cache.copy_(torch.full(expected.shape, torch.nan).to(dtype))
    replay()
    assert torch.equal(cache.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.gpu
def test_append_on_a_gpu_skips_rows_that_have_no_page(monkeypatch):
    cache = torch.zeros(4, 2, PAGE, KV_HEADS, SIZE, dtype=torch.float16, device="cuda")
    rows = cache.new_ones(6, KV_HEADS, SIZE)
    where = ints([0, 1, 3, -2, 2, 0], "cuda"), ints([16, -1, 0, 0, 0, 5], "cuda")
    table = ints([1, 2, 4], "cuda"), ints([0, 1, 2, 3], "cuda"), ints([16] * 3, "cuda")
    monkeypatch.delenv("TAILBITE_CHECK_INDICES", raising=False)
    flashinfer.append_paged_kv_cache(rows, rows, *where, cache, *table)
    assert cache.flatten(3).any(3).nonzero().tolist() == [[1, 0, 5], [1, 1, 5]]
    monkeypatch.setenv("TAILBITE_CHECK_INDICES", "1")
    with pytest.raises(ValueError, match="kv_indices lists page 4"):
        flashinfer.append_paged_kv_cache(rows, rows, *where, cache, *table)


def test_merged_states_are_attention_over_all_their_keys(device):
    case = Case([(4, 30)], "cpu")
    parts = [oracle(case.q, case.k[a:b], case.v[a:b]) for a, b in pairwise([0, 11, 11, 30])]
    a, empty, b = [(out.half().to(device), lse.float().to(device)) for out, lse in parts]
    case.check(flashinfer.cascade.merge_states(*(torch.stack(x, 1) for x in zip(a, empty, b, strict=True))))
    case.check(merged := flashinfer.merge_state(*a, *b))
    assert merged[0].dtype == torch.float16
    for ours, expected in zip(flashinfer.merge_state(*empty, *empty), empty, strict=True):
        assert torch.equal(ours, expected)

    v, s, mask = a[0].clone(), a[1].clone(), torch.tensor([True, False, False, True], device=device)
    flashinfer.merge_state_in_place(v, s, *b, mask)
    for ours, new, old in zip((v, s), merged, a, strict=True):
        assert torch.equal(ours[mask], new[mask]) and torch.equal(ours[~mask], old[~mask])
    flashinfer.merge_state_in_place(*a, *b)
    case.check(a)
