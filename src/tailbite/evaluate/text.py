"""Rows of tokens from the start of a text file."""

from pathlib import Path
from typing import Any

import torch

from tailbite.engine.text import opening_tokens
from tailbite.errors import InputError

_MARGIN = 256  # tokens: more than a cut in the text can change before it


def read_rows(file: Path, tokenizer: Any, rows: int, length: int) -> torch.Tensor:
    """The first rows x length tokens of the UTF-8 text, as if it were tokenized whole.

    Each row starts with the tokenizer's BOS if it adds one, since many models are lost without.
    """
    if rows < 1 or length < 2:
        raise InputError(f"at least 1 row of 2 tokens is needed, not {rows} of {length}")
    opening = torch.tensor(opening_tokens(tokenizer)[: length - 1], dtype=torch.int64)
    wanted, text = rows * (length - len(opening)), ""
    tokens: list[int] = []
    try:
        with file.open(encoding="utf-8-sig") as stream:
            # The text doubles until it is enough, so a file of any size costs what its used part does.
            while len(tokens) < wanted + _MARGIN and (more := stream.read(max(len(text), 1 << 16))):
                text += more
                tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    except OSError as error:
        raise InputError(f"the text {file} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{file} holds zero bytes, so it is not UTF-8 text; save it as UTF-8")
    if len(tokens) < wanted:
        raise InputError(
            f"{file} has {len(tokens)} tokens, but {rows} rows of {length} need {wanted}; "
            "give a longer text, or lower --rows or --length"
        )
    return torch.cat([opening.expand(rows, -1), torch.tensor(tokens[:wanted]).view(rows, -1)], 1)
