"""The mixers that take the place of some of a model's modules when its own code runs on a KVCache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tailbite.families.choice import FAMILIES
from tailbite.families.parts import Parts
from tailbite.families.probes import rms_of
from tailbite.layers.block import Mixer
from tailbite.layers.linear import Columns, Linear, joined
from tailbite.layers.norm import Norm
from tailbite.memory.needs import Needs


class Place(NamedTuple):
    layer: int
    mixer: Mixer
    results: int  # of the module's `forward`; all but the first are None


class _Caller:
    """Modules are called as the model's own code would, so that their hooks run and any type serves."""

    measuring = False  # hooks are not meant to see noise

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor:
        return (module.forward if self.measuring else module)(x[None])[0].contiguous()


class _CalledLinear(Linear):
    def __init__(self, modules: Sequence[nn.Module], gate: str | None, call: _Caller) -> None:
        super().__init__(modules, gate)
        self._called, self._call = modules, call

    def __call__(self, columns: Columns, *, norm: Norm | None = None, residual: Tensor | None = None) -> Columns:
        x = norm(joined(columns)) if norm else joined(columns)
        if self.gate:
            x = self.gate(*x.chunk(self.gate.inputs, 1))
        outputs = [self._call(module, x) for module in self._called]
        return outputs if residual is None else [joined(outputs) + residual]


@dataclass(eq=False)
class _CalledNorm(Norm):
    call: _Caller

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.call(self.module, x)
        return y if residual is None else residual + y


class _Unfused(Parts):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.call = _Caller()
        self.mixers: dict[nn.Module, tuple[Mixer, int]] = {}

    def replacing(self, module: nn.Module, mixer: Mixer, *, results: int = 1) -> Mixer:
        self.mixers[module] = mixer, results
        return mixer

    def linear(self, *modules: nn.Module, gate: str | None = None) -> Linear:
        return _CalledLinear([self.use(module) for module in modules], gate, self.call)

    def norm(self, module: nn.Module) -> Norm:
        return _CalledNorm(self.use(module), rms_of(module), self.call)


class Replaced:
    """Of a model that has a family, as its modules are now. Raises NotFused if the family cannot run it."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel) -> None:
        parts = _Unfused(model)
        self._decoder, self._call = parts.checked(FAMILIES[model.config.model_type]), parts.call
        self.places = {
            module: Place(number, *parts.mixers[module])
            for number, layer in enumerate(parts.layers)
            for module in layer.children()
            if module in parts.mixers
        }

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def needs(self, *, trials: int) -> list[Needs]:
        """Those of the fused route, for all layers."""
        self._call.measuring = True
        try:
            return self._decoder.needs(trials=trials)
        finally:
            self._call.measuring = False
