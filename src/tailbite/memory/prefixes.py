"""The texts that an engine has computed and no request runs on: forks of sequences, the least recently used first."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tailbite.memory.sequence import Sequence


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Most texts part within a few tokens, so the start is compared on its own."""
    both = min(len(first), len(second))
    for stop in (min(both, 128), both):
        if (differs := first[:stop] != second[:stop]).any():
            return int(differs.argmax())
    return both


@dataclass(eq=False)
class Prefix:
    """Its seat is a snapshot of the exact tokens and recurrent states at its end."""

    tokens: np.ndarray
    key: object  # whatever else its keys depend on
    sequence: Sequence


class PrefixIndex:
    def __init__(self) -> None:
        self._prefixes: dict[Prefix, bytes] = {}  # with their first tokens

    def __len__(self) -> int:
        return len(self._prefixes)

    def __iter__(self) -> Iterator[Prefix]:
        return iter(self._prefixes)

    def __contains__(self, prefix: Prefix) -> bool:
        return prefix in self._prefixes

    def touch(self, prefix: Prefix) -> None:
        """Adds it, or makes it the latest."""
        self._prefixes.pop(prefix, None)
        self._prefixes[prefix] = prefix.tokens[:1].tobytes()

    def remove(self, prefix: Prefix) -> None:
        del self._prefixes[prefix]

    def matches(self, tokens: np.ndarray, key: object) -> list[tuple[Prefix, int]]:
        """Those that start as `tokens` does, each with the length that they share."""
        start = tokens[:1].tobytes()
        alike = (each for each, own in self._prefixes.items() if own == start and each.key == key)
        return [(prefix, shared_length(prefix.tokens, tokens)) for prefix in alike]
