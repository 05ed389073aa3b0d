"""Where ExLlamaV3 stores or runs a family otherwise than transformers, and its files do not say so."""

import logging
from collections.abc import Container, Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

# It divides the up projections of these families' routed experts, to keep their activations within fp16.
_EXPERT_DIVISORS = {"laguna": 128, "mistral4": 128}
# It takes these families' sliding_window for the number of earlier tokens, where transformers counts the present one.
_WIDER_WINDOWS = ("laguna",)
_warned: WeakValueDictionary[int, object] = WeakValueDictionary()  # the open checkpoints, by their `id`


def _family(config: PreTrainedConfig) -> str:
    """The language model's type, or nothing if the version starts with "tailbite", which rules these habits out."""
    settings = getattr(config, "quantization_config", None) or {}
    writer = (settings if isinstance(settings, dict) else vars(settings)).get("version")
    return "" if str(writer).startswith("tailbite") else config.get_text_config().model_type


def expert_divisor(config: PreTrainedConfig) -> int:
    """What the stored routed experts' results must be multiplied by."""
    return _EXPERT_DIVISORS.get(_family(config), 1)


def adopt_window(model: PreTrainedModel) -> None:
    """Give a newly built model the window with which its checkpoint was calibrated, and runs in ExLlamaV3."""
    if _family(model.config) in _WIDER_WINDOWS:
        for holder in (model.config.get_text_config(), *model.modules()):
            if getattr(holder, "sliding_window", None):
                holder.sliding_window += 1


class _LateClamp(nn.Module):
    """min(activation(gate), limit) * clamp(up), where DeepSeek-V4 has activation(min(gate, limit)) * clamp(up)."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.act_fn, self.limit = mlp.act_fn, mlp.limit

    def forward(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


class _LateClampedMlp(nn.Module):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = mlp.gate_proj, mlp.up_proj, mlp.down_proj
        self.gate = _LateClamp(mlp)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.gate(torch.cat([self.gate_proj(x), self.up_proj(x)], dim=-1)))


def adopt_clamp(model: Any) -> None:
    """Give a newly built DeepSeek-V4 the clamp of ExLlamaV3. At the published limit of 10 they differ by 5e-5."""
    if _family(model.config) == "deepseek_v4":
        for block in model.base_model.layers:
            block.mlp.experts._apply_gate = _LateClamp(block.mlp.experts).forward
            block.mlp.shared_experts = _LateClampedMlp(block.mlp.shared_experts).eval()


def left_out(config: PreTrainedConfig, wanted: Iterable[str], stored: Container[str], files: object) -> list[str]:
    """The tensors that ExLlamaV3 does not write and takes as zero: MiniMax-M2's routing biases, if none is stored.

    It warns once for the open `files`, which planning and loading each look at.
    """
    biases = [name for name in wanted if name.endswith(".e_score_correction_bias")]
    if _family(config) != "minimax_m2" or not biases or any(name in stored for name in biases):
        return []
    if id(files) not in _warned:
        _warned[id(files)] = files
        logging.getLogger("tailbite").warning(
            "ExLlamaV3 left the routing biases out of this MiniMax-M2, so it may choose other experts than the "
            "original; `tailbite quantize` keeps them"
        )
    return biases
