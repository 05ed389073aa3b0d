"""Host memory that a card's kernels can read. torch would round its size up to a power of two."""

import mmap
import weakref
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from tailbite.errors import CapacityError
from tailbite.runtime import toolchain
from tailbite.runtime.capture import exclusive
from tailbite.runtime.launch import Address, current_context
from tailbite.runtime.nvrtc import checked

_ALIGNMENT = 256


class NotPinned(CapacityError):
    """The system has refused. Windows pins at most half of its memory, and WSL less."""


def _allocate(size: int, device: torch.device) -> tuple[Any, int]:
    """A buffer, which is freed with the last reference to it, and its address for the card.

    numpy asks the system for huge pages, which makes this three times as quick as the driver's own allocation.
    """
    driver, memory = toolchain.driver(), np.empty(size + 2 * mmap.PAGESIZE, np.uint8)  # it shares no page
    buffer = memory[-memory.ctypes.data % mmap.PAGESIZE :][:size]
    with current_context(device):
        (status,) = driver.cuMemHostRegister(buffer.ctypes.data, size, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
        if status:
            raise NotPinned(f"the system would not pin {size / 1e9:,.2f} GB more of its memory ({status.name})")
        weakref.finalize(buffer, _release, memory, buffer.ctypes.data, device).atexit = False
        return buffer, int(checked(driver.cuMemHostGetDevicePointer(buffer.ctypes.data, 0)))


def _release(_memory: object, address: int, device: torch.device) -> None:
    """The memory lives until the work that may read it has ended."""
    with exclusive(device), current_context(device):
        torch.cuda.current_stream(device).synchronize()
        toolchain.driver().cuMemHostUnregister(address)


class Pinned:
    """Copies of tensors, in one allocation. Kernels must read them within `exclusive`."""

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
