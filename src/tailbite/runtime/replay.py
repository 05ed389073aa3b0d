"""Eager calls on a GPU that check and choose once for each shape, and from then on only allocate and launch.

The second time that a call comes with inputs of the same types, shapes, strides, devices and alignments, it runs under
watch. If it did nothing but allocate, take views and launch kernels, later ones repeat those launches with their own
addresses. So the work may depend on nothing but its key and those facts. Any other call runs its Python each time.
"""

import ctypes
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._python_dispatch import TorchDispatchMode

from tailbite.runtime import driver, launch
from tailbite.runtime.tensor_map import TensorMap

Result = TypeVar("Result")

MOST_SHAPES = 1024  # that a thread remembers; each takes a few kilobytes of the host's memory, and none of the card's
MOST_BYTES = 256 << 20  # that a call may allocate in all, since a replay takes them at once
ALIGNMENT = 128  # the work may ask whether an address is a multiple of up to so many bytes
_SCRATCH_ALIGNMENT = 512  # as torch's own allocations have
_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_CONSTANTS = frozenset({int, float, bool, str, type})
_ALLOCATORS = torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like
_SEEN_ONCE, _NOT_REPEATABLE = "seen once", "not repeatable"

_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_transforms = torch._C._are_functorch_transforms_active


class _Known(threading.local):
    """A replay writes addresses into its own memory, so each thread has its own."""

    def __init__(self) -> None:
        self.calls: OrderedDict[Hashable, _Replay | str] = OrderedDict()


_known = _Known()


def is_eager(tensor: object) -> bool:
    """Whether it is a plain tensor on a GPU, and no compiler, tracer or recording needs to see what is done with it."""
    return (
        not is_compiling()
        and type(tensor) in _TENSORS
        and tensor.is_cuda  # type: ignore[attr-defined]
        and not (_modes() or _is_tracing() or _transforms())
    )


def replayed(key: Hashable, inputs: Sequence[Any], work: Callable[[], Result]) -> Result:
    """What `work` returns: a tensor or a tuple of them. The first input is a tensor that `is_eager`.

    The inputs are all the tensors that the work reads or writes, and any numbers, strings and Nones that are not in
    `key`. With an input of another type, the work just runs.
    """
    facts: list[object] = [key]
    addresses = []
    for value in inputs:
        if value is None:
            facts.append(None)
        elif (kind := type(value)) in _TENSORS:
            addresses.append(address := value.data_ptr())
            facts.append((value.shape, value.stride(), value.dtype, value.device, address % ALIGNMENT))
        elif kind in _CONSTANTS:
            facts.append((kind, value))
        else:
            return work()
    calls, call = _known.calls, tuple(facts)
    known = calls.get(call)
    if type(known) is _Replay and (not known.ties or known.fits(addresses)):
        return known.run(inputs, addresses)  # type: ignore[no-any-return]
    if known is _NOT_REPEATABLE:
        return work()
    if known is None:  # watching costs more than the work, and many shapes never come again
        result, calls[call] = work(), _SEEN_ONCE
        if len(calls) > MOST_SHAPES:
            calls.popitem(last=False)
    else:
        result, calls[call] = _record(inputs, work)
    return result


class _Watch(TorchDispatchMode):
    """Keeps what the work allocates, so that no address serves twice, unless it runs an operator of torch's."""

    def __init__(self) -> None:
        super().__init__()
        self.allocated: list[Tensor] = []
        self.launches: list[Any] = []
        self.is_repeatable = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        views = result if isinstance(result, list | tuple) else [result]
        if func.overloadpacket in _ALLOCATORS:
            self.allocated.append(result)
            self.is_repeatable &= sum(tensor.nbytes for tensor in self.allocated) <= MOST_BYTES
        elif not (func.is_view and all(_storage(view) == _storage(args[0]) for view in views)):  # `reshape` may copy
            self.is_repeatable = False
        if not self.is_repeatable:
            self.allocated.clear()
            self.launches.clear()
        return result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _record(inputs: Sequence[Any], work: Callable[[], Result]) -> tuple[Result, "_Replay | str"]:
    watch = _Watch()
    token = launch.launched.set(watch.launches)
    torch._C._push_on_torch_dispatch_stack(watch)  # `with watch` would also set flags that all threads share
    try:
        result = work()
    finally:
        torch._C._pop_torch_dispatch_stack(None)
        launch.launched.reset(token)
    if not (watch.is_repeatable and watch.launches):
        return result, _NOT_REPEATABLE
    try:
        return result, _Replay(inputs, watch, result)
    except _UnrepeatableError:
        return result, _NOT_REPEATABLE


class _UnrepeatableError(Exception):
    """The work reached memory that is neither among its inputs nor its own."""


def _span(tensor: Tensor) -> range:
    """Its addresses."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize if tensor.numel() else 0)


def _leaves(fields: Sequence[Any]) -> Iterator[Any]:
    for value in fields:
        if isinstance(value, tuple | list):
            yield from _leaves(value)
        else:
            yield value


class _Step(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    fields: ctypes.Array[ctypes.c_char]
    starts: range  # of the function's parameters among the fields


class _Replay:
    """A pointer is kept as an offset from a base. The bases are the inputs, the new results, and the scratch memory."""

    def __init__(self, inputs: Sequence[Any], watch: _Watch, result: Any) -> None:
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        device = tensors[0].device
        if any(tensor.device != device for tensor in tensors + watch.allocated):
            raise _UnrepeatableError
        self._places = [(_span(tensor), base, 0) for base, tensor in enumerate(tensors)]
        self.ties: set[tuple[int, int, int]] = set()  # two inputs that overlapped, and how far apart they began
        self._new: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = []
        scratch = {_span(tensor) for tensor in watch.allocated if tensor.numel()}
        self._is_tuple = isinstance(result, tuple)
        self._results = [self._result(each, inputs, scratch) for each in (result if self._is_tuple else [result])]
        base, size = len(self._places), 0
        for span in sorted(scratch, key=len):
            self._places.append((span, base, size))
            size += -(-len(span) // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self._new += [((size,), (1,), torch.uint8)] if size else []
        self._pointers: list[tuple[memoryview, int, int, int]] = []
        self._maps: list[tuple[memoryview, Callable[[int], bytes], int, int]] = []
        self._card = _Card(device, [self._step(*each) for each in watch.launches])

    def _result(self, tensor: Tensor, inputs: Sequence[Any], allocated: set[range]) -> int:
        """Its number among the inputs, or past them among the new tensors."""
        if given := [number for number, value in enumerate(inputs) if value is tensor]:
            self._place(tensor.data_ptr())
            return given[-1]
        if (span := _span(tensor)) not in allocated:
            raise _UnrepeatableError
        allocated.remove(span)
        self._places.append((span, len(self._places), 0))
        self._new.append((tuple(tensor.shape), tensor.stride(), tensor.dtype))
        return len(inputs) + len(self._new) - 1

    def _place(self, address: int) -> tuple[int, int]:
        """The base and the offset. Of inputs that overlap there, either may have been meant, so they get tied."""
        found = [(base, start + address - span.start) for span, base, start in self._places if address in span]
        if not found:
            raise _UnrepeatableError
        (base, offset), *others = found
        self.ties.update((base, other, offset - its_offset) for other, its_offset in others)
        return base, offset

    def _step(self, kernel: Any, grid: tuple[int, ...], arguments: Sequence[Any]) -> _Step:
        packed, starts = kernel.parameters(arguments)
        fields, at = ctypes.create_string_buffer(packed, len(packed)), 0
        memory = memoryview(fields).cast("B")
        words, lowest = memory.cast("q"), min(span.start for span, _, _ in self._places if span)
        for value in _leaves(arguments):
            if type(value) is int:
                if value >= lowest and any(value in span for span, _, _ in self._places):
                    raise _UnrepeatableError  # it may be an address
            elif isinstance(value, TensorMap):
                self._maps.append((memory[at : at + len(value)], value.moved, *self._place(value.address)))
            elif isinstance(value, Tensor | launch.Address):
                if words[at // 8]:
                    self._pointers.append((words, at // 8, *self._place(words[at // 8])))
            elif isinstance(value, bytes):
                raise _UnrepeatableError
            at += len(value) if isinstance(value, bytes) else 8
        return _Step(kernel, grid, fields, starts)

    def fits(self, addresses: list[int]) -> bool:
        return all(addresses[second] - addresses[first] == gap for first, second, gap in self.ties)

    def run(self, inputs: Sequence[Any], addresses: list[int]) -> Any:
        new = self._card.allocate(self._new)
        addresses += map(Tensor.data_ptr, new)
        for words, at, base, offset in self._pointers:
            words[at] = addresses[base] + offset
        for memory, moved, base, offset in self._maps:
            memory[:] = moved(addresses[base] + offset)
        try:
            self._card.start()
        except BaseException:  # as `launch.wiped_if_interrupted` does, but this costs the host nothing
            for tensor in new:
                tensor.zero_()
            raise
        tensors = (*inputs, *new)
        return tuple(tensors[number] for number in self._results) if self._is_tuple else tensors[self._results[0]]


class _Card:
    """The calls of torch's allocator and of the driver, with all their arguments made ahead."""

    def __init__(self, device: torch.device, steps: list[_Step]) -> None:
        self._index, self._steps, self._stream = device.index, steps, -1
        self._context = ctypes.c_void_p(int(launch.primary_context(device.index)))
        self._driver, self._empty = driver.library(), torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        self._configs, self._launches = [], []
        for kernel, grid, fields, starts in steps:
            with launch.current_context(device):
                configured = kernel.configured(device, grid)
            if configured is None:
                raise _UnrepeatableError
            function, config = configured
            parameters = (ctypes.c_void_p * len(starts))(*(ctypes.addressof(fields) + start for start in starts))
            self._configs.append(config)
            self._launches.append((ctypes.c_void_p(config.getPtr()), ctypes.c_void_p(int(function)), parameters))

    def allocate(self, layouts: list[Any]) -> list[Tensor]:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self.allocate(layouts)
        return [self._empty(*layout) for layout in layouts]

    def start(self) -> None:
        """On the card's current stream. The driver copies the fields."""
        stream, calls = torch._C._cuda_getCurrentRawStream(self._index), self._driver
        if stream != self._stream:
            for each in self._configs:
                each.hStream = stream
            self._stream = stream
        if status := calls.cuCtxPushCurrent_v2(self._context):
            raise RuntimeError(f"CUDA refused the card's context (error {status})")
        try:
            for config, function, parameters in self._launches:
                if status := calls.cuLaunchKernelEx(config, function, parameters, None):
                    raise RuntimeError(f"CUDA refused a launch (error {status})")
        finally:
            calls.cuCtxPopCurrent_v2(None)
