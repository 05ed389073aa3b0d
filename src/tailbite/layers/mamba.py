"""The recurrent mixer of Nemotron-H: Mamba-2, whose state has a fixed size."""

from dataclasses import dataclass

from torch import Tensor

from tailbite.layers.delta import batch_of
from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.memory.needs import Needs
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step
from tailbite.recurrent.mamba import Mamba, advance


@dataclass(eq=False)
class MambaMixer:
    """output(Mamba-2(inputs(x)))"""

    inputs: Linear
    output: Linear
    constants: Mamba

    @property
    def ropes(self) -> list[Rope]:
        return []

    def needs(self, like: Tensor, norm: Norm | None, *, trials: int) -> Needs:
        return Needs(like.device, recurrent=self.constants.needs(), logged=(1, self.constants.record))

    def __call__(
        self, x: Tensor, step: Step, state: LayerState, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        inputs = joined(self.inputs([x], norm=norm))
        out = advance(self.constants, inputs, batch_of(step), log=state.log, **state.recurrent)
        return joined(self.output([out], residual=residual))
