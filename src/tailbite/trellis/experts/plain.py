"""A mixture of experts in plain torch around any linear kernel: the CPU's path, and the definition of the result."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from tailbite.rowwise.reference import ACTIVATIONS, Norm


class Stack(NamedTuple):
    """One projection of many experts: the tensors of a TrellisLinear, each with a first axis of experts."""

    trellis: torch.Tensor
    suh: torch.Tensor
    svh: torch.Tensor
    codebook: str


class Experts(NamedTuple):
    """Gated MLPs, down(activation(gate(x)) * up(x)), with `inner` as their true intermediate size."""

    gate: Stack
    up: Stack
    down: Stack
    inner: int
    activation: str
    numbers: torch.Tensor | None  # int32: where each id lies in the stacks, or -1. None: at the id itself

    @property
    def known(self) -> int:
        """Ids from this on, and negative ones, name no expert."""
        return (self.gate.trellis if self.numbers is None else self.numbers).shape[0]


def _normed(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if norm is None:
        return x
    return functional.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype) + norm.offset, norm.epsilon)


@torch.no_grad()
def route(
    x: torch.Tensor, router: torch.Tensor, top_k: int, normalize: bool, norm: Norm | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's likeliest experts, int32 [rows, top_k], and their probabilities, which sum to 1 if `normalize`."""
    x = _normed(x, norm)
    logits = torch.mm(x, router.to(x.dtype).T, out=x.new_empty(len(x), len(router)))  # `out` keeps autocast away
    best, ids = logits.topk(top_k)
    weights = best.softmax(1) if normalize else logits.softmax(1).gather(1, ids)
    return ids.int(), weights.float()


@torch.no_grad()
def mix(
    linear: Callable[..., torch.Tensor],
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: Experts,
    norm: Norm | None,
    residual: torch.Tensor | None,
) -> torch.Tensor:
    """residual + the weighted sum of each row's experts. `linear` takes the arguments of `linear_reference`."""

    def project(stack: Stack, number: int, inputs: torch.Tensor, width: int) -> torch.Tensor:
        return linear(inputs, stack.trellis[number], stack.suh[number], stack.svh[number], None, stack.codebook, width)

    inputs, top_k, known = _normed(x, norm), ids.shape[1], experts.known
    y = torch.zeros_like(inputs, memory_format=torch.contiguous_format)
    sorted_ids, pairs = ids.flatten().sort(stable=True)
    present, counts = (found.tolist() for found in sorted_ids.unique_consecutive(return_counts=True))
    shares = weights.flatten()[pairs, None].split(counts)
    for number, rows, share in zip(present, (pairs // top_k).split(counts), shares, strict=True):
        if 0 <= number < known and experts.numbers is not None:
            number = int(experts.numbers[number])
        if 0 <= number < known:
            taken = inputs[rows]
            gate, up = (project(stack, number, taken, experts.inner) for stack in (experts.gate, experts.up))
            gated = ACTIVATIONS[experts.activation](gate) * up
            y.index_add_(0, rows, project(experts.down, number, gated, x.shape[1]) * share)
    return (y if residual is None else y + residual).to(x.dtype)
