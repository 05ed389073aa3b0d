"""Linear modules on one input, with what the packed kernels can take in: a norm or a gate before, a residual after."""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from tailbite.checkpoint.split_linear import JoinedLinear
from tailbite.layers.norm import Norm
from tailbite.rowwise import kernels
from tailbite.rowwise.reference import Activation
from tailbite.rowwise.reference import Norm as RmsNorm
from tailbite.runtime.device import card
from tailbite.trellis.linear import cuda
from tailbite.trellis.linear.cuda import Matrix
from tailbite.trellis.linear.int8 import cuda as int8
from tailbite.trellis.linear.low_rank import AdaptedLinear, Update, add_updates
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.sharing import shared_launches

# [rows, width] tensors that are one tensor's columns, side by side. Joining them would cost a launch and a copy.
Columns = Sequence[Tensor]
# Whether each row is the next token of a sequence of its own. Short prompts and drafts keep 16 bits at as many rows.
in_batch: ContextVar[bool] = ContextVar("in_batch", default=False)


def joined(columns: Columns) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(list(columns), 1)


class _Products(NamedTuple):
    """The launches for up to `most_rows` rows, with the norm that they take in, and others for `int8_rows`."""

    each: list[Callable[..., Tensor]]
    most_rows: int
    norm: RmsNorm | None
    in_int8: Sequence[Callable[..., Tensor]] = ()
    int8_rows: range = range(0)
    int8_batches: range = range(0)  # more such rows, while `in_batch`


class Linear:
    """For few rows, each run of packed layers of one format is a single launch, an adapter's updates included.

    With a `gate`, the input first goes through that activation, whose own inputs lie side by side in it.
    """

    def __init__(self, modules: Sequence[nn.Module], gate: str | Activation | None = None) -> None:
        self.layers = [part for each in modules for part in (each.parts if type(each) is JoinedLinear else [each])]
        self.gate = Activation.of(gate) if gate else None
        self._products: _Products | None = None  # bound at the first call, while a GPU is busy with the block before

    @property
    def out_features(self) -> int:
        return sum(cast(int, layer.out_features) for layer in self.layers)

    def __call__(self, columns: Columns, *, norm: Norm | None = None, residual: Tensor | None = None) -> Columns:
        """A gate may write over `columns`. With a residual the result is one tensor, which may be written over it."""
        inner_norm = norm.fusable(columns[0]) if norm else None
        if self._products is None or self._products.norm is not inner_norm:
            self._products = self._bind(inner_norm)
        products, most_rows, _, in_int8, int8_rows, int8_batches = self._products
        if columns[0].shape[0] in int8_rows or (columns[0].shape[0] in int8_batches and in_batch.get()):
            products, most_rows = list(in_int8), sys.maxsize
        if columns[0].shape[0] <= most_rows:
            x = norm(joined(columns)) if norm and not inner_norm else joined(columns)
            # The GPU's kernels read a residual four numbers at a time, and leave out any that are not aligned.
            if len(products) == 1 and (residual is None or residual.shape[1] % 4 == 0):
                return [products[0](x, residual=residual)]
            outputs = [product(x) for product in products]
        else:
            x = _activated(columns, self.gate) if self.gate else norm(joined(columns)) if norm else joined(columns)
            if residual is not None and x.is_cuda and products and len(self.layers) == 1:
                layer, update = cast(TrellisLinear, _base(self.layers[0])), _update(self.layers[0])
                cuda.decode_and_multiply(x, _matrix(layer), layer.codebook, residual, add=True)
                return [add_updates(residual, x, [update], [layer.out_features]) if update else residual]
            outputs = [layer(x) for layer in self.layers]
        return outputs if residual is None else [joined(outputs).add_(residual)]

    def _bind(self, norm: RmsNorm | None) -> _Products:
        packed = [layer for layer in map(_base, self.layers) if type(layer) is TrellisLinear and _is_fusable(layer)]
        if len(packed) < len(self.layers):
            return _Products([], 0, norm)
        matrices, updates = list(map(_matrix, packed)), list(map(_update, self.layers))
        if not matrices[0].trellis.is_cuda:
            from tailbite.trellis.linear import cpu, cpu_fused, cpu_low_rank  # bring in numba

            product = cpu_fused.Product(matrices, [layer.codebook for layer in packed], norm=norm, gate=self.gate)
            if not any(updates):
                return _Products([product], cpu.MOST_ROWS, norm)
            adapted = cpu_low_rank.AdaptedProduct(product, updates, [matrix.out_features for matrix in matrices])
            return _Products([adapted], min(cpu.MOST_ROWS, cpu_low_rank.MOST_ROWS), norm)
        products: list[Callable[..., Tensor]] = []
        most_rows, launches = sys.maxsize, shared_launches(packed)
        for launch in launches:
            run = partial(cuda.adapted, updates=updates[launch]) if any(updates[launch]) else partial(cuda.fused)
            codebook = packed[launch.start].codebook
            products.append(partial(run, matrices=matrices[launch], codebook=codebook, norm=norm, gate=self.gate))
            most_rows = min(most_rows, cuda.fused_rows(matrices[launch]))
        if any(updates) or not all(int8.serves(packed[launch]) for launch in launches):
            return _Products(products, most_rows, norm)
        in_int8 = [partial(int8.product, matrices=matrices[launch], norm=norm, gate=self.gate) for launch in launches]
        here = card(matrices[0].svh.device)
        batches = int8.served_batches(here, [packed[launch] for launch in launches])
        return _Products(products, most_rows, norm, in_int8, int8.served_rows(here), batches)


def _base(layer: nn.Module) -> nn.Module:
    return layer.base if type(layer) is AdaptedLinear else layer


def _update(layer: nn.Module) -> Update | None:
    return layer.update if type(layer) is AdaptedLinear else None


def _matrix(layer: TrellisLinear) -> Matrix:
    return Matrix(layer.trellis, layer.suh, layer.svh, layer.bias, layer.out_features)


def _activated(columns: Columns, activation: Activation) -> Tensor:
    apart = len(columns) == activation.inputs and columns[0].shape == columns[-1].shape
    inputs = columns if apart else joined(columns).chunk(activation.inputs, 1)
    if inputs[0].is_cuda and inputs[0].shape[1] % kernels.MULTIPLE == 0:
        return kernels.gate(inputs[0], inputs[-1], activation)
    return activation(*inputs)


def _is_fusable(layer: TrellisLinear) -> bool:
    tensors = (tensor for tensor in (layer.trellis, layer.suh, layer.svh, layer.bias) if tensor is not None)
    if layer.trellis.is_cpu:
        return all(tensor.is_contiguous() for tensor in tensors)
    return layer.in_features % kernels.MULTIPLE == 0 and all(map(kernels.is_aligned, tensors))
