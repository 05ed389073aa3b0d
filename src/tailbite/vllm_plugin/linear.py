"""vLLM's linear layers and head on EXL3 weights."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from tailbite.errors import UnsupportedError
from tailbite.vllm_plugin.joined import JoinedShards
from tailbite.vllm_plugin.placeholders import add_placeholders, remove_placeholders
from tailbite.vllm_plugin.shards import LOADED, Shard, overlaps, share

_PLACEHOLDERS = (*LOADED, "weight")
_QKV = "qkv"
# The kinds of layer whose division among ranks is known here. A subclass with its own loader may divide otherwise.
_KNOWN = (
    linear.ReplicatedLinear, linear.ColumnParallelLinear, linear.MergedColumnParallelLinear, linear.QKVParallelLinear,
    linear.RowParallelLinear, ParallelLMHead,
)  # fmt: skip

ShardId = str | int | tuple[int, ...] | None


class Exl3LinearMethod(linear.LinearMethodBase):
    """Serves one layer. `halved`: it is a gate and an up projection, even if vLLM takes it for one matrix."""

    def __init__(self, name: str, *, halved: bool = False) -> None:
        self._name, self._halved = name, halved
        self._shards: list[Shard] = []
        self._widths: list[int] = []  # of each shard's whole matrix

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        if not any(type(layer).weight_loader is kind.weight_loader for kind in _KNOWN):  # type: ignore[attr-defined]
            raise UnsupportedError(f"{self._name} is a {type(layer).__name__}, which cannot take EXL3 weights")
        rank: Any = layer.tp_rank
        inputs = share(input_size_per_partition, rank if input_size_per_partition < input_size else 0)
        outputs, self._widths = _outputs(layer, output_partition_sizes, output_size)
        if self._halved and len(outputs) == 1:
            self._widths = [output_size // 2] * 2
            outputs = overlaps(outputs[0], self._widths)
        labels = _QKV if isinstance(layer, linear.QKVParallelLinear) else range(len(outputs))
        names = [self._name] if len(outputs) == 1 else [f"{self._name}[{label}]" for label in labels]
        self._shards = [Shard(name, inputs, channels) for name, channels in zip(names, outputs, strict=True)]
        self._dtype = params_dtype
        add_placeholders(layer, _PLACEHOLDERS, self._load)
        # The layer makes its bias after this call, with this loader. Its own would refuse a padded one.
        layer.weight_loader = self._load_bias  # type: ignore[assignment]

    def _addressed(self, shard_id: ShardId, tensor: Tensor) -> Iterator[tuple[int, int]]:
        """The shards that a stored tensor is for, each with the outputs that lie ahead of it there."""
        shard_id = getattr(tensor, "shard_id", None) if shard_id is None else shard_id
        if isinstance(shard_id, str):
            shard_id = _QKV.index(shard_id)
        every = range(len(self._shards))
        numbers = every if shard_id is None else shard_id if isinstance(shard_id, tuple) else [shard_id]
        return zip(numbers, accumulate((self._widths[number] for number in numbers), initial=0), strict=False)

    def _load(self, suffix: str, param: nn.Parameter, loaded_weight: Tensor, shard_id: ShardId = None) -> None:
        for number, offset in self._addressed(shard_id, loaded_weight):
            if self._shards[number].outputs:
                self._shards[number].load(suffix, loaded_weight, param.device, offset=offset)

    def _load_bias(self, param: nn.Parameter, loaded_weight: Tensor, shard_id: ShardId = None) -> None:
        places = param.data.split([len(shard.outputs) for shard in self._shards])
        for number, offset in self._addressed(shard_id, loaded_weight):
            start, place = offset + self._shards[number].outputs.start, places[number]
            place.copy_(loaded_weight[start : start + len(place)])

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if not hasattr(layer, "exl3"):  # a shared layer comes by twice
            remove_placeholders(layer, _PLACEHOLDERS)
            layer.exl3 = JoinedShards([shard.finish() for shard in self._shards if shard.outputs], self._dtype)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        return layer  # the head that is stored wins over `tie_word_embeddings`

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.exl3(x, bias)  # type: ignore[operator]


def _outputs(layer: Any, sizes: list[int], total: int) -> tuple[list[range], list[int]]:
    """This rank's outputs of each of the layer's matrices, and how many each has in all."""
    ranks = [layer.tp_rank if sum(sizes) < total else 0] * len(sizes)
    widths = [size * total // sum(sizes) for size in sizes]
    if isinstance(layer, linear.QKVParallelLinear):  # with more ranks than key heads, neighbours have the same one
        for i in (1, 2):
            ranks[i] //= layer.num_kv_head_replicas
            widths[i] //= layer.num_kv_head_replicas
    return list(map(share, sizes, ranks)), widths
