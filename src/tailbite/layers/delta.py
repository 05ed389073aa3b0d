"""The mixer of three layers in four of Qwen3.5 and Qwen3-Next: a gated delta rule, whose state has a fixed size."""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

from torch import Tensor, nn

from tailbite.layers.linear import Columns, Linear, joined
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.memory.needs import Needs
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step
from tailbite.recurrent.delta import advance, takes_weights
from tailbite.recurrent.rule import Batch, Gates, GateWeights, Rule, Sizes, States, Tokens, by_key_head


def batch_of(step: Step) -> Batch:
    singles, prompts = step.singles, step.prompts
    if step.shape.depth > 1:  # a token with its drafts is a short prompt
        return Batch(
            singles.lengths[:0], singles.seats, singles.starts, singles.seats, singles.lengths, step.shape.depth
        )
    return Batch(singles.lengths, singles.seats, prompts.starts, prompts.seats, prompts.lengths, step.shape.longest)


@dataclass(eq=False)
class DeltaRule:
    """output(gated norm(delta rule(convolution(inputs(x)), gates(x))))

    The outputs of `inputs`, side by side, are [q | k | v | z], and those of `gates` are [b | a]. With `by_key_head`,
    both have that order within each key head.
    """

    inputs: Linear
    gates: Linear
    output: Linear
    convolution: Tensor  # [q | k | v, 1, taps]
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    epsilon: float
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    by_key_head: bool = False

    @property
    def ropes(self) -> list[Rope]:
        return []

    def needs(self, like: Tensor, norm: Norm | None, *, trials: int) -> Needs:
        return Needs(like.device, recurrent=States.needs(self._sizes), logged=(self.value_heads, self._sizes.record))

    def __call__(
        self, x: Tensor, step: Step, state: LayerState, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        batch = batch_of(step)
        gates = self._gates(x, norm, batch, state)
        widths = [self.key_size] * 2 + [self._sizes.group * self.value_size] * 2
        tokens = Tokens(*self._parts(self.inputs([x], norm=norm), widths))
        out = advance(self._rule, tokens, gates, States(**state.recurrent), batch, state.log)
        del tokens  # a prompt's are large
        return joined(self.output([out], residual=residual))

    def _gates(self, x: Tensor, norm: Norm | None, batch: Batch, state: LayerState) -> Gates | GateWeights:
        layers, widths = self.gates.layers, [self._sizes.group] * 2
        weights = [cast(Tensor, layer.weight) for layer in layers if type(layer) is nn.Linear and layer.bias is None]
        inner_norm = norm.fusable(x) if norm else None
        if len(weights) == len(layers) and (inner_norm or not norm) and takes_weights(x, weights, batch, state.log):
            b, a = self._parts([weight.t() for weight in weights], widths)
            if b.stride(0) == a.stride(0) == 1:  # neither is a copy that joins two layers
                return GateWeights(x, inner_norm, b.permute(1, 2, 0), a.permute(1, 2, 0))
        return Gates(*self._parts(self.gates([x], norm=norm), widths))

    def _parts(self, columns: Columns, widths: list[int]) -> list[Tensor]:
        return by_key_head(columns, self.key_heads, widths, interleaved=self.by_key_head)

    @cached_property
    def _sizes(self) -> Sizes:
        group, taps = self.value_heads // self.key_heads, self.convolution.shape[-1]
        return Sizes(self.key_heads, group, self.key_size, self.value_size, taps)

    @cached_property
    def _rule(self) -> Rule:
        return Rule.of(self._sizes, self.convolution, self.a_log, self.dt_bias, self.norm_weight, self.epsilon)
