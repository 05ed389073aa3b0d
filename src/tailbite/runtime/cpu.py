"""Compiling numba kernels and running them on torch's threads.

A kernel takes one argument, its job: an array of int64 that holds sizes and addresses. Every thread runs the same
kernel and takes pieces of work with `claim`, so a result never depends on how many threads there are.
"""

import ctypes
import inspect
import logging
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.errors import NumbaError
from numba.extending import intrinsic

from tailbite.runtime import recording
from tailbite.runtime.fingerprint import fingerprint
from tailbite.runtime.simd import Code, Value

# A job begins with two counters for `claim`; the arguments of `Kernel.run` follow.
PIECES, WORKERS, ARGUMENTS = 0, 1, 2

# Roughly the time, in microseconds on one core, below which sharing a job costs more than it saves.
_WORTH_A_TEAM = 8
_WORTH_NEW_THREADS = 1000

# For the functions that kernels call. A kernel cannot raise, and nothing here is called from Python.
subroutine = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# The same, with sums taken in whichever order suits the processor's vectors, which is the same on every run.
vectorised = numba.njit(
    error_model="numpy", fastmath={"reassoc", "contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True
)


# Inside a kernel: a plain int64, whatever it was. numba keeps unsigned types, and compiles a callee anew for a literal.
integer: Callable[[Any], int] = cast(Any, np.int64)


@intrinsic
def claim(_: Any, job: Any, counter: Any) -> Any:
    """Take the next number, from 0 up, from one of the job's counters."""

    def generate(context: Any, builder: Any, _: Any, raw: Any) -> Any:
        one = context.get_constant(types.int64, 1)
        return builder.atomic_rmw("add", builder.gep(raw[0], [raw[1]]), one, "monotonic")

    return types.int64(job, types.int64), generate


@subroutine
def pieces(job: Any, count: int) -> Iterator[int]:
    """This thread's share of range(count)."""
    piece = claim(job, PIECES)
    while piece < count:
        yield piece
        piece = claim(job, PIECES)


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """An address as something to index, such as `pointer(address, np.uint16)[3]`."""
    kind = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, _: Any, raw: Any) -> Any:
        return builder.inttoptr(raw[0], context.get_value_type(kind))

    return kind(types.int64, dtype), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Ask for a cache line. The address need not be valid."""

    def generate(context: Any, builder: Any, _: Any, raw: Any) -> Any:
        code = Code(builder)
        code.prefetch(Value(code, raw[0]))
        return context.get_dummy_value()

    return types.void(types.int64), generate


@intrinsic
def call(_: Any, kernel: Any, job: Any) -> Any:
    """From one kernel, run another on this thread. Both arguments are addresses."""

    def generate(context: Any, builder: Any, _: Any, raw: Any) -> Any:
        numbers = context.get_value_type(types.CPointer(types.int64))
        function = builder.inttoptr(raw[0], ir.FunctionType(ir.VoidType(), [numbers]).as_pointer())
        builder.call(function, [builder.inttoptr(raw[1], numbers)])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), generate


@cache
def _openmp_parallel() -> Any:
    """The entry to the OpenMP runtime that torch is linked with, or None.

    torch's workers spin between operations, so the workers of any second pool would have to share cores with them.
    """
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return parallel


class _Notice(event.Listener):
    """Says so when a kernel is not found in the cache, once in a process."""

    given = False

    def on_start(self, _: Any) -> None:
        if not _Notice.given:
            _Notice.given = True
            logging.getLogger("tailbite").warning("compiling kernels for this processor, which only a first run needs")

    def on_end(self, _: Any) -> None:
        pass


def _compile(function: Callable[[Any], None]) -> Any:
    build = partial(numba.cfunc, types.void(types.CPointer(types.int64)), error_model="numpy")
    with suppress(RuntimeError, OSError):  # There is no folder that the cache can be written to.
        try:
            return build(cache=True)(function)
        except NumbaError:
            raise
        except Exception:  # A crash has left the cache's files damaged, and unpickling them may raise anything.
            FunctionCache(function).flush()
            return build(cache=True)(function)
    return build()(function)


class Kernel:
    """A compiled `function(job)`, kept in numba's disk cache."""

    def __init__(self, function: Callable[[Any], None], variant: int = 0) -> None:
        # Variants that shared a name would share an index file, which concurrent processes can cross-link.
        function.__qualname__ = f"{function.__name__}_{variant}_{fingerprint(Path(inspect.getfile(function)))}"
        with event.install_listener("numba:run_pass", _Notice()):
            self._compiled = _compile(function)
        self.address = self._compiled.address
        self._call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)

    def run(self, *arguments: int, microseconds: float, threads: int | None = None, hold: object = None) -> None:
        """Run to the end without the GIL. `microseconds` estimates the time on one core.

        `hold` is whatever the arguments point into, tensors aside. It lives as long as a recording of this run does.
        """
        start = partial(self._start, array("q", (0, 0, *arguments)), microseconds, threads, hold)
        recording.note(start)
        start()

    def _start(self, numbers: "array[int]", microseconds: float, threads: int | None, _held: object) -> None:
        numbers[PIECES] = numbers[WORKERS] = 0
        job = numbers.buffer_info()[0]
        threads = 1 if microseconds < _WORTH_A_TEAM else threads or torch.get_num_threads()
        if threads > 1 and (parallel := _openmp_parallel()):
            parallel(self.address, job, threads, 0)
        elif threads > 1 and microseconds > _WORTH_NEW_THREADS:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(self._call, [job] * threads))
        else:
            self._call(job)
