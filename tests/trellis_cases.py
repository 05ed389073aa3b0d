"""Random trellis layers, and the comparison that the linear kernels' tests share."""

import torch

from tailbite.trellis.format.codebooks import CODEBOOKS
from tailbite.trellis.format.packing import allowed_rates
from tailbite.trellis.format.reference import linear_reference
from tailbite.trellis.format.rotation import padded
from tailbite.trellis.linear.module import TrellisLinear

FORMATS = [(codebook, bits) for codebook in CODEBOOKS for bits in allowed_rates(codebook)]

# Twice the rounding of the output type, and a floor for fp32 set by the codebooks' own fp16 rounding.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-3, torch.bfloat16: 4e-3}


def random_trellis(k, n, bits):
    return torch.randint(-(2**15), 2**15, (k // 16, n // 16, int(16 * bits)), dtype=torch.int16)


def random_layer(in_features, out_features, bits, codebook, bias=False):
    k, n = padded(in_features), padded(out_features)
    return TrellisLinear(
        random_trellis(k, n, bits),
        (torch.randn(k) / k**0.5).half(),
        ((torch.rand(n) + 0.5) * torch.randn(n).sign()).half(),
        codebook=codebook,
        bias=torch.randn(n).half() if bias else None,
        in_features=in_features,
        out_features=out_features,
    )


def operands(layer):
    return layer.trellis, layer.suh, layer.svh, layer.bias, layer.codebook, layer.out_features


def assert_matches_reference(y, x, layer):
    """Bounds each row's RMS error and its worst one, both relative to the row's RMS."""
    expected = linear_reference(x, *operands(layer))
    assert (y.shape, y.dtype) == (expected.shape, x.dtype)
    error = (y - expected) / expected.square().mean(-1, keepdim=True).sqrt()
    assert error.square().mean(-1).sqrt().max() < TOLERANCE[x.dtype]
    assert error.abs().max() < 8 * TOLERANCE[x.dtype]
