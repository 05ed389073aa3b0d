"""A checkpoint's own draft (MTP) layer: one more block, which guesses the token after the next.

Its input for token t is joint([norm(embedding of t) | norm(state at t - 1)]), where a state is the model's last stream
after its norm. So its keys depend on no later token, and are shared, set back and taken back like any layer's.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tailbite.layers.block import Block
from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm
from tailbite.memory.needs import Needs
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step

KEPT_STATES = 8  # of each sequence, in a cycle; a further row takes those that are not kept


@dataclass(eq=False)
class DraftLayer:
    embedding_norm: Norm
    state_norm: Norm
    joint: Linear
    block: Block
    norm: Norm

    def needs(self, like: Tensor, *, packed: bool) -> Needs:
        states = (KEPT_STATES + 1, like.shape[1]), like.dtype
        return replace(self.block.needs(like, packed=packed), hints={"states": states})

    def follow(self, embeddings: Tensor, states: Tensor, step: Step, state: LayerState) -> None:
        """Stores the keys of a step's tokens, given the model's state at each."""
        is_first = step.remaining.roll(1) <= 0
        before = torch.where(is_first[:, None], self.state_before(step, state), states.roll(1, 0))
        places = (step.positions % KEPT_STATES).where(step.remaining // KEPT_STATES == 0, KEPT_STATES)
        state.recurrent["states"][step.seats, places] = states
        self.block(self._joined(embeddings, before), step, state, rows=step.logit_rows[:0])

    def state_before(self, step: Step, state: LayerState) -> Tensor:
        """The model's, for each row that is the first of its sequence."""
        return state.recurrent["states"][step.seats, (step.positions - 1) % KEPT_STATES]

    def guess(self, embeddings: Tensor, before: Tensor, step: Step, state: LayerState) -> Tensor:
        """Its guess of the model's state at these tokens."""
        return self.norm(self.block(self._joined(embeddings, before), step, state))

    def _joined(self, embeddings: Tensor, before: Tensor) -> Tensor:
        return joined(self.joint([self.embedding_norm(embeddings), self.state_norm(before)]))
