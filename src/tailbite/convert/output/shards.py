"""Safetensors files written a tensor at a time. The safetensors library wants a whole shard in memory."""

import json
import os
import shutil
import struct
import zlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from io import BufferedReader
from pathlib import Path

import torch

from tailbite.checkpoint.files import DTYPES, INDEX, MAX_HEADER_BYTES, WEIGHTS, as_bytes
from tailbite.convert.output.work import flush

SHARD_BYTES = 8192 * 2**20
_CODES = {dtype: code for code, dtype in DTYPES.items()}
Place = tuple[Path, int, torch.Tensor]  # a tensor's file, its offset there, and its shape and type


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


def _trellises(folder: Path) -> dict[str, Place]:
    """Where an earlier run laid out its trellises. Its files end early, so the safetensors library cannot open them."""
    places = {}
    for file in sorted(folder.glob("*.safetensors")):
        # A file whose header is damaged is taken to be laid out as now. The checksums then tell whether it was.
        with suppress(struct.error, ValueError, LookupError, TypeError, AttributeError, RuntimeError):
            with file.open("rb") as stream:
                (length,) = struct.unpack("<Q", stream.read(8))
                header = json.loads(stream.read(min(length, MAX_HEADER_BYTES)))
            for name in (name for name in header if name.endswith(".trellis")):
                meta = torch.empty(header[name]["shape"], dtype=torch.int16, device="meta")
                places[name] = file, 8 + length + abs(int(header[name]["data_offsets"][0])), meta
    return places


def _read(stream: BufferedReader, offset: int, meta: torch.Tensor) -> torch.Tensor:
    tensor = torch.zeros(meta.shape, dtype=meta.dtype)
    stream.seek(offset)
    stream.readinto(as_bytes(tensor))
    return tensor


class ShardWriter:
    """Lays out all files from the tensors' shapes and types; the values come in any order, or are there.

    Trellises that an earlier release wrote to other places are moved to their present ones.
    """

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

        self._places: dict[str, Place] = {}
        starts = []
        for number, shard in enumerate(shards, 1):
            file = folder / (f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else WEIGHTS)
            header, offsets = header_of(shard)
            starts.append((file, header, len(header) + sum(meta.nbytes for meta in shard.values())))
            self._places |= {name: (file, len(header) + offset, shard[name]) for name, offset in offsets.items()}
        self._pending = set(self._places)
        earlier = folder.with_name(f"{folder.name}-earlier")  # which is still there if its copying was interrupted
        moved = any(self._places.get(name, place)[:2] != place[:2] for name, place in _trellises(folder).items())
        if moved and not earlier.exists():
            folder.rename(earlier)
            folder.mkdir()
        for start in starts:
            _start(*start)
        if earlier.exists():
            self._take_over(earlier)
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(meta.nbytes for _, _, meta in self._places.values())},
                "weight_map": {name: file.name for name, (file, _, _) in sorted(self._places.items())},
            }
            (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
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
        return self.read_all([name])[name]

    def read_all(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        places = {name: self._places[name] for name in names}
        with ExitStack() as stack:
            files = {file for file, _, _ in places.values()}
            streams = {file: stack.enter_context(file.open("rb")) for file in files}
            return {name: _read(streams[file], offset, meta) for name, (file, offset, meta) in places.items()}

    def keep(self, checksums: Mapping[str, int]) -> bool:
        """Count tensors as written, if an earlier run left them all intact."""
        for name, expected in checksums.items():
            file, offset, meta = self._places[name]
            if file.stat().st_size < offset + meta.nbytes or zlib.crc32(as_bytes(self.read(name))) != expected:
                return False
        self._pending -= checksums.keys()
        return True

    def finish(self) -> None:
        if self._pending:
            raise RuntimeError(f"{min(self._pending)} was laid out but never written")

    def _take_over(self, earlier: Path) -> None:
        """Copy what was written in another layout. Each file goes once it is copied, so one is on disk twice."""
        places = _trellises(earlier)
        for file in sorted({file for file, _, _ in places.values()}):
            with file.open("rb") as stream:
                for name, (own, offset, meta) in places.items():
                    fits = own == file and name in self._places and self._places[name][2].shape == meta.shape
                    if fits and offset < file.stat().st_size and (tensor := _read(stream, offset, meta)).any():
                        self.write({name: tensor})
            self.flush(places.keys() & self._places.keys())
            file.unlink()
        shutil.rmtree(earlier)


def _start(file: Path, header: bytes, end: int) -> None:
    file.touch()
    with file.open("r+b") as stream:
        stream.write(header)
        if stream.seek(0, os.SEEK_END) > end:  # an earlier run's layout was longer
            stream.truncate(end)
