"""Where each block's input waits for the backward pass, so that memory does not grow with the blocks."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from tailbite.checkpoint.files import as_bytes


class Stash:
    """A stack of lists of tensors, in a file in `folder` or without one on the device.

    The file has no name, so not even a kill leaves it behind.
    """

    def __init__(self, stack: ExitStack, folder: Path | None, device: torch.device) -> None:
        self._file = None if folder is None else stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._device = device
        self._lists: list[list[torch.Tensor]] = []

    def push(self, tensors: list[torch.Tensor]) -> None:
        if self._file is None:
            self._lists.append([tensor.to(self._device, copy=True) for tensor in tensors])
            return
        self._lists.append([tensor.to("meta") for tensor in tensors])
        for tensor in tensors:
            self._file.write(as_bytes(tensor.to(self._device)))  # by way of the device, whose copies may be under way

    def pop(self) -> list[torch.Tensor]:
        if self._file is None:
            return self._lists.pop()
        tensors = [torch.empty(meta.shape, dtype=meta.dtype) for meta in self._lists.pop()]
        start = self._file.seek(-sum(tensor.nbytes for tensor in tensors), 2)
        for tensor in tensors:
            self._file.readinto(as_bytes(tensor))
        self._file.truncate(self._file.seek(start))
        return [tensor.to(self._device) for tensor in tensors]
