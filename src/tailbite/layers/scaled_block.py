"""Gemma 4's block."""

from dataclasses import dataclass

from torch import Tensor

from tailbite.layers.block import Block
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step


@dataclass(eq=False, kw_only=True)
class ScaledBlock(Block):
    """It ends by multiplying the whole residual by `scale`, a tensor of one number."""

    scale: Tensor

    def __call__(self, x: Tensor, step: Step, state: LayerState, rows: Tensor | None = None) -> Tensor:
        return super().__call__(x, step, state, rows).mul_(self.scale)
