"""What an output folder holds already: the files that stand in the way, and those that --overwrite may replace."""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tailbite.checkpoint import side_files
from tailbite.checkpoint.files import INDEX, MAX_INDEX_BYTES, WEIGHTS, TensorFiles, read_json, weight_files
from tailbite.checkpoint.folder import Checkpoint
from tailbite.convert.output import card
from tailbite.errors import InputError, TailbiteError

RECORD, WRITTEN = "quantization_config.json", "written_files"  # the file, and its field, with the others' checksums
_MODEL = ("config.json", RECORD, INDEX, WEIGHTS)


def loaded_files(folder: Path) -> list[str]:
    """The names of the files in `folder` that a loader would read, and so would take for a part of a new model."""
    return [name for name in _MODEL if os.path.lexists(folder / name)] + side_files.names_in(folder, side_files.LOADED)


def taken_names(folder: Path, names: Collection[str]) -> list[str]:
    """Those of the output's `names` that are in use, and whatever is not a folder of its own where they need one."""
    parents = {name.rpartition("/")[0] for name in names} - {""}
    blocked = [name for name in parents if (folder / name).is_symlink() or (folder / name).is_file()]
    return sorted([*blocked, *(name for name in names if os.path.lexists(folder / name))])


def checksums(folder: Path) -> dict[str, str]:
    """What `RECORD` says of a new output: all its files but the weights, which are known by their tensors."""
    return {name: _checksum(folder / name) for name in _own_files(folder) if not name.endswith(".safetensors")}


def old_model(folder: Path, names: Collection[str]) -> list[str]:
    """The files of the EXL3 model in `folder` that have to make way for an output of these `names`.

    The configuration comes first, so that the old model stops being one before any of its weights are gone.
    """
    with suppress(TailbiteError):
        written = _written(folder)
        tensors = Checkpoint(folder).tensors if written is None else TensorFiles(weight_files(folder))
        if any(name.endswith(".trellis") for name in tensors):
            texts = _usual(folder, names) if written is None else _unchanged(folder, written)
            found = {*texts, *(file.name for file in tensors.files)}
            return sorted(found, key=lambda name: (name != "config.json", name))
    raise InputError(f"{folder} holds no whole EXL3 model, and --overwrite replaces nothing else; give a new folder")


def _written(folder: Path) -> dict[str, Any] | None:
    written = read_json(folder / RECORD, MAX_INDEX_BYTES).get(WRITTEN) if (folder / RECORD).is_file() else None
    return written if isinstance(written, dict) else None


def _unchanged(folder: Path, written: dict[str, Any]) -> list[str]:
    recorded = [name for name in _own_files(folder) if name in written]
    return [RECORD, *(name for name in recorded if written[name] == _checksum(folder / name))]


def _usual(folder: Path, names: Collection[str]) -> list[str]:
    """Without a record, as in ExLlamaV3's outputs and those of tailbite 0.1.0, files are known by their names."""
    papers = [name for name in (card.TABLE, card.PLOT) if name in names]
    papers += [card.CARD] if card.is_card(folder / card.CARD) else []
    return [name for name in (*loaded_files(folder), *papers) if "/" not in name and (folder / name).is_file()]


def _own_files(folder: Path) -> list[str]:
    """Not those of a linked folder, which lie elsewhere and are not this model's alone."""
    named = folder / side_files.NAMED_TEMPLATES
    files = [*folder.iterdir(), *(() if named.is_symlink() else named.glob("*"))]
    return sorted(file.relative_to(folder).as_posix() for file in files if file.is_file())


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return f"sha256:{hashlib.file_digest(stream, 'sha256').hexdigest()}"
