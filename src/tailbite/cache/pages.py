"""One layer's pages of keys and values, and the calls that write and read them."""

from typing import Self

import torch
from torch import Tensor

from tailbite.cache import ops
from tailbite.cache.formats import Bits, Centring, Store, parse_bits
from tailbite.cache.transfer import PageSlots, Rotary, Transfer
from tailbite.errors import InputError
from tailbite.runtime.checks import FLOATS, check_indices, check_tensors


class Pages:
    """Keys and values in pages. The token in row r of page p has the slot p * page_size + r."""

    __slots__ = ("count", "device", "heads", "keys", "page_size", "values")

    def __init__(self, keys: Store | Tensor, values: Store | Tensor) -> None:
        self.keys = keys if isinstance(keys, Store) else Store(keys)
        self.values = values if isinstance(values, Store) else Store(values)
        k, v = self.keys.data, self.values.data
        if k.shape[:3] != v.shape[:3] or k.device != v.device:
            raise InputError(
                f"keys {list(k.shape)} on {k.device} and values {list(v.shape)} on {v.device} "
                "must agree in tokens, heads and device"
            )
        self.count, self.page_size, self.heads = k.shape[:3]
        self.device = k.device

    @classmethod
    def allocate(
        cls,
        count: int,
        page_size: int,
        heads: int,
        size: int,
        *,
        bits: Bits = 16,
        value_size: int | None = None,
        dtype: torch.dtype = torch.float16,
        device: torch.device | str = "cpu",
    ) -> Self:
        """`count` zeroed pages. 16 bits means numbers of `dtype`, as they come."""
        key_bits, value_bits = parse_bits(bits)
        if count < 0 or min(page_size, heads, size, value_size or 1) < 1:
            raise InputError(
                "count must be 0 or more, and page_size, heads and the sizes 1 or more, "
                f"not {count}, {page_size}, {heads}, {size} and {value_size or size}"
            )
        return cls(
            Store.allocate((count, page_size, heads, size), key_bits, dtype, device),
            Store.allocate((count, page_size, heads, value_size or size), value_bits, dtype, device),
        )

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.keys.tensors + self.values.tensors

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def resized(self, count: int) -> "Pages":
        """A copy with `count` pages. New pages are zero."""

        def resize(old: Tensor) -> Tensor:
            new = old.new_zeros(count, self.heads, self.page_size, old.shape[3]).transpose(1, 2)
            new[: self.count] = old[:count]
            return new

        keys, values = (Store(*map(resize, store.tensors), size=store.size) for store in (self.keys, self.values))
        return Pages(keys, values)

    def copy_pages(self, source: Tensor, target: Tensor) -> None:
        """Copies the pages numbered in `source` over those in `target`."""
        for tensor in self.tensors:
            tensor[target] = tensor[source]

    def write(
        self,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        *,
        centring: Centring | None = None,
        requests: Tensor | None = None,
        copy: "tuple[Pages, Tensor] | None" = None,
        rotary: Rotary | None = None,
    ) -> None:
        """Stores keys and values [tokens, heads, size] at `slots` [tokens]. A slot of -1 skips its row.

        centring: is taken off first; `requests` [tokens] says whose statistics each row takes.
        copy: 16-bit pages and slots that get the rows too, with no centring: the exact tokens.
        rotary: is applied to the keys and values before all else, and to its queries.
        """
        ops.write(self.transfer(keys, values, slots, centring=centring, requests=requests, copy=copy, rotary=rotary))

    def transfer(
        self, keys: Tensor, values: Tensor, slots: Tensor, *, centring: Centring | None, requests: Tensor | None,
        copy: "tuple[Pages, Tensor] | None", rotary: Rotary | None,
    ) -> Transfer:  # fmt: skip
        """The arguments of `write`, checked."""
        self._check_rows(keys, values, slots)
        if centring is not None:
            centring.check(self.keys, self.values)
            if requests is None:
                raise InputError("centring needs requests, the request of each row")
            check_indices("requests", requests, slots.shape, self.device)
        second = None
        if (centring or copy or rotary) and not (keys.dtype in FLOATS and values.dtype in FLOATS):
            raise InputError("FP8 rows are stored as they are: centring, copy and rotary need 16-bit ones")
        if copy is not None:
            copy[0]._check_rows(keys, values, copy[1])
            if any(tensor.dtype not in FLOATS for tensor in copy[0].tensors):
                raise InputError("copy must be pages of 16 bits, not packed or FP8 ones")
            second = PageSlots(copy[0].keys, copy[0].values, copy[1])
        if rotary is not None:
            rotary.check(keys, values)
        return Transfer(PageSlots(self.keys, self.values, slots), keys, values, centring, requests, second, rotary)

    def read(
        self, slots: Tensor, *, dtype: torch.dtype = torch.float16, out: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The keys and values [tokens, heads, size] at `slots`, as stored: any centring is not undone.

        A slot of -1 leaves its row of `out` as it was, or gives zeros without `out`.
        """
        check_tensors(slots=slots)
        keys, values = out or (
            torch.zeros(slots.numel(), self.heads, store.size, dtype=dtype, device=self.device)
            for store in (self.keys, self.values)
        )
        self._check_rows(keys, values, slots)
        ops.run(False, Transfer(PageSlots(self.keys, self.values, slots), keys, values))
        return keys, values

    def _check_rows(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        check_tensors(keys=keys, values=values, slots=slots)
        check_indices("slots", slots, (slots.numel(),), self.device)
        for name, rows, store in (("keys", keys, self.keys), ("values", values, self.values)):
            shape = (slots.shape[0], self.heads, store.size)
            if rows.shape != shape or rows.device != self.device:
                raise InputError(
                    f"{name} must be {list(shape)} on {self.device}, not {list(rows.shape)} on {rows.device}"
                )
            if rows.dtype not in FLOATS and (store.bits or rows.dtype != store.data.dtype):
                raise InputError(f"{name} must be fp16, bf16 or fp32, not {rows.dtype}")
            if rows.stride(2) != 1 and store.size > 1:
                raise InputError(f"the last axis of {name} must be dense; call .contiguous() on it")
