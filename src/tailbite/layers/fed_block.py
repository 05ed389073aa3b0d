"""The block of Gemma 4 E2B and E4B, which is fed an embedding of its own."""

from dataclasses import dataclass

from torch import Tensor, nn

from tailbite.checkpoint.narrow_embedding import weight_like
from tailbite.layers.block import Block
from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step


@dataclass(eq=False)
class BlockEmbeddings:
    """In E2B and E4B each block has a narrow embedding of each token: (table(token) + norm(projection(x))) * scale.

    x is the first block's input. The tokens of an image take the table's row for `padding`.
    """

    table: nn.Embedding
    projection: Linear
    projection_scale: float
    norm: Norm
    scale: float
    padding: int
    blocks: int

    def take(self, number: int, x: Tensor, step: Step) -> Tensor:
        """[rows, width] for the block of that number, whose input is x. The first block makes those of all."""
        if not number:
            step.carried[self] = self._made(x, step)
        made = step.carried.pop(self) if number == self.blocks - 1 else step.carried[self]
        return made[number].to(x.device)

    def _made(self, x: Tensor, step: Step) -> Tensor:
        device = weight_like(self.table).device
        ids = step.ids.to(device)
        ids = ids if step.images is None else ids.index_fill(0, step.images.rows.to(device), self.padding)
        projected = joined(self.projection([x.to(device)])) * self.projection_scale
        made = self.norm(*(each.view(len(x) * self.blocks, -1) for each in (projected, self.table(ids))))
        return made.mul_(self.scale).view(len(x), self.blocks, -1).transpose(0, 1).contiguous()


@dataclass(eq=False)
class Feed:
    """x + norm(output(gate(x), the block's embedding)), where `output` begins with a gated activation."""

    embeddings: BlockEmbeddings
    number: int
    gate: Linear
    output: Linear
    norm: Norm

    def __call__(self, x: Tensor, embedded: Tensor) -> Tensor:
        return self.norm(joined(self.output([joined(self.gate([x])), embedded])), x)


@dataclass(eq=False, kw_only=True)
class FedBlock(Block):
    feed: Feed

    def __call__(self, x: Tensor, step: Step, state: LayerState, rows: Tensor | None = None) -> Tensor:
        embedded = self.feed.embeddings.take(self.feed.number, x, step)
        x = super().__call__(x, step, state, rows)
        return self.feed(x, embedded if rows is None else embedded[rows]) if len(x) else x
