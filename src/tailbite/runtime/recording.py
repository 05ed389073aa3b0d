"""What a CUDA graph is to a GPU, a recording is to a CPU: numba's kernels and torch's operators, in their order.

The work must read and write only fixed addresses, and its Python must not depend on what they hold. Work that is seen
to read a tensor's values gets no recording, unless it does so `unrecorded` or `whole`.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

Result = TypeVar("Result")

_ALLOCATORS = torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like
_READERS = Tensor.tolist, Tensor.numpy, Tensor.__array__
_UNSTEADY = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view}


class _Recording:
    def __init__(self) -> None:
        self.runs: list[Callable[[], object]] = []
        self.held: list[object] = []
        self.is_valid = True
        self._spare: dict[int, list[Tensor]] = defaultdict(list)

    def allocate(self, like: Tensor) -> Tensor:
        """Memory that stays the recording's, and is lent again once the work has let go of it."""
        spare = self._spare[like.nbytes]
        if not spare:
            spare.append(torch.empty(like.nbytes, dtype=torch.uint8, device="cpu"))
            self.held.append(spare[0])
        block = spare.pop()
        loan: np.ndarray = block.numpy()
        weakref.finalize(loan, spare.append, block).atexit = False  # type: ignore[misc]
        return like.set_(torch.from_numpy(loan).untyped_storage(), 0, like.shape, like.stride())


_current: ContextVar[_Recording | None] = ContextVar("recording", default=None)


@contextmanager
def _into(recording: _Recording | None) -> Iterator[None]:
    token = _current.set(recording)
    try:
        yield
    finally:
        _current.reset(token)


def unrecorded() -> Any:
    """A context or a decorator for what a replay may leave out, such as a check."""
    return _into(None)


def note(run: Callable[[], object]) -> None:
    """Adds to this thread's recording, if it is making one."""
    if recording := _current.get():
        recording.runs.append(run)


def whole(work: Callable[[], Result]) -> Result:
    """Runs work that a replay runs again with all its Python. It may do anything, but its results keep their shapes."""
    with unrecorded():
        result = work()
    note(partial(_refill, _tensors(result), work))
    return result


def _tensors(result: Any) -> list[Tensor]:
    return [each for each in (result if isinstance(result, list | tuple) else [result]) if isinstance(each, Tensor)]


def _refill(targets: list[Tensor], work: Callable[[], object]) -> None:
    for target, made in zip(targets, _tensors(work()), strict=True):
        target.copy_(made)


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        work, recording = partial(func, *args, **(kwargs or {})), _current.get()
        if recording is None or not recording.is_valid:
            return work()
        with unrecorded():
            result = work()
            if func.overloadpacket in _ALLOCATORS:
                return recording.allocate(result) if result.is_cpu and result.numel() else result
        made = _tensors(result)
        if not _is_steady(func, args, result):
            recording.is_valid = False
        elif func._schema.is_mutable:
            note(work)
        elif not (func.is_view and all(_shares(each, args[0]) for each in made)):  # a `reshape` may copy
            note(partial(_refill, made, work))
        return result


def _is_steady(func: Any, args: Any, result: object) -> bool:
    """Whether neither Python nor a shape depends on the values that an operator reads."""
    if func is torch.ops.aten.index.Tensor:
        return all(each is None or each.dtype in (torch.int32, torch.int64) for each in args[1])
    # A tensor made of Python's numbers could be written to, and nothing would restore it.
    is_fresh = func is torch.ops.aten.lift_fresh.default
    return not (is_fresh or isinstance(result, int | float) or _UNSTEADY.intersection(func.tags))


def _shares(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


class _Reads(TorchFunctionMode):
    """These reach no operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READERS and (recording := _current.get()):
            recording.is_valid = False
        return func(*args, **(kwargs or {}))


def record(work: Callable[[], Result]) -> tuple[Result, Callable[[], None] | None]:
    """Runs the work, and gives its replay if it can have one. A replay writes over the result."""
    recording = _Recording()
    with _into(recording), _Reads(), _Operators():
        result = work()

    def replay(_held: object = result) -> None:
        for run in recording.runs:
            run()

    return result, replay if recording.is_valid else None
