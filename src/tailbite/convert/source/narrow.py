"""The narrow formats in which weights are published: FP8 with a scale for each block, and MXFP4."""

import torch

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FP4 = (torch.uint8, torch.int8)  # two E2M1 codes a byte, the first in the low half
FP4_GROUP = 32  # values that share one power of two
E8M0 = torch.float8_e8m0fnu  # a power of two; the byte 255 is NaN
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of E2M1, whose highest bit is the sign


def from_fp4(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Each row's bytes, in any shape, and E8M0 bytes [rows, groups] -> bf16 [rows, 32 groups], which is exact."""
    values = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], device=packed.device)
    pairs = packed.view(torch.uint8).reshape(*scales.shape, -1)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return values[codes.int()].mul_(scales.view(E8M0).float()[..., None]).flatten(-2).bfloat16()


def repeats(scale: torch.Tensor, shape: tuple[int, ...], stated: object) -> list[int]:
    """The rows and columns that one scale of FP8 covers: the whole matrix, a row, a weight or a block. Or nothing.

    stated: the block's size in config.json.
    """
    if scale.dim() > 2 or not scale.numel():
        return []
    counts = (*scale.shape, 1, 1)[:2]
    even = [max(size // count, 1) for size, count in zip(shape, counts, strict=True)]
    for block in (stated if isinstance(stated, list) and len(stated) == 2 else even, even):
        valid = all(type(n) is int and n > 0 for n in block)
        if valid and tuple(-(-size // n) for size, n in zip(shape, block, strict=True)) == counts:
            return [min(size, n) for size, n in zip(shape, block, strict=True)]
    return []


def spread(scale: torch.Tensor, shape: tuple[int, ...], stated: object) -> torch.Tensor:
    """The fp32 scale of each weight of an FP8 matrix, or of a stack of them."""
    if len(shape) == 3:
        each = scale if scale.shape[:1] == shape[:1] else scale.expand(shape[0], *scale.shape)
        return torch.stack([spread(one, shape[1:], stated) for one in each])
    rows, columns = repeats(scale, shape, stated)
    grid = scale.float().reshape((*scale.shape, 1, 1)[:2])
    return grid.repeat_interleave(rows, 0)[: shape[0]].repeat_interleave(columns, 1)[:, : shape[1]]
