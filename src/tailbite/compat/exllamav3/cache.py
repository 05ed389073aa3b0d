"""Packing a paged cache and restoring it. The tensors have ExLlamaV3's shapes, but the bytes in them are tailbite's."""

import torch
from torch import Tensor

from tailbite.cache import Pages, Store
from tailbite.cache.codes import GROUP
from tailbite.errors import InputError, UnsupportedError
from tailbite.runtime.checks import check_indices

_GROUPS_IN_A_HEAD = (4, 2, 1)  # the calls do not say where heads end, so the widths of the tensors decide
_SPARSE = 16  # with fewer than one token in so many to pack, copying them out is quicker than passing over the rest


def quant_cache_paged(
    k_in: Tensor, k_out: Tensor, k_out_scales: Tensor, v_in: Tensor, v_out: Tensor, v_out_scales: Tensor,
    cache_seqlens: Tensor, block_table: Tensor, page_size: int, seq_len: int | Tensor,
    compand_a: float = 0.0, in_contiguous: bool = False,
) -> None:  # fmt: skip
    """Packs the `seq_len` tokens that follow the first `cache_seqlens[i]` of each sequence.

    `k_in` and `v_in` are paged like the outputs; with `in_contiguous`, they are [batch, seq_len, ...].
    """
    pages = _packed(k_out, k_out_scales, v_out, v_out_scales, page_size, compand_a)
    count = int(seq_len)
    if count < 0:
        raise InputError(f"seq_len must be 0 or more, not {count}")
    _check_sequences(pages, cache_seqlens, block_table, count)
    leading = (len(block_table), count) if in_contiguous else (pages.count, page_size)
    keys, values = _rows("k_in", k_in, leading, pages), _rows("v_in", v_in, leading, pages)
    positions = cache_seqlens[:, None] + torch.arange(count, device=pages.device)
    slots = _slots(block_table, positions, page_size).flatten()
    if in_contiguous:
        pages.write(keys, values, slots)
    elif len(slots) * _SPARSE < len(keys):
        pages.write(keys[slots], values[slots], slots)
    else:
        pages.write(keys, values, _in_place(slots, len(keys)))


def dequant_cache_paged(
    k_in: Tensor, k_in_scales: Tensor, k_out: Tensor, v_in: Tensor, v_in_scales: Tensor, v_out: Tensor,
    cache_seqlens: Tensor, block_table: Tensor, page_size: int, sliding_window: int = -1, compand_a: float = 0.0,
) -> None:  # fmt: skip
    """Restores the first `cache_seqlens[i]` tokens of each sequence, or the last `sliding_window` of those."""
    pages = _packed(k_in, k_in_scales, v_in, v_in_scales, page_size, compand_a)
    _check_sequences(pages, cache_seqlens, block_table, 0)
    leading = (pages.count, page_size)
    keys, values = _rows("k_out", k_out, leading, pages), _rows("v_out", v_out, leading, pages)
    positions = torch.arange(block_table.shape[1] * page_size, device=pages.device).expand(len(block_table), -1)
    ahead = cache_seqlens[:, None] - positions
    wanted = (ahead > 0) & (ahead <= sliding_window) if sliding_window > 0 else ahead > 0
    slots = _slots(block_table, positions, page_size).where(wanted, -1)
    pages.read(_in_place(slots.flatten(), len(keys)), out=(keys, values))


def _packed(
    keys: Tensor, key_scales: Tensor, values: Tensor, value_scales: Tensor, page_size: int, compand_a: float
) -> Pages:
    if compand_a:
        raise UnsupportedError("tailbite's cache format has no compander; pass compand_a=0")
    if key_scales.ndim != 3 or key_scales.shape[1] != page_size or not key_scales.shape[2]:
        raise InputError(f"scales must be [pages, {page_size}, groups], not {list(key_scales.shape)}")
    if value_scales.shape != key_scales.shape:
        raise InputError(f"the scales of keys {list(key_scales.shape)} and values {list(value_scales.shape)} differ")
    groups = key_scales.shape[2]
    heads = groups // next(count for count in _GROUPS_IN_A_HEAD if groups % count == 0)
    stores = []
    for words, scales in ((keys, key_scales), (values, value_scales)):
        if words.ndim != 3 or words.shape[2] % groups or not 2 <= words.shape[2] // groups <= 8:
            raise InputError(
                f"codes must be [pages, {page_size}, {groups} * bits] with 2 to 8 bits, not {list(words.shape)}"
            )
        stores.append(Store(words.unflatten(2, (heads, -1)), scales.unflatten(2, (heads, -1))))
    return Pages(*stores)


def _rows(name: str, plain: Tensor, leading: tuple[int, int], pages: Pages) -> Tensor:
    """A view [tokens, heads, size]."""
    width = pages.heads * pages.keys.size
    if plain.shape[:2] != leading or plain.shape[2:].numel() != width or not plain.is_contiguous():
        raise InputError(
            f"{name} must be contiguous {[*leading, width]} for {width // GROUP} scales a token, with or without an "
            f"axis of heads, not {list(plain.shape)}"
        )
    return plain.view(leading[0] * leading[1], pages.heads, pages.keys.size)


def _check_sequences(pages: Pages, lengths: Tensor, table: Tensor, added: int) -> None:
    """Reads the indices, except under a CUDA graph's capture."""
    check_indices("cache_seqlens", lengths, (lengths.numel(),), pages.device)
    check_indices("block_table", table, (len(lengths), table.shape[-1] if table.ndim else 1), pages.device)
    if not len(lengths) or (table.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    starts, listed = lengths.cpu(), table.cpu()
    room, ends = table.shape[1] * pages.page_size, starts + added
    if starts.min() < 0 or ends.max() > room:
        raise InputError(
            f"cache_seqlens reaches from {int(starts.min())} to {int(ends.max())} tokens, "
            f"but block_table has room for 0 to {room}"
        )
    used = listed[torch.arange(0, room, pages.page_size) < ends[:, None]]
    if len(wrong := used[(used < 0) | (used >= pages.count)]):
        raise InputError(f"block_table lists page {int(wrong[0])}, but there are {pages.count} pages")


def _slots(table: Tensor, positions: Tensor, page_size: int) -> Tensor:
    return table.gather(1, positions // page_size).long() * page_size + positions % page_size


def _in_place(slots: Tensor, count: int) -> Tensor:
    """[count]: its own number for each of `slots`, and -1 for the others."""
    spread = slots.new_full((count + 1,), -1)  # the last takes the slots of -1
    spread[slots] = slots
    return spread[:count]
