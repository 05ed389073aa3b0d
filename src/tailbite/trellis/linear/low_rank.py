"""Low-rank updates, as a LoRA adapter makes them: the definition, and the modules that add one to another module."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tailbite.trellis.format.rotation import padded

RANK_MULTIPLE = 4


class Update(NamedTuple):
    """Adds (x down^T) up to a layer's outputs. Both are contiguous and of one type, and are padded with zeros."""

    down: Tensor  # [a multiple of RANK_MULTIPLE, in_features]
    up: Tensor  # [the same, out_features padded as a packed layer's are]

    def to(self, dtype: torch.dtype) -> "Update":
        return self if self.down.dtype == dtype else Update(self.down.to(dtype), self.up.to(dtype))


def add_updates(y: Tensor, x: Tensor, updates: Sequence[Update | None], widths: Sequence[int]) -> Tensor:
    """y holds, side by side, the outputs of layers so wide for the rows x. It is written over."""
    for update, out in zip(updates, y.split(list(widths), 1), strict=True):
        if update:
            down, up = update.to(x.dtype)
            out.addmm_(x @ down.T, up[:, : out.shape[1]])
    return y


class AdaptedLinear(nn.Module):
    """base(x) + (x down^T) up, for down [rank, in_features] and up [rank, out_features].

    The update stays apart from plain weights too, since much of it would be lost in their rounding to 16 bits.
    """

    down: Tensor
    up: Tensor

    def __init__(self, base: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.base, self.in_features, self.out_features = base, down.shape[1], up.shape[1]
        ranks, columns = -len(down) % RANK_MULTIPLE, padded(self.out_features) - self.out_features
        self.register_buffer("down", functional.pad(down, (0, 0, 0, ranks)).contiguous())
        self.register_buffer("up", functional.pad(up, (0, columns, 0, ranks)).contiguous())

    @property
    def update(self) -> Update:
        return Update(self.down, self.up)

    @property
    def weight(self) -> Tensor:
        """A matrix with no rows. Code may ask it for its device and type, but cannot multiply without the update."""
        return self.down[:0]

    def forward(self, x: Tensor) -> Tensor:
        y, (down, up) = self.base(x), self.update.to(x.dtype)
        inner = functional.linear(x, down).reshape(-1, len(down))
        return torch.addmm(y.reshape(-1, self.out_features), inner, up[:, : self.out_features]).view(y.shape)

    def extra_repr(self) -> str:
        return f"rank={len(self.down)}"


class AdaptedEmbedding(nn.Module):
    """base(ids) + table[ids] up, for table [tokens, rank] and up [rank, embedding_dim]."""

    table: Tensor
    up: Tensor

    def __init__(self, base: Any, table: Tensor, up: Tensor) -> None:
        super().__init__()
        self.base, self.num_embeddings, self.embedding_dim = base, len(table), up.shape[1]
        self.register_buffer("table", table.contiguous())
        self.register_buffer("up", up.contiguous())

    @property
    def weight(self) -> Tensor:
        return self.base.weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.base(ids) + functional.embedding(ids, self.table) @ self.up

    def extra_repr(self) -> str:
        return f"rank={len(self.up)}"
