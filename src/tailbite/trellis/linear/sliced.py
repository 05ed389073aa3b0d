"""Plans sliced.cu, the product for up to 16 rows: how a card's blocks share the slices of k and the panels."""

import functools
from itertools import accumulate
from typing import NamedTuple

from tailbite.runtime.device import Card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.plan import Format, Plan, Tiling, input_activation, input_kind, staged_bytes

SLICED_ROWS = 8, 16
_WARPS = 16
_MOST_SLICES = 32  # blocks that wait for each other
_MOST_UNITS = 128  # of a block. In longer runs gemm.cu makes up for its launches, as it sends fewer sums
_LETTER_FLOATS = 136
_LEAST_BUSY = 0.8  # of the time that an even division would take, against this one's
_SHORT = 16  # units of a block, below which launches count for more than an even division


class Division(NamedTuple):
    units: int  # of a slice
    slices: int
    panels: int  # of a crew


def _division(rows: int, depth: int, panels: list[int], processors: int) -> Division | None:
    """The quickest, for matrices that are `depth` units deep. None if each is too long or too uneven."""
    options = []
    for units in range(-(-depth // _MOST_SLICES), min(depth, 8 * _WARPS // rows) + 1):
        slices = -(-depth // units)
        crews = processors // slices
        fitting = (n for n in range(1, _MOST_UNITS // units + 1) if sum(-(-count // n) for count in panels) <= crews)
        if (each := next(fitting, 0)) and units * each <= max(_SHORT, depth * sum(panels) / processors / _LEAST_BUSY):
            options.append(Division(units, slices, each))
    # In the time of a unit's product: rotating its inputs, and sending a panel's sums.
    return min(
        options, key=lambda each: each.units * each.panels + rows * (each.units / 40 + each.panels / 25), default=None
    )


def _shared_bytes(tiling: Tiling, bits: float) -> int:
    row_of_tiles = staged_bytes(tiling.columns * int(32 * bits))
    return tiling.rows * (tiling.rounds * 268 + 4) + tiling.warps * tiling.stages * 8 * row_of_tiles


@functools.cache
def _kernel(tiling: Tiling, slices: int, form: Format, matrices: int, overlap: bool) -> Kernel:
    shared = _shared_bytes(tiling, form.bits)
    program = Program.of(
        "trellis/linear/sliced.cu",
        **form.constants,
        **input_activation(form.input),
        **{setting.upper(): getattr(tiling, setting) for setting in ("rows", "warps", "columns", "stages")},
        UNITS=tiling.rounds,
        SLICES=slices,
        MATRICES=matrices,
        INPUT=input_kind(form.input),
        ROUTED=False,
        EXTRA=0,
        SHARED_BYTES=shared,
    )
    return Kernel(program, "sliced", 32 * tiling.warps, shared, overlap, together=True)


@functools.cache
def sliced_plan(rows: int, k: int, widths: tuple[int, ...], form: Format, card: Card) -> Plan | None:
    """For one group of one of SLICED_ROWS. None if the shape does not suit the kernel."""
    panels = [width // BLOCK for width in widths]
    division = _division(rows, k // BLOCK, panels, card.processors)
    if division is None:
        return None
    tilings = (Tiling(rows, _WARPS, 1, 1, division.units, stages) for stages in (3, 2))
    tiling = next((each for each in tilings if _shared_bytes(each, form.bits) <= card.shared_bytes), None)
    if tiling is None:
        return None
    ends = list(accumulate(division.slices * -(-count // division.panels) for count in panels))
    shares = tuple((end, division.panels) for end in ends)
    kernel = _kernel(tiling, division.slices, form, len(widths), card.overlaps)
    return Plan(tiling, shares, None, kernel, None, row_sums=ends[-1] * division.panels * _LETTER_FLOATS)
