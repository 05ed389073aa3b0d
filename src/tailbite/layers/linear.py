"""The pieces of a block, each bound to the quickest kernel that serves its modules, or else to the modules."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor, nn

from tailbite.families.traced.wiring import NormWiring
from tailbite.layers.split_linear import JoinedLinear
from tailbite.rowwise import kernels as rowwise
from tailbite.rowwise.reference import ACTIVATIONS, Norm
from tailbite.trellis.linear import cuda as linear_cuda
from tailbite.trellis.linear.cuda import Matrix
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.plan import FUSED_ROWS

# [rows, width] tensors that are one tensor's columns, side by side. Joining them would cost a launch and a copy.
Runs = Sequence[Tensor]


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def joined(runs: Runs) -> Tensor:
    return runs[0] if len(runs) == 1 else torch.cat(list(runs), 1)


def call(module: nn.Module, x: Tensor) -> Tensor:
    """A model's own module, which may count on an axis for the batch."""
    return module(x[None])[0].contiguous()


class Normaliser:
    """x -> norm(x) + residual"""

    def __init__(self, model: nn.Module, wiring: NormWiring, dtype: torch.dtype) -> None:
        self.module = model.get_submodule(wiring.path)
        self.norm: Norm | None = None  # as the kernels take it, if they can
        if wiring.rms and (weight := self.module.get_parameter("weight")).dtype == dtype and rowwise.in_reach(weight):
            self.norm = Norm(weight, *wiring.rms)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.norm and on_gpu(x):
            return rowwise.rms_norm(x, self.norm, residual)
        y = call(self.module, x)
        return y if residual is None else residual + y


class Projection:
    """Linear modules on one input, which first goes through a norm or a gate; a residual may be added after.

    For few rows, each run of packed layers of one format is a single launch.
    """

    def __init__(self, modules: Sequence[nn.Module], norm: Normaliser | None = None, gate: str | None = None) -> None:
        self.layers = [part for each in modules for part in (each.parts if type(each) is JoinedLinear else [each])]
        self.gate, self.norm = gate, norm
        self.products: list[Callable[..., Tensor]] = []
        self.most_rows = 0
        self._inner_norm = norm.norm if norm else None
        packed = [layer for layer in self.layers if type(layer) is TrellisLinear and _is_fusable(layer)]
        if len(packed) == len(self.layers):
            self._bind(packed)

    def _bind(self, layers: list[TrellisLinear]) -> None:
        self.most_rows = FUSED_ROWS
        for (codebook, _), group in groupby(layers, lambda layer: (layer.codebook, layer.bits)):
            matrices = [Matrix(each.trellis, each.suh, each.svh, each.bias, each.out_features) for each in group]
            if on_gpu(matrices[0].trellis):
                options = {"codebook": codebook, "norm": self._inner_norm, "gate": self.gate}
                for first in range(0, len(matrices), 3):
                    self.products.append(partial(linear_cuda.fused, matrices=matrices[first : first + 3], **options))
            else:
                from tailbite.trellis.linear.cpu_fused import FEW_ROWS, Product  # brings in numba

                self.products.append(Product(matrices, codebook, norm=self._inner_norm, gate=self.gate))
                self.most_rows = min(self.most_rows, FEW_ROWS[codebook])

    def __call__(self, runs: Runs, residual: Tensor | None = None) -> Runs:
        """A gate may write over `runs`. With a residual the result is one run."""
        if runs[0].shape[0] <= self.most_rows:
            x = joined(runs)
            if self.norm and not self._inner_norm:
                x = self.norm(x)
            # The GPU's kernels read a residual four numbers at a time, and leave out any that are not aligned.
            if len(self.products) == 1 and (residual is None or residual.shape[1] % 4 == 0):
                return [self.products[0](x, residual=residual)]
            outputs = [product(x) for product in self.products]
        else:
            x = self._gated(runs, self.gate) if self.gate else self.norm(runs[0]) if self.norm else runs[0]
            outputs = [layer(x) for layer in self.layers]
        return outputs if residual is None else [joined(outputs).add_(residual)]

    @staticmethod
    def _gated(runs: Runs, activation: str) -> Tensor:
        halves = len(runs) == 2 and runs[0].shape == runs[1].shape
        first, second = runs if halves else joined(runs).chunk(2, 1)
        if on_gpu(first) and first.shape[1] % rowwise.MULTIPLE == 0:
            return rowwise.gate(first, second, activation)
        return ACTIVATIONS[activation](first).mul_(second)


def _is_fusable(layer: TrellisLinear) -> bool:
    tensors = (tensor for tensor in (layer.trellis, layer.suh, layer.svh, layer.bias) if tensor is not None)
    return layer.in_features % rowwise.MULTIPLE == 0 and all(map(rowwise.in_reach, tensors))
