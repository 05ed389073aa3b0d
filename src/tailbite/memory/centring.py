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


def estimate(keys: Tensor, values: Tensor, drift: Drift | None) -> tuple[Tensor, Tensor, Tensor]:
    """(key mean, key spread, value mean) [sequences, heads, size] from samples [sequences, tokens, heads, size]."""
    (mean, spread), values = _of_keys(_tamed(keys), drift), _tamed(values)
    variance, value_mean = torch.var_mean(values, 1, correction=0)
    power = value_mean.square()
    # A sample that repeats one token says nothing of the text to come. Nor does one with NaN, which fails this too.
    usable = variance.sum(-1, keepdim=True) > power.sum(-1, keepdim=True) / 100
    usable &= (mean + spread).isfinite().all(-1, keepdim=True)
    value_mean = value_mean * (power / (power + _VALUE_DOUBT * variance + 1e-30))
    return mean.where(usable, 0), spread.where(usable, 1), value_mean.where(usable, 0)


def _of_keys(keys: Tensor, drift: Drift | None) -> tuple[Tensor, Tensor]:
    """The mean is that of the text to come, and the spread weighs what is left of a key against the likely query."""

    def paired(x: Tensor) -> Tensor:
        return x if drift is None else (x + x[..., drift.partners]) / 2

    variance, present = torch.var_mean(keys, 1, correction=0)
    variance, power = paired(variance), paired(present.square())
    usual = variance.median(-1, keepdim=True).values + 1e-12
    learnt = 1 / (1 + (power / (_BIAS * usual)).square())
    mean = present * (power / (power + _KEY_DOUBT * variance + 1e-30))
    own = variance + usual / 4
    queries = own.sqrt() * usual.sqrt()
    if drift is not None:
        # A head whose keys vary less than RoPE alone would make them is not turned: some layers have no RoPE.
        swing = power * (drift.angles * keys.shape[1]).square().div(12).clamp(max=1)
        is_turned = swing.sum(-1, keepdim=True) <= 2 * variance.sum(-1, keepdim=True)
        # Averaged over positions that grow rarer exponentially, a turning mean is shorter and lies ahead.
        turn = is_turned * drift.angles * (drift.context * _MEAN_POSITION)
        mean = (mean + learnt * turn * mean[..., drift.partners]) / (1 + turn.square())
        queries = queries * (1 + is_turned / (1 + turn.square()))  # those that look far use channels that hardly turn
    left, queries = own + paired((present - mean).square()), queries + _SHARED * learnt * power
    spread = (left.log() - queries.log()) / 4  # this makes the error of the scores least
    return mean, (spread - spread.mean(-1, keepdim=True)).exp().clamp(1 / _WIDEST, _WIDEST)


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
