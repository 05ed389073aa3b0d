"""Calibration rows from a user's file: plain text, or texts and conversations in JSON Lines or Parquet."""

import gzip
import os
import random
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from tailbite.checkpoint.files import first_line
from tailbite.convert.calibration.chat import chat_text
from tailbite.convert.calibration.datasets import JSON_LINES, MAX_BYTES, find_file
from tailbite.convert.calibration.records import FIELDS, ONE_A_LINE, Passage, parse_line, parse_record
from tailbite.errors import InputError, UnsupportedError

_PASSAGE = 8192  # characters tokenized at a time: a large file is sampled, never tokenized whole
_CHUNK = 2**20  # characters of plain text read at a time
_LONGEST_LINE = 2**23  # characters of a record, which has to be parsed whole
_PARQUET_BYTES = 2**27  # decoded, after which the rest of a file is left unread
_HELD_OUT_EVERY = 32
_CHARACTERS_A_TOKEN = 8  # generous, so that one draw of passages is nearly always enough


class Passages:
    """The text of a file or a dataset, cut into passages. Making one checks all of it, but none of it is held."""

    def __init__(self, calibration: str | os.PathLike[str]) -> None:
        self._path, self._count, self._characters = find_file(calibration), 0, 0
        for passage in self:
            self._count += 1
            self._characters += _length(passage)
        if not self._count:
            raise InputError(f"the calibration file {self._path} holds no text; give one that does, or none")

    def __iter__(self) -> Iterator[Passage]:
        suffix = Path(self._path.name.lower().removesuffix(".gz")).suffix
        if suffix not in (".parquet", *JSON_LINES):
            yield from _cut(_stripped_text(self._path))
            return
        for document in (_parquet_documents if suffix == ".parquet" else _json_documents)(self._path):
            yield from _cut([document.strip()]) if isinstance(document, str) else [document]

    def shuffled(self, seed: int, characters: int) -> Iterator[Passage]:
        """All passages in a random order. One reading of the file fetches about `characters`, and the next double."""
        order, count = _permutation(self._count, seed), characters * self._count // self._characters + 16
        while drawn := dict.fromkeys(islice(order, count)):
            found = {index: passage for index, passage in enumerate(self) if index in drawn}
            if len(found) < len(drawn):
                raise InputError(f"the calibration file {self._path} changed while it was read; run the command again")
            yield from (found[index] for index in drawn)
            count *= 2


def _length(passage: Passage) -> int:
    return len(passage) if isinstance(passage, str) else sum(len(turn["content"]) + 1 for turn in passage.messages)


def _permutation(count: int, seed: int) -> Iterator[int]:
    """Fisher and Yates's shuffle, with memory only for what is drawn. Saved work depends on this very order."""
    chance, moved = random.Random(seed), dict[int, int]()
    for last in reversed(range(count)):
        index = chance.randrange(last + 1)
        yield moved.get(index, index)
        moved[index] = moved.get(last, last)


class Rows(NamedTuple):
    calibration: torch.Tensor
    held_out: torch.Tensor | None  # no stage learns from these; None if the text is used up without them


def held_out_count(count: int) -> int:
    """Rows or pieces to hold out beside so many. Running them costs a few percent of a conversion."""
    return max(1, count // _HELD_OUT_EVERY)


def rows_from_passages(
    passages: Passages, tokenizer: PreTrainedTokenizerBase, *, rows: int, length: int, vocabulary: int, seed: int
) -> Rows:
    """At most [rows, length] tokens of passages drawn from the whole file, and a few rows of other passages."""
    drawn = passages.shuffled(seed, _CHARACTERS_A_TOKEN * rows * length)

    def take(count: int) -> torch.Tensor | None:
        tokens: list[int] = []
        for passage in drawn:
            tokens += _tokens(passage, tokenizer, length)
            if len(tokens) >= count * length:
                break
        check_tokens(tokens, vocabulary)
        del tokens[count * length :]
        count = -(-len(tokens) // length)
        return torch.tensor(tokens[: len(tokens) // count * count]).view(count, -1) if tokens else None

    if (calibration := take(rows)) is None:
        raise InputError("the calibration text holds no token; give other text, or none")
    held_out = take(held_out_count(rows))
    return Rows(calibration, held_out if held_out is not None and 2 * held_out.shape[1] > length else None)


def check_tokens(tokens: list[int], vocabulary: int) -> None:
    if max(tokens, default=0) >= vocabulary:
        raise InputError(
            f"the tokenizer gives token {max(tokens)}, but the model has {vocabulary}; use the model's own tokenizer"
        )


def _tokens(passage: Passage, tokenizer: PreTrainedTokenizerBase, length: int) -> list[int]:
    if isinstance(passage, str):
        return tokenizer(passage, verbose=False)["input_ids"]
    try:
        text = chat_text(tokenizer, passage.messages, answered=True)
    except InputError as error:
        raise InputError(f"{passage.place}: {error}") from error
    # A conversation cannot be entered midway, so a long one gives only its start.
    return tokenizer(text[: 16 * length], add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"]


def _read(path: Path, *, by_line: bool = False) -> Iterator[str]:
    """A file's text in chunks, or in lines, of which one that is too long is cut just beyond the limit."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as stream:
            size, done = path.stat().st_size, 0
            while text := stream.readline(_LONGEST_LINE + 1) if by_line else stream.read(_CHUNK):
                if max(size, done := done + len(text)) > MAX_BYTES:
                    raise InputError(
                        f"the calibration file {path} is larger than 1 GiB; a few megabytes of it are enough"
                    )
                if "\0" in text:
                    raise InputError(f"the calibration file {path} is not UTF-8 text (it holds NUL bytes); save it so")
                yield text
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"the calibration file {path} cannot be read: {first_line(error)}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"the calibration file {path} is not UTF-8 text; save it so") from error


def _stripped_text(path: Path) -> Iterator[str]:
    """A file's text in chunks, without the blanks at its ends. A first reading finds those."""
    start = stop = done = 0
    for chunk in _read(path):
        if not chunk.isspace():
            start = start if stop else done + len(chunk) - len(chunk.lstrip())
            stop = done + len(chunk.rstrip())
        done += len(chunk)
    done = 0
    for chunk in _read(path):
        yield chunk[max(start - done, 0) : max(stop - done, 0)]
        done += len(chunk)


def _json_documents(path: Path) -> Iterator[Passage]:
    for number, line in enumerate(_read(path, by_line=True), 1):
        if len(line) > _LONGEST_LINE:
            raise InputError(
                f"line {number} of {path} has over {_LONGEST_LINE:,} characters; give long text in a .txt file, or "
                f"{ONE_A_LINE}"
            )
        if not line.isspace():
            yield parse_line(line, f"line {number} of {path}")


def _parquet_documents(path: Path) -> Iterator[Passage]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UnsupportedError(f"reading {path} needs pyarrow: pip install 'tailbite[parquet]'") from error
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            columns = [name for name in file.schema_arrow.names if name.strip().lower() in FIELDS]
            if not columns:
                raise InputError(f"{path} has no column named {', '.join(FIELDS)}; rename the one with the text")
            number = decoded = 0
            for batch in file.iter_batches(batch_size=256, columns=columns):
                for record in batch.to_pylist():
                    number += 1
                    if any(value is not None for value in record.values()):
                        yield parse_record(record, f"row {number} of {path}")
                if (decoded := decoded + batch.nbytes) > _PARQUET_BYTES:
                    break
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise InputError(f"the calibration file {path} cannot be read as Parquet: {first_line(error)}") from error


def _cut(chunks: Iterable[str]) -> Iterator[str]:
    """A document's passages, which do not depend on where its chunks end."""
    text = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while (stop := start + _PASSAGE) < len(text):
            space = text.rfind(" ", start + _PASSAGE // 2, stop)  # before a space, where tokens begin anyway
            stop = space if space > 0 else stop
            yield text[start:stop]
            start = stop
        text = text[start:]
    if text:
        yield text
