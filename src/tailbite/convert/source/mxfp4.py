"""MXFP4, in which GPT-OSS's experts are published: 32 values of 4 bits share one power of two."""

import torch

GROUP = 32
SUFFIXES = "_blocks", "_scales"  # after the name of a stack of experts
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of E2M1, whose highest bit is the sign


def decode(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """uint8 [rows, groups, 16], low halves first, and E8M0 bytes [rows, groups] -> bf16 [rows, 32 groups], exactly."""
    values = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], device=blocks.device)
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)
    factors = scales.view(torch.float8_e8m0fnu).float()  # the byte 255 is NaN
    return values[codes.int()].mul_(factors[..., None]).flatten(-2).bfloat16()
