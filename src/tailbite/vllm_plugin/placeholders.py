"""Empty parameters through which vLLM's loader hands over tensors whose shapes only the checkpoint knows."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn


def add_placeholders(layer: nn.Module, names: Iterable[str], load: Callable[..., Any]) -> None:
    """`load` gets the name, and then the arguments of vLLM's `weight_loader`."""
    for name in names:
        placeholder = nn.Parameter(torch.empty(0, dtype=_stored_type(name)), requires_grad=False)
        placeholder.weight_loader = partial(load, name)  # type: ignore[attr-defined]
        layer.register_parameter(name, placeholder)


def remove_placeholders(layer: nn.Module, names: Iterable[str]) -> None:
    for name in names:
        delattr(layer, name)


def _stored_type(name: str) -> torch.dtype:
    """vLLM warns of each tensor whose type is not its parameter's."""
    types = {"trellis": torch.int16, "su": torch.int16, "sv": torch.int16, "mcg": torch.int32, "mul1": torch.int32}
    return types.get(name.rpartition("_")[2], torch.float16)
