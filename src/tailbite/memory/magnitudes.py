"""Keys and values that a few bits would serve badly, found from a layer's weights before it runs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tailbite.cache.codes import GROUP, LARGEST
from tailbite.cache.formats import Width

_HARMLESS_OFFSET = 10.0  # rounding so much with the rest of a group at most doubles the KL
_HARMLESS_SHARPNESS = 8.0  # most trained layers have 1 to 6, and those whose scores grew without bound 10 to 50
_MAGNIFYING = 4  # extra bits; a layer that needs so many magnifies the errors of the layers before it
_HEADROOM = 32.0  # the largest number of a long text, over the root mean square of a head's answer to noise
_FP8_LARGEST = 448.0
_MOST_LIFT = 256.0  # queries are divided by it, and must stay in the range of fp16


class Magnitudes(NamedTuple):
    """`offset` is the energy of a head's constant part over that of the rest of a group of channels, in the worst
    head. `turned_offset` counts only what RoPE moves about, which centring cannot take off. `sharpness` is the
    standard deviation of the scores in the worst head, which is the factor by which they magnify a key's error.

    In a `latent` layer the values are normed latents, and the keys are the short ones that all heads share.
    """

    offset: float = 0.0
    turned_offset: float = 0.0
    key_peak: float = 0.0
    value_peak: float = 0.0
    latent: bool = False
    sharpness: float = 0.0

    def scales(self, widths: tuple[Width, Width]) -> tuple[float, float]:
        """Powers of two that bring keys and values into the range of their pages and of fp16 copies."""
        if self.latent and widths[1] == "fp8" and self.value_peak:  # latents may be too small for FP8 as well
            return 1.0, 2.0 ** math.floor(math.log2(min(_FP8_LARGEST / self.value_peak, _MOST_LIFT)))
        limits = (_FP8_LARGEST if width == "fp8" else LARGEST for width in widths)
        key, value = (
            max(peak / limit, 1) for peak, limit in zip((self.key_peak, self.value_peak), limits, strict=True)
        )
        return 2.0 ** -math.ceil(math.log2(key)), 2.0 ** -math.ceil(math.log2(value))


def _lacking(offset: float) -> int:
    """A group's rounding error grows with its energy, and each bit takes three quarters of that error off."""
    return math.ceil(math.log(max(offset / _HARMLESS_OFFSET, 1), 4))


def _wider(width: Width, more: int) -> Width:
    if not more or width == 16:
        return width
    return 16 if width == "fp8" or width + more > 8 else width + more


def _finer(width: Width, more: int) -> Width:
    """It stops at 8 bits, which are finer than FP8: the next width takes twice the room."""
    if not more or width == 16:
        return width
    return 8 if width == "fp8" else min(width + more, 8)


def _for_sharpness(key: Width, value: Width, sharpness: float) -> tuple[Width, Width]:
    """Each bit halves a key's error."""
    more = math.ceil(math.log2(max(sharpness / _HARMLESS_SHARPNESS, 1)))
    return _finer(key, more), _finer(value, more // 3)


def layer_widths(
    layers: Sequence[Magnitudes], bits: tuple[Width, Width], *, centred: bool
) -> list[tuple[Width, Width]]:
    """`bits`, and more in each layer whose keys have an offset that stays in its pages, or whose scores are sharp.

    Such a layer attends to few tokens, whose errors do not average out, so its values gain a bit for every three.
    A latent is both key and value, and takes the wider of the two. The key beside it is short, and is not rounded.
    """
    last = max((n for n, each in enumerate(layers) if _lacking(each.turned_offset) >= _MAGNIFYING), default=0)
    lacking = [_lacking(each.turned_offset if centred else each.offset) for each in layers]
    widest = max(bits, key=lambda width: 7.5 if width == "fp8" else width)
    return [
        (16, widest)
        if each.latent
        else _for_sharpness(
            _wider(bits[0], max(more, n < last)), _wider(bits[1], max(more // 3, n < last)), each.sharpness
        )
        for n, (each, more) in enumerate(zip(layers, lacking, strict=True))
    ]


def of_latents(weight: Tensor | None) -> Magnitudes:
    """From the weight of their RMS norm, if they are to be rounded. Taking off a mean may double their peak."""
    peak = 0.0 if weight is None else 2 * math.sqrt(len(weight)) * float(weight.nan_to_num(0, 0, 0).abs().max())
    return Magnitudes(value_peak=peak, latent=True)


def key_norm_of(attention: nn.Module | None) -> nn.Module | None:
    """Of an attention module of transformers or of vLLM."""
    found = (getattr(attention, name, None) for name in ("k_norm", "k_layernorm", "key_layernorm", "qk_norm"))
    return next((each for each in found if isinstance(each, nn.Module) and not isinstance(each, nn.Identity)), None)


def noise_like(weight: Tensor, width: int, trials: int = 1) -> Tensor:
    """[trials + 1, width]. The first two rows are opposite: a linear layer's mean answer to them is its constant."""
    rows = torch.randn(trials, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return torch.cat([-rows[:1], rows]).to(weight.device, weight.dtype)


def measure(answers: Sequence[Tensor], scale: float | None, turning: Tensor | None, *, normed: bool) -> Magnitudes:
    """From the queries, keys and values before RoPE, each [rows, heads, size], that a layer makes of `noise_like`.

    `scale` is that of `tailbite.attend`. `turning` [size] is RoPE's angle for each channel over the whole context.
    `normed` queries and keys pass a head norm next.
    """
    queries, keys, values = (each[:2].detach().to("cpu", torch.float64).nan_to_num(0, 0, 0) for each in answers)
    offsets = keys.mean(0).square()
    usual = GROUP * _variances(keys).clamp(min=1e-30)
    moved = 0.0 if turning is None else (turning.cpu().square() / 3).clamp(max=1)
    whole, turned = (float((each.sum(1) / usual).max()) for each in (offsets, offsets * moved))
    if normed:
        return Magnitudes(whole, turned, value_peak=_peak(values))
    powers = queries.square().sum(2).mean(0).view(keys.shape[1], -1).mean(1)  # of the queries that share a key head
    sharpness = (scale or keys.shape[2] ** -0.5) * float((powers * _variances(keys)).max().sqrt())
    return Magnitudes(whole, turned, _peak(keys), _peak(values), sharpness=sharpness)


def _variances(answers: Tensor) -> Tensor:
    """Of each head, around its constant part."""
    return (answers - answers.mean(0)).square().mean((0, 2))


def _peak(answers: Tensor) -> float:
    return float(answers.mean(0).abs().max() + _HEADROOM * _variances(answers).max().sqrt())
