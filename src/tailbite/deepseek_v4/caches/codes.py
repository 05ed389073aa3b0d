"""The FP8 codes and their scales in plain torch: the definition that the kernels are tested against."""

import torch
from torch import Tensor

LARGEST_CODE = 448.0
SMALLEST_PEAK = 1e-4

KEY_SIZE, INDEXER_SIZE = 512, 128
ROPE_SIZE = 64  # the last dimensions of either vector
CODED_SIZE = KEY_SIZE - ROPE_SIZE
KEY_GROUP = 64  # dimensions that share a scale

# What an indexer record's four scale bytes hold: a power of two as a float32, peak / 448 as a float32, or the
# power's biased exponent four times.
SCALE_FORMATS = ("ue8m0", "float32", "mxfp8")


def _peaks(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK)


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)


def _codes(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales).clamp(-LARGEST_CODE, LARGEST_CODE).to(torch.float8_e4m3fn)


def quantize(groups: Tensor) -> tuple[Tensor, Tensor]:
    """float32 [..., group] -> e4m3 [..., group] and float32 [..., 1], the least power of two that fits the peak."""
    # 448 is 1.75 * 2^8: the addition carries into the exponent exactly when the mantissa is above 1.75.
    scales = _power_of_two((_peaks(groups).view(torch.int32).long() + 0x1FFFFF >> 23) - 8)
    return _codes(groups, scales), scales


def _exponents(scales: Tensor) -> Tensor:
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


def encode_keys(rows: Tensor) -> tuple[Tensor, Tensor]:
    """bf16 [n, 512] -> the records' values uint8 [n, 576] and scales uint8 [n, 8]."""
    codes, scales = quantize(rows[:, :CODED_SIZE].float().unflatten(1, (-1, KEY_GROUP)))
    values = torch.cat([codes.view(torch.uint8).flatten(1), rows[:, CODED_SIZE:].contiguous().view(torch.uint8)], 1)
    return values, torch.nn.functional.pad(_exponents(scales[..., 0]), (0, 1))


def decode_keys(values: Tensor, scales: Tensor) -> Tensor:
    """uint8 [n, 576] and [n, 8] -> bf16 [n, 512], exactly."""
    codes = values[:, :CODED_SIZE].view(torch.float8_e4m3fn).float().unflatten(1, (-1, KEY_GROUP))
    coded = (codes * _power_of_two(scales[:, :-1, None])).flatten(1).bfloat16()
    return torch.cat([coded, values[:, CODED_SIZE:].contiguous().view(torch.bfloat16)], 1)


def encode_indexer_keys(rows: Tensor, scale_format: str = "ue8m0") -> tuple[Tensor, Tensor]:
    """bf16 or fp16 [n, 128] -> the records' values uint8 [n, 128] and scales uint8 [n, 4]."""
    groups = rows.float().contiguous()
    if scale_format == "float32":
        peaks = _peaks(groups)
        scales = peaks / torch.full_like(peaks, LARGEST_CODE)  # by a scalar, a GPU would multiply by the reciprocal
        codes = _codes(groups, scales)
    else:
        codes, scales = quantize(groups)
    stored = _exponents(scales).expand(-1, 4) if scale_format == "mxfp8" else scales.view(torch.uint8)
    return codes.view(torch.uint8), stored


def decode_indexer_keys(values: Tensor, scales: Tensor) -> Tensor:
    """uint8 [n, 128] and [n, 4] -> float32 [n, 128]."""
    return values.view(torch.float8_e4m3fn).float() * scales.contiguous().view(torch.float32)
