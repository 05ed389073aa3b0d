"""The format's definition in plain torch: the oracle of the kernels' tests, on any device."""

import torch

from tailbite.trellis.format.codebooks import decode_states
from tailbite.trellis.format.packing import from_tiles, unpack_states
from tailbite.trellis.format.rotation import rotate


def decode_inner(trellis: torch.Tensor, codebook: str) -> torch.Tensor:
    """int16 [k/16, n/16, 16 * bits] -> Q, fp16 [k, n]."""
    return from_tiles(decode_states(unpack_states(trellis), codebook))


def decode_weight(
    trellis: torch.Tensor, suh: torch.Tensor, svh: torch.Tensor, codebook: str, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """W = diag(suh) P Q P diag(svh), [k, n], computed in `dtype`."""
    inner = decode_inner(trellis, codebook).to(dtype)
    return rotate(rotate(inner, 0), 1).mul_(suh[:, None]).mul_(svh)


def linear_reference(
    x: torch.Tensor,
    trellis: torch.Tensor,
    suh: torch.Tensor,
    svh: torch.Tensor,
    bias: torch.Tensor | None,
    codebook: str,
    out_features: int,
) -> torch.Tensor:
    """x W + bias in float64. x may be narrower than the padded k."""
    scaled = torch.nn.functional.pad(x.double(), (0, len(suh) - x.shape[-1])) * suh
    y = rotate(rotate(scaled) @ decode_inner(trellis, codebook).double()) * svh
    return (y if bias is None else y + bias)[..., :out_features]
