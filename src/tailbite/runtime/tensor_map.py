"""Tensor maps: what Hopper's copy engine needs to move a box of a tensor into shared memory."""

import ctypes
import functools
from collections.abc import Callable

import torch

from tailbite.runtime import driver
from tailbite.runtime.launch import current_context

AXES = 5
MAX_STRIDE = 2**40 - 16  # in bytes
# The driver's numbers for items of 1, 2 and 4 bytes, and for the swizzle and the L2's fetches of 128 bytes.
UNSIGNED_TYPES, SWIZZLE_128, PROMOTION_128 = {1: 0, 2: 1, 4: 2}, 3, 2


class TensorMap(bytes):
    address: int
    moved: Callable[[int], "TensorMap"]  # the map of such a tensor at another address


@functools.lru_cache(maxsize=4096)  # some maps for each layer of a model
def tensor_map(
    device: torch.device, address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...],
    *, swizzled: bool = True,
) -> TensorMap:  # fmt: skip
    """A kernel's TensorMap argument. Axes come innermost first, up to five, and may overlap in memory.

    Strides are in bytes: the first is the item's size, 1, 2 or 4, and the others and `address` are multiples of 16.
    A swizzled box is 128 bytes wide.
    """
    ones = (1,) * (AXES - len(sizes))
    made = TensorMap(_encode(device, address, sizes + ones, strides + (16,) * len(ones), box + ones, swizzled))
    made.address, made.moved = address, lambda other: tensor_map(device, other, sizes, strides, box, swizzled=swizzled)
    return made


def _encode(
    device: torch.device, address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...],
    swizzled: bool,
) -> bytes:  # fmt: skip
    # The bindings' own call would write to an object that lacks the alignment which the driver asks for.
    buffer = ctypes.create_string_buffer(256)
    aligned = -(-ctypes.addressof(buffer) // 128) * 128
    longs, ints = ctypes.c_uint64 * AXES, ctypes.c_uint32 * AXES
    with current_context(device):
        status = driver.library().cuTensorMapEncodeTiled(
            ctypes.c_void_p(aligned), UNSIGNED_TYPES[strides[0]], AXES, ctypes.c_void_p(address), longs(*sizes),
            longs(*strides[1:]), ints(*box), ints(*[1] * AXES), 0, SWIZZLE_128 if swizzled else 0, PROMOTION_128, 0,
        )  # fmt: skip
    if status:
        raise RuntimeError(f"CUDA refused a tensor map of {sizes} with strides {strides} (error {status})")
    return ctypes.string_at(aligned, 128)
