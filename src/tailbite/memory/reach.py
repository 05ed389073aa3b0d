"""Which layers look far back, found from their weights, and the bits that the others give them in a cache of 3 bits.

A head that finds a fact at any distance must keep its keys in the channels that RoPE hardly turns. Few layers have
such heads, and their errors cause most of what a cache loses.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailbite.cache.formats import Bits, Width, parse_bits
from tailbite.memory.centring import Drift
from tailbite.memory.needs import PageNeeds

# Attention reads 2 and 4 bits at least as fast as 3. From 4 bits on a trade would slow it, and 2 have none to give.
_TRADING = 3
_TRIALS = 64  # they tell a reach to within about 5%
_QUICK = 1 / 256  # radians a token
_TRAINED = 1.25  # keys that RoPE has not shaped have a reach of about 1, which says nothing of how far they are read
_WORTH = 4 / 3  # times the giver's reach, for a bit to go to a layer's keys. Its values need twice that


def trials_for(bits: Bits) -> int:
    """On how many rows of noise the layers' projections must be tried before a cache of these widths is made."""
    widths = parse_bits(bits)
    return _TRIALS if widths == (_TRADING, _TRADING) else int(widths != (16, 16))


def reach_of(keys: Tensor, drift: Drift | None, gains: Tensor | None) -> float:
    """The variance of slow channels over that of quick ones, in the head where it is largest. 0 if it cannot be told.

    `keys` [rows, heads, size] are answers to noise, and their norm has the weights `gains`, for one head or for all.
    """
    if drift is None or len(keys) < _TRIALS:
        return 0.0
    variances, quick = keys.detach().to("cpu", torch.float64).var(0), drift.angles.cpu().abs() > _QUICK
    if gains is not None:
        variances *= gains.detach().to(variances).view(-1, len(quick)).square()
    return float((variances[:, ~quick].mean(1) / variances[:, quick].mean(1)).nan_to_num(0, 0, 0).max())


def traded(layers: Sequence[PageNeeds], widths: Sequence[tuple[Width, Width]]) -> list[tuple[Width, Width]]:
    """The widths after the layers of least reach have each given a bit of their values to those of most.

    Only layers that keep the same tokens in rows of one size take part, so the cache is as large as before.
    """
    able = [n for n, each in enumerate(layers) if each.reach >= _TRAINED and not each.window]
    able = [n for n in able if widths[n] == (_TRADING, _TRADING) and _row(layers[n]) == _row(layers[able[0]])]
    takers = sorted(((layers[n].reach / (1 + side), n, side) for n in able for side in (0, 1)), reverse=True)
    found = list(map(list, widths))
    for (claim, taker, side), giver in zip(takers, sorted(able, key=lambda n: layers[n].reach), strict=False):
        if claim >= _WORTH * layers[giver].reach:
            found[taker][side], found[giver][1] = _TRADING + 1, _TRADING - 1
    return [(key, value) for key, value in found]


def _row(layer: PageNeeds) -> tuple[int, int, int]:
    return layer.heads, layer.key_size, layer.value_size
