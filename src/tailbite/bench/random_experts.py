"""Experts with random codes, for timing a shape without its checkpoint."""

import torch

from tailbite.checkpoint.experts import ExpertForm
from tailbite.rowwise.reference import Activation
from tailbite.trellis.experts.module import Activate, Bank, TrellisExperts
from tailbite.trellis.experts.plain import Stack
from tailbite.trellis.format.packing import TILE, check_rate
from tailbite.trellis.format.rotation import padded

_SILU = Activation("silu")


def random_experts(
    count: int, hidden: int, inner: int, *, bits: float = 4, codebook: str = "mul1", device: torch.device | str = "cpu",
    activation: Activate = _SILU, gated: bool = True, biased: bool = False,
) -> TrellisExperts:  # fmt: skip
    """Any bits are a valid trellis. The factors keep each projection's outputs at the size of its inputs."""
    check_rate(bits, codebook)

    def stack(inputs: int, outputs: int) -> Stack:
        k, n = padded(inputs), padded(outputs)
        shape = count, k // TILE, n // TILE, int(bits * TILE)
        trellis = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device=device)
        suh, svh = torch.randn(count, k, device=device) / inputs**0.5, torch.randn(count, n, device=device).sign()
        bias = torch.randn(count, n, device=device).half() / 2 if biased else None
        return Stack(trellis, suh.half(), svh.half(), codebook, bias)

    stacks = [*(stack(hidden, inner) for _ in range(1 + gated)), stack(inner, hidden)]
    return TrellisExperts([Bank(stacks)], hidden, inner, activation=activation)


def random_like(form: ExpertForm, bits: float, codebook: str, device: torch.device) -> TrellisExperts:
    return random_experts(
        form.members, form.hidden, form.inner, bits=bits, codebook=codebook, device=device,
        activation=form.activation or form.activate, gated=form.has_gate, biased=form.has_bias,
    )  # fmt: skip
