"""Finding the zeros that a downloader leaves when it reserves a file's length and never fills a part of it.

A fixed number of places is looked at, so the cost does not grow with the model. Weights may be zero on purpose, but
then as whole tensors, rows or columns, while a hole begins and ends anywhere.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

PROBES = 2048  # over all files of a model
_PROBE_BYTES = 64
_EDGE_BYTES = 16  # fewer zeros than these may be chance
_CHUNK = 2**16


class Extent(NamedTuple):
    """A tensor's bytes in its file."""

    name: str
    start: int
    stop: int
    meta: torch.Tensor


def first_hole(
    file: Path, first: int, step: int, extents: Callable[[], list[Extent]], tensors: Mapping[str, torch.Tensor]
) -> str | None:
    """A tensor that a hole has damaged. Probes lie `step` bytes apart from `first`, and at the file's end.

    extents: gives the file's tensors in their order. It is called only if a probe finds zeros.
    """
    last, seen, places = file.stat().st_size, 0, None
    with file.open("rb", buffering=0) as stream:
        for at in (*range(first, last - _PROBE_BYTES, max(step, _PROBE_BYTES)), last - _PROBE_BYTES):
            if at < max(seen, first) or any(_read(stream, at, at + _PROBE_BYTES)):
                continue
            start, seen = _zeros_around(stream, at, first, last)
            places = places or extents()
            low = bisect_right(places, start, key=lambda each: each.stop)
            touched = places[low : bisect_left(places, seen, key=lambda each: each.start)]
            for each in touched:
                if _is_hit_trellis(each, start, seen, tensors) or _breaks_a_row(stream, each, start, seen):
                    return each.name
            if seen == last and _breaks_off(stream, touched, start):
                return touched[0].name
    return None


def _read(stream: BinaryIO, start: int, stop: int) -> bytes:
    stream.seek(start)
    return stream.read(stop - start)


def _zeros_around(stream: BinaryIO, at: int, first: int, last: int) -> tuple[int, int]:
    start = stop = at
    while chunk := _read(stream, max(start - _CHUNK, first), start):
        start -= len(chunk) - len(kept := chunk.rstrip(b"\0"))
        if kept:
            break
    while chunk := _read(stream, stop, min(stop + _CHUNK, last)):
        stop += len(chunk) - len(kept := chunk.lstrip(b"\0"))
        if kept:
            break
    return start, stop


def _is_dense(stored: bytes) -> bool:
    return len(stored) >= _EDGE_BYTES and stored.count(0) < 0.7 * len(stored)  # bf16 widened to fp32 is half zeros


def _is_hit_trellis(tensor: Extent, start: int, stop: int, tensors: Mapping[str, torch.Tensor]) -> bool:
    """Zeros do not decode to zero, so no search gives them. A layer that its scales switch off may hold nothing."""
    key, _, suffix = tensor.name.rpartition(".")
    if suffix != "trellis" or min(stop, tensor.stop) - max(start, tensor.start) < _PROBE_BYTES:
        return False
    scales = (tensors[name] for name in (f"{key}.suh", f"{key}.svh") if name in tensors)
    return start > tensor.start or stop < tensor.stop or all(each.view(-1).view(torch.uint8).any() for each in scales)


def _breaks_a_row(stream: BinaryIO, tensor: Extent, start: int, stop: int) -> bool:
    """Whether long zeros begin or end amid a full row of a matrix, in columns that are full in the row beside it."""
    if tensor.meta.dim() < 2 or not tensor.meta.is_floating_point() or not tensor.meta.numel():
        return False
    width = tensor.meta.shape[-1] * tensor.meta.element_size()
    if stop - start < 2 * width:
        return False
    before, after = start - (start - tensor.start) % width, stop + (tensor.start - stop) % width
    edges = [((before, start), (start - width, before)), ((stop, after), (after, stop + width))]
    return any(
        all(tensor.start <= low and high <= tensor.stop and _is_dense(_read(stream, low, high)) for low, high in edge)
        for edge in edges
    )


def _breaks_off(stream: BinaryIO, touched: list[Extent], start: int) -> bool:
    """Whether zeros that last to the file's end begin inside a full tensor, and cover a whole matrix after it."""
    cut, *covered = touched
    kept = _read(stream, max(cut.start, start - _CHUNK), start)
    return cut.stop - start >= _EDGE_BYTES and _is_dense(kept) and any(each.meta.dim() > 1 for each in covered)
