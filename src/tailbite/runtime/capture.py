"""Running work again without its Python: from a CUDA graph. `recording` does the same on a CPU.

The work must read and write only fixed addresses. What one replay leaves in its own memory lasts until the next of any.
"""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

Result = TypeVar("Result")


class _Shared(threading.local):
    """For each stream that a thread replays on: a stream to capture on, and the latest graph.

    Graphs on one stream never run at once, so they can share the latest one's memory. With a pool for each, torch
    would keep the memory of every graph that has gone until the card was full.
    """

    def __init__(self) -> None:
        self.latest: dict[torch.cuda.Stream, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}
        self.is_exclusive = False  # whether the work that is being captured has entered `exclusive`


_shared = _Shared()
_exclusive = threading.RLock()
_exclusive_streams: dict[torch.device, torch.cuda.Stream] = {}  # on which each card last had such work


@contextmanager
def exclusive(device: torch.device) -> Iterator[None]:
    """For launches that change a model's memory and then rely on it. No such work of another thread or stream cuts in.

    The whole replay of a graph that `capture` makes of them is such work.
    """
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        _shared.is_exclusive = True
        yield
        return
    with _exclusive:
        current = torch.cuda.current_stream(device)
        if (last := _exclusive_streams.get(device, current)) != current:
            current.wait_stream(last)
        _exclusive_streams[device] = current
        yield


def capture(work: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """The replay of work on a GPU, which does not run meanwhile."""
    current, graph = torch.cuda.current_stream(device), torch.cuda.CUDAGraph()
    stream, latest = _shared.latest.get(current) or (torch.cuda.Stream(device), None)
    collecting, _shared.is_exclusive = gc.isenabled(), False
    with torch.cuda.stream(stream):  # not torch.cuda.graph, which waits for the card and empties the allocator
        torch.cuda.current_blas_handle()  # a thread's first cannot be made during a capture
        try:
            gc.disable()  # freeing an old graph would spoil the capture
            graph.capture_begin(pool=latest.pool() if latest else None, capture_error_mode="thread_local")
            work()
        finally:  # also on Ctrl-C: a capture left open would fail all later work
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
            if collecting:
                gc.enable()
    _shared.latest[current] = stream, graph
    return exclusive(device)(graph.replay) if _shared.is_exclusive else graph.replay


def run_and_watch(work: Callable[[], Result]) -> tuple[Result, bool]:
    """The result, and whether the work made the host wait for the card, which no graph can hold."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            torch.cuda.set_sync_debug_mode("warn")
            result = work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return result, any("called a synchronizing" in str(warning.message) for warning in caught)
