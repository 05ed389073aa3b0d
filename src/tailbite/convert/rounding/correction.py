"""Moving a layer's weights, before they are rounded, so that they make up for the errors of the layers before it.

With X the layer's inputs in the original model and X~ those in the model rounded so far, X~ (W + D) should give X W.
A layer that adds to the residual stream should also cancel the stream's drift. D is found by ridge regression.
"""

import torch

from tailbite.convert.rounding.factors import cholesky, typical
from tailbite.convert.rounding.hessian import product

_RIDGE = 0.1  # of the Hessian's typical diagonal entry
_LARGEST = 3.0  # median tokens' shortfalls. A few tokens have states a thousand times as large, yet matter no more
_COLUMNS = 2048  # solved for at a time


class Correction:
    """X~' S for a shortfall S, summed as a Hessian is. Odd and even batches are kept apart, to show what is chance."""

    def __init__(self, inputs: int, outputs: int | None, device: torch.device) -> None:
        """With no `outputs`, S is X - X~, which serves all layers that read X."""
        self._of_inputs = outputs is None
        self.sums = torch.zeros(2, inputs, outputs or inputs, dtype=torch.float64, device=device)

    @staticmethod
    def limited(shortfall: torch.Tensor) -> torch.Tensor:
        """[..., size], with no token's much larger than the usual one."""
        sizes = torch.linalg.vector_norm(shortfall, dim=-1, keepdim=True, dtype=torch.float32)
        return shortfall * (_LARGEST * sizes.median() / sizes).nan_to_num_(1.0).clamp_(max=1).to(shortfall.dtype)

    def add(self, batch: int, inputs: torch.Tensor, shortfall: torch.Tensor) -> None:
        self.sums[batch % 2] += product(inputs.flatten(0, -2), shortfall.flatten(0, -2))

    def solve(self, hessian: torch.Tensor, tokens: int) -> None:
        """hessian: the mean of X~' X~ over so many tokens. The sums give way to the regression's result."""
        unit = typical(hessian.diagonal())
        halves = self.sums = self.sums.div_(unit.double() * tokens).float()
        lower = hessian / unit
        lower.diagonal().add_(_RIDGE)
        self._slopes = torch.zeros_like(halves[0])
        if cholesky(lower[None]):
            for slopes, part in zip(self._slopes.split(_COLUMNS, 1), halves.split(_COLUMNS, 2), strict=True):
                even, odd = (torch.linalg.solve_triangular(lower, half, upper=False) for half in part)
                whole, chance = even + odd, even - odd
                # The halves' difference is as large as the chance part of their sum. That share is left out.
                trust = 1 - chance.square().sum(0) / whole.square().sum(0)
                found = torch.linalg.solve_triangular(lower.T, whole * trust.clamp(min=0), upper=True)
                slopes.copy_(found.nan_to_num_(0, 0, 0))
        del self.sums

    def applied(self, weight: torch.Tensor) -> torch.Tensor:
        """[inputs, outputs] -> the same in fp32. Rows and columns of zeros stay so."""
        weight = weight.float()
        moved = torch.addmm(weight, self._slopes, weight) if self._of_inputs else weight + self._slopes
        return moved.mul_(weight.any(0)).mul_(weight.any(1, keepdim=True))
