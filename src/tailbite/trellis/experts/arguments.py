"""The structs that several kernels of a mixture take."""

import torch

from tailbite.rowwise.reference import Norm
from tailbite.runtime.launch import Argument
from tailbite.trellis.experts.plain import Experts, Router


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, and aligned for loads of four values."""
    usable = tensor.is_contiguous() and tensor.data_ptr() % (4 * tensor.itemsize) == 0
    return tensor if usable else tensor.clone(memory_format=torch.contiguous_format)


def router_arguments(router: Router, norm: Norm | None, tokens: torch.Tensor | None) -> tuple[Argument, ...]:
    """The struct of router.cuh."""
    weight, top_k, normalize, rule, gate, lists_shared = router
    return (
        *(dense(weight), None if gate is None else dense(gate), *(norm or (None, 0.0, 0.0))),
        *(weight.shape[1], weight.shape[0], top_k, int(normalize), int(lists_shared)),
        *(rule.numbers, rule.groups, rule.top_groups, float(rule.scale), float(rule.cap), rule.table, tokens),
    )


def stacks_arguments(experts: Experts) -> list[Argument]:
    """An array of the struct of stack.cuh."""
    return [(stack.trellis, stack.suh, stack.svh, stack.bias) for stack in (*experts.stacks, *experts.extra)]


def pairs_arguments(ids: torch.Tensor, experts: Experts) -> tuple[Argument, ...]:
    """The struct of pairs.cuh. A pair is one row's choice of one expert; `ids` are [rows, top_k] and contiguous."""
    return ids, experts.numbers, int(ids.dtype == torch.int64), ids.numel(), ids.shape[1], experts.known
