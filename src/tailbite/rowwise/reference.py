"""Norms and activations in plain torch: the definitions that every kernel follows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class Norm(NamedTuple):
    """x / rms(x) * (weight + offset), with the weight in x's dtype."""

    weight: torch.Tensor
    epsilon: float
    offset: float = 0.0
