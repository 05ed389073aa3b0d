"""Attention for any number of queries a request, over contiguous, ragged or paged keys."""

from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor

from tailbite.attention import Mask
from tailbite.cache.formats import FP8_TYPES
from tailbite.compat.flashinfer._arguments import (
    LAYOUTS,
    Cache,
    DType,
    Result,
    Scale,
    check_rank,
    choice,
    data_type,
    output_type,
    refuse_unbuilt,
    shown,
    unpaged,
)
from tailbite.compat.flashinfer._batch import Batch, Shapes, flat_mask
from tailbite.compat.flashinfer._variant import Variant, working_type
from tailbite.compat.flashinfer._wrapper import Wrapper, may_split
from tailbite.errors import InputError

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]


def single_prefill_with_kv_cache(
    q: Tensor, k: Tensor, v: Tensor, scale_q: Scale = None, scale_k: Scale = None, scale_v: Scale = None,
    o_dtype: DType = None, custom_mask: Tensor | None = None, packed_custom_mask: Tensor | None = None,
    causal: bool = False, kv_layout: str = "NHD", pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None, window_left: int = -1, logits_soft_cap: float | None = None,
    rope_scale: float | None = None, rope_theta: float | None = None, backend: str = "auto", return_lse: bool = False,
    kv_cache_sf: Any = None, k_scale: Scale = None, v_scale: Scale = None, **others: Any,
) -> Result:  # fmt: skip
    """Attention of q [queries, heads, size] over one request's k and v. The scale_* hold a factor for each head."""
    refuse_unbuilt(kv_cache_sf=kv_cache_sf, **others)
    check_rank("q", q, "queries", "heads", "size")
    k, v = unpaged(k, v, choice("kv_layout", kv_layout, LAYOUTS))
    out_type = output_type("o_dtype", o_dtype or data_type("q", q.dtype))
    variant = Variant(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
    shape, mask = (q.shape[0], k.shape[0]), None
    if custom_mask is not None or packed_custom_mask is not None:
        elements = shape[0] * shape[1]
        mask = Mask(flat_mask(custom_mask, packed_custom_mask, elements, -(-elements // 8)).to(q.device))
        if packed_custom_mask is None and custom_mask is not None and custom_mask.shape not in (shape, (elements,)):
            raise InputError(f"custom_mask must be {list(shape)}, queries by keys, not {shown(custom_mask)}")
    elif causal and shape[0] > shape[1]:
        raise InputError(f"causal=True needs no more queries than keys, but q has {shape[0]} and k has {shape[1]}")
    options: dict[str, Any] = {"mask": mask, "k_scale": k_scale, "v_scale": v_scale, "return_lse": return_lse}
    if scale_q is None and scale_k is None and scale_v is None:
        return variant.attend(q, (k, v), out_type, **options)

    # The heads' factors go into q, divided by their largest so that q stays in its range.
    factors = _for_heads("scale_q", scale_q, q, q) * _for_heads("scale_k", scale_k, k, q)
    largest = factors.abs().amax().clamp(min=torch.finfo(torch.float32).tiny)
    q = (q.float() * (factors / largest)).to(working_type(k) if q.dtype in FP8_TYPES else q.dtype)
    result = variant.attend(q, (k, v), torch.float32, q_scale=largest, **options)
    gains = _for_heads("scale_v", scale_v, v, q)
    return (
        (result * gains).to(out_type) if isinstance(result, Tensor) else ((result[0] * gains).to(out_type), result[1])
    )


single_prefill_with_kv_cache_return_lse = partial(single_prefill_with_kv_cache, return_lse=True)


def _for_heads(name: str, scale: Scale, scaled: Tensor, q: Tensor) -> Tensor:
    """One factor, or one for each head of `scaled`, as fp32 [heads of q, 1]."""
    if not isinstance(scale, Tensor):
        return q.new_full((q.shape[1], 1), 1.0 if scale is None else scale, dtype=torch.float32)
    if scale.numel() not in (1, scaled.shape[1]):
        raise InputError(f"{name} must hold one factor or one for each of {scaled.shape[1]} heads, not {shown(scale)}")
    if not scale.numel() or q.shape[1] % scale.numel():
        raise InputError(f"q has {q.shape[1]} heads, which is not a multiple of the {scale.numel()} of {name}")
    return scale.to(q.device, torch.float32).reshape(-1, 1).repeat_interleave(q.shape[1] // scale.numel(), 0)


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    """Call `plan` once for a batch, then `run` for each layer."""

    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None, paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None, paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None, mask_indptr_buf: Tensor | None = None, backend: str = "auto",
        *, max_total_num_rows: int | None = None, **others: Any,
    ) -> None:  # fmt: skip
        refuse_unbuilt(**others)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            max_total_num_rows,
            qo_indptr=("qo_indptr_buf", qo_indptr_buf),
            kv_indptr=("paged_kv_indptr_buf", paged_kv_indptr_buf),
            indices=("paged_kv_indices_buf", paged_kv_indices_buf),
            last_page_len=("paged_kv_last_page_len_buf", paged_kv_last_page_len_buf),
            mask=("custom_mask_buf", custom_mask_buf),
            mask_indptr=("mask_indptr_buf", mask_indptr_buf),
        )

    def plan(
        self, qo_indptr: Tensor, paged_kv_indptr: Tensor, paged_kv_indices: Tensor, paged_kv_last_page_len: Tensor,
        num_qo_heads: int, num_kv_heads: int, head_dim_qk: int, page_size: int, head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None, packed_custom_mask: Tensor | None = None, causal: bool = False,
        pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False, sm_scale: float | None = None,
        window_left: int = -1, logits_soft_cap: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None, q_data_type: DType = "float16", kv_data_type: DType = None,
        o_data_type: DType = None, non_blocking: bool = True, *, seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None, disable_split_kv: bool = False, max_total_num_rows: int | None = None,
        **others: Any,
    ) -> None:  # fmt: skip
        """Checks the batch on the host and copies it to the device."""
        refuse_unbuilt(**others)
        shapes = Shapes.checked(
            num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, page_size, q_data_type, kv_data_type, o_data_type
        )
        variant = Variant(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        batch = Batch.paged("paged_kv_", paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size)
        batch.check_seq_lens(seq_lens)
        batch.add_queries(qo_indptr, custom_mask, packed_custom_mask)
        self._install(batch, shapes, variant, may_split(fixed_split_size, disable_split_kv), max_total_num_rows)

    def run(
        self, q: Tensor, paged_kv_cache: Cache, *, q_scale: Scale = None, k_scale: Scale = None, v_scale: Scale = None,
        out: Tensor | None = None, lse: Tensor | None = None, return_lse: bool = False, lse_base: str = "log2",
        lse_layout: str = "NH", enable_pdl: bool | None = None, window_left: int | None = None,
        sinks: Tensor | None = None, **others: Any,
    ) -> Result:  # fmt: skip
        """Attention of q [qo_indptr[-1], heads, size] over one layer's pages."""
        refuse_unbuilt(**others)
        return self._run_paged(
            q, paged_kv_cache, window_left, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, sinks=sinks,
            out=out, lse=lse, return_lse=return_lse, lse_base=lse_base, lse_layout=lse_layout,
        )  # fmt: skip

    def forward(
        self, q: Tensor, paged_kv_cache: Cache, causal: bool = False, pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False, k_scale: Scale = None, v_scale: Scale = None, window_left: int = -1,
        logits_soft_cap: float | None = None, sm_scale: float | None = None, rope_scale: float | None = None,
        rope_theta: float | None = None, *, return_lse: bool = False,
    ) -> Result:  # fmt: skip
        """`run`, after these options, defaults included, have replaced the planned ones."""
        variant = Variant(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        self._overwrite(variant)
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, return_lse=True)


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    """Call `plan` once for a batch, then `run` for each layer."""

    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None, kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None, mask_indptr_buf: Tensor | None = None, backend: str = "auto",
        *, max_total_num_rows: int | None = None, **others: Any,
    ) -> None:  # fmt: skip
        refuse_unbuilt(**others)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            max_total_num_rows,
            qo_indptr=("qo_indptr_buf", qo_indptr_buf),
            kv_indptr=("kv_indptr_buf", kv_indptr_buf),
            mask=("custom_mask_buf", custom_mask_buf),
            mask_indptr=("mask_indptr_buf", mask_indptr_buf),
        )

    def plan(
        self, qo_indptr: Tensor, kv_indptr: Tensor, num_qo_heads: int, num_kv_heads: int, head_dim_qk: int,
        head_dim_vo: int | None = None, custom_mask: Tensor | None = None, packed_custom_mask: Tensor | None = None,
        causal: bool = False, pos_encoding_mode: str = "NONE", use_fp16_qk_reduction: bool = False,
        window_left: int = -1, logits_soft_cap: float | None = None, sm_scale: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None, q_data_type: DType = "float16",
        kv_data_type: DType = None, o_data_type: DType = None, non_blocking: bool = True,
        *, seq_lens: Tensor | None = None, fixed_split_size: int | None = None, disable_split_kv: bool = False,
        max_total_num_rows: int | None = None, **others: Any,
    ) -> None:  # fmt: skip
        """Checks the batch on the host and copies it to the device."""
        refuse_unbuilt(**others)
        shapes = Shapes.checked(
            num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, 1, q_data_type, kv_data_type, o_data_type
        )
        variant = Variant(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        batch = Batch.ragged(kv_indptr)
        batch.check_seq_lens(seq_lens)
        batch.add_queries(qo_indptr, custom_mask, packed_custom_mask)
        self._install(batch, shapes, variant, may_split(fixed_split_size, disable_split_kv), max_total_num_rows)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, *, q_scale: Scale = None, k_scale: Scale = None, v_scale: Scale = None,
        o_scale: Scale = None, out: Tensor | None = None, lse: Tensor | None = None, return_lse: bool = False,
        lse_base: str = "log2", lse_layout: str = "NH", enable_pdl: bool | None = None, sinks: Tensor | None = None,
        **others: Any,
    ) -> Result:  # fmt: skip
        """Attention of q [qo_indptr[-1], heads, size] over one layer's k and v."""
        refuse_unbuilt(o_scale=None if not isinstance(o_scale, Tensor) and o_scale == 1 else o_scale, **others)
        return self._run_ragged(
            q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, sinks=sinks,
            out=out, lse=lse, return_lse=return_lse, lse_base=lse_base, lse_layout=lse_layout,
        )  # fmt: skip

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False, pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False, window_left: int = -1, logits_soft_cap: float | None = None,
        sm_scale: float | None = None, rope_scale: float | None = None, rope_theta: float | None = None,
        *, return_lse: bool = False,
    ) -> Result:  # fmt: skip
        """`run`, after these options, defaults included, have replaced the planned ones."""
        variant = Variant(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        self._overwrite(variant)
        return self.run(q, k, v, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, return_lse=True)
