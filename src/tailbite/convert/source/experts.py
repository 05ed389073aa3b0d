"""transformers' stacked experts taken apart into linear layers, so that the converter treats them like any other."""

from typing import Any

import torch
from torch import nn


class SplitExperts(nn.Module):
    """Computes what the stacked module does. Its children bear the names under which EXL3 stores them."""

    def __init__(self, stacked: Any, names: tuple[str, ...]) -> None:
        """names: those of an expert's gate, up and down layers."""
        super().__init__()
        count, hidden, inner = stacked.down_proj.shape
        self.names, self._gate = names, stacked._apply_gate
        shapes = dict(zip(names, [(hidden, inner), (hidden, inner), (inner, hidden)], strict=True))
        options = {"bias": False, "device": "meta", "dtype": stacked.down_proj.dtype}
        for number in range(count):
            layers = {name: nn.Linear(*shape, **options) for name, shape in shapes.items()}
            self.add_module(str(number), nn.ModuleDict(layers).requires_grad_(False))
        # Every expert also sees this share of all tokens, to no effect on the output. That gives one which is seldom
        # or never chosen a Hessian of plausible inputs.
        self.borrowed_share = 0.0
        self.routed = torch.zeros(count, dtype=torch.int64, device="cpu")  # tokens so far

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """x [tokens, hidden]; ids and weights [tokens, chosen]."""
        order, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=len(self.routed)).cpu()
        self.routed += counts
        borrowed = x[:: round(1 / self.borrowed_share)] if self.borrowed_share else x[:0]
        outputs = []
        for expert, own in zip(self.children(), x[order // ids.shape[1]].split(counts.tolist()), strict=True):
            if len(own) or len(borrowed):
                gate, up, down = expert.children()
                inputs = torch.cat([own, borrowed])
                outputs.append(down(self._gate(torch.cat([gate(inputs), up(inputs)], 1)))[: len(own)])
        chosen = torch.cat(outputs)[order.argsort()].view(*ids.shape, -1)
        return (chosen * weights[..., None].to(chosen.dtype)).sum(1)
