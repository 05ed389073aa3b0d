"""vLLM's routed experts on EXL3 weights. Routing, shared experts and the sum over ranks stay vLLM's."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMulWithClamp
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from tailbite.checkpoint.files import TensorFiles
from tailbite.errors import UnsupportedError
from tailbite.rowwise.reference import Activation
from tailbite.trellis.experts.module import TrellisExperts, check_sizes
from tailbite.vllm_plugin.shards import read_expert, share
from tailbite.vllm_plugin.survey import Mixtures, block_of


class Exl3ExpertsMethod(FusedMoEMethodBase):
    """It reads its tensors from the checkpoint itself."""

    def __init__(self, moe: Any, mixtures: Mixtures) -> None:
        super().__init__(moe)
        self._mixtures = mixtures
        self._runners = get_current_vllm_config().compilation_config.static_forward_context  # by the layers' names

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
        if block_of(layer.layer_name) not in self._mixtures.stems:  # only a draft layer has escaped the survey
            raise UnsupportedError(f"no EXL3 experts are stored for {layer.layer_name}: drop --speculative-config")
        self._hidden, self._device = hidden_size, torch.get_default_device()
        self._inner = share(intermediate_size_per_partition, self.moe.moe_parallel_config.tp_rank)
        check_sizes(num_experts, hidden_size, len(self._inner))
        # With expert parallelism a rank has some experts whole, and `expert_map` gives their places or -1.
        places = range(num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        self._own = [number for place, number in sorted(zip(places, range(len(places)), strict=True)) if place >= 0]

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "exl3"):
            return
        mixtures, experts = self._mixtures, []
        stem, stored = mixtures.stems[block_of(layer.layer_name)], _opened(mixtures)
        for number in self._own:
            keys = [f"{stem}.{number}.{name}" for name in mixtures.projections]
            experts.append(read_expert(stored, keys, self._hidden, self._inner, self._device))
            experts[-1][-1].svh.mul_(mixtures.divisor)
        layer.exl3 = TrellisExperts.of(experts, activation=mixtures.activation)
        if (bias := f"{stem}.e_score_correction_bias") in stored:  # Laguna's, which vLLM's loader passes over
            layer.e_score_correction_bias.data.copy_(stored[bias])
        if mixtures.activation.late:
            _clamp_late(self._runners[layer.layer_name].shared_experts, mixtures.activation)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:  # fmt: skip
        if layer.expert_map is not None:  # vLLM gives padding rows the id -1, which must stay idle
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        return layer.exl3.mix(x, topk_ids, topk_weights)


class _Gate(nn.Module):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, gate_up: Tensor) -> Tensor:
        return self.activation(*gate_up.chunk(2, -1))


def _clamp_late(shared_experts: nn.Module, activation: Activation) -> None:
    """An EXL3 DeepSeek-V4 caps the gate after its silu, in the shared expert too. vLLM's own caps it before."""
    (path,) = (path for path, module in shared_experts.named_modules() if isinstance(module, SiluAndMulWithClamp))
    shared_experts.set_submodule(path, _Gate(activation))


@functools.lru_cache(1)  # the headers of a large mixture take seconds
def _opened(mixtures: Mixtures) -> TensorFiles:
    return TensorFiles(mixtures.files)


def _refuse_variants(layer: Any) -> None:
    parallel = layer.moe_config.moe_parallel_config
    needs = {
        "routing weights on their input": layer.apply_router_weight_on_input,
        "expert parallelism across data-parallel ranks": parallel.use_all2all_kernels,
        "--enable-eplb": parallel.enable_eplb,
    }
    for what, needed in needs.items():
        if needed:
            raise UnsupportedError(f"{layer.layer_name} needs {what}, which EXL3 experts do not support")
