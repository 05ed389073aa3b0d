"""A checkpoint's own draft (MTP) layer: one more block, which guesses the token after the next.

Its input for token t is joint([norm(embedding of t) | norm(state at t - 1)]), where a state is the model's last stream
after its norm. So its keys depend on no later token, and are shared, set back and taken back like any layer's.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

from torch import Tensor, nn

from tailbite.layers.attention import Attention
from tailbite.layers.attention_variants import GatedAttention
from tailbite.layers.block import Block
from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm
from tailbite.layers.shortlist import Shortlist
from tailbite.memory.needs import Needs
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step
from tailbite.rowwise import drafts
from tailbite.rowwise.drafts import Kept
from tailbite.rowwise.inputs import embed

KEPT_STATES = 8  # of each sequence, in a cycle; a further row takes those that are not kept


@dataclass(eq=False)
class DraftLayer:
    embedding_norm: Norm
    state_norm: Norm
    joint: Linear
    block: Block
    norm: Norm
    shortlist: Shortlist

    def needs(self, like: Tensor, *, trials: int) -> Needs:
        states = (KEPT_STATES + 1, like.shape[1]), like.dtype
        return replace(self.block.needs(like, trials=trials), hints={"states": states})

    def follow(self, embeddings: Tensor, states: Tensor, step: Step, state: LayerState) -> None:
        """Stores the keys of a step's tokens, given the model's state at each."""
        x = self._joined(embeddings, states, _kept(step, state))
        if type(mixer := self.block.mixer) is Attention or type(mixer) is GatedAttention:
            mixer.leave_keys(x, step, state, self.block.before_mixer)
        else:
            self.block(x, step, state, rows=step.logit_rows[:0])

    def write(self, embedding: nn.Embedding, step: Step, state: LayerState) -> None:
        """Fills in all of each single's ids but the first with its likeliest tokens."""
        states = None  # its guess of the model's
        for own, following in pairwise(step.by_depth()):
            x = self._joined(embed(embedding, own.ids), states, _kept(own, state) if states is None else None)
            states = self.norm(self.block(x, own, state))
            self.shortlist.write_likeliest(states, following.ids)

    def _joined(self, embeddings: Tensor, states: Tensor | None, kept: Kept | None) -> Tensor:
        norms = [each for norm in (self.embedding_norm, self.state_norm) if (each := norm.fusable(embeddings))]
        if len(norms) == 2 and drafts.fits_kernels(embeddings):
            return joined(self.joint([drafts.join(embeddings, states, kept, norms)]))
        before = drafts.states_before(states, kept)
        return joined(self.joint([self.embedding_norm(embeddings), self.state_norm(before)]))


def _kept(step: Step, state: LayerState) -> Kept:
    return Kept(state.recurrent["states"], step.seats, step.positions, step.remaining)
