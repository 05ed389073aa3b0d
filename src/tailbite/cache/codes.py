"""The 2 to 8-bit format, defined in plain torch.

A head is padded with zeros to whole groups of 32 values. Each group is rotated by a Hadamard matrix and stored as
32 codes and one signed fp16 scale: value = (code - 2^(bits-1)) * scale.

A width is a sum of planes of 8, 4, 2 and 1 bits, the widest first and holding the lowest bits of each code. A head's
int32 words are its planes one after another, and within a plane its groups. Values 2p and 2p + 1 of a group lie at the
same place in the low and the high half of a word, so one shift and one mask give a tensor core's pair of operands.
The narrow planes put a value in the same nibble as the 4-bit plane does, so planes are joined eight values at a time.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
LARGEST = 65504.0  # kernels multiply codes by scales in fp16, so a group's scale stops where its values would pass this
MARGIN = 2**-10  # by which the first of a steered pair must win. A padded head's pairs are equal, and would tie


def group_count(size: int) -> int:
    return -(-size // GROUP)


def planes(bits: int) -> list[tuple[int, int]]:
    """The (width, lowest bit) of each plane."""
    return [(width, bits & -2 * width) for width in (8, 4, 2, 1) if bits & width]


@cache
def _hadamard(dtype: torch.dtype, device: torch.device) -> Tensor:
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(GROUP)] for i in range(GROUP)]
    with torch.inference_mode(False):
        return torch.tensor(signs, dtype=dtype, device=device)


def rotate(x: Tensor) -> Tensor:
    """Pads [..., size] to whole groups and rotates each. The rotation is its own inverse."""
    if x.shape[-1] % GROUP:
        x = F.pad(x, (0, -x.shape[-1] % GROUP))
    return (x.reshape(-1, GROUP) @ _hadamard(x.dtype, x.device)).mul_(GROUP**-0.5).view(x.shape)


def shifts(width: int) -> list[int]:
    """The bit of its word at which each of a group's values starts, in a plane of this width."""
    pairs = [pair % 2 * 8 if width == 8 else pair % 4 * 4 + pair // 4 * width % 4 for pair in range(GROUP // 2)]
    return [place + half for place in pairs for half in (0, 16)]


def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.tensor(shifts(width)[: GROUP // width], dtype=torch.int32, device=device)


def pack(codes: Tensor, bits: int) -> Tensor:
    """int32 [..., 32 * groups] -> int32 [..., bits * groups]."""
    words = []
    for width, lowest in planes(bits):
        fields = (codes >> lowest & (1 << width) - 1).unflatten(-1, (-1, 32 // width))
        words.append((fields << _shifts(width, codes.device)).sum(-1, dtype=torch.int32))
    return torch.cat(words, -1)


def unpack(words: Tensor, bits: int) -> Tensor:
    """int32 [..., bits * groups] -> int32 [..., 32 * groups]."""
    groups = words.shape[-1] // bits
    codes = words.new_zeros(*words.shape[:-1], groups * GROUP)
    for width, lowest in planes(bits):
        plane = words[..., lowest * groups : (lowest + width) * groups, None]
        codes |= (plane >> _shifts(width, words.device) & (1 << width) - 1).flatten(-2) << lowest
    return codes


def _steered(wanted: Tensor, levels: Tensor, middle: int) -> Tensor:
    """Levels [..., 32] that put a group's error into its weaker 16 channels.

    The sums of rotated values i and i + 16 hold the first 16 channels, and their differences the others. If each half's
    error weighs as much as its energy, a pair's errors a and b cost a^2 + b^2 + 2abc, where c is the correlation of the
    pairs. Either value may make up for the other's error, and the one that saves more does.
    """

    def partners(x: Tensor) -> Tensor:
        return x.roll(GROUP // 2, -1)

    correlation = (wanted * partners(wanted)).sum(-1, keepdim=True) / wanted.square().sum(-1, keepdim=True).clamp(min=1)
    aims = wanted + correlation * partners(wanted - levels)
    moved = aims.round().clamp(-middle, middle - 1)
    savings = (aims - levels).square() - (aims - moved).square()
    savings[..., GROUP // 2 :] += MARGIN
    return moved.where(savings > partners(savings), levels)


def encode(x: Tensor, bits: int, *, steered: bool = False) -> tuple[Tensor, Tensor]:
    """[..., size] -> (int32 words [..., bits * groups], fp16 scales [..., groups]).

    `steered` suits centred keys: their spread leaves them strong where an error costs most. Readers need not know.
    """
    middle = 1 << bits - 1
    values = rotate(x.float()).unflatten(-1, (-1, GROUP))
    low, high = values.aminmax(dim=-1, keepdim=True)
    # There is one more level below zero than above, so the sign of the scale puts the largest value on that side.
    peak = torch.where(high > -low, high, low)
    wanted = (values * (-middle / peak)).nan_to_num(0, 0, 0)
    levels = wanted.round().clamp(-middle, middle - 1)
    levels = _steered(wanted, levels, middle) if steered else levels
    scales = (levels * values).sum(-1) / levels.square().sum(-1).clamp(min=1)
    scales = scales.clamp(-LARGEST / middle, LARGEST / middle)
    return pack(levels.flatten(-2).int() + middle, bits), scales.half()


def decode_rotated(words: Tensor, scales: Tensor) -> Tensor:
    """The stored values before they are rotated back: fp32 [..., 32 * groups]."""
    bits = words.shape[-1] // scales.shape[-1]
    levels = (unpack(words, bits) - (1 << bits - 1)).unflatten(-1, (-1, GROUP))
    return (levels * scales.float()[..., None]).flatten(-2)


def decode(words: Tensor, scales: Tensor, size: int) -> Tensor:
    """fp32 [..., size]."""
    return rotate(decode_rotated(words, scales))[..., :size]
