"""How the output is restated so that ExLlamaV3, whose habits differ from transformers', runs the source's function."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedConfig

from tailbite.checkpoint.exllamav3_habits import expert_divisor
from tailbite.checkpoint.naming import EXPERT_PROJECTIONS
from tailbite.convert.source.layer import SourceLayer

_UPS, _DOWNS = (tuple(f".{names[part]}" for names in EXPERT_PROJECTIONS) for part in (1, 2))


@dataclass(frozen=True)
class Restatement:
    """Factors for the output's tensors, and fields for its config.json."""

    factors: dict[str, float] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.factors or self.settings)


def restate(config: PreTrainedConfig, layers: Iterable[SourceLayer]) -> Restatement:
    if config.model_type == "deepseek_v4" and config.swiglu_limit > 0:
        return _late_clamp(config.swiglu_limit, layers)
    ups = [layer for layer in layers if layer.is_expert and layer.key.endswith(_UPS)]
    divisor, window = expert_divisor(config), config.model_type == "laguna" and config.sliding_window
    return Restatement(
        {f"{layer.key}.svh": 1 / divisor for layer in ups if divisor != 1},
        {"sliding_window": window - 1} if window else {},  # ExLlamaV3 does not count the present token
    )


def _late_clamp(limit: float, layers: Iterable[SourceLayer]) -> Restatement:
    """silu(min(g, L)) is min(silu(g), silu(L)). The one limit also clamps `up`, which therefore shrinks with it."""
    share = 1 / (1 + math.exp(-limit))
    factors: dict[str, float] = {}
    for layer in layers:
        if layer.key.endswith(_UPS):
            factors |= {f"{layer.key}.{name}": share for name in ("svh", "bias")[: 1 + layer.has_bias]}
        elif layer.key.endswith(_DOWNS):
            factors[f"{layer.key}.suh"] = 1 / share
    return Restatement(factors, {"swiglu_limit": limit * share})
