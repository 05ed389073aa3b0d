"""vLLM's routed experts on EXL3 weights. Routing, shared experts and the sum over ranks stay vLLM's."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from tailbite.errors import UnsupportedError
from tailbite.rowwise.reference import ACTIVATIONS
from tailbite.trellis.experts.module import TrellisExperts, check_sizes
from tailbite.vllm_plugin.placeholders import add_placeholders, remove_placeholders
from tailbite.vllm_plugin.shards import LOADED, Shard, expert_shards, finish_expert, share

_PROJECTIONS = ("w1", "w3", "w2")  # vLLM's ids of gate, up and down
_PLACEHOLDERS = [f"{stack}_{suffix}" for stack in ("w13", "w2") for suffix in LOADED]


class Exl3ExpertsMethod(FusedMoEMethodBase):
    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        _refuse_variants(layer)
        inner = share(intermediate_size_per_partition, self.moe.moe_parallel_config.tp_rank)
        check_sizes(num_experts, hidden_size, len(inner))
        # With expert parallelism a rank has some experts whole, and `expert_map` gives their places or -1.
        places = range(num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        own = sorted((place, number) for number, place in enumerate(places) if place >= 0)
        self._shards: dict[int, list[Shard]] = {
            number: expert_shards(f"{layer.layer_name}.{number}", hidden_size, inner) for _, number in own
        }
        add_placeholders(layer, _PLACEHOLDERS, self._load)

    def _load(
        self, name: str, param: nn.Parameter, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int,
        return_success: bool = False,
    ) -> bool:  # fmt: skip
        if shards := self._shards.get(expert_id):
            shards[_PROJECTIONS.index(shard_id)].load(name.partition("_")[2], loaded_weight, param.device)
        return bool(shards)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not hasattr(layer, "exl3"):
            remove_placeholders(layer, _PLACEHOLDERS)
            experts = [finish_expert(shards) for shards in self._shards.values()]
            layer.exl3 = TrellisExperts.of(experts, activation=layer.activation.value)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:  # fmt: skip
        if layer.expert_map is not None:  # vLLM gives padding rows the id -1, which must stay idle
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        return layer.exl3.mix(x, topk_ids, topk_weights)


def _refuse_variants(layer: Any) -> None:
    config = layer.moe_config
    needs = {
        f"the activation {layer.activation.value}": layer.activation.value not in ACTIVATIONS,
        "a clamped activation": any(x is not None for x in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)),
        "biases": config.has_bias,
        "routing weights on their input": layer.apply_router_weight_on_input,
        "expert parallelism across data-parallel ranks": config.moe_parallel_config.use_all2all_kernels,
    }
    for what, needed in needs.items():
        if needed:
            raise UnsupportedError(f"{layer.layer_name} needs {what}, which EXL3 experts do not support")
