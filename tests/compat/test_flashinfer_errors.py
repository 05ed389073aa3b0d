"""Bad input to FlashInfer's calls gives one line that names the argument, in the class that FlashInfer raises."""

from contextlib import contextmanager

import pytest
import torch

from tailbite.compat import flashinfer
from tailbite.errors import TailbiteError

WORKSPACE = torch.empty(0, dtype=torch.uint8)
Q, K, CACHE = torch.zeros(5, 4, 8).half(), torch.zeros(7, 2, 8).half(), torch.zeros(6, 2, 4, 2, 8).half()
Paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


PLAN = {
    "qo_indptr": ints(0, 2, 5),
    "paged_kv_indptr": ints(0, 2, 3),
    "paged_kv_indices": ints(5, 0, 3),
    "paged_kv_last_page_len": ints(1, 4),
    "num_qo_heads": 4,
    "num_kv_heads": 2,
    "head_dim_qk": 8,
    "page_size": 4,
}
BUFFERS = {
    "qo_indptr_buf": ints(0, 0, 0),
    "paged_kv_indptr_buf": ints(0, 0, 0),
    "paged_kv_indices_buf": ints(0, 0, 0),
    "paged_kv_last_page_len_buf": ints(0, 0),
}


@contextmanager
def refused(name, kind=ValueError):
    with pytest.raises(kind, match=name) as caught:
        yield
    assert isinstance(caught.value, TailbiteError) and "\n" not in str(caught.value)


def planned(**changes):
    wrapper = Paged(WORKSPACE)
    wrapper.plan(**PLAN | changes)
    return wrapper


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("qo_indptr", ints(0, 6, 5)),
        ("qo_indptr", ints(1, 2, 5)),
        ("qo_indptr", ints(0, 5)),
        ("qo_indptr", [0, 2, 5]),
        ("paged_kv_indptr", ints(0, 3, 2)),
        ("paged_kv_indptr", ints(0, 2, 4)),
        ("paged_kv_indptr", ints()),
        ("paged_kv_indptr", torch.tensor([0.0, 2.0, 3.0])),
        ("paged_kv_indices", ints(5, -1, 3)),
        ("paged_kv_indices", ints(5, 0, 3)[None]),
        ("paged_kv_last_page_len", ints(0, 4)),
        ("paged_kv_last_page_len", ints(1, 5)),
        ("paged_kv_last_page_len", ints(1)),
        ("num_qo_heads", 5),
        ("num_kv_heads", 0),
        ("page_size", 0),
        ("head_dim_vo", -1),
        ("custom_mask", torch.ones(21, dtype=torch.bool)),
        ("custom_mask", torch.ones(22)),
        ("packed_custom_mask", torch.ones(3, dtype=torch.uint8)),
        ("window_left", 2.5),
        ("logits_soft_cap", -1.0),
        ("q_data_type", "fp16"),
        ("kv_data_type", torch.uint8),
        ("seq_lens", ints(5, 3)),
    ],
)
def test_plan_names_the_argument(name, value):
    with refused(name):
        planned(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", Q[:4]),
        ("q", Q[0]),
        ("q", Q[:, :2]),
        ("q", Q.bfloat16()),
        ("q", Q.to("meta")),
        ("paged_kv_cache", CACHE[:5]),
        ("paged_kv_cache", CACHE.bfloat16()),
        ("paged_kv_cache", CACHE.to("meta")),
        ("paged_kv_cache", CACHE.transpose(2, 3)),
        ("paged_kv_cache", CACHE.transpose(0, 1)),
        ("paged_kv_cache", (CACHE[:, 0], CACHE[:5, 1])),
        ("paged_kv_cache", (CACHE[:, 0], None)),
        ("window_left", 3),
        ("out", Q.float()),
        ("out", Q[:4]),
        ("lse", torch.zeros(4, 5)),
        ("lse", torch.zeros(5, 4).half()),
        ("lse_base", "log10"),
        ("sinks", torch.zeros(3)),
        ("k_scale", torch.ones(2)),
    ],
)
def test_run_names_the_argument(name, value):
    with refused(rf"\b{name}\b"):
        planned().run(**{"q": Q, "paged_kv_cache": CACHE, name: value})


def test_what_flashinfer_refuses_with_a_key_error():
    with refused("kv_layout", KeyError):
        Paged(WORKSPACE, "NDH")
    with refused("^pos_encoding_mode", KeyError):
        planned(pos_encoding_mode="ROPE")
    with refused("tuple", KeyError):
        planned().run(Q, list(CACHE.unbind(1)))


def test_run_before_plan():
    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE)
    decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE)
    for wrapper, kv in ((Paged(WORKSPACE), [CACHE]), (decode, [CACHE]), (ragged, [K, K])):
        for call in (wrapper.run, wrapper.forward):
            with refused(r"call plan\(\)"):
                call(Q, *kv)


@pytest.mark.parametrize(("planned", "rows"), [(1, 4), (2, 2), (2, 5)])
def test_a_q_that_disagrees_with_q_len_per_req_names_it(planned, rows):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE)
    wrapper.plan(ints(0, 2, 3), ints(5, 0, 3), ints(1, 4), 4, 2, 8, 4, q_len_per_req=planned)
    for call in wrapper.run, wrapper.forward, wrapper.run_return_lse:
        with refused(f"q has {rows} rows.*q_len_per_req={planned}"):
            call(Q[:rows], CACHE)
    with refused("q_len_per_req"):
        wrapper.run(Q[:4].unflatten(0, (2, 2)), CACHE, q_len_per_req=planned)


def test_options_that_are_not_built_raise_and_hints_do_not():
    with refused("jit_args", NotImplementedError):
        Paged(WORKSPACE, jit_args=["custom"])
    with refused("prefix_len_ptr", NotImplementedError):
        planned(prefix_len_ptr=ints(1, 1))
    with refused("o_data_type", NotImplementedError):
        planned(q_data_type=torch.float8_e4m3fn)
    with refused("kv_cache_sf", NotImplementedError):
        planned().run(Q, CACHE, kv_cache_sf=(K, K))
    with refused("kv_cache_sf", NotImplementedError):
        flashinfer.single_prefill_with_kv_cache(Q, K, K, kv_cache_sf=(K, K))
    wrapper = planned(prefix_len_ptr=None, block_tables=ints(0), max_sequence_kv=9, use_fp16_qk_reduction=True)
    assert wrapper.run(Q, CACHE, enable_pdl=True, kv_cache_sf=None).shape == Q.shape


def test_unpaged_keys():
    with refused("causal"):
        flashinfer.single_prefill_with_kv_cache(Q, K[:3], K[:3], causal=True)
    with refused("custom_mask"):
        flashinfer.single_prefill_with_kv_cache(Q, K, K, custom_mask=torch.ones(7, 5, dtype=torch.bool))
    with refused("scale_k"):
        flashinfer.single_prefill_with_kv_cache(Q, K, K, scale_k=torch.ones(4))
    with refused("^v must"):
        flashinfer.single_prefill_with_kv_cache(Q, K, K[0])
    with refused("^q must"):
        flashinfer.single_decode_with_kv_cache(Q, K, K)
    with refused("q has 3 heads"):
        flashinfer.single_decode_with_kv_cache(Q[0, :3], K, K)
    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE)
    ragged.plan(ints(0, 2, 5), ints(0, 4, 8), 4, 2, 8)
    with refused("kv_indptr ends at 8"):
        ragged.run(Q, K, K)
    with refused("o_scale", NotImplementedError):
        ragged.run(Q, K, K, o_scale=2.0)


@pytest.mark.parametrize("name", BUFFERS)
def test_graph_mode_needs_its_buffers(name):
    for wrong in (None, BUFFERS[name].float(), BUFFERS[name].to("meta")):
        with refused(name):
            Paged(WORKSPACE, use_cuda_graph=True, **BUFFERS | {name: wrong})


def test_graph_mode_refuses_plans_that_do_not_fit():
    with refused("paged_kv_last_page_len_buf"):
        Paged(WORKSPACE, use_cuda_graph=True, **BUFFERS | {"paged_kv_last_page_len_buf": ints(0)})
    wrapper = Paged(WORKSPACE, use_cuda_graph=True, **BUFFERS)
    wrapper.plan(**PLAN)
    more_rows = {"qo_indptr": ints(0, 2, 6)}
    for name, changes in {
        "batch size": {"qo_indptr": ints(0, 2), "paged_kv_indptr": ints(0, 2), "paged_kv_last_page_len": ints(1)},
        "paged_kv_indices_buf": {"paged_kv_indptr": ints(0, 2, 4), "paged_kv_indices": ints(0, 1, 2, 3)},
        "max_total_num_rows": more_rows,
        "custom_mask_buf": {"custom_mask": torch.ones(22, dtype=torch.bool)},
    }.items():
        with refused(name):
            wrapper.plan(**PLAN | changes)
        assert [buffer.tolist() for buffer in BUFFERS.values()] == [[0, 2, 5], [0, 2, 3], [5, 0, 3], [1, 4]]
    wrapper = Paged(WORKSPACE, use_cuda_graph=True, **BUFFERS)
    wrapper.plan(**PLAN, max_total_num_rows=6)
    wrapper.plan(**PLAN | more_rows)
    with refused("^q must"):
        wrapper.run(Q, CACHE)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("append_key", K[:2].float()),
        ("append_value", K[:3]),
        ("batch_indices", ints(0, 2)),
        ("positions", ints(8, 0)),
        ("positions", ints(0, -1)),
        ("kv_indices", ints(5, 6, 3)),
        ("kv_indptr", ints(0, 3, 2)),
        ("kv_last_page_len", ints(1, 5)),
    ],
)
def test_append_names_the_argument_and_writes_nothing(name, value):
    arguments = {"append_key": K[:2] + 1, "append_value": K[:2] + 1, "paged_kv_cache": CACHE}
    arguments |= {"batch_indices": ints(0, 1), "positions": ints(4, 3)}
    arguments |= {"kv_indices": ints(5, 0, 3), "kv_indptr": ints(0, 2, 3), "kv_last_page_len": ints(1, 4)}
    with refused(name):
        flashinfer.append_paged_kv_cache(**arguments | {name: value})
    assert not CACHE.any()


def test_merges_name_the_argument():
    s = torch.zeros(5, 4)
    with refused("v_b"):
        flashinfer.merge_state(Q, s, Q.float(), s)
    with refused("s_a"):
        flashinfer.merge_state(Q, s.T, Q, s)
    with refused("mask"):
        flashinfer.merge_state_in_place(Q, s, Q, s, torch.ones(4, dtype=torch.bool))
    with refused("^v must"):
        flashinfer.merge_states(Q, s)


def test_torchs_modes_raise_nothing():
    buffers = ints(0, 0), ints(0, 0), ints(0)
    with torch.inference_mode():
        wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(WORKSPACE, *buffers)
    wrapper.plan(ints(0, 1), ints(0), ints(3), 4, 2, 8, 4)
    v, s = wrapper.run(Q[:1], CACHE + 1, return_lse=True)
    with torch.autocast("cpu"):
        merged, lse = flashinfer.merge_state(v, s, 3 * v, s)
    assert (merged == 2).all()
    torch.testing.assert_close(lse.exp2(), torch.full((1, 4), 6.0))
