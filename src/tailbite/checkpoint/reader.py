"""Reading many tensors at once, straight into their places.

The files are read in their own order, in spans of a few megabytes, on several threads. One call reads a span and
scatters it. What is bound for a GPU lands in a ring of pinned buffers and is copied on from there. The threads only
read: every call to CUDA is made by the caller's thread, on its current stream.
"""

import os
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import torch

from tailbite.checkpoint.files import TensorFiles, as_bytes, truncated

SPAN_BYTES = 2**23
GATHERED_BYTES = 2**16  # smaller tensors are stacked on the host, since a copy to a GPU takes 10 us however small
_SPAN_PIECES = 1024  # IOV_MAX on Linux and macOS
_THREADS = min(12, max(4, os.cpu_count() or 1))
_SLOTS = _THREADS + 4  # so that the threads have work while the oldest buffers are being copied

Key = TypeVar("Key")
Target = memoryview | torch.Tensor  # bytes on the host, or uint8 on a GPU
Piece = tuple[int, int, int, Target]  # a file's number, an offset in it, a length, and where those bytes go


class Wanted(NamedTuple):
    """A stored tensor, or a list of them with one shape and type, to be stacked along a new first axis."""

    names: str | list[str]
    device: torch.device


class _Slot:
    """One span on its way. Its pinned buffer is not filled again until the events after its last copies have passed."""

    def __init__(self) -> None:
        self._pinned: torch.Tensor | None = None
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._events: list[torch.cuda.Event] = []

    def landing(self, span: list[Piece]) -> list[memoryview]:
        """Where on the host each piece is to be read."""
        while self._events:
            self._events.pop().synchronize()
        views, used = [], 0
        for _, _, size, target in span:
            if isinstance(target, memoryview):
                views.append(target)
                continue
            if self._pinned is None:
                self._pinned = torch.empty(SPAN_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            staged, used = self._pinned[used : used + size], used + size
            self._copies.append((target, staged))
            views.append(staged.numpy().data)
        return views

    def deliver(self) -> None:
        """Start the copies to the GPUs, once the span has been read."""
        copies, self._copies = self._copies, []
        for target, staged in copies:
            target.copy_(staged, non_blocking=True)
        devices = {target.device for target, _ in copies}
        self._events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def close(self) -> bool:
        """Drop the pinned buffer. Returns whether there was one."""
        self.landing([])
        pinned, self._pinned, self._copies = self._pinned, None, []
        return pinned is not None


class Reader:
    """A context manager. However it is left, its threads have ended and its buffers are given back."""

    def __init__(self, files: TensorFiles) -> None:
        self._files = files
        self._threads = ThreadPoolExecutor(_THREADS, "tailbite-reader")
        self._slots = [_Slot() for _ in range(_SLOTS)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        if sum(slot.close() for slot in self._slots):
            # torch would keep pinned memory until the process ends. In older releases the call has only a private name.
            (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()

    def read(self, wanted: Mapping[Key, Wanted]) -> dict[Key, torch.Tensor]:
        """New tensors, of the types in which they are stored."""
        pieces: list[Piece] = []
        tensors = {key: self._allocate(each, pieces) for key, each in wanted.items()}
        pieces.sort(key=itemgetter(0, 1))
        reading: deque[tuple[Future[None], _Slot]] = deque()

        def deliver_oldest() -> None:
            future, slot = reading.popleft()
            future.result()
            slot.deliver()

        for number, span in enumerate(_spans(pieces)):
            if len(reading) == _SLOTS - 2:  # the other two slots are left time for their copies
                deliver_oldest()
            slot, (file, offset, _, _) = self._slots[number % _SLOTS], span[0]
            reading.append((self._threads.submit(_read, self._files.files[file], offset, slot.landing(span)), slot))
        while reading:
            deliver_oldest()
        return {key: tensor.to(wanted[key].device) for key, tensor in tensors.items()}

    def _allocate(self, wanted: Wanted, pieces: list[Piece]) -> torch.Tensor:
        """The tensor to be filled, on its GPU or on the host. What fills it is added to `pieces`."""
        names = [wanted.names] if isinstance(wanted.names, str) else wanted.names
        meta = self._files.meta[names[0]]
        shape, size = meta.shape if isinstance(wanted.names, str) else (len(names), *meta.shape), meta.nbytes
        on_gpu = wanted.device.type == "cuda" and size >= GATHERED_BYTES
        tensor = torch.empty(shape, dtype=meta.dtype, device=wanted.device if on_gpu else "cpu")
        if not size:
            return tensor
        whole: Target = tensor.view(-1).view(torch.uint8) if on_gpu else as_bytes(tensor)
        cuts = [(done, min(SPAN_BYTES, size - done)) for done in range(0, size, SPAN_BYTES)]
        for index, name in enumerate(names):
            file, offset = self._files.starts[name]
            for done, length in cuts:
                first = index * size + done
                pieces.append((file, offset + done, length, whole[first : first + length]))
        return tensor


def _spans(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """Sorted pieces, in groups that lie end to end in one file and fit into a pinned buffer."""
    span: list[Piece] = []
    filled, end = 0, (0, 0)
    for piece in pieces:
        file, offset, size, _ = piece
        if span and ((file, offset) != end or filled + size > SPAN_BYTES or len(span) == _SPAN_PIECES):
            yield span
            span, filled = [], 0
        span.append(piece)
        filled, end = filled + size, (file, offset + size)
    if span:
        yield span


def _read(file: Path, offset: int, views: list[memoryview]) -> None:
    """Fill `views` in turn with the bytes from `offset` on."""
    try:
        with file.open("rb") as stream:
            if hasattr(os, "preadv") and os.preadv(stream.fileno(), views, offset) == sum(map(len, views)):
                return
            stream.seek(offset)  # Windows has no such call, and any system may cut it short
            if any(stream.readinto(view) < len(view) for view in views):
                raise EOFError("it has become shorter since it was opened")
    except (OSError, EOFError) as error:
        raise truncated(file, error) from error
