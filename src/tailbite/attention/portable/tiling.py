"""Launch settings of the attention kernel, as a pure function of the shapes and the card."""

from functools import cache
from typing import NamedTuple

from tailbite.runtime.device import Card

FEW_ROWS = 32  # up to this many (query, head of a group) rows a request, memory is the limit and not arithmetic


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    programs: int  # that a processor holds at once; tiles are cut into pieces until the card has so many
    least_keys: int  # in a piece

    @property
    def registers(self) -> int:
        """The most that a thread may have if `programs` are to fit in a processor's 65536."""
        return min(2048 // (self.programs * self.warps) // 8 * 8, 255)


@cache
def choose_tiling(
    card: Card, few_rows: bool, group: int, block: int, token_bytes: int, packed: bool, number_bytes: int
) -> Tiling:
    """block: the wider of a tile's keys and values. token_bytes: one head's key and value as stored.
    number_bytes: of q's type, doubled with RoPE, which makes two operands of every key.

    Measured on an H100 with heads of 128; for other cards and sizes the settings are only made to fit.
    """
    width = block * number_bytes // 2
    large = card.shared_bytes >= 160 << 10
    if few_rows:
        # One warp a program keeps tiles in registers and needs no barrier. Up to 4 bits unpacking is the limit, and
        # twelve warps a processor hide its latency; wider formats need the registers and are as quick with eight.
        rows, warps = 8 if group <= 8 else 16, max(block // 128, 1)
        keys, stages = (32, 2) if token_bytes < 4 * block else (16, 3)
        if width >= 512:
            keys, stages = 16, 2 if large else 1
        programs = (12 if rows == 8 and 8 * token_bytes <= 9 * block else 8) // warps
        fit = card.shared_bytes // (max(stages - 1, 1) * keys * token_bytes + 32 * width)
        return Tiling(rows, keys, warps, stages, max(min(programs, fit), 1), 128)
    if width <= 128:
        return Tiling(128, 128 if packed else 64, 8, 3, 1, 256) if large else Tiling(64, 64, 4, 2, 2, 256)
    if width <= 256:
        return Tiling(64 if large else 32, 32, 4, 2, 1, 256)
    return Tiling(16, 16, 4, 2 if large and width <= 1024 else 1, 1, 256)
