"""tailbite's pages inside vLLM's buffer [blocks, heads, tokens, bytes], and a batch's attention over them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailbite.attention import PagedKV, attend
from tailbite.cache.codes import group_count
from tailbite.cache.formats import Store
from tailbite.cache.pages import Pages
from tailbite.errors import InputError

PAGE_MULTIPLE = 16  # tokens: the decode kernel's tile. It also keeps every plane of a page aligned to 16 bytes


def token_bytes(size: int, bits: int) -> int:
    """Of one head's key and value: 32 codes take `bits` words, and a scale."""
    return 2 * group_count(size) * (4 * bits + 2)


def pages_in(buffer: Tensor, size: int, bits: int) -> Pages:
    """Views of `buffer`, which is uint8, or at 16 bits has the model's type.

    vLLM counts a head's bytes by the token, but moves and frees whole blocks. So they are laid out as planes: key
    codes, value codes, key scales, value scales. Rows of codes and scales together would lose their alignment.
    """
    if bits == 16:
        return Pages(*buffer.transpose(1, 2).split(size, 3))
    blocks, heads, tokens, width = buffer.shape
    if buffer.dtype != torch.uint8 or width != token_bytes(size, bits) or buffer.stride()[2:] != (width, 1):
        raise InputError(
            f"a {bits}-bit cache needs uint8 [blocks, heads, tokens, {token_bytes(size, bits)}] with each head's "
            f"tokens together, not {buffer.dtype} {list(buffer.shape)} with strides {list(buffer.stride())}"
        )
    groups = group_count(size)
    sizes = [tokens * groups * 4 * bits] * 2 + [tokens * groups * 2] * 2
    types = [torch.int32] * 2 + [torch.float16] * 2
    planes = buffer.view(blocks, heads, tokens * width).split(sizes, 2)
    keys, values, key_scales, value_scales = (
        plane.view(dtype).unflatten(2, (tokens, -1)).transpose(1, 2) for plane, dtype in zip(planes, types, strict=True)
    )
    return Pages(Store(keys, key_scales, size=size), Store(values, value_scales, size=size))


class RequestGroup(NamedTuple):
    """Requests that one call serves."""

    rows: slice  # of the queries
    table: Tensor
    lengths: Tensor
    query_starts: Tensor | None  # None: one query each


def group_requests(
    table: Tensor, lengths: Tensor, query_starts: Tensor, host_starts: list[int], *, tokens: int, most_pages: int | None
) -> list[RequestGroup]:
    """The leading requests that have one query, which take the decode kernels, and then all the others.

    `tokens` may count padding. `most_pages` bounds the longest request's pages; with None the groups hold for any later
    contents of the tensors that have the same longest query, as a CUDA graph needs.
    """
    requests = len(host_starts) - 1
    decodes = next((r for r in range(requests) if host_starts[r + 1] != r + 1), requests)
    if most_pages is None and not decodes == requests == tokens:
        decodes = 0
    groups = []
    if decodes:
        groups.append(RequestGroup(slice(decodes), table[:decodes], lengths[:decodes], None))
    if host_starts[decodes] < host_starts[requests]:
        # A prefill's route and scratch follow the table's width, and vLLM's has room for the model's whole context.
        rest = slice(decodes, requests)
        groups.append(
            RequestGroup(slice(tokens), table[rest, :most_pages], lengths[rest], query_starts[decodes : requests + 1])
        )
    return groups


def attend_groups(q: Tensor, pages: Pages, groups: list[RequestGroup], out: Tensor, **options: Any) -> None:
    """q and out are [tokens, heads, size]; `options` are those of `attend`."""
    for rows, table, lengths, query_starts in groups:
        attend(q[rows], PagedKV(pages, table, lengths), query_starts=query_starts, out=out[rows], **options)
