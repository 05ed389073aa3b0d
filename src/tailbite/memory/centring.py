"""The per-channel statistics of a sequence, estimated from a sample of its own early keys and values."""

import torch
from torch import Tensor

from tailbite.cache.formats import Width

# A sample's mean of values is shrunk toward 0, by half when its square is 1 / _DOUBT of the variance around it.
_DOUBT = 4.0
_ERROR: dict[Width, float] = {2: 0.122, 3: 0.0291, 4: 0.00715, 5: 0.00178}  # mean square, on unit Gaussian data
_WIDEST = 8.0  # the most that one channel is stretched or squeezed


def key_drift(rates: Tensor, size: int, context: int) -> Tensor:
    """fp32 [2, size]: the share of each channel's mean that lasts, and RoPE's angle for each token.

    RoPE turns the pair of channels (i, i + len(rates)) by `rates[i]` a token. Only a mean that hardly turns within the
    context can be taken off all keys alike.
    """
    angles = torch.nn.functional.pad(rates.float().repeat(2), (0, size - 2 * len(rates)))
    return torch.stack([1 / (1 + (angles * context / 4) ** 4), angles])


def estimate(keys: Tensor, values: Tensor, drift: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """(key mean, key spread, value mean) [sequences, heads, size] from samples [sequences, tokens, heads, size]."""
    keys, values = _tamed(keys), _tamed(values)
    variance, mean = torch.var_mean(keys, 1, correction=0)
    if drift is not None:
        lasting, angles = drift
        # A head whose keys vary less than RoPE alone would make them is not turned: some layers have no RoPE.
        swing = mean.square() * (angles * keys.shape[1]).square().div(12).clamp(max=1)
        still = swing.sum(-1, keepdim=True) > 2 * variance.sum(-1, keepdim=True)
        kept = mean * torch.where(still, 1.0, lasting)
        variance, mean = variance + (mean - kept).square(), kept
        if keys.shape[3] % 2 == 0:
            variance = (variance + variance.roll(keys.shape[3] // 2, -1)) / 2
    # The fourth root of the variance would be best if all channels of a query were equally strong, but the channels
    # that are strong in keys tend to be so in queries.
    spread = (variance + variance.median(-1, keepdim=True).values / 4 + 1e-12).log() / 8
    spread = (spread - spread.mean(-1, keepdim=True)).exp().clamp(1 / _WIDEST, _WIDEST)
    variance, value_mean = torch.var_mean(values, 1, correction=0)
    power = value_mean.square()
    # A sample that repeats one token says nothing of the text to come. Nor does one with NaN, which fails this too.
    usable = variance.sum(-1, keepdim=True) > power.sum(-1, keepdim=True) / 100
    usable &= (mean + spread).isfinite().all(-1, keepdim=True)
    value_mean = value_mean * (power / (power + _DOUBT * variance + 1e-30))
    return mean.where(usable, 0), spread.where(usable, 1), value_mean.where(usable, 0)


def gain(width: Width) -> float:
    """The factor by which a row is lengthened before it is rounded to this width.

    A scale fitted by least squares shrinks a row by its share of error, so exact tokens would draw too much attention.
    Undoing two thirds of that measures best: the noise in the scores favours the packed tokens by the rest.
    """
    return (1 - _ERROR[width]) ** (-2 / 3) if width in _ERROR else 1.0


def _tamed(sample: Tensor) -> Tensor:
    """Each channel's two extremes are moved in to their neighbours, so that one wild token does not shift the rest."""
    ordered = sample.float().sort(1).values
    return ordered.clamp(ordered[:, 1:2], ordered[:, -2:-1])
