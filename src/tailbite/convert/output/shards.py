"""Safetensors files written a tensor at a time. The safetensors library wants a whole shard in memory."""

import json
import os
import struct
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from tailbite.checkpoint.files import DTYPES, INDEX, WEIGHTS, as_bytes
from tailbite.convert.output.work import flush

SHARD_BYTES = 8192 * 2**20
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def header_of(tensors: Mapping[str, torch.Tensor]) -> tuple[bytes, dict[str, int]]:
    """The bytes that a file of these meta tensors starts with, and each tensor's offset from the end of them."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    for name, meta in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # keeps all aligned
        offsets[name], end = end, end + meta.nbytes
        header[name] = {"dtype": _CODES[meta.dtype], "shape": meta.shape, "data_offsets": [offsets[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, offsets


def _no_shorter(header: bytes, file: Path, offsets: Mapping[str, int]) -> bytes:
    """The header, padded to the length of the file's own if that lays the same tensors out alike.

    Saved blocks then stay in place when a later release writes a shorter name for a type, as F16 for a router's BF16.
    """
    try:
        with file.open("rb") as stream:
            (length,) = struct.unpack("<Q", stream.read(8))
            old = json.loads(stream.read(min(length, 2 * len(header))))
        alike = {name: entry["data_offsets"][0] for name, entry in old.items() if name != "__metadata__"} == offsets
    except (OSError, struct.error, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return header
    return (
        struct.pack("<Q", length) + header[8:].ljust(length)
        if alike and len(header) - 8 < length < 2 * len(header)
        else header
    )


class ShardWriter:
    """Lays out all files from the tensors' shapes and types; the values come in any order, or are there."""

    def __init__(self, folder: Path, modules: Mapping[str, Mapping[str, torch.Tensor]], shard_bytes: int) -> None:
        """modules: each module's meta tensors by full name. A module is never split over two files."""
        shards: list[dict[str, torch.Tensor]] = [{}]
        filled = 0
        for tensors in modules.values():
            size = sum(tensor.nbytes for tensor in tensors.values())
            if shards[-1] and filled + size > shard_bytes:
                shards.append({})
                filled = 0
            shards[-1] |= tensors
            filled += size

        self._places: dict[str, tuple[Path, int, torch.Tensor]] = {}
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else WEIGHTS
            self._start(folder / name, shard)
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(meta.nbytes for _, _, meta in self._places.values())},
                "weight_map": {name: file.name for name, (file, _, _) in sorted(self._places.items())},
            }
            (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
        self._pending = set(self._places)
        self.files = {file for file, _, _ in self._places.values()} | ({folder / INDEX} if len(shards) > 1 else set())

    def write(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            file, offset, meta = self._places[name]
            if (tensor.shape, tensor.dtype) != (meta.shape, meta.dtype):
                raise RuntimeError(f"{name} is {tensor.dtype} {list(tensor.shape)}, which is not what was laid out")
            with file.open("r+b") as stream:
                stream.seek(offset)
                stream.write(as_bytes(tensor))
            self._pending.discard(name)

    def flush(self, names: Iterable[str]) -> None:
        for file in {self._places[name][0] for name in names}:
            flush(file)

    def read(self, name: str) -> torch.Tensor:
        """What the file holds, with zeros where it ends early."""
        file, offset, meta = self._places[name]
        tensor = torch.zeros(meta.shape, dtype=meta.dtype)
        with file.open("rb") as stream:
            stream.seek(offset)
            stream.readinto(as_bytes(tensor))
        return tensor

    def keep(self, checksums: Mapping[str, int]) -> bool:
        """Count tensors as written, if an earlier run left them all intact."""
        for name, expected in checksums.items():
            if name not in self._places:  # an earlier release may have packed a layer that now stays as it is
                return False
            file, offset, meta = self._places[name]
            if file.stat().st_size < offset + meta.nbytes or zlib.crc32(as_bytes(self.read(name))) != expected:
                return False
        self._pending -= checksums.keys()
        return True

    def finish(self) -> None:
        if self._pending:
            raise RuntimeError(f"{min(self._pending)} was laid out but never written")

    def _start(self, file: Path, tensors: Mapping[str, torch.Tensor]) -> None:
        header, offsets = header_of(tensors)
        header = _no_shorter(header, file, offsets)
        end = len(header) + sum(meta.nbytes for meta in tensors.values())
        file.touch()
        with file.open("r+b") as stream:
            stream.write(header)
            if stream.seek(0, os.SEEK_END) > end:  # an earlier run's layout was longer
                stream.truncate(end)
        self._places |= {name: (file, len(header) + offset, tensors[name]) for name, offset in offsets.items()}
