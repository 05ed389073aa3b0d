"""What a layer's answers to noise say about the widths that its pages need."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from tailbite.memory.centring import Drift
from tailbite.memory.magnitudes import measure
from tailbite.memory.needs import PageNeeds
from tailbite.memory.reach import reach_of


def tried(
    pages: PageNeeds, answers: Sequence[Tensor], scale: float | None, drift: Drift | None,
    *, normed: bool, gains: Tensor | None,
) -> PageNeeds:  # fmt: skip
    """`answers` are the queries, keys and values before RoPE, and before any norm of theirs. See `measure`."""
    turning = None if drift is None else drift.angles * drift.context
    magnitudes = measure(answers, scale, turning, normed=normed)
    return replace(pages, magnitudes=magnitudes, reach=reach_of(answers[1], drift, gains))
