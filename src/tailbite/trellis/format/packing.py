"""How a 16 x 16 tile of weights becomes a ring of bits, and back.

Position i of a tile is the state made of the 16 ring bits that end before bit floor((i + 1) * bits). The ring is
stored in 32-bit words, earliest bit highest.
"""

import functools

import torch

from tailbite.errors import InputError
from tailbite.trellis.format.codebooks import check_codebook

TILE = 16
POSITIONS = TILE * TILE
WHOLE_RATES = (1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0)
HALF_RATES = (1.5, 2.5, 3.5)


def allowed_rates(codebook: str) -> tuple[float, ...]:
    """The bits per weight that one tensor can have, in rising order."""
    check_codebook(codebook)
    return tuple(sorted(WHOLE_RATES + HALF_RATES)) if codebook == "mul1" else WHOLE_RATES


def check_rate(bits: float, codebook: str) -> None:
    rates = allowed_rates(codebook)
    if bits not in rates:
        listed = ", ".join(f"{rate:g}" for rate in rates)
        raise InputError(f"a {codebook} tensor cannot have {bits} bits a weight: its rates are {listed}")


def rate_of(trellis: torch.Tensor) -> float:
    return trellis.shape[-1] / TILE


def to_tiles(matrix: torch.Tensor) -> torch.Tensor:
    """[k, n] -> [k/16, n/16, 256], each tile in ring order.

    With b7..b0 the bits of a position, its row is (b1 b4 b3 b0) and its column (b2 b7 b6 b5).
    """
    rows, columns = matrix.shape[0] // TILE, matrix.shape[1] // TILE
    return matrix.reshape(rows, 2, 4, 2, columns, 2, 8).permute(0, 4, 6, 2, 5, 1, 3).reshape(rows, columns, POSITIONS)


def from_tiles(tiles: torch.Tensor) -> torch.Tensor:
    """[k/16, n/16, 256] -> [k, n], undoing `to_tiles`."""
    rows, columns, _ = tiles.shape
    split = tiles.reshape(rows, columns, 8, 4, 2, 2, 2)
    return split.permute(0, 5, 3, 6, 1, 4, 2).reshape(rows * TILE, columns * TILE)


@functools.cache
@torch.inference_mode(False)
def _state_places(width: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each position: the stored element before its state's last bit, the one that holds it, and the bits after."""
    ends = torch.arange(1, POSITIONS + 1, device=device) * width // TILE
    last = (ends - 1) // 16
    return (last - 1) % width ^ 1, last ^ 1, (-ends % 16).int()


def unpack_states(trellis: torch.Tensor) -> torch.Tensor:
    """int16 [..., 16 * bits] -> int16 [..., 256]: the state at each position."""
    earlier, later, spare = _state_places(trellis.shape[-1], trellis.device)
    both = _taken(trellis, earlier) << 16 | _taken(trellis, later) & 0xFFFF
    return (both >> spare).short()


def _taken(words: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """words[..., places] as int32. On a CPU, indexing takes four times as long."""
    return (words.gather(-1, places.expand(*words.shape[:-1], -1)) if words.is_cpu else words[..., places]).int()


@functools.cache
@torch.inference_mode(False)
def _element_places(width: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each stored element: the last state that ends in it and the next, and how far each is from lining up."""
    ends = torch.arange(1, POSITIONS + 2, device=device) * width // TILE
    element_ends = ((torch.arange(width, device=device) ^ 1) + 1) * 16
    before = torch.searchsorted(ends, element_ends, right=True) - 1
    short, over = element_ends - ends[before], ends[before + 1] - element_ends
    return before, (before + 1) % POSITIONS, short.int(), over.int()


def pack_states(states: torch.Tensor, bits: float) -> torch.Tensor:
    """[..., 256] tail-biting states -> int16 [..., 16 * bits]."""
    before, after, short, over = _element_places(int(bits * TILE), states.device)
    # Two neighbouring states cover the element, and agree where they overlap.
    return (_taken(states, before) << short | (_taken(states, after) & 0xFFFF) >> over).short()
