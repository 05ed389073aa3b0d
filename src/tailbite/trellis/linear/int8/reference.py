"""What an int8 product computes, in plain torch: the oracle of its kernels, and the means to measure its cost in KL."""

import torch
from torch import Tensor
from torch.nn import functional

from tailbite.trellis.format.codebooks import MUL1_OFFSET, MUL1_SLOPE
from tailbite.trellis.format.rotation import BLOCK, rotate
from tailbite.trellis.linear.int8.plan import PADDING, SAMPLES

_CLIP, _OUTLIER, _HEADROOM = 10, 8, 31  # see prepare.cu


def wide_steps(scaled: Tensor) -> Tensor:
    """Inputs times suh, [rows, in_features] -> for each 128, whether one is an outlier in half of the samples."""
    live = max(len(scaled) - PADDING, (len(scaled) + 1) // 2)
    sizes = scaled[(2 * torch.arange(SAMPLES) + 1) * live // (2 * SAMPLES)].abs()
    usual = sizes.minimum(_CLIP * sizes.mean(1, keepdim=True)).square().mean(1, keepdim=True).sqrt()
    outliers = (sizes > _OUTLIER * usual).sum(0) >= SAMPLES // 2
    return functional.pad(outliers, (0, -len(outliers) % BLOCK)).view(-1, BLOCK).any(1)


def rounded_product(x: Tensor, inner: Tensor, suh: Tensor, svh: Tensor) -> Tensor:
    """x [rows, in_features] times diag(suh) P Q P diag(svh), in x's type. `inner` is Q, decoded under mul1."""
    scaled, inner = x * suh[: x.shape[1]], inner.to(x.dtype)
    wide = wide_steps(scaled).repeat_interleave(BLOCK)
    rotated = rotate(functional.pad(scaled, (0, len(suh) - x.shape[1])))
    peak = torch.where(wide, rotated / _HEADROOM, rotated).abs().amax(1, keepdim=True)
    unit = peak.clamp_min(torch.finfo(torch.float32).tiny) / 127
    inputs = torch.where(wide, rotated, (rotated / unit).round() * unit)
    byte_sums = ((inner - MUL1_OFFSET) / MUL1_SLOPE).round()
    middles = ((byte_sums - 509) / 4).floor() * 4 + 510.5  # of the runs of four sums that share a byte
    return rotate(inputs @ torch.where(wide[:, None], inner, middles * MUL1_SLOPE + MUL1_OFFSET)) * svh
