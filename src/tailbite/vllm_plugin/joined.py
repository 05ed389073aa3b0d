"""The matrices of one of vLLM's linear layers, with their outputs side by side.

vLLM traces a model once and drops the guards, so a branch on the number of rows would be frozen at the traced one. The
kernel is therefore chosen inside an operator, which the compiler does not open.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tailbite.trellis.linear import cuda as linear_cuda
from tailbite.trellis.linear.cuda import Matrix
from tailbite.trellis.linear.module import TrellisLinear
from tailbite.trellis.linear.sharing import shared_launches
from tailbite.vllm_plugin.shards import Piece

_library = torch.library.Library("tailbite", "FRAGMENT")
_library.define("joined_linear(Tensor x, Tensor[] tensors, str codebook, int[] widths) -> Tensor")


def _matrices(tensors: list[Tensor], widths: list[int]) -> list[Matrix]:
    return list(map(Matrix, tensors[0::3], tensors[1::3], tensors[2::3], [None] * len(widths), widths))


def _on_cuda(x: Tensor, tensors: list[Tensor], codebook: str, widths: list[int]) -> Tensor:
    return linear_cuda.joined(x, _matrices(tensors, widths), codebook)


def _on_cpu(x: Tensor, tensors: list[Tensor], codebook: str, widths: list[int]) -> Tensor:
    from tailbite.trellis.linear import cpu as linear_cpu  # brings in numba, which only this device needs

    return _side_by_side([linear_cpu.linear(x, *each[:4], codebook, each[4]) for each in _matrices(tensors, widths)])


def _fake(x: Tensor, tensors: list[Tensor], codebook: str, widths: list[int]) -> Tensor:
    return x.new_empty(x.shape[0], sum(widths))


def _side_by_side(runs: list[Tensor]) -> Tensor:
    return runs[0].contiguous() if len(runs) == 1 else torch.cat(runs, 1)


_library.impl("joined_linear", _on_cuda, "CUDA")
_library.impl("joined_linear", _on_cpu, "CPU")
torch.library.register_fake("tailbite::joined_linear", _fake, lib=_library)


class _PackedRun(nn.Module):
    """Matrices of one rate and codebook, which share a launch."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__()
        layers = [piece.layer for piece in pieces if isinstance(piece.layer, TrellisLinear)]
        self.codebook, self.widths = layers[0].codebook, [layer.out_features for layer in layers]
        self.foreign_inputs = pieces[0].foreign_inputs
        self.foreign_outputs = [piece.foreign_outputs for piece in pieces]
        tensors = [tensor for layer in layers for tensor in (layer.trellis, layer.suh, layer.svh)]
        self.tensors = nn.ParameterList(nn.Parameter(tensor, requires_grad=False) for tensor in tensors)

    def forward(self, x: Tensor) -> list[Tensor]:
        if self.foreign_inputs:
            x = nn.functional.pad(x, (self.foreign_inputs, 0))
        y = torch.ops.tailbite.joined_linear(x, list(self.tensors), self.codebook, self.widths)
        if not any(self.foreign_outputs):
            return [y]
        return [run[:, skip:] for run, skip in zip(y.split(self.widths, 1), self.foreign_outputs, strict=True)]


class _PlainRun(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [nn.functional.linear(x, self.weight)]


class JoinedShards(nn.Module):
    """x [..., a rank's inputs] -> [..., the rank's outputs of each piece in turn], for activations of `dtype`."""

    def __init__(self, pieces: Sequence[Piece], dtype: torch.dtype) -> None:
        super().__init__()
        runs = [pieces[run] for run in shared_launches([piece.layer for piece in pieces])]
        self.runs = nn.ModuleList(
            _PlainRun(first.to(dtype)) if isinstance(first := run[0].layer, Tensor) else _PackedRun(run) for run in runs
        )

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y = _side_by_side([columns for run in self.runs for columns in run(rows)])
        y = y.view(*x.shape[:-1], y.shape[1])
        return y if bias is None else y + bias
