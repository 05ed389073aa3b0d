"""Experts with random codes, for timing a shape without its checkpoint."""

import torch

from tailbite.trellis.experts.module import Bank, TrellisExperts
from tailbite.trellis.experts.plain import Stack
from tailbite.trellis.format.packing import TILE, check_rate
from tailbite.trellis.format.rotation import padded


def random_experts(
    count: int, hidden: int, inner: int, *, bits: float = 4, codebook: str = "mul1", device: torch.device | str = "cpu"
) -> TrellisExperts:
    """Any bits are a valid trellis. The factors keep each projection's outputs at the size of its inputs."""
    check_rate(bits, codebook)

    def stack(inputs: int, outputs: int) -> Stack:
        k, n = padded(inputs), padded(outputs)
        shape = count, k // TILE, n // TILE, int(bits * TILE)
        trellis = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device=device)
        suh, svh = torch.randn(count, k, device=device) / inputs**0.5, torch.randn(count, n, device=device).sign()
        return Stack(trellis, suh.half(), svh.half(), codebook)

    return TrellisExperts([Bank([stack(hidden, inner), stack(hidden, inner), stack(inner, hidden)])], hidden, inner)
