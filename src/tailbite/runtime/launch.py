"""Launches NVRTC kernels on torch's current stream.

A kernel takes one struct whose fields all have 8 bytes: a tensor or None is a pointer, an int an i64 and a float a
double. A named tuple stands for a struct and a list for an array. Tensor maps, given as bytes, may stand ahead of all
else. Its shared memory is dynamic, and the kernel asserts at compile time that the size is the host's.
"""

import contextlib
import ctypes
import functools
import math
import struct
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from tailbite.runtime import driver as drivers
from tailbite.runtime import toolchain
from tailbite.runtime.nvrtc import Program, checked, compile_program

Argument = torch.Tensor | int | float | bytes | tuple[Any, ...] | list[Any] | None
_NESTED, _WORD, _DOUBLE = (tuple, list), struct.Struct("q"), struct.Struct("d")
_COMMON_BYTES = 164 << 10  # see `_common_split`
# While `replay` records, each launch adds its kernel, its grid and its arguments.
launched: ContextVar[list[tuple[Any, tuple[int, ...], Sequence[Argument]]] | None] = ContextVar(
    "launched", default=None
)


class Address(int):
    """A pointer into a tensor, for which a view would cost the host more."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One entry point and the shape of its blocks. Make each once: what is loaded is remembered by identity."""

    program: Program
    name: str
    threads: int
    shared_bytes: int = 0
    overlap: bool = False  # may start before the kernel ahead of it ends, and awaits it itself (sm_90)
    together: bool = False  # all its blocks run at once, so any of them may wait for any other

    def load(self, device: torch.device) -> None:
        """Compiles and loads it ahead of its first launch."""
        with current_context(device):
            _loaded(self, device)

    def launch(self, device: torch.device, grid: tuple[int, ...], *arguments: Argument) -> None:
        grid = (*grid, 1, 1)[:3]
        _launch(self, device, grid, _pack(arguments))
        if (notes := launched.get()) is not None:
            notes.append((self, grid, arguments))

    def configured(self, device: torch.device, grid: tuple[int, ...]) -> tuple[Any, Any]:
        """The driver's function, and its launch settings but for the stream. Needs the card's context."""
        function, attributes = _loaded(self, device)
        config = toolchain.driver().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes = self.shared_bytes
        split, processors = _common_split(device)
        if self.overlap and math.prod(grid) <= processors * (_COMMON_BYTES // (self.shared_bytes + 1024)):
            attributes = [*attributes, split]
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        return function, config

    def parameters(self, arguments: Sequence[Argument]) -> tuple[bytes, range]:
        """The packed arguments, and the byte at which each of the function's parameters begins."""
        return _pack(arguments), range(1)


@contextlib.contextmanager
def wiped_if_interrupted(scratch: torch.Tensor) -> Iterator[None]:
    """Around launches of which one leaves stamps in `scratch`, and a later one wipes them.

    After a Ctrl-C between the two, the next kernel that is given this memory would take the stamps for its own.
    """
    try:
        yield
    except BaseException:
        scratch.zero_()
        raise


def _pack(arguments: Sequence[Argument]) -> bytes:
    words: list[int] = []
    if _flatten(arguments, words):
        words += [0] * (-len(words) % 8)  # the struct has a tensor map's alignment
    return struct.pack(f"{len(words)}q", *words)


def _flatten(fields: Sequence[Any], words: list[int]) -> bool:
    """Appends 8 bytes for each field, and says whether one was a tensor map. The commonest types are tried first."""
    mapped = False
    for value in fields:
        kind = type(value)
        if kind is int:
            words.append(value)
        elif value is None:
            words.append(0)
        elif kind is torch.Tensor:
            words.append(value.data_ptr())
        elif isinstance(value, _NESTED):
            mapped |= _flatten(value, words)
        elif kind is float:
            words += _WORD.unpack(_DOUBLE.pack(value))
        elif isinstance(value, bytes):
            words += memoryview(value).cast("q")
            mapped = True
        else:
            words.append(value.data_ptr() if isinstance(value, torch.Tensor) else value)
    return mapped


@functools.cache
def primary_context(index: int) -> Any:
    """The context that torch uses on a card. Launching inside it works from any thread, whichever card is current."""
    return checked(toolchain.driver().cuDevicePrimaryCtxRetain(checked(toolchain.driver().cuDeviceGet(index))))


@contextlib.contextmanager
def current_context(device: torch.device) -> Iterator[None]:
    """For other calls of the driver that need the card's context."""
    checked(toolchain.driver().cuCtxPushCurrent(primary_context(device.index)))
    try:
        yield
    finally:
        toolchain.driver().cuCtxPopCurrent()


@functools.cache
def _module(program: Program, device: torch.device) -> Any:
    cubin = compile_program(program, torch.cuda.get_device_capability(device))
    return checked(toolchain.driver().cuModuleLoadData(cubin))


@functools.cache
def _loaded(kernel: Kernel, device: torch.device) -> tuple[Any, list[Any]]:
    """The kernel's function and its launch attributes."""
    driver = toolchain.driver()
    function = checked(driver.cuModuleGetFunction(_module(kernel.program, device), kernel.name.encode()))
    shared_limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, shared_limit, kernel.shared_bytes))
    attributes = []
    if kernel.overlap:
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        attributes.append(overlap)
    if kernel.together:
        together = driver.CUlaunchAttribute()
        together.id, together.value.cooperative = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
        attributes.append(together)
    return function, attributes


@functools.cache
def _common_split(device: torch.device) -> tuple[Any, int]:
    """The attribute that gives shared memory `_COMMON_BYTES` of a processor's L1, and the processors that can take it.

    A processor changes that split only when it is idle, so a kernel cannot start early beside one with another split.
    """
    facts = torch.cuda.get_device_properties(device)
    if (facts.major, facts.minor) != (9, 0) or drivers.version() < 12050:  # no other card has been measured
        return None, 0
    split = toolchain.driver().CUlaunchAttribute()
    split.id = toolchain.driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    split.value.sharedMemCarveout = 100 * _COMMON_BYTES // (228 << 10)  # percent, which the driver rounds up
    return split, facts.multi_processor_count


def _launch(kernel: Kernel, device: torch.device, grid: tuple[int, ...], fields: bytes) -> None:
    driver = toolchain.driver()
    checked(driver.cuCtxPushCurrent(primary_context(device.index)))
    try:
        function, config = kernel.configured(device, grid)
        config.hStream = torch._C._cuda_getCurrentRawStream(device.index)
        parameters = ctypes.c_char_p(fields)  # its address is that of a list of one pointer
        checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(parameters), 0))
    finally:
        driver.cuCtxPopCurrent()
