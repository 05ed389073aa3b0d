"""Host memory that a card's kernels can read. torch would round its size up to a power of two."""

import ctypes
import weakref
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from tailbite.errors import CapacityError
from tailbite.runtime import toolchain
from tailbite.runtime.launch import Address, current_context
from tailbite.runtime.nvrtc import checked

_ALIGNMENT = 256


class NotPinned(CapacityError):
    """The system has refused. Windows pins at most half of its memory, and WSL less."""


def _allocate(size: int, device: torch.device) -> tuple[Any, int]:
    """A buffer, which is freed with the last reference to it, and its address for the card."""
    driver = toolchain.driver()
    with current_context(device):
        status, address = driver.cuMemHostAlloc(size, driver.CU_MEMHOSTALLOC_DEVICEMAP)
        if status:
            raise NotPinned(f"the system would not pin {size / 1e9:,.2f} GB more of its memory ({status.name})")
        buffer = (ctypes.c_ubyte * size).from_address(address)
        weakref.finalize(buffer, _free, address, device).atexit = False
        return buffer, int(checked(driver.cuMemHostGetDevicePointer(address, 0)))


def _free(address: int, device: torch.device) -> None:
    with current_context(device):
        toolchain.driver().cuMemFreeHost(address)  # it waits for the kernels that have been launched


class Pinned:
    """Copies of tensors, in one allocation."""

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        *starts, size = accumulate((-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors), initial=0)
        buffer, address = _allocate(size, device)
        memory = torch.frombuffer(buffer, dtype=torch.uint8)
        self.device, self.addresses = device, [Address(address + start) for start in starts]
        self.tensors = [
            memory[start : start + each.nbytes].view(each.dtype).view(each.shape).copy_(each)
            for start, each in zip(starts, tensors, strict=True)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must not keep these addresses."""
        return Pinned, (self.tensors, self.device)
