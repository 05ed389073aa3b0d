"""Running a step without its Python: from a CUDA graph, or on a CPU from a recording of its kernels."""

import gc
import threading
import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Step = Callable[[], Tensor]


class Captured(NamedTuple):
    replay: Callable[[], None]
    result: Tensor
    held: object = None


class _Shared(threading.local):
    """For each stream that a thread replays on: a stream to capture on, and the latest graph.

    Graphs on one stream never run at once, so they can share the latest one's memory. With a pool for each, torch
    would keep the memory of every graph that has gone until the card was full.
    """

    def __init__(self) -> None:
        self.latest: dict[torch.cuda.Stream, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


_shared = _Shared()


def _capture(step: Step, device: torch.device) -> Captured:
    current, graph = torch.cuda.current_stream(device), torch.cuda.CUDAGraph()
    stream, latest = _shared.latest.get(current) or (torch.cuda.Stream(device), None)
    collecting = gc.isenabled()
    with torch.cuda.stream(stream):  # not torch.cuda.graph, which waits for the card and empties the allocator
        try:
            gc.disable()  # freeing an old graph would spoil the capture
            graph.capture_begin(pool=latest.pool() if latest else None, capture_error_mode="thread_local")
            result = step()
        finally:  # also on Ctrl-C: a capture left open would fail all later work
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
            if collecting:
                gc.enable()
    _shared.latest[current] = stream, graph
    return Captured(graph.replay, result)


def _run_and_watch(step: Step) -> tuple[Tensor, bool]:
    """The step's result, and whether it made the host wait for the card."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            torch.cuda.set_sync_debug_mode("warn")
            result = step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return result, any("called a synchronizing" in str(warning.message) for warning in caught)


class _Bystander(TorchDispatchMode):
    """Keeps every tensor that torch makes alive, and notes whether torch does any work that a recording would miss."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.idle = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for made in result if isinstance(result, list | tuple) else [result]:
            self.tensors.append(made)
            if func.overloadpacket not in (torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like):
                # Operators such as `reshape` count as views even when they copy.
                self.idle &= func.is_view and made.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
        return result


def _record(step: Step) -> tuple[Tensor, Captured | None]:
    """Runs the step. It can be replayed if numba kernels did all its work."""
    from tailbite.runtime import cpu  # brings in numba

    with cpu.recording() as runs, _Bystander() as bystander:
        result = step()
    return result, Captured(partial(cpu.replay, runs), result, bystander.tensors) if bystander.idle else None


class Replayer:
    """Runs a step that reads only fixed addresses. Each result must be used before any other step is run.

    The first step under a layout is captured and the rest are replays. `opaque` says that the step has code of unknown
    workings, which must first be seen to run without waiting for the card.
    """

    def __init__(self, device: torch.device, opaque: bool) -> None:
        self._device = device
        self._layout: Hashable = None
        self._capturable = not opaque
        self.captured: Captured | None = None

    def run(self, step: Step, layout: Hashable) -> Tensor:
        if layout != self._layout:
            self._layout, self.captured = layout, None
        if self.captured is None and self._device.type == "cpu":
            result, self.captured = _record(step) if self._capturable else (step(), None)
            self._capturable = self.captured is not None
            return result
        if not self._capturable:
            result, waited = _run_and_watch(step)
            self._capturable = not waited
            return result
        self.captured = self.captured or _capture(step, self._device)
        self.captured.replay()
        return self.captured.result
