"""The second half of a block: a gated MLP, a mixture of packed experts, or a module that is called as it is."""

from dataclasses import dataclass

from torch import Tensor, nn

from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm, call
from tailbite.memory.step import Step
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.ops import mix, route
from tailbite.trellis.experts.plain import Router, Shared


@dataclass(eq=False)
class GatedMlp:
    """The outputs of `inputs`, side by side, are the two halves that the gate of `output` takes."""

    inputs: Linear
    output: Linear

    def __call__(
        self, x: Tensor, step: Step | None, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return joined(self.output(self.inputs([x], norm=norm), residual=residual))


@dataclass(eq=False)
class Mixture:
    """Packed experts behind a router, and perhaps a `shared` one that takes every row.

    That one has products of its own, so any rate and width will do. The router's launch makes its gate, and the launch
    that sums the experts adds it.
    """

    router: Router
    experts: TrellisExperts
    shared: GatedMlp | None = None

    def __call__(
        self, x: Tensor, step: Step | None, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        inner_norm = norm.fusable(x) if norm else None
        x = self.experts.checked_input(norm(x) if norm and not inner_norm else x)
        outputs = self.shared(x, step, norm=norm if inner_norm else None) if self.shared else None
        ids, weights, gates = route(x, self.router, norm=inner_norm)
        shared = None if outputs is None else Shared(outputs, gates)
        for bank in self.experts.stacks():
            residual = y = mix(x, ids, weights, bank, norm=inner_norm, residual=residual, trusted=True, shared=shared)
            shared = None
        return y


@dataclass(eq=False)
class OpaqueMlp:
    """A module of unknown workings, which may wait for the host."""

    module: nn.Module

    def __call__(self, x: Tensor, step: Step, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        y = call(self.module, norm(x) if norm else x)
        return y if residual is None else residual + y
