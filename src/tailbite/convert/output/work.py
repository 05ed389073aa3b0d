"""The work folder: what an interrupted conversion needs in order to go on."""

import json
import os
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tailbite.errors import InputError

FORMAT = 1  # raised when saved pieces would be misread; the version number plays no part
Piece = tuple[dict[str, torch.Tensor], Any]  # tensors, and whatever JSON can hold
_FACTS = "facts"
_OF_OLDER_JOBS = {"embed bits": 16}  # facts that were not yet recorded when this format was first released
_BITS_DRIFT = 1  # packing the draft layer of the smallest Qwen3.5 frees about half a bit a weight


class Work:
    """Holds `job.json`, pieces that are saved whole or not at all, and in `model/` the files of the output."""

    def __init__(self, path: Path) -> None:
        self.path, self.model = path, path / "model"
        self._job = path / "job.json"

    @property
    def is_started(self) -> bool:
        return self._job.is_file() or self.has_pieces

    @property
    def has_pieces(self) -> bool:
        return any(self.path.glob("*.piece"))

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file())

    def refuse_other(self, job: Mapping[str, Any]) -> None:
        """Raise if what is saved does not belong to `job`, as far as that goes. Nothing is changed."""
        if objection := self._objection(job):
            raise InputError(f"{self.path.parent} holds an unfinished conversion {objection}")

    def _objection(self, job: Mapping[str, Any]) -> str | None:
        """Why what is saved cannot be resumed as `job`, and the mend."""
        try:
            saved = _OF_OLDER_JOBS | dict(json.loads(self._job.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError, RecursionError):
            saved = {}
        if saved.get("format", FORMAT) != FORMAT:  # whose pieces may have any names
            return (
                f"in another work folder format ({saved['format']!r}, not {FORMAT}); finish it with the release of "
                "tailbite that began it, or give --overwrite to drop it"
            )
        if not self.has_pieces:
            return None
        if saved.setdefault("size", job["size"]) == job["size"] and job["size"]:
            # The bits that fit a size change with the release, and the first one recorded the bits alone.
            is_near = isinstance(saved.get("bits"), float) and abs(saved["bits"] - job["bits"]) < _BITS_DRIFT
            saved |= {"bits": job["bits"]} if is_near else {}
        if not saved.keys() >= {"format", *job}:
            return (
                f"whose {self._job.name} is damaged, so that its options and work folder format are unknown; give "
                "--overwrite to start again"
            )
        if different := ", ".join(differences(saved, job)):
            return f"that differs in {different}; repeat its command to resume it, or give --overwrite to drop it"
        return None

    def start(self, job: Mapping[str, Any], *, overwrite: bool) -> None:
        """Keep what is saved if it belongs to `job`. Another job's work is refused, or with `overwrite` dropped."""
        if not overwrite:
            self.refuse_other(job)
        if self._objection(job) or not self.has_pieces:
            shutil.rmtree(self.path, ignore_errors=True)
        self.model.mkdir(parents=True, exist_ok=True)
        write_whole(self._job, json.dumps({"format": FORMAT, **job}, indent=2).encode())

    def save(self, name: str, piece: Piece) -> None:
        body = pack(piece)
        write_whole(self.path / f"{name}.piece", _seal(body) + body)

    def drop(self, name: str) -> None:
        (self.path / f"{name}.piece").unlink()

    def read(self, name: str) -> bytes:
        """What `unpack` takes; nothing if the piece is absent or damaged."""
        file = self.path / f"{name}.piece"
        content = file.read_bytes() if file.is_file() else b""
        return content[4:] if content[:4] == _seal(memoryview(content)[4:]) else b""

    def load(self, name: str) -> Piece | None:
        return unpack(self.read(name))


def pack(piece: Piece) -> bytes:
    text = torch.frombuffer(bytearray(json.dumps(piece[1]).encode()), dtype=torch.uint8)
    tensors = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in piece[0].items()}
    return safetensors.torch.save(tensors | {_FACTS: text})


def unpack(body: bytes) -> Piece | None:
    if not body:
        return None
    tensors = safetensors.torch.load(body)
    return tensors, json.loads(tensors.pop(_FACTS).numpy().tobytes())


def write_whole(file: Path, content: bytes) -> None:
    temporary = file.with_suffix(".new")
    temporary.write_bytes(content)
    flush(temporary)
    temporary.replace(file)


def flush(file: Path) -> None:
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())


def _seal(body: bytes | memoryview) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")


def differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """The facts of `other` that are not those of `one`, in words. Checksums are named, and other values shown."""
    return [
        key if str(value).startswith("crc") else f"{key} ({one.get(key)}, not {value})"
        for key, value in other.items()
        if one.get(key) != value
    ]
