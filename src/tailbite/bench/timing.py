"""Timing, and the ceilings that times are compared with."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

_REPEATS, _EAGER_REPEATS = 7, 3
_EAGER_MICROSECONDS, _MOST_EAGER_CALLS = 3000, 100  # with many more, the host would wait for room in the card's queue
_ROTATED_BYTES = {"cuda": 400 << 20, "cpu": 128 << 20}  # several times the largest caches


def copies(size: int, device: torch.device) -> int:
    """How many inputs of `size` bytes to take in turn, so that none is still cached when its turn comes again."""
    return max(2, -(-_ROTATED_BYTES[device.type] // size))


def microseconds(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The median time of one of `calls`. On a GPU they are replayed from one CUDA graph, so Python is not timed."""

    def run() -> None:
        for call in calls:
            call()

    run()
    seconds = _replayed(run, device) if device.type == "cuda" else [_seconds(run) for _ in range(_REPEATS)]
    return statistics.median(seconds) * 1e6 / len(calls)


@dataclass(frozen=True)
class Eager:
    """One call outside a CUDA graph, in microseconds."""

    total: float  # when calls follow each other
    host: float  # until the call returns


def eager(calls: Sequence[Callable[[], object]], device: torch.device, expected: float) -> Eager | None:
    """The medians of a few short runs of calls that take about `expected` microseconds. A CPU has no other way."""
    if device.type != "cuda":
        return None
    count, turns = min(max(round(_EAGER_MICROSECONDS / expected), 2), _MOST_EAGER_CALLS), itertools.cycle(calls)
    totals, hosts = [], []
    for _ in range(_EAGER_REPEATS):
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for call in itertools.islice(turns, 2):  # the card starts, and the call has been seen twice
            call()
        first.record()
        start = time.perf_counter()
        for call in itertools.islice(turns, count):
            call()
        hosts.append((time.perf_counter() - start) * 1e6)
        last.record()
        last.synchronize()
        totals.append(first.elapsed_time(last) * 1e3)
    return Eager(statistics.median(totals) / count, statistics.median(hosts) / count)


def _seconds(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _replayed(run: Callable[[], None], device: torch.device) -> list[float]:
    torch.cuda.synchronize(device)
    graph, marks = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
    with torch.cuda.stream(_capture_stream(device)):
        graph.capture_begin()
        try:
            run()
        finally:
            graph.capture_end()
        for mark in marks:  # the replays queue up behind the first, which is not timed
            graph.replay()
            mark.record()
    marks[-1].synchronize()
    # A card that has just worked hard lowers its clock by up to 15%, and the next case would inherit that.
    time.sleep(min(1.0, 3 * marks[0].elapsed_time(marks[-1]) / 1e3))
    return [marks[i].elapsed_time(marks[i + 1]) / 1e3 for i in range(_REPEATS)]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float  # of a large copy, read plus written
    flops_per_second: float  # of a large matmul: fp16 on a GPU, fp32 on a CPU


@functools.cache
def ceilings(device: torch.device) -> Ceilings:
    size, side, dtype = (1 << 30, 8192, torch.float16) if device.type == "cuda" else (1 << 28, 1024, torch.float32)
    source = torch.rand(size // 4, device=device)
    target, matrix = torch.empty_like(source), torch.randn(side, side, dtype=dtype, device=device)
    # Inside a CUDA graph a plain copy goes to the copy engine, which is a fifth slower than a kernel.
    moves = (lambda: target.copy_(source)), (lambda: torch.neg(source, out=target))
    copy = min(microseconds([move] * 2, device) for move in moves)
    matmul = microseconds([lambda: matrix @ matrix] * 2, device)
    return Ceilings(2e6 * size / copy, 2e6 * side**3 / matmul)
