"""Appending to a paged cache. On a GPU nothing here waits for the device, so CUDA graphs can hold it."""

import torch
from torch import Tensor

from tailbite.compat.flashinfer._arguments import (
    LAYOUTS,
    Cache,
    check_array,
    choice,
    pages_of,
    positive,
    read_indptr,
    shown,
)
from tailbite.compat.flashinfer._batch import Batch
from tailbite.errors import InputError
from tailbite.runtime.checks import checks_indices

__all__ = ["append_paged_kv_cache", "get_batch_indices_positions", "get_seq_lens"]


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """The tokens of each request."""
    check_array("kv_last_page_len", kv_last_page_len, _requests("kv_indptr", kv_indptr))
    full_pages = (kv_indptr.diff() - 1).clamp(min=0)
    return full_pages * positive("page_size", page_size) + kv_last_page_len.to(kv_indptr.device)


def get_batch_indices_positions(
    append_indptr: Tensor, seq_lens: Tensor, nnz: int, batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The request and the position of each of `nnz` appended rows. `seq_lens` are the lengths after the append.

    Rows that no request owns get -1 and 0. `batch_indices` and `positions` are buffers to fill.
    """
    requests = _requests("append_indptr", append_indptr)
    check_array("seq_lens", seq_lens, requests)
    if nnz < 0:
        raise InputError(f"nnz must be 0 or more, not {nnz}")
    for name, buffer in (("batch_indices", batch_indices), ("positions", positions)):
        if buffer is not None:
            check_array(name, buffer, int(nnz))
    row = torch.arange(nnz, dtype=torch.int32, device=append_indptr.device)
    after = torch.searchsorted(append_indptr.contiguous(), row, right=True, out_int32=True)  # the request + 1
    owned = (after > 0) & (after <= requests)
    shifts = torch.nn.functional.pad(seq_lens.to(row.device) - append_indptr[1:], (1, 1))
    request, position = (after - 1).where(owned, -1), (shifts[after] + row).where(owned, 0).int()
    return (
        request if batch_indices is None else batch_indices.copy_(request),
        position if positions is None else positions.copy_(position),
    )


def append_paged_kv_cache(
    append_key: Tensor, append_value: Tensor, batch_indices: Tensor, positions: Tensor, paged_kv_cache: Cache,
    kv_indices: Tensor, kv_indptr: Tensor, kv_last_page_len: Tensor, kv_layout: str = "NHD",
) -> None:  # fmt: skip
    """Copies row x of [rows, heads, size] to token positions[x] of request batch_indices[x]. Request -1 is skipped."""
    pages = pages_of(paged_kv_cache, choice("kv_layout", kv_layout, LAYOUTS))
    rows, requests = len(check_array("batch_indices", batch_indices)), _requests("kv_indptr", kv_indptr)
    check_array("positions", positions, rows)
    check_array("kv_indices", kv_indices)
    check_array("kv_last_page_len", kv_last_page_len, requests)
    for name, new, store in (("append_key", append_key, pages.keys), ("append_value", append_value, pages.values)):
        shape, dtype = (rows, pages.heads, store.size), store.data.dtype
        if not isinstance(new, Tensor) or (new.shape, new.dtype, new.device) != (shape, dtype, pages.device):
            raise InputError(f"{name} must be {dtype} {list(shape)} on {pages.device} for this cache, not {shown(new)}")
    on_host = kv_indices.is_cpu and kv_indptr.is_cpu and kv_last_page_len.is_cpu
    if on_host or checks_indices(pages.device):
        Batch.paged("kv_", kv_indptr, kv_indices, kv_last_page_len, pages.page_size).check_reach(pages.count)
    arrays = (array.to(pages.device) for array in (batch_indices, positions, kv_indices, kv_indptr))
    slots = _slots(*arrays, page_size=pages.page_size)
    if checks_indices(pages.device) or (batch_indices.is_cpu and positions.is_cpu):
        for x in ((slots.cpu() < 0) & (batch_indices.cpu() != -1)).nonzero()[:1, 0].tolist():
            raise InputError(
                f"batch_indices[{x}] and positions[{x}] name token {int(positions[x])} of request "
                f"{int(batch_indices[x])}, for which kv_indptr lists no page"
            )
    pages.write(append_key, append_value, slots)


def _requests(name: str, indptr: Tensor) -> int:
    if check_array(name, indptr).is_cpu or not len(indptr) or checks_indices(indptr.device):
        read_indptr(name, indptr)
    return len(indptr) - 1


def _slots(batch_indices: Tensor, positions: Tensor, indices: Tensor, indptr: Tensor, *, page_size: int) -> Tensor:
    """-1 for a row that has no page. Each look-up is clamped, since on a GPU nothing has checked these arrays."""
    if len(indptr) == 1 or not len(indices):
        return torch.full_like(positions, -1, dtype=torch.int64)
    request = batch_indices.clamp(0, len(indptr) - 2)
    wanted = indptr.index_select(0, request) + positions // page_size
    entry = wanted.clamp(0, len(indices) - 1)
    listed = (request == batch_indices) & (positions >= 0) & (entry == wanted)
    listed &= entry < indptr[1:].index_select(0, request)
    return torch.add(positions % page_size, indices.index_select(0, entry).long(), alpha=page_size).where(listed, -1)
