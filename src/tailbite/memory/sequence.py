"""A text in the memory, and the part of it that one step computes."""

from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(eq=False)
class Sequence:
    """`seat` is its index into the page tables and into the pools of exact tokens, statistics and recurrent states."""

    seat: int
    length: int = 0
    # It may write up to here with no change to the tables. Of the owners of a part-filled page, only the one whose room
    # lies past its length may go on in that page; the others read no further than they have come, and copy it first.
    room: int = 0
    oldest_exact: int = 0  # the position from which its ring still holds the latest tokens
    settled: int = 0  # the tokens that its recurrent states cannot take back


class Chunk(NamedTuple):
    """Tokens that follow the first `start` of a sequence."""

    sequence: Sequence
    start: int
    tokens: Items[int]
    logits: int = 0  # how many of the last tokens need theirs; a single token gets them in any case
    horizon: int = 0  # the length of the whole text, by which some kinds of RoPE choose their frequencies
    source: int = -1  # for a single token that the host has not seen: its place among those that were last chosen
    shift: int = 0  # what RoPE adds to its positions: with M-RoPE an image takes fewer of them than it has tokens
    images: Items[Any] = ()  # those of which it has tokens
