"""KL of a model whose keys and values are all rounded as ExLlamaV3 1.6.5 rounds them, simulated in torch.

python docs/figures/peer_cache.py MODEL TEXT BITS ROWS LENGTH LAST
"""

import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, DynamicCache

import tailbite
from tailbite.cache.codes import GROUP, rotate
from tailbite.evaluate.divergence import compare
from tailbite.evaluate.text import read_rows


class RoundingCache(DynamicCache):
    """Groups of 32 are rotated, and rounded to the centres of 2^bits equal cells between -peak and peak."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.middle = 1 << bits - 1

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: object, **kwargs: object) -> object:
        return super().update(self._rounded(keys), self._rounded(values), *args, **kwargs)

    def reset(self) -> None:
        """transformers 5.17 would only fill it with zeros."""
        self.layers.clear()

    def _rounded(self, x: torch.Tensor) -> torch.Tensor:
        groups = rotate(x).unflatten(-1, (-1, GROUP))
        peak = groups.abs().amax(-1, keepdim=True) + 1e-10
        cells = (groups / peak * self.middle).floor().clamp(-self.middle, self.middle - 1)
        return rotate(((cells + 0.5) / self.middle * peak.half()).flatten(-2))


if __name__ == "__main__":
    name, text, (bits, count, length, last) = sys.argv[1], Path(sys.argv[2]), map(int, sys.argv[3:])
    model = tailbite.load(name, dtype=torch.float32)
    rows = read_rows(text, AutoTokenizer.from_pretrained(name), count, length)
    print(compare(model, model, rows, cache=RoundingCache(bits), last=last).kl)
