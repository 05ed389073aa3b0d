"""FlashInfer's spellings of layouts, dtypes and index arrays, and the errors that name the argument at fault."""

from numbers import Integral
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailbite.cache.formats import FP8_TYPES
from tailbite.cache.pages import Pages
from tailbite.errors import InputError, UnsupportedError
from tailbite.runtime.checks import FLOATS, INDICES

Cache: TypeAlias = Tensor | tuple[Tensor, Tensor]
DType: TypeAlias = str | torch.dtype | None
Scale: TypeAlias = float | Tensor | None
Result: TypeAlias = Tensor | tuple[Tensor, Tensor]

LAYOUTS = ("NHD", "HND")
MAX_INDEX = 2**31 - 1  # plans are stored as int32

# Hints for FlashInfer's other backends, which repeat what the required arguments say.
HINTS = frozenset(
    {"block_tables", "seq_lens_q", "max_token_per_sequence", "max_sequence_kv", "max_kv_len", "token_pos_in_items_len"}
)


class ChoiceError(InputError, KeyError):
    """Bad input for which FlashInfer raises KeyError."""

    __str__ = InputError.__str__  # KeyError would put the message in quotes


def shown(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return "None" if value is None else f"a {type(value).__name__}"


def choice(name: str, value: str, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise ChoiceError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    return value


def positive(name: str, value: int) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise InputError(f"{name} must be a whole number from 1, not {value!r}")
    return int(value)


def refuse_unbuilt(**options: object) -> None:
    """Any option that is switched on, and is not known to leave the result alone, is an error."""
    for name, value in options.items():
        if value is not None and value is not False and name not in HINTS:
            raise UnsupportedError(f"tailbite has no option {name}; check its spelling, or leave it out")


def data_type(name: str, value: DType) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS + FP8_TYPES:
        raise InputError(f"{name} must be float16, bfloat16, float32, float8_e4m3fn or float8_e5m2, not {value!r}")
    return dtype


def output_type(name: str, value: DType) -> torch.dtype:
    dtype = data_type(name, value)
    if dtype in FP8_TYPES:
        raise UnsupportedError(f"tailbite writes no FP8 output; set {name} to float16 or bfloat16")
    return dtype


def check_rank(name: str, tensor: Tensor, *axes: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.ndim != len(axes):
        raise InputError(f"{name} must be [{', '.join(axes)}], not {shown(tensor)}")


def check_array(name: str, array: Tensor | None, length: int | None = None) -> Tensor:
    if (
        not isinstance(array, Tensor)
        or array.dtype not in INDICES
        or array.ndim != 1
        or length not in (None, array.shape[0])
    ):
        raise InputError(f"{name} must be int32 or int64 [{'n' if length is None else length}], not {shown(array)}")
    return array


def read_array(name: str, array: Tensor, length: int | None = None) -> np.ndarray:
    """An int64 copy on the host, for which the host waits if the array is on a GPU."""
    return check_array(name, array, length).cpu().numpy().astype(np.int64)


def read_indptr(name: str, indptr: Tensor, length: int | None = None, *, from_zero: bool = False) -> np.ndarray:
    starts = read_array(name, indptr, length)
    if not len(starts) or starts[0] < 0 or (from_zero and starts[0]):
        raise InputError(f"{name} must begin with 0{'' if from_zero else ' or more'}, not {starts[:1].tolist()}")
    falls = starts[1:] < starts[:-1]
    if falls.any():
        at = falls.argmax() + 1
        raise InputError(f"{name} must never fall, but goes from {starts[at - 1]} to {starts[at]} at index {at}")
    if starts[-1] > MAX_INDEX:
        raise InputError(f"{name} ends at {starts[-1]}; at most {MAX_INDEX} is supported")
    return starts


def unpaged(k: Tensor, v: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """Views of k and v as [tokens, heads, size]."""
    axes = ("tokens", "heads", "size") if layout == "NHD" else ("heads", "tokens", "size")
    check_rank("k", k, *axes)
    check_rank("v", v, *axes)
    return (k, v) if layout == "NHD" else (k.transpose(0, 1), v.transpose(0, 1))


def pages_of(cache: Cache, layout: str) -> Pages:
    if isinstance(cache, Tensor):
        if cache.ndim not in (4, 5) or cache.shape[1] != 2:
            raise InputError(f"paged_kv_cache must have 5 axes, with keys and values on axis 1, not {shown(cache)}")
        k, v = cache.unbind(1)
    elif isinstance(cache, tuple) and len(cache) == 2:
        k, v = cache
        if not (isinstance(k, Tensor) and isinstance(v, Tensor) and k.ndim == v.ndim and k.ndim in (3, 4)):
            raise InputError(f"paged_kv_cache must hold two tensors of 4 axes, not {shown(k)} and {shown(v)}")
    else:
        raise ChoiceError(f"paged_kv_cache must be a tensor or a tuple (keys, values), not {shown(cache)}")
    if k.ndim == 3:  # pages of one token may leave that axis out
        k, v = k.unsqueeze(1), v.unsqueeze(1)
    elif layout == "HND":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    try:
        return Pages(k, v)
    except InputError as error:
        raise InputError(f"paged_kv_cache: {error}") from None
