"""Keeps what callers write from becoming control tokens.

A number that nobody can guess is put wherever such a token might begin in their texts, so the template sees none there.
It is taken out of what the template writes. Where a control token then does lie across its place, the two sides are
tokenized apart. With no such place, the prompt is tokenized as if nothing had been done.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from tailbite.engine.text import encode, encode_all
from tailbite.errors import InputError

_WIDE_BAR = "\uff5c"  # DeepSeek's
_AT_ONCE = 4096  # texts for one call of the tokenizer, which costs more than a short text does


def new_mark() -> str:
    """Digits outlast JSON and every change of case. The one 0 keeps it from overlapping itself."""
    return "0" + "".join(secrets.choice("123456789") for _ in range(17))


def _tree(tokens: Iterable[str]) -> str:
    """A pattern for the shortest of them, whose cost does not grow with their number."""
    branches: dict[str, list[str]] = {}
    for token in tokens:
        if not token:
            return ""
        branches.setdefault(token[0], []).append(token[1:])
    forks = [
        re.escape(first) + (_tree(rests) if len(rests) > 1 else re.escape(rests[0]))
        for first, rests in branches.items()
    ]
    return f"(?:{'|'.join(forks) or '(?!)'})"


class Shield:
    """Control tokens are the special ones, and other added ones that have a bar or occur in `syntax`.

    The rest are plain words of the vocabulary, as Gemma's <table> is.
    """

    def __init__(self, tokenizer: Any, syntax: str) -> None:
        self._tokenizer = tokenizer
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        marking = [token for token in added if token.special or _is_marker(token.content, syntax)]
        self.tokens = {token.content for token in marking}
        self._lone = [token for token in self.tokens if len(token) == 1]
        self._longest = max(map(len, self.tokens), default=0)
        self._whole = re.compile(_tree(self.tokens))
        seconds: dict[str, set[str]] = {}
        for token in self.tokens.difference(self._lone):
            seconds.setdefault(token[0], set()).add(token[1])
        # Not whole tokens alone, since a template may join two texts, or take something out of one.
        starts = (rf"{re.escape(first)}(?=[{re.escape(''.join(each))}]|\s*\Z)" for first, each in seconds.items())
        self._start = re.compile("|".join(starts) or "(?!)")
        normalizer = getattr(getattr(tokenizer, "backend_tokenizer", None), "normalizer", None)
        self._normalizer = normalizer if any(token.normalized for token in marking) else None

    def hide(self, value: Any, mark: str, *, keys: bool = False) -> Any:
        """A copy with marks in all its texts. With `keys`, also in keys that a template could make a tag of."""
        if isinstance(value, str):
            return self._hidden(value, mark)
        if isinstance(value, Mapping):
            inner = {self._key(key, mark) if keys else key: each for key, each in value.items()}
            return {
                self.hide(key, mark): self.hide(each, mark, keys=keys or key in ("parameters", "arguments"))
                for key, each in inner.items()
            }
        return [self.hide(each, mark, keys=keys) for each in value] if isinstance(value, list | tuple) else value

    def _hidden(self, text: str, mark: str) -> str:
        if lone := next((token for token in self._lone if token in text), None):
            raise InputError(f"the character {lone!r} is a control token of this model; take it out of the text")
        if self._normalizer and not text.isascii():  # it may turn other characters into those of a token
            normal = self._normalizer.normalize_str(text.encode(errors="replace").decode())
            text = normal if len(self._whole.findall(normal)) > len(self._whole.findall(text)) else text
        return self._start.sub(lambda found: found[0] + mark, text)

    def _key(self, key: str, mark: str) -> str:
        for opening in "<", "</":
            if (found := self._whole.match(f"{opening}{key}>")) and found.end() > len(opening):
                place = found.end() - len(opening) - 1
                return key[:place] + mark + key[place:]
        return key

    def encode(self, text: str, mark: str) -> list[int]:
        parts = text.split(mark)
        text = "".join(parts)
        cuts = sorted({place for place in accumulate(map(len, parts[:-1])) if self._is_within_token(text, place)})
        first, *others = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        tokens = encode(self._tokenizer, first)
        for start in range(0, len(others), _AT_ONCE):
            tokens += self._going_on(others[start : start + _AT_ONCE])
        return tokens

    def _going_on(self, texts: list[str]) -> list[int]:
        """Some tokenizers put a space before a text, so each goes on from a line's end."""
        lead, distinct = self._lead, list(set(texts))
        tokens = {
            text: led[len(lead) :] if led[: len(lead)] == lead else encode(self._tokenizer, text)
            for text, led in zip(distinct, encode_all(self._tokenizer, ["\n" + t for t in distinct]), strict=True)
        }
        return [token for text in texts for token in tokens[text]]

    @cached_property
    def _lead(self) -> list[int]:
        return encode(self._tokenizer, "\n")

    def _is_within_token(self, text: str, place: int) -> bool:
        start, end = max(place - self._longest, 0), place + self._longest
        while (found := self._whole.search(text, start, end)) and found.start() < place:
            if found.end() > place:
                return True
            start = found.start() + 1
        return False


def _is_marker(token: str, syntax: str) -> bool:
    if len(token) < 3 or token[0] not in "<[" + _WIDE_BAR:
        return False
    return "|" in token or _WIDE_BAR in token or token in syntax or token.replace("/", "", 1) in syntax
