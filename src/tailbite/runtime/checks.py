"""The checks of arguments that the operators share."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from tailbite.errors import InputError, UnsupportedError

FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # a kernel's TYPE counts in this order
INDICES = (torch.int32, torch.int64)


def check_tensors(**given: object) -> None:
    for name, value in given.items():
        _check_type(name, value)


def _check_type(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a torch tensor, not {type(value).__name__}")


def check_indices(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    _check_type(name, tensor)
    if tensor.dtype not in INDICES or tensor.shape != shape or tensor.device != device:
        raise InputError(
            f"{name} must be int32 or int64 {list(shape)} on {device}, "
            f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        raise InputError(f"the last axis of {name} must be dense; call .contiguous() on it")


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    for wanted, size in zip(shape, sizes, strict=False):
        if not isinstance(wanted, str) and wanted != size:
            return False
    return len(sizes) == len(shape)


def check_tensor(
    name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], shape: Sequence[int | str], device: torch.device
) -> None:
    """A word in `shape` stands for any size."""
    _check_type(name, tensor)
    if tensor.dtype not in dtypes:
        kinds = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise InputError(f"{name} must have the dtype {kinds}, not {str(tensor.dtype).removeprefix('torch.')}")
    if not _fits(tensor.shape, shape):
        raise InputError(f"{name} must have the shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if tensor.device != device:
        raise InputError(f"{name} is on {tensor.device}: move it to {device}")


def check_not_expanded(name: str, tensor: Tensor) -> None:
    if tensor.numel() and any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise InputError(f"{name} is an expanded view, whose elements share memory: pass a new tensor")


def check_count(name: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")


def checks_indices(device: torch.device) -> bool:
    """Whether to check the contents of index tensors, for which the host must wait on a GPU."""
    if device.type == "cuda":
        return checks_gpu_indices()
    if device.type != "cpu":
        raise UnsupportedError(f"tailbite has no attention for {device.type} tensors: move them to cpu or cuda")
    return True


def checks_gpu_indices() -> bool:
    return os.environ.get("TAILBITE_CHECK_INDICES") == "1" and not torch.cuda.is_current_stream_capturing()
