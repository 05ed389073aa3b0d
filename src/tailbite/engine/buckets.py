"""The shapes for which steps are captured. A step takes the least that holds it."""

from collections.abc import Iterator
from itertools import count, takewhile

from tailbite.memory.page_table import pages_for
from tailbite.memory.step import Shape

MIXED_ROWS = 1024  # beyond this a GPU takes longer over a step than the host does over its launches
MIXED_PROMPTS = 8
DEPTHS = (2, 3, 4, 5, 8, 16)  # a token and its drafts
CHECKED_ROWS = 64  # of a step that checks drafts
_FEW_SINGLES = 8  # below this, attention is chosen by lengths under 4096 too
_MIXED_LENGTHS = (4096, 32768)
_MIXED_SINGLES = 128  # a step with prompts has room for so many, or else for the whole batch
_SINGLES_STEPS = ((256, 64), (64, 32), (32, 16), (16, 8))  # from how many on, and how far apart the buckets lie


def _rounded_singles(singles: int) -> int:
    steps = (step for least, step in _SINGLES_STEPS if singles > least)
    step = next(steps, 1 << (singles - 1).bit_length())
    return -(-singles // step) * step


def _rounded_rows(rows: int) -> int:
    return 64 if rows <= 64 else -(-rows // 128) * 128


class Buckets:
    """For at most `batch` sequences of at most `longest` tokens, with at most `drafts` each.

    On a CPU no row is idle, and no prompt is recorded.
    """

    def __init__(self, batch: int, longest: int, drafts: int = 0, *, on_gpu: bool) -> None:
        self._depths = [1, *(depth for depth in DEPTHS if depth <= drafts + 1)]
        self._batch, self._longest, self._on_gpu = batch, pages_for(longest), on_gpu

    def __iter__(self) -> Iterator[Shape]:
        """All that a GPU captures, the largest first, so that the others fit into its memory."""
        mixed = [
            self.holding(Shape(rows, singles, 0, prompts, rows, min(pages_for(length), prompts * self._longest)))
            for rows in range(MIXED_ROWS, 0, -64)
            for singles in (self._batch, 0)
            for prompts in (MIXED_PROMPTS, 1)
            for length in _MIXED_LENGTHS
        ]
        widths = [*takewhile(lambda width: width < self._longest, self._widths(1)), self._longest]
        singles = [
            self.holding(Shape(n * depth, n, width, depth=depth))
            for depth in self._depths
            for n in range(self._batch if depth == 1 else min(self._batch, CHECKED_ROWS // depth), 0, -1)
            for width in widths
        ]
        return iter(dict.fromkeys(shape for shape in (*mixed, *singles) if shape and self._on_gpu))

    @property
    def most_logits(self) -> int:
        deeper = [_rounded_singles(min(self._batch, CHECKED_ROWS // depth)) * depth for depth in self._depths[1:]]
        return max([self._batch, *deeper])

    def holding(self, shape: Shape) -> Shape | None:
        if not shape.prompts:
            singles = min(_rounded_singles(shape.singles), self._batch) if self._on_gpu else shape.singles
            width = min(next(width for width in self._widths(singles) if width >= shape.width), self._longest)
            rows = singles * shape.depth
            return Shape(rows, singles, max(width, shape.width), logits=rows, depth=shape.depth)
        rows, prompts = _rounded_rows(shape.rows), 1 if shape.prompts == 1 else MIXED_PROMPTS
        is_few = max(shape.singles, shape.logits) <= _MIXED_SINGLES
        singles = min(rows, self._batch, _MIXED_SINGLES if is_few else rows)
        pages = max(shape.width, shape.entries)
        entries = next((each for each in map(pages_for, _MIXED_LENGTHS) if each >= pages), None)
        if (
            not self._on_gpu
            or entries is None
            or rows > MIXED_ROWS
            or shape.prompts > prompts
            or shape.logits > singles
        ):
            return None
        return Shape(rows, singles, min(entries, self._longest), prompts, rows, entries, singles)

    @staticmethod
    def _widths(singles: int) -> Iterator[int]:
        yield from [pages_for(512)] if singles < _FEW_SINGLES else []
        yield pages_for(4096)
        yield from (pages_for(32768) << 2 * n for n in count())
