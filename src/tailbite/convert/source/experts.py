"""transformers' stacked experts taken apart into linear layers, so that the converter treats them like any other."""

from typing import Any

import torch
from torch import nn

from tailbite.convert.source.stored import ExpertPart, ExpertSlice


class SplitExperts(nn.Module):
    """Computes what the stacked module does. Its children bear the names under which EXL3 stores them."""

    def __init__(self, stacked: Any, names: tuple[str, ...]) -> None:
        """names: those of an expert's gate, up and down layers. Experts that have no gate skip the first."""
        super().__init__()
        transposed, is_gated = bool(stacked.is_transposed), hasattr(stacked, "gate_up_proj")
        count, self.hidden, self.inner = (stacked.down_proj.mT if transposed else stacked.down_proj).shape
        self._activate = stacked._apply_gate if is_gated else stacked.act_fn.forward
        self._interleaved = is_gated and _is_interleaved(stacked)
        inner, whole = self.inner, 2 * self.inner
        gate, up = ((0, whole, 2), (1, whole, 2)) if self._interleaved else ((0, inner, 1), (inner, whole, 1))
        rows = {names[1]: ("up_proj", (0, inner, 1))}
        if is_gated:
            rows = {names[0]: ("gate_up_proj", gate), names[1]: ("gate_up_proj", up)}
        rows[names[2]] = "down_proj", (0, self.hidden, 1)

        self.slices: dict[str, ExpertSlice] = {}  # where each of our tensors lies in those of `stacked`
        for number in range(count):
            layers = nn.ModuleDict()
            for name, (stack, span) in rows.items():
                weight, bias = getattr(stacked, stack), getattr(stacked, f"{stack}_bias", None)
                shape = (inner, self.hidden) if stack == "down_proj" else (self.hidden, inner)
                layers[name] = nn.Linear(*shape, bias is not None, "meta", weight.dtype)
                part = ExpertPart(number, *span)
                self.slices[f"{number}.{name}.weight"] = ExpertSlice(
                    stack, weight.shape, part._replace(transposed=transposed)
                )
                if bias is not None:
                    self.slices[f"{number}.{name}.bias"] = ExpertSlice(f"{stack}_bias", bias.shape, part)
            self.add_module(str(number), layers.requires_grad_(False))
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
                *first, down = expert.children()
                inputs = torch.cat([own, borrowed])
                joined = torch.stack([layer(inputs) for layer in first], 2 if self._interleaved else 1).flatten(1)
                outputs.append(down(self._activate(joined))[: len(own)])
        chosen = torch.cat(outputs)[order.argsort()].view(*ids.shape, -1)
        return (chosen * weights[..., None].to(chosen.dtype)).sum(1)


def _is_interleaved(stacked: Any) -> bool:
    """Whether gate and up take turns along the outputs. Then the second of four has a say in the first result."""
    results = stacked._apply_gate(torch.tensor([[1.0, 1, 1, 1], [1, 0.5, 1, 1]], device="cpu"))
    return bool(results[0, 0] != results[1, 0])
