"""A whole model, from the tokens of a step to its logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from tailbite.checkpoint.narrow_embedding import weight_like
from tailbite.layers.block import Block
from tailbite.layers.draft import DraftLayer
from tailbite.layers.linear import Linear, joined
from tailbite.layers.mlp import OpaqueMlp
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.memory.needs import Needs
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step
from tailbite.rowwise.inputs import embed


@dataclass(eq=False)
class Decoder:
    """logits = cap(head(norm(blocks(embedding(tokens))))). `devices` says where each block lies."""

    embedding: nn.Embedding
    blocks: list[Block]
    devices: list[torch.device]
    norm: Norm | None
    head: Linear
    logit_cap: float | None = None
    draft: DraftLayer | None = None  # its state comes last; all blocks must then be on one device

    @property
    def device(self) -> torch.device:
        """Of the embedding and the head."""
        return weight_like(self.embedding).device

    @property
    def vocabulary(self) -> int:
        return self.head.out_features

    @property
    def is_opaque(self) -> bool:
        """Whether it has code of unknown workings, or any that may make the host wait for the device."""
        return any(isinstance(block.mlp, OpaqueMlp) or getattr(block.mixer, "waits", False) for block in self.blocks)

    @cached_property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(rope for block in self.blocks for rope in block.mixer.ropes))

    def needs(self, *, trials: int) -> list[Needs]:
        weight = weight_like(self.embedding)
        likes = {device: weight.new_empty(0, weight.shape[1], device=device) for device in self.devices}
        placed = zip(self.blocks, self.devices, strict=True)
        needs = [block.needs(likes[device], trials=trials) for block, device in placed]
        return [*needs, self.draft.needs(likes[self.device], trials=trials)] if self.draft else needs

    def inputs(self, step: Step) -> list[Tensor]:
        """What is computed before the blocks: the embeddings, and each RoPE's cos and sin."""
        return [embed(self.embedding, step.ids), *self._turns(step)]

    def _turns(self, step: Step) -> list[Tensor]:
        return [half for rope in self.ropes for half in rope(step.positions, step.horizons)]

    def __call__(self, inputs: Sequence[Tensor], step: Step, states: Sequence[LayerState]) -> Tensor:
        """[the step's logit rows, vocabulary], before the cap."""
        if self.draft is None:
            x, norm = self._stream(inputs, step, states, picks=step.shape.prompts > 0), self.norm
        else:
            assert self.norm is not None
            x, norm = self.norm(self._stream([inputs[0].clone(), *inputs[1:]], step, states, picks=False)), None
            self.draft.follow(inputs[0], x, self._turned(step, inputs[1:]), states[-1])
            x = x.index_select(0, step.logit_rows) if step.shape.prompts else x
        return joined(self.head([x], norm=norm)) if len(x) else x

    def write_drafts(self, step: Step, states: Sequence[LayerState]) -> None:
        """Fills in all of each single's ids but the first with the likeliest tokens of the draft layer."""
        assert self.draft is not None
        self.draft.write(self.embedding, self._turned(step, self._turns(step)), states[-1])

    def _turned(self, step: Step, turns: Sequence[Tensor]) -> Step:
        pairs = zip(turns[::2], turns[1::2], strict=True)
        return replace(step, turns=dict(zip(self.ropes, pairs, strict=True)))

    def _stream(self, inputs: Sequence[Tensor], step: Step, states: Sequence[LayerState], *, picks: bool) -> Tensor:
        """After the last block. If it `picks`, only of the logit rows."""
        x, turns, placed, images = inputs[0], inputs[1:], None, step.images
        for number, (block, state) in enumerate(zip(self.blocks, states, strict=False)):
            if placed is None or state.device != x.device:
                x, turns = x.to(state.device), [half.to(state.device) for half in turns]
                here = step if state.device == step.buffer.device else step.on(state.device)
                placed = self._turned(replace(here, images=images), turns)
            rows = placed.logit_rows if picks and block is self.blocks[-1] else None
            if images is None or number >= len(images.added):
                x = block(x, placed, state, rows)
            else:
                x = block(x, placed, state).index_add_(0, images.rows.to(x.device), images.added[number].to(x.device))
                x = x if rows is None else x.index_select(0, rows)
        return x.to(self.device)

    def capped(self, logits: Tensor) -> Tensor:
        """Written over `logits`."""
        return logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap) if self.logit_cap else logits
