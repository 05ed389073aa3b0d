"""Reading a checkpoint's JSON and safetensors files. Nothing in them is unpickled or run."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from tailbite.checkpoint import foreign, holes
from tailbite.errors import InputError, UnsupportedError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = "model-*-of-*.safetensors"
MAX_JSON_BYTES = 2**24  # of a file of settings
MAX_INDEX_BYTES = 2**26
MAX_HEADER_BYTES = 2**25
MAX_DIMENSIONS = 8
_AGAIN = "download or convert the model again"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def first_line(error: BaseException) -> str:
    """Another library's message, cut to fit into one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def user_path(place: str | os.PathLike[str]) -> Path:
    if not isinstance(place, str | os.PathLike):
        raise InputError(f"a path or a hub id is needed, not {type(place).__name__}; save it, and give its path")
    return Path(os.path.expanduser(place))  # noqa: PTH111, since pathlib's raises on a name such as ~draft.txt


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU, its own memory; of any other, a copy."""
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def truncated(file: Path, error: BaseException) -> InputError:
    return InputError(f"{file} is truncated or damaged ({first_line(error)}); {_AGAIN}")


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    if path.stat().st_size > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 20} MiB; restore it")
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        foreign.refuse_stand_in(path)
        raise InputError(f"{path} cannot be read as JSON ({first_line(error)}); restore it") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object; restore it")
    return content


def indexed_files(folder: Path) -> list[str]:
    if not (folder / INDEX).is_file():
        return []
    weight_map = read_json(folder / INDEX, MAX_INDEX_BYTES).get("weight_map")
    files = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not files or not all(isinstance(file, str) for file in files) or not all(map(_is_file_name, set(files))):
        raise InputError(f"{folder / INDEX} must have a weight_map from tensors to files in its own folder")
    return sorted(set(files))


def _is_file_name(name: str) -> bool:
    return Path(name).name == name and name.isprintable() and len(name.encode()) < 256


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a model. As in transformers, a single file wins over an index."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    listed = [folder / file for file in indexed_files(folder)]
    files = listed or sorted(folder.glob(SHARDS))
    absent = [file for file in listed if not file.is_file()]
    if files and not absent:
        return files
    lack = f"{folder} has no {WEIGHTS} and no shards of it"
    if absent:
        lack = f"{folder / INDEX} lists {absent[0].name}, which is missing"
    if len(absent) == len(files) and (instead := foreign.other_weights(folder)):
        raise InputError(f"{lack}. {instead}")
    raise InputError(f"{lack}; {_AGAIN}" if absent else f"{lack}; only safetensors weights are read, so get those")


class TensorFiles(Mapping[str, torch.Tensor]):
    """Tensors by name, over any number of safetensors files. Each look-up reads a new CPU tensor from disk.

    Opening checks every header against its file's length. `meta` holds all shapes and dtypes as meta tensors, of
    which those that are alike are one object. `starts` has each tensor's file, by its number, and its offset there.
    """

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.meta: dict[str, torch.Tensor] = {}
        self.starts: dict[str, tuple[int, int]] = {}
        self._handles: list[Any] = []
        self._kinds: dict[tuple[Any, ...], torch.Tensor] = {}
        firsts = []
        for number, file in enumerate(files):
            handle, offset = _open(file)
            firsts.append(offset)
            self._handles.append(handle)
            for name in handle.offset_keys():
                header = handle.get_slice(name)
                self.starts[name] = number, offset
                # The library has checked that the tensors lie end to end.
                offset += self._add(file, name, header.get_dtype(), header.get_shape()).nbytes
        step = sum(file.stat().st_size for file in files) // holes.PROBES
        for number, (file, first) in enumerate(zip(files, firsts, strict=True)):
            if name := holes.first_hole(file, first, step, partial(self._extents, number), self):
                raise InputError(f"{file} holds only zeros in a part of {name}, as after a broken download; {_AGAIN}")

    @classmethod
    def of_headers(cls, headers: Mapping[Path, bytes]) -> "TensorFiles":
        """Of files that are not here, from the JSON that each starts with. No tensor can be read."""
        files = cls([])
        for file, header in headers.items():
            try:
                entries = json.loads(header)
                entries.pop("__metadata__", None)
                kinds = {name: (str(entry["dtype"]), list(entry["shape"])) for name, entry in entries.items()}
                for name, (_, shape) in kinds.items():
                    if any(type(size) is not int or size < 0 for size in shape) or math.prod(shape[:64]) >= 2**48:
                        raise ValueError(f"{name[:80]!r} has an impossible shape")
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise truncated(file, error) from error
            for name, kind in kinds.items():
                files._add(file, name, *kind)
        return files

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._handles[self.starts[name][0]].get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self.meta

    def __iter__(self) -> Iterator[str]:
        return iter(self.meta)

    def __len__(self) -> int:
        return len(self.meta)

    def _add(self, file: Path, name: str, dtype: str, shape: list[int]) -> torch.Tensor:
        if not name.isprintable():
            raise InputError(f"{file} has a tensor with the unprintable name {name[:80]!r}; {_AGAIN}")
        if (meta := self._kinds.get(kind := (dtype, *shape))) is None:
            meta = self._kinds[kind] = _meta(file, name, dtype, shape)
        if name in self.meta:
            raise InputError(f"tensor {name} is in two files of {file.parent}; remove the stale one")
        self.meta[name] = meta
        return meta

    def _extents(self, number: int) -> list[holes.Extent]:
        starts = {name: start for name, (file, start) in self.starts.items() if file == number}
        return [holes.Extent(name, at, at + self.meta[name].nbytes, self.meta[name]) for name, at in starts.items()]


def _open(file: Path) -> tuple[Any, int]:
    """The library's handle, and the offset of the first tensor."""
    if not file.is_file():
        raise InputError(f"{file} is missing; {_AGAIN}")
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
        if MAX_HEADER_BYTES < length < file.stat().st_size:
            raise InputError(f"{file} has a header past the limit of {MAX_HEADER_BYTES >> 20} MiB; {_AGAIN}")
        # Not mapped: pages of a mapping stay resident, and a converter reads more than it may hold.
        return safe_open(file, framework="pt", backend="pread"), 8 + length
    except PermissionError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}); change its permissions") from error
    except (SafetensorError, OSError) as error:
        foreign.refuse_stand_in(file)
        raise truncated(file, error) from error


def _meta(file: Path, name: str, dtype: str, shape: list[int]) -> torch.Tensor:
    if dtype not in DTYPES:
        raise UnsupportedError(
            f"tensor {name} in {file} has type {dtype:.40}, which is not read; it is usual in models that MLX or "
            "another method has quantized, so get an EXL3 or a 16-bit edition"
        )
    # The file's length bounds the sides of any tensor but an empty one.
    if len(shape) > MAX_DIMENSIONS or (0 in shape and math.prod(filter(None, shape)) >= 2**48):
        raise InputError(f"tensor {name} in {file} has the impossible shape {shape[: MAX_DIMENSIONS + 1]}; {_AGAIN}")
    return torch.empty(shape, dtype=DTYPES[dtype], device="meta")
