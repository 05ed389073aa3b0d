"""The second half of a block: a gated MLP, a mixture of packed experts, or a module that is called as it is."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm, call
from tailbite.memory.step import Step
from tailbite.rowwise.kernels import is_aligned
from tailbite.trellis.experts.cuda import MAX_EXPERTS
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.ops import mix, route
from tailbite.trellis.experts.plain import Experts, Router, Shared, Stack
from tailbite.trellis.linear.module import TrellisLinear

_LISTED_ROWS = 32  # beyond this, one pass over a shared expert's weights saves more than its own launches cost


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

    For few rows, a shared expert of the others' size and coding is one more choice of each row, and costs no launch.
    Otherwise it has products of its own. The router's launch then makes its gate, and the last launch adds it.
    """

    router: Router
    experts: TrellisExperts
    shared: GatedMlp | None = None

    def __call__(
        self, x: Tensor, step: Step | None, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        inner_norm = norm.fusable(x) if norm else None
        x = self.experts.checked_input(norm(x) if norm and not inner_norm else x)
        if x.shape[0] <= _LISTED_ROWS and self._with_shared:
            ids, weights, _ = route(x, self.router._replace(lists_shared=True), norm=inner_norm)
            return mix(x, ids, weights, self._with_shared, norm=inner_norm, residual=residual, trusted=True)
        outputs = self.shared(x, step, norm=norm if inner_norm else None) if self.shared else None
        ids, weights, gates = route(x, self.router, norm=inner_norm)
        shared = None if outputs is None else Shared(outputs, gates)
        for bank in self.experts.stacks():
            residual = y = mix(x, ids, weights, bank, norm=inner_norm, residual=residual, trusted=True, shared=shared)
            shared = None
        return y

    @cached_property
    def _with_shared(self) -> Experts | None:
        """All the experts, if the same launches can run the shared one."""
        bank = self.experts.stacks()[0]
        if not self.shared or bank.numbers is not None or bank.known == MAX_EXPERTS:
            return None
        layers, inner, hidden = (
            [*self.shared.inputs.layers, *self.shared.output.layers],
            bank.inner,
            self.experts.hidden,
        )
        if [layer.out_features for layer in layers] != [
            inner,
            inner,
            hidden,
        ] or self.shared.output.gate != bank.activation:
            return None
        extra = []
        for layer, stack in zip(layers, bank[:3], strict=True):
            if type(layer) is not TrellisLinear or layer.bias is not None:
                return None
            tensors = layer.trellis, layer.suh, layer.svh
            alike = (layer.codebook, layer.trellis.shape) == (stack.codebook, stack.trellis.shape[1:])
            if not alike or not all(map(is_aligned, tensors)):
                return None
            extra.append(Stack(layer.trellis[None], layer.suh[None], layer.svh[None], layer.codebook))
        return bank._replace(extra=tuple(extra))


@dataclass(eq=False)
class OpaqueMlp:
    """A module of unknown workings, which may wait for the host."""

    module: nn.Module

    def __call__(self, x: Tensor, step: Step, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        y = call(self.module, norm(x) if norm else x)
        return y if residual is None else residual + y
