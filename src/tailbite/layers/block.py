"""The two halves of a block. Each takes the residual stream [rows, hidden] and gives the next."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tailbite.cache import Rotary
from tailbite.checkpoint.experts import mixture_of
from tailbite.families.traced.wiring import AttentionWiring, MlpWiring, NormWiring
from tailbite.hosted.batch import CacheCore
from tailbite.layers.linear import Normaliser, Projection, Runs, call, joined


def normaliser(model: nn.Module, wiring: NormWiring | None, dtype: torch.dtype) -> Normaliser | None:
    return Normaliser(model, wiring, dtype) if wiring else None


def _added(output: Projection, after: Normaliser | None, runs: Runs, x: Tensor) -> Tensor:
    return after(joined(output(runs)), x) if after else output(runs, x)[0]


class Attention:
    def __init__(self, model: nn.Module, wiring: AttentionWiring, layer: int, dtype: torch.dtype) -> None:
        self.wiring, self.layer = wiring, layer
        self.inputs = Projection([*map(model.get_submodule, wiring.inputs)], normaliser(model, wiring.before, dtype))
        self.output = Projection([model.get_submodule(wiring.output)])
        self.after = normaliser(model, wiring.after, dtype)
        self.options = {**wiring.options, "sinks": wiring.sinks and model.get_parameter(wiring.sinks)}
        self.head_norms: dict[str, Any] = {}
        for name, norm in (("query_norm", wiring.query_norm), ("key_norm", wiring.key_norm)):
            if norm and norm.rms:
                weight, (epsilon, offset) = model.get_parameter(f"{norm.path}.weight"), norm.rms
                self.head_norms |= {name: weight.float() + offset if offset else weight, "eps": epsilon}

    def attend(self, x: Tensor, tables: Sequence[Tensor], core: CacheCore) -> Tensor:
        """Writes the cache, and gives the heads' results side by side. `tables` are each table's cos, then its sin."""
        q, k, v = self._heads(self.inputs([x]))
        rotary, table = None, self.wiring.table
        if table is not None:
            rotary = Rotary(q, tables[2 * table], tables[2 * table + 1], **self.head_norms)
        return core.attend(self.layer, q, k, v, rotary=rotary, **self.options).flatten(1)

    def _heads(self, runs: Runs) -> Sequence[Tensor]:
        """Views [rows, heads, size] of the queries, keys and values. Runs end where one of these does."""
        counts, rows = [self.wiring.heads, self.wiring.key_heads, self.wiring.key_heads], runs[0].shape[0]
        if len(runs) not in (2, 3):
            return joined(runs).view(rows, -1, self.wiring.size).split_with_sizes(counts, 1)
        views = [run.view(rows, -1, self.wiring.size) for run in runs]
        if len(views) == 3:
            return views
        if views[0].shape[1] == counts[0]:
            return views[0], *views[1].chunk(2, 1)
        return *views[0].split_with_sizes(counts[:2], 1), views[1]

    def finish(self, attended: Tensor, x: Tensor) -> Tensor:
        return _added(self.output, self.after, [attended], x)


class GatedMlp:
    opaque = False

    def __init__(self, inputs: Projection, output: Projection, after: Normaliser | None) -> None:
        self.inputs, self.output, self.after = inputs, output, after

    def __call__(self, x: Tensor) -> Tensor:
        return _added(self.output, self.after, self.inputs([x]), x)


class OtherMlp:
    """A mixture of packed experts, or a module of unknown workings, which is called as it is."""

    def __init__(self, module: nn.Module, before: Normaliser | None, after: Normaliser | None) -> None:
        self.module, self.before, self.after = module, before, after
        self.mixture = mixture_of(module)
        self.opaque = self.mixture is None

    def __call__(self, x: Tensor) -> Tensor:
        before, after = self.before, self.after
        if self.mixture is None:
            y = call(self.module, before(x) if before else x)
            return after(y, x) if after else x + y
        norm = before.norm if before else None
        y = self.mixture(before(x) if before and not norm else x, norm=norm, residual=None if after else x)
        return after(y, x) if after else y


def mlp_of(model: nn.Module, wiring: MlpWiring, dtype: torch.dtype) -> GatedMlp | OtherMlp:
    before, after = normaliser(model, wiring.before, dtype), normaliser(model, wiring.after, dtype)
    if (gate := wiring.gate) is None:
        return OtherMlp(model.get_submodule(wiring.path), before, after)
    inputs = Projection([*map(model.get_submodule, gate.inputs)], before)
    return GatedMlp(inputs, Projection([model.get_submodule(gate.output)], gate=gate.activation), after)
