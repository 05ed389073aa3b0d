"""The Rope that a rotary module of transformers computes."""

from typing import Any

import torch
from torch import Tensor

from tailbite.families.probes import rotary_twin
from tailbite.layers.rope import Rope, StretchingRope, SwitchingRope


def rope_of(module: Any, layer_type: str | None, device: torch.device) -> Rope:
    """`layer_type` picks one of the module's, if it has one for each kind of layer."""
    config, prefix = module.config, f"{layer_type}_" if layer_type else ""
    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    context, gain = config.max_position_embeddings, float(getattr(module, f"{prefix}attention_scaling"))
    rates, sections = getattr(module, f"{prefix}inv_freq"), getattr(module, "mrope_section", None)
    axes = sections and torch.tensor([i % 3 * (i < 3 * sections[i % 3]) for i in range(len(rates))] * 2, device=device)

    def rates_for(length: int) -> Tensor:
        twin = rotary_twin(module)
        twin(torch.empty(0, device="cpu"), torch.tensor([[length - 1]], device="cpu"), *filter(None, [layer_type]))
        return getattr(twin, f"{prefix}inv_freq").to(device, torch.float32)

    if settings.get("rope_type") == "longrope":
        switch = settings["original_max_position_embeddings"]
        return SwitchingRope(rates_for(1), context, gain, axes, switch=switch, long_rates=rates_for(switch + 1))
    if settings.get("rope_type") == "dynamic":
        return StretchingRope(rates_for(1), context, gain, axes, factor=settings["factor"])
    return Rope(rates.to(device, torch.float32), context, gain, axes)
