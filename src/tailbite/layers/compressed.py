"""DeepSeek-V4's mixer: attention over a window and over compressed entries, all in FP8 records."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.deepseek_v4.attention import Attention, Compressed, Projections
from tailbite.deepseek_v4.caches.api import KeyCache
from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.memory.needs import Needs, RecordNeeds
from tailbite.memory.records import RecordState
from tailbite.memory.state import LayerState
from tailbite.memory.step import Step
from tailbite.recurrent.log import Log
from tailbite.recurrent.rule import by_key_head


class Typed(NamedTuple):
    """Layers whose input must have this type. In an fp16 model, transformers keeps some plain ones in fp32."""

    linear: Linear
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> list[Tensor]:
        return list(self.linear([x.to(self.dtype)]))


@dataclass(eq=False)
class CompressedAttention:
    """The outputs of `inputs`, side by side, are those of `input_modules`, which have these `widths`."""

    attention: Attention
    inputs: list[Typed]
    widths: list[int]
    query_norm: Norm
    queries: Linear
    groups: Linear  # [rows, groups, inputs] -> [rows, groups, outputs]
    output: Linear
    indexer_queries: Linear | None = None
    indexer_weights: Typed | None = None

    @property
    def ropes(self) -> list[Rope]:
        return []

    def needs(self, like: Tensor, norm: Norm | None, *, trials: int) -> Needs:
        compressors = self.attention.compressors
        window = RecordNeeds(KeyCache, window=self.attention.window)
        return Needs(
            like.device,
            recurrent={str(number): (each.state_shape, torch.float32) for number, each in enumerate(compressors)},
            logged=(len(compressors), compressors[0].record_width) if compressors else None,
            records=(window, *(RecordNeeds(each.cache_type, each.ratio) for each in compressors)),
        )

    def __call__(
        self, x: Tensor, step: Step, state: LayerState, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        assert isinstance(state, RecordState)
        window, *others = (records.cache for records in state.records)
        compressed = [
            Compressed(cache, held, state.log and Log(*(tensor[:, number : number + 1] for tensor in state.log)))
            for number, (cache, held) in enumerate(zip(others, state.recurrent.values(), strict=True))
        ]
        queries, indexer_queries = (partial(self._from_low_rank, each) for each in (self.queries, self.indexer_queries))
        project = Projections(self._inputs, queries, indexer_queries, self._weights, self._output)
        y = self.attention(norm(x) if norm else x, project, state.rows(step), window, compressed)
        return y if residual is None else y.add_(residual)

    def _inputs(self, x: Tensor) -> list[Tensor]:
        columns = [column for each in self.inputs for column in each(x)]
        return [part[:, 0] for part in by_key_head(columns, 1, self.widths, interleaved=False)]

    def _from_low_rank(self, linear: Linear | None, low_rank: Tensor) -> Tensor:
        assert linear is not None
        return joined(linear([low_rank], norm=self.query_norm))

    def _weights(self, x: Tensor) -> Tensor:
        assert self.indexer_weights is not None
        return joined(self.indexer_weights(x))

    def _output(self, groups: Tensor) -> Tensor:
        return joined(self.output([joined(self.groups([groups])).flatten(1)]))
