"""Log-probabilities in the forms of chat and of plain completions."""

import codecs
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from tailbite.engine.answer import Piece
from tailbite.engine.sampling import Logprobs

_IMPOSSIBLE = -9999.0  # JSON has no infinity
_ONE_BYTE = re.compile("<0x([0-9A-F]{2})>")
# A byte-level tokenizer writes printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + place: byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


class Spelling:
    """What each token stands for in the middle of a text."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._before = self._backend.encode("a", add_special_tokens=False).ids  # a text's first space may be dropped
        self._skipped = len(self._backend.decode(self._before, skip_special_tokens=False))
        self.of = lru_cache(maxsize=None)(self._spell)

    def _spell(self, token: int) -> tuple[str, bytes]:
        """Its name and its bytes. Bytes that are no text are named as OpenAI names them."""
        text = self._backend.decode([*self._before, token], skip_special_tokens=False)[self._skipped :]
        if "\ufffd" not in text or "\ufffd" in (symbol := self._backend.id_to_token(token)):
            return text, text.encode()
        byte = _ONE_BYTE.fullmatch(symbol)
        raw = bytes.fromhex(byte[1]) if byte else symbol.translate(_BYTE_OF).encode("latin-1", "replace")
        return text if text.encode() == raw else "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), raw


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


def _scored(pieces: Iterable[Piece]) -> list[tuple[int, Logprobs]]:
    return [(piece.token, piece.logprobs) for piece in pieces if piece.token is not None and piece.logprobs]


def for_chat(spelling: Spelling, pieces: Iterable[Piece]) -> list[dict[str, Any]]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        name, raw = spelling.of(token)
        return {"token": name, "logprob": _finite(logprob), "bytes": list(raw)}

    return [
        {**entry(token, logprob), "top_logprobs": [entry(*other) for other in top]}
        for token, (logprob, top) in _scored(pieces)
    ]


class Columns:
    """The four lists of one plain completion, a stretch at a time."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling, self._offset = spelling, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of_prompt(self, text: str, tokens: Sequence[int], scores: Sequence[Logprobs]) -> dict[str, list[Any]]:
        """The tokenizer may have put a start token or a space before the text. Those take no room in it."""
        columns = self._of(zip(tokens, [None, *scores], strict=True))
        added, self._offset = self._offset - len(text), len(text)
        columns["text_offset"] = [max(offset - added, 0) for offset in columns["text_offset"]]
        return columns

    def of_pieces(self, pieces: Iterable[Piece]) -> dict[str, list[Any]]:
        return self._of(_scored(pieces))

    def _of(self, scored: Iterable[tuple[int, Logprobs | None]]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, scores in scored:
            (name, raw), top = self._spelling.of(token), dict[str, float]()
            for other, logprob in [*scores.top, (token, scores.logprob)] if scores else ():
                top.setdefault(self._spelling.of(other)[0], _finite(logprob))
            row = name, scores and _finite(scores.logprob), scores and top, self._offset
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            self._offset += len(self._decoder.decode(raw))
        return columns
