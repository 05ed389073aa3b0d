"""The mixer of three layers in four of Qwen3.5 and Qwen3-Next: a gated delta rule, whose state has a fixed size."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.memory.needs import Needs
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step
from tailbite.recurrent.reference import advance
from tailbite.recurrent.rule import Batch, Gates, Rule, Sizes, States, Tokens, by_key_head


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

    def needs(self, like: Tensor, norm: Norm | None, *, packed: bool) -> Needs:
        return Needs(like.device, recurrent=States.needs(self._rule.sizes))

    def __call__(
        self, x: Tensor, step: Step, state: LayerState, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        sizes = self._rule.sizes
        widths = [sizes.key] * 2 + [sizes.group * sizes.value] * 2
        tokens = by_key_head(self.inputs([x], norm=norm), self.key_heads, widths, interleaved=self.by_key_head)
        gates = by_key_head(self.gates([x], norm=norm), self.key_heads, [sizes.group] * 2, interleaved=self.by_key_head)
        batch = Batch(step.singles.lengths, step.seats, step.prompts.starts, step.prompts.seats)
        out = advance(self._rule, Tokens(*tokens), Gates(*gates), States(**state.recurrent), batch)
        return joined(self.output([out], residual=residual))

    @cached_property
    def _rule(self) -> Rule:
        group, taps = self.value_heads // self.key_heads, self.convolution.shape[-1]
        sizes = Sizes(self.key_heads, group, self.key_size, self.value_size, taps)
        return Rule.of(sizes, self.convolution, self.a_log, self.dt_bias, self.norm_weight, self.epsilon)
