"""Routed experts of any form, run one after another: those with biases, with a clamp or without a gate."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from tailbite.trellis.experts.module import check_routing


class SeparateExperts(nn.Module):
    """Called as `TrellisExperts` is. The host waits for the ids, so a call cannot be captured in a graph.

    experts: each one's layers. All but the last read the input, `activate` joins their results, and the last layer
    takes that back to the hidden size. `scale` multiplies the sum.
    """

    def __init__(
        self, experts: Sequence[Sequence[nn.Module]], activate: Callable[..., torch.Tensor], *, scale: float = 1.0
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(nn.ModuleList(layers) for layers in experts)
        self.num_experts, self.activate, self.scale = len(experts), activate, scale

    def forward(self, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> torch.Tensor:
        """x [rows, hidden]; ids and weights [rows, top_k]. An id that names no expert adds nothing."""
        check_routing(x, top_k_index, top_k_weights)
        ids, pairs = top_k_index.flatten().sort(stable=True)
        present, counts = (found.tolist() for found in ids.unique_consecutive(return_counts=True))
        shares = (top_k_weights.flatten()[pairs, None].float() * self.scale).split(counts)
        y = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
        for number, rows, share in zip(present, (pairs // top_k_index.shape[1]).split(counts), shares, strict=True):
            if 0 <= number < self.num_experts:
                *firsts, down = self.members[number].children()
                taken = x[rows]
                y.index_add_(0, rows, down(self.activate(*(layer(taken) for layer in firsts))) * share)
        return y.to(x.dtype)
