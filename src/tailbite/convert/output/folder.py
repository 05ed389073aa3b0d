"""The output folder. It holds a loadable model only once all of it is written."""

import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import filelock

from tailbite.convert.output.occupants import RECORD, loaded_files, old_model, taken_names
from tailbite.convert.output.work import Work, flush, write_whole
from tailbite.errors import CapacityError, InputError

WORK = ".tailbite-partial"  # inside the output folder, so that finished files are renamed and never copied
_LOCK = ".tailbite-lock"
_OWN = WORK, _LOCK
_MOVING = "moving.json"  # in the work folder while its files move up: their names, and those of the files they replace
Stamps = dict[str, list[int] | None]  # by name, what tells a file from one that is put in its place later


class Output:
    """The folder is judged three times: before the model is fetched, under the lock, and before files move up."""

    def __init__(self, folder: Path, *, overwrite: bool) -> None:
        # Resolved once, so that the folder that is judged is the one that is written, whatever links and `..` lead to.
        self.folder, self.overwrite = Path(os.path.realpath(folder)), overwrite
        self.work = Work(self.folder / WORK)

    def check(self, texts: Mapping[str, bytes | None]) -> list[str]:
        """Refuse a folder that must not be written to. Returns the files of the old model that is to be replaced.

        texts: the output's files besides the model's own, with their contents where those are known.
        """
        folder = self.folder
        try:
            nearest = next(each for each in (folder, *folder.parents) if each.exists())
            if not nearest.is_dir():
                raise InputError(f"{nearest} is a file; give a new or empty folder for the output")
            if not os.access(nearest, os.W_OK):
                raise InputError(f"cannot write to {nearest}; give another folder for the output")
            self._refuse_links()
            if nearest != folder or (self.work.path / _MOVING).is_file():  # the move is undone first, under the lock
                return []
            others = sorted(entry.name for entry in folder.iterdir() if entry.name not in _OWN)
            if self.work.is_started:  # a log or a file manager's note that came since must not cost hours of work
                weights = [name for name in others if name.endswith(".safetensors")]
                others = [*loaded_files(folder), *weights, *taken_names(folder, texts)]
            if not others:
                return []
            if not self.overwrite:
                raise InputError(
                    f"{folder} is not empty (it holds {others[0]}); move that away, give a new folder, or give "
                    "--overwrite to replace a conversion in it"
                )
            has_model = "config.json" in others or RECORD in others or not self.work.is_started
            old = old_model(folder, texts) if has_model else []
            old += [name for name, text in texts.items() if name not in old and _holds(folder / name, text)]
            self._refuse_strangers(texts, old)
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}") from error
        return old

    def refuse_inside(self, inputs: Iterable[Path]) -> None:
        """The work folder is emptied, so nothing that the conversion reads may lie in it."""
        for path in inputs:
            if Path(os.path.realpath(path)).is_relative_to(self.work.path):
                raise InputError(f"{path} lies in the work folder {self.work.path}, which gets deleted; move it out")

    @contextmanager
    def staged(self, texts: Mapping[str, bytes | None]) -> Iterator[Work]:
        """A work folder whose model moves up when the body succeeds. After a failure, saved pieces stay."""
        folder, work, created = self.folder, self.work, not self.folder.exists()
        self._refuse_links()
        lock = filelock.FileLock(folder / _LOCK, blocking=False)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(
                f"another conversion is writing to {folder}; wait for it, or give another folder"
            ) from error
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}") from error
        try:
            if (work.path / _MOVING).is_file():
                self._take_back()
            old = _stamps(folder, self.check(texts))
            yield work
            self._publish(old)
        except OSError as error:
            raise CapacityError(
                f"the conversion into {folder} stopped: {error.strerror or error}; run the same command again to resume"
            ) from error
        finally:
            if not work.has_pieces:
                shutil.rmtree(work.path, ignore_errors=True)
            lock.release()
            with suppress(OSError):
                (folder / _LOCK).unlink(missing_ok=True)
                if created:
                    folder.rmdir()  # fails, as it should, unless the folder is empty

    def _refuse_links(self) -> None:
        """What a link leads to would be written and deleted as if it were ours."""
        for path in chain([self.folder / _LOCK, self.work.path], self.work.path.rglob("*")):
            if path.is_symlink():
                raise InputError(
                    f"{path} is a link, and a conversion's work must lie in its own folder; remove the link, or give "
                    "an output folder on the disk that you want"
                )

    def _refuse_strangers(self, new: Collection[str], old: Collection[str]) -> None:
        """Any other file that the output would replace, or that a loader would take for a part of it, is the user's."""
        for name in (*loaded_files(self.folder), *taken_names(self.folder, new)):
            if name not in old:
                raise InputError(
                    f"{self.folder} holds {name}, which is in the way and is not as a conversion left it; move it "
                    "away and repeat the command, which keeps any finished work"
                )

    def _publish(self, replaced: Stamps) -> None:
        folder, work = self.folder, self.work
        new = [file.relative_to(work.model).as_posix() for file in work.model.rglob("*") if file.is_file()]
        new.sort(key="config.json".__eq__)  # no loader starts without it
        for name in new:
            flush(work.model / name)
        old = [name for name, stamp in _stamps(folder, replaced).items() if stamp == replaced[name]]
        self._refuse_strangers(new, old)
        stamps = {"old": replaced, "new": _stamps(work.model, new)}
        write_whole(work.path / _MOVING, json.dumps({"old": old, "new": new, "stamps": stamps}).encode())
        for name in old:
            (folder / name).unlink(missing_ok=True)
        for name in new:
            (folder / name).parent.mkdir(exist_ok=True)
            (work.model / name).replace(folder / name)
        _drop_empty_parents(folder, old)
        (work.path / _MOVING).unlink()
        shutil.rmtree(work.path)

    def _take_back(self) -> None:
        """Undo a move that was interrupted. The model that it was replacing is past saving, and is cleared away."""
        folder, work = self.folder, self.work
        try:
            record = json.loads((work.path / _MOVING).read_text(encoding="utf-8"))
            old, new = (self._untouched(record[side], record.get("stamps", {}).get(side)) for side in ("old", "new"))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{work.path / _MOVING} is damaged; give a new folder") from error
        for name in reversed(new):
            if not (work.model / name).exists():
                (work.model / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).replace(work.model / name)
        for name in old:
            (folder / name).unlink(missing_ok=True)
        _drop_empty_parents(folder, [*old, *new])
        (work.path / _MOVING).unlink()

    def _untouched(self, names: list[str], stamps: Stamps | None) -> list[str]:
        """Those of an interrupted move's files that lie in the folder as it left them, as far as its record tells."""
        inside = [name for name in names if (self.folder / name).parent.resolve().is_relative_to(self.folder)]
        now = _stamps(self.folder, [name for name in inside if (self.folder / name).is_file()])
        return [name for name, stamp in now.items() if stamps is None or stamp == stamps[name]]


def _stamps(folder: Path, names: Collection[str]) -> Stamps:
    found = {name: (folder / name).lstat() if os.path.lexists(folder / name) else None for name in names}
    return {name: status and [status.st_size, status.st_mtime_ns] for name, status in found.items()}


def _holds(file: Path, content: bytes | None) -> bool:
    return (
        content is not None and file.is_file() and file.stat().st_size == len(content) and file.read_bytes() == content
    )


def _drop_empty_parents(folder: Path, names: Collection[str]) -> None:
    for parent in {(folder / name).parent for name in names} - {folder}:
        with suppress(OSError):
            parent.rmdir()


def _nearest_folder(path: Path) -> Path:
    """The folder itself, or the closest one above it that exists, and so is on its disk."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.is_dir())


def scratch_folder(output: Path) -> Path:
    """For temporary files. A rank on another machine need not have the output's folder, nor any place near it."""
    return folder if os.access(folder := _nearest_folder(output), os.W_OK) else Path(tempfile.gettempdir())


def check_disk(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(_nearest_folder(folder)).free):
        raise CapacityError(
            f"the conversion needs {needed / 1e9:.2f} GB more, and the disk of {folder} has {free / 1e9:.2f}; "
            "free some, or choose another folder"
        )
