"""DeepSeek-V4's block, whose residual is four streams."""

from dataclasses import dataclass, replace

from torch import Tensor

from tailbite.layers.block import Block
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step
from tailbite.rowwise.streams.api import merge, read
from tailbite.rowwise.streams.reference import STREAMS, Gates, Update


@dataclass(eq=False, kw_only=True)
class StreamBlock(Block):
    """Each half reads the streams [rows, 4, hidden] through its gates, which hold its norm, and is mixed into them.

    The first block copies its x [rows, hidden] to each stream. The last has `head_gates`, and gives what they read.
    """

    mixer_gates: Gates
    mlp_gates: Gates
    head_gates: Gates | None = None

    def __call__(self, x: Tensor, step: Step, state: LayerState, rows: Tensor | None = None) -> Tensor:
        streams = x[:, None].repeat(1, STREAMS, 1) if x.dim() == 2 else x
        x, mix = read(streams, self.mixer_gates)
        y = self.mixer(x, step, state)
        if rows is not None:
            streams, y, mix, ids = (each.index_select(0, rows) for each in (streams, y, mix, step.ids))
            if not len(y):
                return y
            step = replace(step, ids=ids)  # a router may choose by token
        x, mix = read(streams, self.mlp_gates, Update(y, mix))
        del y
        update = Update(self.mlp(x, step), mix)
        return merge(streams, update) if self.head_gates is None else read(streams, self.head_gates, update)[0]
