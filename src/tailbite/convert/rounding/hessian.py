"""Second moments of a layer's inputs and of the gradient at its outputs, which say what each rounding error costs.

Each batch's product is taken in fp32 and added in fp64. Such sums are exact in all but vanishingly rare cases, so
they do not depend on the order of the batches, nor on how they are shared among ranks.
"""

import torch
from torch.nn import functional

from tailbite.trellis.format.rotation import BLOCK, padded

_PANEL = {"cpu": 256, "cuda": 2048}  # narrow enough to skip most of one triangle, wide enough for the BLAS


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """left' right in fp32, for [tokens, m] and [tokens, n] or batches of them. 16-bit inputs use the tensor cores."""
    if left.is_cuda and left.dtype == right.dtype != torch.float32:
        return (torch.mm if left.dim() == 2 else torch.bmm)(left.mT, right, out_dtype=torch.float32)
    return left.float().mT @ right.float()


class Hessian:
    """X'X / tokens."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self._width = size, _PANEL[device.type]
        shapes = [(min(self._width, size - start), size - start) for start in range(0, size, self._width)]
        # The upper triangle in panels of rows, and last the count of tokens.
        self.sums = torch.zeros(sum(rows * columns for rows, columns in shapes) + 1, dtype=torch.float64, device=device)
        parts = self.sums[:-1].split([rows * columns for rows, columns in shapes])
        self._panels = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def add(self, inputs: torch.Tensor) -> None:
        """inputs: [..., size], of any floating type."""
        x = inputs.reshape(-1, self.size)
        self.sums[-1:] += len(x)
        for panel in self._panels:
            rest = x[:, -panel.shape[1] :]
            panel += product(rest[:, : len(panel)], rest)

    def mean(self) -> torch.Tensor:
        """fp32 [size, size], symmetric; zero if no token came."""
        result = torch.empty(self.size, self.size, device=self.sums.device)
        for panel in self._panels:
            rest = result[-panel.shape[1] :, -panel.shape[1] :]
            rest[: len(panel)], rest[:, : len(panel)] = panel, panel.T
        return result.div_(self.sums[-1].clamp(min=1).float())


class OutputHessian:
    """The diagonal blocks of G'G, for gradients G at a layer's outputs padded to a multiple of 128."""

    def __init__(self, size: int, widest: int, device: torch.device) -> None:
        width = panel_width(size, widest)
        self.sums = torch.zeros(padded(size) // width, width, width, dtype=torch.float64, device=device)

    def add(self, gradients: torch.Tensor) -> None:
        """gradients: [..., size]."""
        count, width, _ = self.sums.shape
        g = gradients.reshape(-1, gradients.shape[-1])
        g = functional.pad(g, (0, count * width - g.shape[1])) if g.shape[1] % BLOCK else g
        if width == 1:
            self.sums += torch.linalg.vector_norm(g, dim=0, dtype=torch.float32).square_()[:, None, None]
        else:
            panels = g.unflatten(1, (count, width)).transpose(0, 1)
            self.sums += product(panels, panels)


def panel_width(size: int, widest: int) -> int:
    """1 for the diagonal alone, or the largest multiple of 128 up to `widest` that divides the padded size."""
    return max((width for width in range(BLOCK, widest + 1, BLOCK) if padded(size) % width == 0), default=1)
