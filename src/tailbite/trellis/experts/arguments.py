"""The pairs of a call, as the kernels take them. A pair is one row's choice of one expert."""

import torch

from tailbite.runtime.launch import Argument
from tailbite.trellis.experts.plain import Experts


def pairs_arguments(ids: torch.Tensor, experts: Experts) -> tuple[Argument, ...]:
    """The struct of pairs.cuh. `ids` are [rows, top_k] and contiguous."""
    return ids, experts.numbers, int(ids.dtype == torch.int64), ids.numel(), ids.shape[1], experts.known
