"""The second half of a block: an MLP, a mixture of packed experts, or a module that is called as it is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import torch
from torch import Tensor, nn

from tailbite.layers.block import Mlp
from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm, call
from tailbite.memory.step import Step
from tailbite.rowwise.kernels import is_aligned
from tailbite.rowwise.reference import Norm as RmsNorm
from tailbite.runtime.device import card
from tailbite.trellis.experts.cuda import MAX_EXPERTS
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.ops import mix, route
from tailbite.trellis.experts.plain import Experts, Router, Shared, Stack
from tailbite.trellis.experts.whole import launch as whole
from tailbite.trellis.linear.module import TrellisLinear

_LISTED_ROWS = 32  # beyond this, one pass over a shared expert's weights saves more than its own launches cost
MIDDLE_BYTES = 320 << 20  # between an MLP's products; more rows than fit are taken in turns


@dataclass(eq=False)
class GatedMlp:
    """The outputs of `inputs`, side by side, are what the activation of `output` takes: two halves, or only one."""

    inputs: Linear
    output: Linear

    def __call__(
        self, x: Tensor, step: Step | None, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if (turns := min(-(-x.shape[0] * self._width * x.itemsize // MIDDLE_BYTES), x.shape[0])) <= 1:
            return self._run(x, norm, residual)
        residuals = repeat(None) if residual is None else residual.tensor_split(turns)
        return torch.cat(list(map(self._run, x.tensor_split(turns), repeat(norm), residuals)))

    @cached_property
    def _width(self) -> int:
        return self.inputs.out_features

    def _run(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        return joined(self.output(self.inputs([x], norm=norm), residual=residual))


@dataclass(eq=False)
class Mixture:
    """Packed experts behind a router, and perhaps a `shared` one that takes every row.

    For few rows on a GPU, a shared expert of the others' size and coding is one more choice, and costs no launch.
    Otherwise it has products of its own. The router's launch then makes its gate, and the last launch adds it.

    With a `router_norm`, the router reads x through that, and not through the block's norm. A router with a table
    reads `step.ids`, so x must have all the rows of the step.
    """

    router: Router
    experts: TrellisExperts
    shared: GatedMlp | None = None
    router_norm: RmsNorm | None = None

    def __call__(
        self, x: Tensor, step: Step | None, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        inner_norm, given = norm.fusable(x) if norm else None, x
        x = self.experts.checked_input(norm(x) if norm and not inner_norm else x)
        seen, through = (given, self.router_norm) if self.router_norm else (x, inner_norm)
        tokens = step.ids if step and self.router.rule.table is not None else None
        assert self.router.rule.table is None or (tokens is not None and len(tokens) == len(x)), "a row for each token"
        on_card = x.is_cuda and not self.experts.on_host
        listed = self._with_shared if on_card and x.shape[0] <= _LISTED_ROWS else None
        outputs = self.shared(x, step, norm=norm if inner_norm else None) if self.shared and not listed else None
        if on_card and x.shape[0] <= whole.MOST_ROWS and seen is x:
            experts = listed or self.experts.stacks()[0]
            if plan := whole.plan(len(x), x.dtype, self.router, experts, card(x.device)):
                return whole.run(
                    plan, x, self.router, experts, router_norm=through, norm=inner_norm, tokens=tokens, shared=outputs,
                    residual=residual,
                )  # fmt: skip
        if listed:
            ids, weights, _ = route(seen, self.router._replace(lists_shared=True), norm=through, tokens=tokens)
            return mix(x, ids, weights, listed, norm=inner_norm, residual=residual, trusted=True)
        ids, weights, gates = route(seen, self.router, norm=through, tokens=tokens)
        shared = None if outputs is None else Shared(outputs, gates)
        return self.experts.mix(x, ids, weights, norm=inner_norm, residual=residual, trusted=True, shared=shared)

    @cached_property
    def _with_shared(self) -> Experts | None:
        """All the experts, if the same launches can run the shared one."""
        bank = self.experts.stacks()[0]
        if not self.shared or bank.numbers is not None or bank.known == MAX_EXPERTS:
            return None
        layers = [*self.shared.inputs.layers, *self.shared.output.layers]
        widths = [bank.inner] * (len(bank.stacks) - 1) + [self.experts.hidden]
        if [layer.out_features for layer in layers] != widths or self.shared.output.gate != bank.activation:
            return None
        extra = []
        for layer, stack in zip(layers, bank.stacks, strict=True):
            if type(layer) is not TrellisLinear or layer.bias is not None:
                return None
            tensors = layer.trellis, layer.suh, layer.svh
            alike = (layer.codebook, layer.trellis.shape) == (stack.codebook, stack.trellis.shape[1:])
            if not alike or not all(map(is_aligned, tensors)):
                return None
            extra.append(Stack(layer.trellis[None], layer.suh[None], layer.svh[None], layer.codebook))
        return bank._replace(extra=tuple(extra))


@dataclass(eq=False)
class LatentMixture:
    """Experts that work in a narrower space, between the layers `into` and `out_of`. The others read x itself."""

    router: Router
    experts: TrellisExperts
    shared: GatedMlp
    into: Linear
    out_of: Linear

    def __call__(
        self, x: Tensor, step: Step | None, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if norm and not norm.fusable(x):
            x, norm = norm(x), None
        ids, weights, _ = route(x, self.router, norm=norm.fusable(x) if norm else None)
        mixed = self.experts.mix(joined(self.into([x], norm=norm)), ids, weights, trusted=True)
        return joined(self.out_of([mixed], residual=self.shared(x, step, norm=norm, residual=residual)))


@dataclass(eq=False)
class Branches:
    """The sum of after(mlp(before(x))) over several MLPs, each between norms of its own."""

    branches: list[tuple[Norm, Mlp, Norm]]

    def __call__(self, x: Tensor, step: Step, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        x = norm(x) if norm else x
        for before, mlp, after in self.branches:
            residual = y = after(mlp(x, step, norm=before), residual)
        return y


@dataclass(eq=False)
class OpaqueMlp:
    """A module of unknown workings, which may wait for the host. `run` calls one that does not just take x."""

    module: nn.Module
    run: Callable[[Tensor, Step], Tensor] | None = None

    def __call__(self, x: Tensor, step: Step, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        x = norm(x) if norm else x
        y = self.run(x, step).contiguous() if self.run else call(self.module, x)
        return y if residual is None else residual + y
