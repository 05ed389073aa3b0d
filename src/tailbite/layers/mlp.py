"""The second half of a block: a gated MLP, a mixture of packed experts, or a module that is called as it is."""

from dataclasses import dataclass

from torch import Tensor, nn

from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm, call
from tailbite.memory.step import Step
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.ops import route


@dataclass(eq=False)
class GatedMlp:
    """The outputs of `inputs`, side by side, are the two halves that the gate of `output` takes."""

    inputs: Linear
    output: Linear

    def __call__(self, x: Tensor, step: Step, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        return joined(self.output(self.inputs([x], norm=norm), residual=residual))


@dataclass(eq=False)
class Mixture:
    """Packed experts behind a softmax router that picks the likeliest."""

    router: nn.Module
    experts: TrellisExperts
    top_k: int
    normalize: bool

    def __call__(
        self, x: Tensor, step: Step | None, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        inner_norm = norm.fusable(x) if norm else None
        x = self.experts.checked_input(norm(x) if norm and not inner_norm else x)
        ids, weights = route(
            x, self.router.get_parameter("weight"), self.top_k, normalize=self.normalize, norm=inner_norm
        )
        return self.experts.mix(x, ids, weights, norm=inner_norm, residual=residual, trusted=True)


@dataclass(eq=False)
class OpaqueMlp:
    """A module of unknown workings, which may wait for the host."""

    module: nn.Module

    def __call__(self, x: Tensor, step: Step, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        y = call(self.module, norm(x) if norm else x)
        return y if residual is None else residual + y
