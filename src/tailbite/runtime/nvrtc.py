"""Compiles the package's CUDA files with NVRTC, through a cache on disk. It needs no GPU."""

import contextlib
import hashlib
import os
import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tailbite.runtime import toolchain

PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Program:
    """A .cu file, by its path in the package, and the constants that it is compiled with."""

    path: str
    constants: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, path: str, **constants: int) -> "Program":
        return cls(path, tuple(constants.items()))

    @property
    def defines(self) -> list[str]:
        return [f"-D{name}={int(value)}" for name, value in self.constants]


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TAILBITE_CACHE") or home / "tailbite") / "cubins"


def checked(result: tuple[Any, ...]) -> Any:
    """What a call of cuda-bindings returned beside its status."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA reported {status.name}")
    return values[0] if len(values) == 1 else values


def _headers(source: bytes) -> dict[bytes, bytes]:
    """The package's files that `source` includes, directly or not."""
    found = {}
    for name in re.findall(rb'#include "(.*?)"', source):
        found[name] = (PACKAGE / name.decode()).read_bytes()
        found |= _headers(found[name])
    return found


def _run_compiler(name: str, source: bytes, flags: list[str]) -> bytes:
    nvrtc, headers = toolchain.nvrtc(), _headers(source)
    handle = checked(nvrtc.nvrtcCreateProgram(source, name.encode(), len(headers), [*headers.values()], [*headers]))
    try:
        if nvrtc.nvrtcCompileProgram(handle, len(flags), [flag.encode() for flag in flags])[0]:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(handle)))
            checked(nvrtc.nvrtcGetProgramLog(handle, log))
            raise RuntimeError(f"NVRTC could not compile {name} with {' '.join(flags)}:\n{log.decode()}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(handle)))
        checked(nvrtc.nvrtcGetCUBIN(handle, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def compile_program(program: Program, capability: tuple[int, int]) -> bytes:
    """The cubin of `program` for a card. Any number of processes may fill the cache at once."""
    source = (PACKAGE / program.path).read_bytes()
    arch = f"sm_{capability[0]}{capability[1]}{'a' if capability == (9, 0) else ''}"
    flags = [f"-arch={arch}", "-std=c++17", "-default-device", *program.defines]
    key = hashlib.sha256(repr((source, _headers(source), flags, checked(toolchain.nvrtc().nvrtcVersion()))).encode())
    file = cache_folder() / f"{Path(program.path).stem}-{key.hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        stored = file.read_bytes()  # a digest, then the cubin: the driver would crash on a damaged one
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    cubin = _run_compiler(program.path, source, flags)
    with contextlib.suppress(OSError):  # a home that is read-only or full costs only time
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        draft.replace(file)
    return cubin
