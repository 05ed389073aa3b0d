"""An embedding table whose rows are trellis-coded, and are decoded as they are looked up.

A row is cut into groups of 256 channels. Each group is one ring of the mul1 codebook: an fp16 scale, and then each
position's fresh bits, the least significant first. The group is signs * (scale * the ring's values, rotated).
"""

from collections.abc import Callable
from typing import Self

import torch
from torch.nn import functional

from tailbite.errors import InputError
from tailbite.trellis.format.codebooks import decode_states
from tailbite.trellis.format.packing import WHOLE_RATES
from tailbite.trellis.format.rotation import rotate
from tailbite.trellis.linear.packed_module import PackedModule

GROUP = 256
_DECODED_AT_ONCE = 1 << 21  # values; bounds the temporaries of a long prompt


def ring_words(bits: int) -> int:
    return 1 + GROUP * bits // 16


def decode_rows(rows: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
    """int16 [rows, groups * (1 + 16 * bits)], fp16 [groups, 256] -> fp32 [rows, groups * 256]."""
    rings = rows.unflatten(1, (len(signs), -1))
    bits = (rings.shape[2] - 1) * 16 // GROUP
    scales, words = rings[..., :1].view(torch.float16), rings[..., 1:].int() & 0xFFFF
    starts = torch.arange(GROUP, dtype=torch.int32, device=rows.device) * bits
    pairs = words | words.roll(-1, -1) << 16  # a position's bits may run on into the next word
    states = pairs.index_select(-1, starts >> 4) >> (starts & 15) & (1 << bits) - 1
    known = 1  # positions whose bits each state holds; those that pass bit 15 are not read
    while known * bits < 16:
        states = states | states.roll(known, -1) << known * bits
        known *= 2
    with torch.autocast(rows.device.type, enabled=False):
        low, high = rotate(decode_states(states, "mul1").float() * scales).chunk(2, -1)
    return (torch.cat([low + high, low - high], -1) * 0.5**0.5 * signs).flatten(1)


class TrellisEmbedding(PackedModule):
    """trellis: int16 [tokens, groups * (1 + 16 * bits)]; signs: fp16 [groups, 256]. Rows are multiplied by `scale`."""

    trellis: torch.Tensor
    signs: torch.Tensor
    codebook = "mul1"

    def __init__(
        self, trellis: torch.Tensor, signs: torch.Tensor, embedding_dim: int, *, dtype: torch.dtype, scale: float = 1.0
    ) -> None:
        super().__init__()
        groups = -(-embedding_dim // GROUP)
        if signs.dtype != torch.float16 or signs.shape != (groups, GROUP):
            raise InputError(f"signs must be float16 [{groups}, {GROUP}], not {signs.dtype} {list(signs.shape)}")
        rates = {groups * ring_words(int(bits)): bits for bits in WHOLE_RATES}
        if trellis.dtype != torch.int16 or trellis.dim() != 2 or trellis.shape[1] not in rates:
            raise InputError(
                f"trellis must be int16 [tokens, {groups} * (1 + 16 * bits)] with 1 to 8 bits, "
                f"not {trellis.dtype} {list(trellis.shape)}"
            )
        self.num_embeddings, self.embedding_dim = len(trellis), embedding_dim
        self.bits, self.dtype, self.scale = rates[trellis.shape[1]], dtype, scale
        self.register_buffer("trellis", trellis.detach().contiguous())
        self.register_buffer("signs", signs.detach().contiguous())

    @property
    def weight(self) -> torch.Tensor:
        """A table with no rows, for code that asks an embedding for its device, its type or its width."""
        return self.trellis.new_empty(0, self.embedding_dim, dtype=self.dtype)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(self.weight).dtype
        return super()._apply(fn, recurse)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = functional.embedding(ids.flatten(), self.trellis)
        y = rows.new_empty(len(rows), self.embedding_dim, dtype=self.dtype)
        step = -(-_DECODED_AT_ONCE // self.signs.numel())
        for start in range(0, len(rows), step):
            y[start : start + step] = decode_rows(rows[start : start + step], self.signs)[:, : self.embedding_dim]
        if self.scale != 1:  # rounded to the model's type first, as in transformers
            y *= torch.tensor(self.scale, dtype=self.dtype, device="cpu").item()
        return y.view(*ids.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits:g}"
