"""tailbite's pages inside vLLM's buffer [blocks, heads, tokens, bytes]."""

import torch
from torch import Tensor

from tailbite.cache.codes import group_count
from tailbite.cache.formats import Store
from tailbite.cache.pages import Pages
from tailbite.errors import InputError

PAGE_MULTIPLE = 16  # tokens: the decode kernel's tile. It also keeps every plane of a page aligned to 16 bytes


def token_bytes(size: int, bits: int) -> int:
    """Of one head's key and value: 32 codes take `bits` words, and a scale."""
    return 2 * group_count(size) * (4 * bits + 2)


def pages_in(buffer: Tensor, size: int) -> Pages:
    """Views of `buffer`, which is uint8 with `token_bytes` for some width, or at 16 bits has the model's type.

    vLLM counts a head's bytes by the token, but moves and frees whole blocks. So they are laid out as planes: key
    codes, value codes, key scales, value scales. Rows of codes and scales together would lose their alignment.
    """
    if buffer.dtype != torch.uint8:
        return Pages(*buffer.transpose(1, 2).split(size, 3))
    blocks, heads, tokens, width = buffer.shape
    groups = group_count(size)
    bits = width // (8 * groups)
    if width != token_bytes(size, bits) or buffer.stride()[2:] != (width, 1):
        raise InputError(
            f"a packed cache needs [blocks, heads, tokens, bytes] for heads of {size}, with each head's tokens "
            f"together, not {list(buffer.shape)} with strides {list(buffer.stride())}"
        )
    sizes = [tokens * groups * 4 * bits] * 2 + [tokens * groups * 2] * 2
    types = [torch.int32] * 2 + [torch.float16] * 2
    planes = buffer.view(blocks, heads, tokens * width).split(sizes, 2)
    keys, values, key_scales, value_scales = (
        plane.view(dtype).unflatten(2, (tokens, -1)).transpose(1, 2) for plane, dtype in zip(planes, types, strict=True)
    )
    return Pages(Store(keys, key_scales, size=size), Store(values, value_scales, size=size))
