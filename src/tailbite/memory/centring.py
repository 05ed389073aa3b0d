"""The per-channel statistics of a sequence, estimated from a sample of its own early keys and values."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.cache.formats import Width

# A sample's mean is shrunk toward 0, by half when its square is so many times the variance around it.
_KEY_DOUBT, _VALUE_DOUBT = 0.3, 4.0
# Trained queries are strong where the keys are, and have about this share of the square of the keys' mean.
_SHARED = 0.6
# A mean whose square is so many usual variances is a bias. It tells nothing of the queries, and looking ahead with it
# would drown a short text.
_BIAS = 1000.0
# A trained model parks its attention on the first token and on delimiters, whose keys lack the others' mean. Taking it
# off would give those few the largest errors. So this share stays, if the first key lacks a quarter of it or more.
_STAYING, _LACKING = 0.45, 1 / 4
_MEAN_POSITION = 1 / 4  # of a key, as a share of the model's context
_ERROR: dict[Width, float] = {2: 0.122, 3: 0.0291, 4: 0.00715, 5: 0.00178}  # mean square, on unit Gaussian data
_WIDEST = 8.0  # the most that one channel is stretched or squeezed


class Drift(NamedTuple):
    """How RoPE moves the keys of a model with this `context`."""

    angles: Tensor  # fp32 [size]: a token adds so much of its partner to each channel
    partners: Tensor  # [size]
    context: int

    @classmethod
    def of(
        cls,
        rates: Tensor,
        size: int,
        context: int,
        device: torch.device,
        quarter: Callable[[Tensor], Tensor] | None = None,
    ) -> "Drift":
        """`quarter` turns all pairs by a right angle. Without it, channel i turns toward channel i + len(rates)."""
        own = torch.arange(2 * len(rates), device="cpu")
        turned = quarter(own + 1) if quarter else (own + 1).roll(len(rates)) * (2 * (own >= len(rates)) - 1)
        partners = torch.cat([turned.abs() - 1, torch.arange(len(own), size, device="cpu")])
        pairs = own.minimum(partners[own]).unique(return_inverse=True)[1]
        angles = torch.cat([rates[pairs] * turned.sign().to(rates.device), rates.new_zeros(size - len(own))])
        return cls(angles.to(device, torch.float32), partners.to(device), context)


def estimate(keys: Tensor, values: Tensor, first_key: Tensor, drift: Drift | None) -> tuple[Tensor, Tensor, Tensor]:
    """(key mean, key spread, value mean) [sequences, heads, size] from samples [sequences, tokens, heads, size]."""
    (mean, spread), values = _of_keys(_tamed(keys), first_key.float(), drift), _tamed(values)
    variance, value_mean = torch.var_mean(values, 1, correction=0)
    power = value_mean.square()
    # A sample that repeats one token says nothing of the text to come. Nor does one with NaN, which fails this too.
    usable = variance.sum(-1, keepdim=True) > power.sum(-1, keepdim=True) / 100
    usable &= (mean + spread).isfinite().all(-1, keepdim=True)
    value_mean = value_mean * (power / (power + _VALUE_DOUBT * variance + 1e-30))
    return mean.where(usable, 0), spread.where(usable, 1), value_mean.where(usable, 0)


def _of_keys(keys: Tensor, first: Tensor, drift: Drift | None) -> tuple[Tensor, Tensor]:
    """The mean is that of the text to come, and the spread weighs what is left of a key against the likely query."""

    def paired(x: Tensor) -> Tensor:
        return x if drift is None else (x + x[..., drift.partners]) / 2

    variance, present = torch.var_mean(keys, 1, correction=0)
    variance, power = paired(variance), paired(present.square())
    usual = variance.median(-1, keepdim=True).values + 1e-12
    learnt = 1 / (1 + (power / (_BIAS * usual)).square())
    mean = present * (power / (power + _KEY_DOUBT * variance + 1e-30))
    own = variance + usual / 4
    queries, lasting = own.sqrt() * usual.sqrt(), mean
    if drift is not None:
        # A head whose keys vary less than RoPE alone would make them is not turned: some layers have no RoPE.
        swing = power * (drift.angles * keys.shape[1]).square().div(12).clamp(max=1)
        is_turned = swing.sum(-1, keepdim=True) <= 2 * variance.sum(-1, keepdim=True)
        # Averaged over positions that grow rarer exponentially, a turning mean is shorter and lies ahead.
        turn = is_turned * drift.angles * (drift.context * _MEAN_POSITION)
        lasting = mean / (1 + turn.square())
        mean = lasting + learnt * turn * lasting[..., drift.partners]
        queries = queries * (1 + is_turned / (1 + turn.square()))  # those that look far use channels that hardly turn
    mean = mean * (1 - _STAYING * (_lacking(first, present, lasting, usual) / _LACKING).clamp(0, 1))
    left, queries = own + paired((present - mean).square()), queries + _SHARED * learnt * power
    spread = (left.log() - queries.log()) / 4  # this makes the error of the scores least
    return mean, (spread - spread.mean(-1, keepdim=True)).exp().clamp(1 / _WIDEST, _WIDEST)


def _lacking(key: Tensor, mean: Tensor, lasting: Tensor, variance: Tensor) -> Tensor:
    """The share of the mean that a key lacks in the direction of its lasting part, beyond what chance would give."""
    whole, found, power = ((lasting * each).sum(-1, keepdim=True) for each in (mean, key, lasting))
    return (whole - found - 2 * (variance * power).sqrt()) / (whole + 1e-30)


def gains(widths: tuple[Width, Width]) -> tuple[float, float]:
    """The factors by which keys and values are lengthened before they are rounded to these widths.

    A scale fitted by least squares shrinks a row by its share of error. Keys get all of that back, since flatter scores
    confuse one far fact with another. For values, two thirds of it measure best.
    """
    key, value = (1 / (1 - _ERROR.get(width, 0.0)) for width in widths)
    return key, value ** (2 / 3)


def _tamed(sample: Tensor) -> Tensor:
    """Each channel's two extremes are moved in to their neighbours, so that one wild token does not shift the rest."""
    ordered = sample.float().sort(1).values
    return ordered.clamp(ordered[:, 1:2], ordered[:, -2:-1])
