"""Stacked experts and grouped layers taken apart into linear layers, which the converter treats like any other."""

from typing import Any

import torch
from torch import nn

from tailbite.checkpoint.experts import ExpertForm
from tailbite.convert.source.stored import Rows, Slice


class SplitExperts(nn.Module):
    """Computes what the stacked module does. Its children bear the names under which EXL3 stores them."""

    def __init__(self, stacked: Any, form: ExpertForm, names: tuple[str, ...]) -> None:
        """names: those of an expert's gate, up and down layers. Experts that have no gate skip the first."""
        super().__init__()
        self._form, hidden, inner = form, form.hidden, form.inner
        rows = {names[1]: ("up_proj", Rows(0, inner))}
        if form.has_gate:
            halves, turns = (Rows(0, inner), Rows(inner, 2 * inner)), (Rows(0, 2 * inner, 2), Rows(1, 2 * inner, 2))
            gate, up = halves if stacked.is_concatenated else turns
            rows = {names[0]: ("gate_up_proj", gate), names[1]: ("gate_up_proj", up)}
        rows[names[2]] = "down_proj", Rows(0, hidden)

        self.slices: dict[str, Slice] = {}  # where each of our tensors lies in those of `stacked`
        for number in range(form.members):
            layers = nn.ModuleDict()
            for name, (stack, span) in rows.items():
                weight, part = getattr(stacked, stack), span._replace(expert=number)
                shape = (inner, hidden) if stack == "down_proj" else (hidden, inner)
                layers[name] = nn.Linear(*shape, form.has_bias, "meta", weight.dtype)
                turned = part._replace(transposed=stacked.is_transposed)
                self.slices[f"{number}.{name}.weight"] = Slice(stack, weight.shape, turned)
                if form.has_bias:
                    self.slices[f"{number}.{name}.bias"] = Slice(
                        bias := f"{stack}_bias", getattr(stacked, bias).shape, part
                    )
            self.add_module(str(number), layers.requires_grad_(False))
        # Every expert also sees this share of all tokens, to no effect on the output. That gives one which is seldom
        # or never chosen a Hessian of plausible inputs.
        self.borrowed_share = 0.0
        self.routed = torch.zeros(form.members, dtype=torch.int64, device="cpu")  # tokens so far

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """x [tokens, hidden]; ids and weights [tokens, chosen]."""
        order, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=len(self.routed)).cpu()
        self.routed += counts
        borrowed = x[:: round(1 / self.borrowed_share)] if self.borrowed_share else x[:0]
        outputs = []
        for expert, own in zip(self.children(), x[order // ids.shape[1]].split(counts.tolist()), strict=True):
            if len(own) or len(borrowed):
                *first, down = expert.children()
                inputs = torch.cat([own, borrowed])
                outputs.append(down(self._form.activate(*(layer(inputs) for layer in first)))[: len(own)])
        chosen = torch.cat(outputs)[order.argsort()].view(*ids.shape, -1)
        return (chosen * weights[..., None].to(chosen.dtype)).sum(1)


class SplitGroups(nn.Module):
    """A layer whose groups of rows each read an input of their own: [..., groups, inputs] -> [..., groups, outputs]."""

    def __init__(self, weight: torch.Tensor, groups: int) -> None:
        super().__init__()
        outputs, inputs = len(weight) // groups, weight.shape[1]
        layers = (nn.Linear(inputs, outputs, False, "meta", weight.dtype) for _ in range(groups))
        self.slice = nn.ModuleList(layers).requires_grad_(False)
        self.slices = {
            f"slice.{group}.weight": Slice("weight", weight.shape, Rows(group * outputs, (group + 1) * outputs))
            for group in range(groups)
        }

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack([layer(group) for layer, group in zip(self.slice, x.unbind(-2), strict=True)], -2)
