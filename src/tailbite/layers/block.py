"""A block, which owns the residual stream, and what it asks of its two halves.

Both halves give residual + f(norm(x)) for x [rows, hidden], and fuse what they can of that. The result may be
written over the residual. Neither keeps a length.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tailbite.layers.linear import in_batch
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.memory.needs import Needs
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step


class Mixer(Protocol):
    """The half that looks at earlier tokens."""

    @property
    def ropes(self) -> list[Rope]:
        """Those whose turns it reads from a step."""

    def needs(self, like: Tensor, norm: Norm | None, *, trials: int) -> Needs:
        """For inputs of the width, type and device of `like` that pass `norm`. `trials` are `reach.trials_for`'s."""

    def __call__(
        self, x: Tensor, step: Step, state: LayerState, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor: ...


class Mlp(Protocol):
    def __call__(
        self, x: Tensor, step: Step, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor: ...


@dataclass(eq=False)
class Block:
    """x += after_mixer(mixer(before_mixer(x))), and then the same with the MLP. Any norm may be absent."""

    mixer: Mixer
    mlp: Mlp
    before_mixer: Norm | None
    before_mlp: Norm | None
    after_mixer: Norm | None = None
    after_mlp: Norm | None = None

    def needs(self, like: Tensor, *, trials: int) -> Needs:
        return self.mixer.needs(like, self.before_mixer, trials=trials)

    def __call__(self, x: Tensor, step: Step, state: LayerState, rows: Tensor | None = None) -> Tensor:
        """With `rows`, only those go on once all have left their keys."""
        before = in_batch.set(not step.shape.prompts and step.shape.depth == 1)
        try:
            return self._run(x, step, state, rows)
        finally:
            in_batch.reset(before)

    def _run(self, x: Tensor, step: Step, state: LayerState, rows: Tensor | None) -> Tensor:
        y = self.mixer(x, step, state, norm=self.before_mixer, residual=None if self.after_mixer else x)
        x = self.after_mixer(y, x) if self.after_mixer else y
        if rows is not None:
            x = x.index_select(0, rows)
            if not len(x):
                return x
        y = self.mlp(x, step, norm=self.before_mlp, residual=None if self.after_mlp else x)
        return self.after_mlp(y, x) if self.after_mlp else y
