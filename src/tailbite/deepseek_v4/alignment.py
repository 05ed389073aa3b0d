"""How wide an access the rows of a tensor allow."""

import torch
from torch import Tensor


def alignment(tensor: Tensor) -> int:
    """The widest access, up to 16 bytes, that every row of `tensor` allows; 0 if the rows are not dense."""
    shape, strides, itemsize = tensor.shape, tensor.stride(), tensor.itemsize
    if strides[-1] != 1 and shape[-1] > 1:
        return 0
    bits = tensor.data_ptr() | 16
    for axis in range(len(shape) - 1):
        bits |= strides[axis] * itemsize if shape[axis] > 1 else 0
    return bits & -bits


def aligned(tensor: Tensor) -> Tensor:
    """An input whose rows take 16-byte accesses: itself, or a copy of the rare view that does not."""
    return tensor if alignment(tensor) == 16 else tensor.clone(memory_format=torch.contiguous_format)
