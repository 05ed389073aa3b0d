"""A norm over the last axis."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from tailbite.rowwise import kernels
from tailbite.rowwise.reference import Norm as RmsNorm


def call(module: nn.Module, x: Tensor) -> Tensor:
    """A model's own module, which may count on an axis for the batch."""
    return module(x[None])[0].contiguous()


@dataclass(eq=False)
class Norm:
    """`rms` is the epsilon of an RMS norm and what it adds to its weight. Any other module is called as it is."""

    module: nn.Module
    rms: tuple[float, float] | None

    @cached_property
    def _weights(self) -> RmsNorm | None:
        weight = self.module.get_parameter("weight") if self.rms else None
        return RmsNorm(weight, *self.rms) if self.rms and weight is not None and kernels.is_aligned(weight) else None

    def fusable(self, x: Tensor) -> RmsNorm | None:
        """As the kernels take it for this input, if they can."""
        return self._weights if self._weights and self._weights.weight.dtype == x.dtype else None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """norm(x) + residual"""
        if x.is_cuda and (weights := self.fusable(x)):
            return kernels.rms_norm(x, weights, residual)
        y = call(self.module, x)
        return y if residual is None else residual + y


@dataclass(eq=False)
class ScalingNorm(Norm):
    """(norm(x) + residual) * gain, which ends a block of Gemma 4. The gain is a tensor of one number."""

    gain: Tensor

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if x.is_cuda and self.gain.dtype == x.dtype and (weights := self.fusable(x)):
            return kernels.rms_norm(x, weights, residual, self.gain)
        return super().__call__(x, residual).mul_(self.gain)
