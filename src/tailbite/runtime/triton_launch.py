"""Compiles and launches Triton kernels of the form `kernel(arguments, settings)`.

`arguments` is a named tuple of tensors, Strided views, ints, floats and Nones; `settings` is a frozen dataclass of
constants. Triton's own launcher would compile again for an int that happens to be 1 or a multiple of 16, and would
miss that a stride of 12 words keeps rows aligned. Here only types and the alignment of Strided views pick a binary.
"""

import struct
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tailbite.runtime.device import Card
from tailbite.runtime.launch import launched
from tailbite.runtime.toolchain import building_launcher, driver

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

_POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
_binaries: dict[Hashable, Any] = {}


class Strided(NamedTuple):
    """A tensor whose last axis is dense, with the strides of up to three other axes."""

    data: Any
    stride0: int
    stride1: int = 0
    stride2: int = 0


def strided(tensor: Tensor | None) -> Strided | None:
    return None if tensor is None else Strided(tensor, *tensor.stride()[:-1])


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    settings: Any
    warps: int
    stages: int = 1
    overlap: bool = False  # may start before the kernel ahead of it ends, and so calls gdc_wait (sm_90 and later)
    registers: int | None = None  # the most that a thread may use

    def run(self, device: torch.device, card: Card) -> None:
        """On the device's current stream."""
        if 0 in self.grid:
            return
        if INTERPRETED:
            self.kernel[self.grid](self.arguments, self.settings)
        elif device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                self.run(device, card)
        else:
            kinds, values = _bind(self.arguments)
            stream = torch._C._cuda_getCurrentRawStream(device.index)
            binary = self._binary(device, card, kinds)
            binary[self.grid](values, self.settings, stream=stream)
            if (notes := launched.get()) is not None:
                notes.append((_Loaded(binary), self.grid, _passed(self.arguments)))

    def load(self, device: torch.device, card: Card) -> None:
        """Does all that a first run would do, short of launching."""
        with torch.cuda.device(device):
            self._binary(device, card, _bind(self.arguments)[0])

    def compile(self, card: Card) -> Any:
        """Triton's compiled kernel, from its disk cache if it is there. Needs no GPU."""
        types: list[Any] = []
        settings = replace(self.settings, **{name: tl.constexpr(value) for name, value in vars(self.settings).items()})
        constants: dict[tuple[int, ...], Any] = {(1,): settings}
        hints = {}
        for place, kind in enumerate(_bind(self.arguments)[0]):
            if isinstance(kind, tuple):
                dtype, alignment, wide = kind
                stride: Any = "i64" if wide else "i32"
                types.append(Strided(_POINTERS[dtype], stride, stride, stride))
                for field, multiple in enumerate([alignment] + [alignment // dtype.itemsize] * 3):
                    hints[0, place, field] = [["tt.divisibility", multiple]]
            else:
                types.append(_POINTERS.get(kind, kind))
                if kind == "constexpr":
                    constants[0, place] = None
        signature = dict(zip(self.kernel.arg_names, [type(self.arguments)(*types), "constexpr"], strict=True))
        return triton.compile(
            ASTSource(self.kernel, signature, constants, hints),
            target=GPUTarget("cuda", 10 * card.capability[0] + card.capability[1], 32),
            options={
                "num_warps": self.warps,
                "num_stages": self.stages,
                "launch_pdl": self.overlap,
                "maxnreg": self.registers,
            },
        )

    def _binary(self, device: torch.device, card: Card, kinds: tuple[Any, ...]) -> Any:
        key = (id(self.kernel), device.index, self.settings, self.warps, self.stages, self.registers, kinds)
        binary = _binaries.get(key)
        if binary is None:
            real = replace(card, capability=torch.cuda.get_device_capability(device))  # see TAILBITE_CARD
            binary = self.compile(real)
            with building_launcher():
                binary[self.grid]  # loads it
            _binaries[key] = binary
        return binary


class _Loaded(NamedTuple):
    """What `replay` needs to start a binary without Triton's launcher."""

    binary: Any

    def configured(self, _device: torch.device, grid: tuple[int, ...]) -> tuple[Any, Any] | None:
        facts, config = self.binary.metadata, driver().CUlaunchConfig()
        if facts.global_scratch_size or facts.profile_scratch_size:  # a profiler's build needs that launcher's memory
            return None
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = 32 * facts.num_warps, 1, 1
        config.sharedMemBytes = facts.shared
        if facts.launch_pdl:
            overlap = driver().CUlaunchAttribute()
            overlap.id = driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        return self.binary.function, config

    def parameters(self, arguments: Sequence[Any]) -> tuple[bytes, range]:
        """Each begins a word of 8 bytes. The pointers to the launcher's memory follow, and are null."""
        layout = "".join("f4x" if type(value) is float else "q" for value in arguments) + "16x"
        fields = struct.pack(layout, *(value.data_ptr() if isinstance(value, Tensor) else value for value in arguments))
        return fields, range(0, len(fields), 8)


def _passed(arguments: tuple[Any, ...]) -> list[Any]:
    """The parameters of the compiled function."""
    given = [value if type(value) is Strided else (value,) for value in arguments if value is not None]
    return [part for value in given for part in value]


def _bind(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """What the binary depends on, and what is passed to it."""
    kinds: list[Any] = []
    values: list[Any] = []
    for value in arguments:
        if value is None:
            kinds.append("constexpr")
        elif type(value) is int:
            kinds.append("i32" if value < 2**31 else "i64")
        elif type(value) is float:
            kinds.append("fp32")
        elif type(value) is Strided:
            tensor, first, second, third = value
            value = (tensor.data_ptr(), first, second, third)
            strides = first | second | third
            bits = value[0] | strides * tensor.itemsize | 16
            kinds.append((tensor.dtype, bits & -bits, strides >= 2**31))
        else:
            kinds.append(value.dtype)
            value = value.data_ptr()
        values.append(value)
    return tuple(kinds), tuple(values)
