"""A typed view of a pool of blocks. A block holds the values of all its entries, and then all their scales."""

from typing import ClassVar, Self

import torch
from torch import Tensor

from tailbite.errors import InputError, UnsupportedError
from tailbite.runtime.checks import check_count
from tailbite.runtime.device import resolve_device

MAX_SLOTS = 2**31 - 1  # slots, entry numbers and positions are 32-bit in the kernels; byte offsets are not
MAX_BLOCK_SIZE = 2**20
_SERVING_ALIGNMENT = 576  # vLLM rounds the bytes of a block up to a multiple of this


class Pool:
    """`storage` is uint8 [blocks, block_size, record], or [blocks, bytes] with `block_size` given.

    Blocks may lie any multiple of 4 bytes apart. Slot s is entry s % block_size of block s // block_size.
    """

    SIZE: ClassVar[int]  # dimensions of an entry
    VALUE_BYTES: ClassVar[int]
    SCALE_BYTES: ClassVar[int]

    def __init__(self, storage: Tensor, *, block_size: int | None = None) -> None:
        name, record = type(self).__name__, self.VALUE_BYTES + self.SCALE_BYTES
        if not isinstance(storage, Tensor) or storage.dtype != torch.uint8:
            found = storage.dtype if isinstance(storage, Tensor) else type(storage).__name__
            raise InputError(f"the {name}'s storage must be a uint8 tensor with {record} bytes a token, not {found}")
        if not (storage.is_cuda or storage.is_cpu):
            raise UnsupportedError(f"tailbite has no kernels for {storage.device.type}: move the cache to cpu or cuda")
        if storage.dim() == 4 and storage.shape[2] == 1:  # the attention kernels' form, with its one KV head
            storage = storage[:, :, 0]
        shape, strides = storage.shape, storage.stride()
        if len(shape) == 3:
            if shape[2] != record:
                raise InputError(f"the {name} has {record} bytes a token, but this storage has {shape[2]}")
            if block_size not in (None, shape[1]):
                raise InputError(f"block_size is {block_size}, but the storage has blocks of {shape[1]} tokens")
            block_size = shape[1]
        elif len(shape) != 2 or block_size is None:
            raise InputError(
                f"the {name}'s storage must be [blocks, block_size, {record}], or [blocks, bytes] with a "
                f"block_size, not {list(shape)}"
            )
        check_count("block_size", block_size, 1, MAX_BLOCK_SIZE)
        check_count("the number of blocks", shape[0], 0, MAX_SLOTS // block_size)
        used = block_size * record
        if len(shape) == 2 and shape[1] < used:
            raise InputError(f"a block of {block_size} tokens needs {used} bytes, {record} a token, but has {shape[1]}")
        self.blocks, self.block_size, self.device = shape[0], block_size, storage.device
        self.block_stride = strides[0] if self.blocks > 1 else used
        dense = strides[-1] == 1 and (len(shape) == 2 or block_size == 1 or strides[1] == record)
        if not dense or self.block_stride < used:
            raise InputError(f"each block must be {used} bytes in a row, but the strides are {strides}")
        if self.block_stride % 4:
            raise InputError(f"blocks must lie a multiple of 4 bytes apart, not {self.block_stride}")
        if not torch.compiler.is_compiling() and storage.data_ptr() % 4:
            raise InputError("the storage must start at an address that is a multiple of 4")
        self.storage = storage.view(self.blocks, used) if len(shape) == 3 else storage[:, :used]  # [blocks, used]

    @classmethod
    def allocate(cls, blocks: int, block_size: int = 64, *, device: torch.device | str | None = None) -> Self:
        """A pool of zeros, with its blocks padded as vLLM pads them; by default on a GPU if there is one."""
        check_count("block_size", block_size, 1, MAX_BLOCK_SIZE)
        check_count("blocks", blocks, 0, MAX_SLOTS // block_size)
        padded = cls.padded_bytes(block_size)
        return cls(torch.zeros(blocks, padded, dtype=torch.uint8, device=resolve_device(device)), block_size=block_size)

    @classmethod
    def padded_bytes(cls, block_size: int) -> int:
        """What a block of `allocate` takes."""
        return -(-block_size * (cls.VALUE_BYTES + cls.SCALE_BYTES) // _SERVING_ALIGNMENT) * _SERVING_ALIGNMENT

    @property
    def slots(self) -> int:
        return self.blocks * self.block_size

    @property
    def alignment(self) -> int:
        """16, 8 or 4: the widest access that every entry's values allow."""
        bits = self.storage.data_ptr() | self.block_stride | 16
        return bits & -bits

    @property
    def values(self) -> Tensor:
        """A view: uint8 [blocks, block_size, VALUE_BYTES]."""
        return self.storage[:, : self.block_size * self.VALUE_BYTES].unflatten(1, (self.block_size, self.VALUE_BYTES))

    @property
    def scales(self) -> Tensor:
        """A view: uint8 [blocks, block_size, SCALE_BYTES]."""
        return self.storage[:, self.block_size * self.VALUE_BYTES :].unflatten(1, (self.block_size, self.SCALE_BYTES))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.blocks} blocks of {self.block_size}, {self.device})"
