"""Attention for each request's newest token, or its few newest."""

import warnings
from collections.abc import Callable
from functools import partialmethod, wraps
from typing import Any, ParamSpec

from torch import Tensor

from tailbite.compat.flashinfer._arguments import (
    LAYOUTS,
    Cache,
    DType,
    Result,
    Scale,
    check_rank,
    choice,
    output_type,
    positive,
    refuse_unbuilt,
    unpaged,
)
from tailbite.compat.flashinfer._batch import Batch, Shapes
from tailbite.compat.flashinfer._variant import Variant
from tailbite.compat.flashinfer._wrapper import Wrapper, may_split
from tailbite.errors import InputError

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "single_decode_with_kv_cache",
]

P = ParamSpec("P")


def single_decode_with_kv_cache(
    q: Tensor, k: Tensor, v: Tensor, kv_layout: str = "NHD", pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False, q_scale: Scale = None, k_scale: Scale = None, v_scale: Scale = None,
    window_left: int = -1, logits_soft_cap: float | None = None, sm_scale: float | None = None,
    rope_scale: float | None = None, rope_theta: float | None = None, return_lse: bool = False, **others: Any,
) -> Result:  # fmt: skip
    """Attention of q [heads, size] over one request's k and v."""
    refuse_unbuilt(**others)
    check_rank("q", q, "heads", "size")
    kv = unpaged(k, v, choice("kv_layout", kv_layout, LAYOUTS))
    variant = Variant(True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
    result = variant.attend(
        q[None], kv, output_type("q", q.dtype), q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse
    )
    return result[0] if isinstance(result, Tensor) else (result[0][0], result[1][0])


def _warn_of_positional_options(plan: Callable[P, None]) -> Callable[P, None]:
    required = plan.__code__.co_varnames.index("page_size") + 1

    @wraps(plan)
    def warning_plan(*args: P.args, **kwargs: P.kwargs) -> None:
        if len(args) > required:
            warnings.warn("pass the options of plan() after page_size by keyword", DeprecationWarning, stacklevel=2)
        plan(*args, **kwargs)

    return warning_plan


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    """Call `plan` once for a batch, then `run` for each layer."""

    def __init__(
        self, float_workspace_buffer: Tensor, kv_layout: str = "NHD", use_cuda_graph: bool = False,
        use_tensor_cores: bool = False, paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None, paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto", **others: Any,
    ) -> None:  # fmt: skip
        refuse_unbuilt(**others)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            None,
            kv_indptr=("paged_kv_indptr_buffer", paged_kv_indptr_buffer),
            indices=("paged_kv_indices_buffer", paged_kv_indices_buffer),
            last_page_len=("paged_kv_last_page_len_buffer", paged_kv_last_page_len_buffer),
        )
        self.use_tensor_cores = use_tensor_cores
        self._queries: int | None = None  # of each request, in the last plan

    @_warn_of_positional_options
    def plan(
        self, indptr: Tensor, indices: Tensor, last_page_len: Tensor, num_qo_heads: int, num_kv_heads: int,
        head_dim: int, page_size: int, pos_encoding_mode: str = "NONE", window_left: int = -1,
        logits_soft_cap: float | None = None, q_data_type: DType = "float16", kv_data_type: DType = None,
        o_data_type: DType = None, data_type: DType = None, sm_scale: float | None = None,
        rope_scale: float | None = None, rope_theta: float | None = None, non_blocking: bool = True,
        block_tables: Tensor | None = None, seq_lens: Tensor | None = None, fixed_split_size: int | None = None,
        disable_split_kv: bool = False, q_len_per_req: int = 1, **others: Any,
    ) -> None:  # fmt: skip
        """Checks the batch on the host and copies it to the device."""
        refuse_unbuilt(**others)
        types = q_data_type or data_type, kv_data_type or data_type, o_data_type
        shapes = Shapes.checked(num_qo_heads, num_kv_heads, head_dim, None, page_size, *types)
        variant = Variant(True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        queries = positive("q_len_per_req", q_len_per_req)
        if self.is_cuda_graph_enabled and self._queries not in (None, queries):
            raise InputError(
                f"q_len_per_req is {queries}, but the first plan fixed it at {self._queries} for the graph"
            )
        batch = Batch.paged("", indptr, indices, last_page_len, page_size)
        batch.check_seq_lens(seq_lens)
        batch.rows = len(batch.lengths) * queries
        self._install(batch, shapes, variant, may_split(fixed_split_size, disable_split_kv))
        self._queries = queries

    def run(
        self, q: Tensor, paged_kv_cache: Cache, *, q_scale: Scale = None, k_scale: Scale = None, v_scale: Scale = None,
        out: Tensor | None = None, lse: Tensor | None = None, return_lse: bool = False, enable_pdl: bool | None = None,
        window_left: int | None = None, sinks: Tensor | None = None, q_len_per_req: int | None = None, **others: Any,
    ) -> Result:  # fmt: skip
        """Attention of q [requests * q_len_per_req, heads, size] over one layer's pages."""
        refuse_unbuilt(**others)
        if q_len_per_req is not None and self._queries not in (None, q_len_per_req):
            raise InputError(f"q_len_per_req is {q_len_per_req}, but was planned as {self._queries}")
        rows = self._plan().batch.rows
        check_rank("q", q, "requests * q_len_per_req", "heads", "size")
        if q.shape[0] != rows:
            raise InputError(
                f"q has {len(q)} rows, but the plan has {len(self._plan().batch.lengths)} requests with q_len_per_req="
                f"{self._queries}; pass {rows} rows, or plan with the q_len_per_req that q has"
            )
        return self._run_paged(
            q, paged_kv_cache, window_left, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, sinks=sinks,
            out=out, lse=lse, return_lse=return_lse,
        )  # fmt: skip

    def forward(
        self, q: Tensor, paged_kv_cache: Cache, pos_encoding_mode: str = "NONE", q_scale: Scale = None,
        k_scale: Scale = None, v_scale: Scale = None, window_left: int = -1, logits_soft_cap: float | None = None,
        sm_scale: float | None = None, rope_scale: float | None = None, rope_theta: float | None = None,
        *, return_lse: bool = False,
    ) -> Result:  # fmt: skip
        """`run`, after these options, defaults included, have replaced the planned ones."""
        variant = Variant(True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        self._overwrite(variant)
        return self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, return_lse=True)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper with use_cuda_graph=True."""

    def __init__(
        self, workspace_buffer: Tensor, indptr_buffer: Tensor, indices_buffer: Tensor, last_page_len_buffer: Tensor,
        kv_layout: str = "NHD", use_tensor_cores: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            workspace_buffer, kv_layout, True, use_tensor_cores, indptr_buffer, indices_buffer, last_page_len_buffer
        )
