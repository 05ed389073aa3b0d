"""Linear modules that a checkpoint stores as several layers, each with its own rotations and scales."""

from collections.abc import Sequence

import torch
from torch import nn


class JoinedLinear(nn.Module):
    """Layers that read the same input, with their outputs side by side: a fused projection or a sliced wide one."""

    def __init__(self, parts: Sequence[nn.Module], in_features: int, out_features: int) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([part(x) for part in self.parts], dim=-1)


class SummedLinear(nn.Module):
    """Layers that each read a slice of the input, with their outputs summed: the down projection of a sliced MLP."""

    def __init__(self, parts: Sequence[nn.Module], widths: Sequence[int], out_features: int) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.widths = list(widths)
        self.in_features, self.out_features = sum(widths), out_features

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pieces = x.split(self.widths, dim=-1)
        return torch.stack([part(piece) for part, piece in zip(self.parts, pieces, strict=True)]).sum(0)


class GroupedLinear(nn.Module):
    """A layer for each group of the input: [..., groups, inputs] -> [..., groups, outputs of one layer]."""

    def __init__(self, parts: Sequence[nn.Module], in_features: int, out_features: int) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack([part(group) for part, group in zip(self.parts, x.unbind(-2), strict=True)], dim=-2)
