"""What a page holds: 16-bit numbers, FP8, or codes of 2 to 8 bits with their scales."""

from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import torch
from torch import Tensor

from tailbite.cache.codes import GROUP, group_count
from tailbite.errors import InputError
from tailbite.runtime.checks import FLOATS

Width: TypeAlias = int | Literal["fp8"]
Bits: TypeAlias = Width | tuple[Width, Width]

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
MAX_HEAD_SIZE = 512


def parse_bits(bits: object) -> tuple[Width, Width]:
    """The widths of keys and values, from 4, (5, 3), "fp8", 16 or their spellings on a command line ("5,3")."""
    parts = bits if isinstance(bits, tuple | list) else str(bits).split(",")
    names = [str(part).strip().lower() for part in parts]
    widths: dict[str, Width] = {"fp8": "fp8", "16": 16, **{str(width): width for width in range(2, 9)}}
    if len(names) not in (1, 2) or any(name not in widths for name in names):
        raise InputError(f"cache bits must be 2 to 8, 16, fp8, or a pair of those for keys and values, not {bits!r}")
    return widths[names[0]], widths[names[-1]]


class Store:
    """The keys or the values of a layer's pages. The tensors may have any strides but the last, which is 1.

    data:   [pages, page_size, heads, size] in fp16, bf16, FP8 or (on a CPU) fp32; or, when packed,
            int32 [pages, page_size, heads, groups * bits], with groups = ceil(size / 32)
    scales: fp16 [pages, page_size, heads, groups] when packed
    size:   the true head size of a packed store, where 32 does not divide it
    """

    __slots__ = ("bits", "data", "scales", "size")

    def __init__(self, data: Tensor, scales: Tensor | None = None, *, size: int | None = None) -> None:
        if data.ndim != 4 or 0 in data.shape[1:]:
            raise InputError(f"pages must be [pages, page_size, heads, size], not {list(data.shape)}")
        self.data, self.scales = data, scales
        self.bits = 0 if scales is None else _packed_width(data, scales)  # 0: not packed
        if scales is None and data.dtype not in FLOATS + FP8_TYPES:
            raise InputError(f"keys and values must be fp16, bf16, fp32, FP8 or codes with scales, not {data.dtype}")
        held = data.shape[3] if scales is None else scales.shape[3] * GROUP
        self.size = held if size is None else size
        if not held - (GROUP if self.bits else 1) < self.size <= held:
            raise InputError(f"size is {size}, but these pages hold {held} values a head")
        if self.size > MAX_HEAD_SIZE:
            raise InputError(f"the head size is {self.size}; at most {MAX_HEAD_SIZE} is supported")
        if any(tensor.stride(3) != 1 and tensor.shape[3] > 1 for tensor in self.tensors):
            raise InputError("the last axis of keys, values and scales must be dense; call .contiguous() on them")

    @classmethod
    def allocate(
        cls, shape: tuple[int, int, int, int], width: Width, dtype: torch.dtype, device: torch.device | str
    ) -> Self:
        """Zeroed pages for values of the given [pages, page_size, heads, size]."""
        pages, page_size, heads, size = shape

        def zeros(last: int, dtype: torch.dtype) -> Tensor:
            # A head's tokens lie together in memory, since attention reads one head at a time.
            return torch.zeros(pages, heads, page_size, last, dtype=dtype, device=device).transpose(1, 2)

        if width == "fp8":
            return cls(zeros(size, torch.float8_e4m3fn))
        if width == 16:
            return cls(zeros(size, dtype))
        groups = group_count(size)
        return cls(zeros(groups * width, torch.int32), zeros(groups, torch.float16), size=size)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.data,) if self.scales is None else (self.data, self.scales)


def _packed_width(words: Tensor, scales: Tensor) -> int:
    if words.dtype != torch.int32 or scales.dtype != torch.float16:
        raise InputError(f"packed pages need int32 codes and fp16 scales, not {words.dtype} and {scales.dtype}")
    if scales.ndim != 4 or scales.shape[:3] != words.shape[:3] or not scales.shape[3] or scales.device != words.device:
        raise InputError(
            f"codes {list(words.shape)} on {words.device} and scales {list(scales.shape)} on {scales.device} "
            "must agree in pages, page size, heads and device"
        )
    bits, rest = divmod(words.shape[3], scales.shape[3])
    if rest or not 2 <= bits <= 8:
        raise InputError(f"{words.shape[3]} words for {scales.shape[3]} scales is not a width of 2 to 8 bits")
    return bits


@dataclass(frozen=True)
class Centring:
    """Per-channel statistics, each contiguous fp32 [requests, heads, size], that are taken off before coding.

    Pages hold (key - key_mean) / key_spread and value - value_mean. Attention folds them into the query and the output.
    A write also multiplies them by `gains`, which attention does not undo: rounding to few bits shrinks a row.
    """

    key_mean: Tensor
    key_spread: Tensor
    value_mean: Tensor
    gains: tuple[float, float] = (1.0, 1.0)  # of keys and values

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.key_mean, self.key_spread, self.value_mean

    def select(self, requests: slice, heads: slice = slice(None)) -> "Centring":
        key_mean, key_spread, value_mean = (tensor[requests, heads].contiguous() for tensor in self.tensors)
        return Centring(key_mean, key_spread, value_mean, self.gains)

    def check(self, keys: Store, values: Store, requests: int | None = None) -> None:
        requests = self.key_mean.shape[0] if requests is None else requests
        for name, store in (("key_mean", keys), ("key_spread", keys), ("value_mean", values)):
            tensor, shape = getattr(self, name), (requests, store.data.shape[2], store.size)
            if (tensor.shape, tensor.dtype, tensor.device) != (shape, torch.float32, store.data.device):
                raise InputError(f"centring.{name} must be fp32 {list(shape)} on {store.data.device}")
            if not tensor.is_contiguous():
                raise InputError(f"centring.{name} must be contiguous")
