"""A packed layer for each group of a row, as in the first half of DeepSeek-V4's output projection, on a GPU."""

from collections.abc import Sequence
from typing import Self, cast

import torch
from torch import Tensor, nn

from tailbite.checkpoint.split_linear import GroupedLinear
from tailbite.layers.linear import Columns, Linear
from tailbite.layers.norm import Norm
from tailbite.rowwise.kernels import MULTIPLE, is_aligned
from tailbite.runtime.device import card
from tailbite.trellis.experts.cuda import Product, schedule
from tailbite.trellis.linear.cuda import Matrix, Routes, fused
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.plan import Format

_ROUTED_ROWS = 4  # each of which decodes all the weights again; more rows take a product for each group


class Groups(Linear):
    """[rows, groups, inputs] -> [rows, groups, outputs]. For few rows the layers run as experts, in one launch."""

    def __init__(self, module: GroupedLinear, parts: Sequence[TrellisLinear]) -> None:
        super().__init__([module])
        trellis, suh, svh = (_stacked(parts, name) for name in ("trellis", "suh", "svh"))
        self._first, self._matrix = parts[0], Matrix(trellis, suh, svh, None, parts[0].out_features)
        self._numbers = torch.arange(len(parts), dtype=torch.int32, device=trellis.device).repeat(_ROUTED_ROWS)

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        """None unless all its layers are packed alike."""
        if type(module) is not GroupedLinear or any(type(part) is not TrellisLinear for part in module.parts):
            return None
        parts = cast(list[TrellisLinear], list(module.parts))
        kinds = {(part.codebook, part.trellis.shape, part.out_features) for part in parts}
        plain = all(part.bias is None and not (part.in_features | part.out_features) % MULTIPLE for part in parts)
        return cls(module, parts) if len(kinds) == 1 and plain else None

    def __call__(self, columns: Columns, *, norm: Norm | None = None, residual: Tensor | None = None) -> Columns:
        (x,), first, matrix = columns, self._first, self._matrix
        if len(x) <= _ROUTED_ROWS and not norm and residual is None and is_aligned(x):
            form = Format(first.bits, first.codebook, x.dtype == torch.bfloat16, "bare", True)
            pairs, product = x.flatten(0, 1), Product(len(first.suh), (len(first.svh),), form)
            planned = schedule(len(pairs), len(pairs), len(matrix.suh), (product,), card(x.device))
            if planned.group_rows == 1:
                routes = Routes(self._numbers[: len(pairs)], None, 1)
                y = fused(pairs, [matrix], first.codebook, routes=routes, plan=planned.plans[0])
                return [y.unflatten(0, x.shape[:2])]
        return super().__call__(columns, norm=norm, residual=residual)


@torch.inference_mode(False)
def _stacked(parts: Sequence[nn.Module], name: str) -> Tensor:
    """The parts' buffers become views of it, so the weights exist once. If they are already, none moves."""
    buffers = [part.get_buffer(name) for part in parts]
    first, storage = buffers[0], buffers[0].untyped_storage().data_ptr()
    places = [(each.untyped_storage().data_ptr(), each.data_ptr()) for each in buffers]
    if is_aligned(first) and places == [(storage, first.data_ptr() + n * first.nbytes) for n in range(len(parts))]:
        return first.as_strided((len(parts), *first.shape), (first.numel(), *first.stride()))
    stack = torch.stack(buffers)
    for part, view in zip(parts, stack, strict=True):
        setattr(part, name, view)
    return stack
