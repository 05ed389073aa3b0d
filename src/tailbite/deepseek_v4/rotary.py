"""DeepSeek-V4's RoPE: adjacent pairs of the last 64 channels."""

import math

import torch
from torch import Tensor

from tailbite.deepseek_v4.caches import ops as cache_ops
from tailbite.deepseek_v4.caches.codes import ROPE_SIZE


def rope_frequencies(
    theta: float, *, factor: float = 1.0, original_length: int = 65536, beta_fast: float = 32, beta_slow: float = 1
) -> Tensor:
    """float32 [32] on the CPU. A factor above 1 gives YaRN, which slows the pairs that turn least."""
    pairs = torch.arange(ROPE_SIZE // 2, dtype=torch.float32, device="cpu")
    periods = theta ** (2 * pairs / ROPE_SIZE)
    if factor == 1:
        return 1 / periods
    fast, slow = (ROPE_SIZE / 2 * math.log(original_length / beta / math.tau, theta) for beta in (beta_fast, beta_slow))
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), ROPE_SIZE - 1)
    kept = 1 - ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1)
    return 1 / (factor * periods) * (1 - kept) + 1 / periods * kept


def rotated(
    rows: Tensor, positions: Tensor, frequencies: Tensor, *, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """[tokens, heads, size] -> bf16, after an RMSNorm if there is an eps. positions: contiguous int32 [tokens]."""
    out = torch.empty(rows.shape, dtype=torch.bfloat16, device=rows.device)
    cache_ops.implementation(rows.device).rotate(out, rows, positions, frequencies, weight, eps)
    return out


def rotate_in_place(rows: Tensor, positions: Tensor, frequencies: Tensor) -> None:
    """For contiguous bf16 rows, of which it touches only the channels that turn."""
    part = rows[..., -ROPE_SIZE:]
    cache_ops.implementation(rows.device).rotate(part, part, positions, frequencies, None, None)
