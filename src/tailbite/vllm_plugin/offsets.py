"""The constant part of a layer's keys and the sharpness of its scores, from the projection beside vLLM's attention."""

import weakref
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_tp_group

from tailbite.memory.magnitudes import Magnitudes, key_norm_of, measure, noise_like

# vLLM shows a backend only its own layers. It imports the backend before it hands the first one to its parent.
_parents: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


def _note_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None:
        _parents.setdefault(child, weakref.ref(parent))


nn.modules.module.register_module_module_registration_hook(_note_parent)


def _parent(module: Any) -> Any:
    return _parents[module]() if module is not None and module in _parents else None


@torch.no_grad()
def key_magnitudes(layer: Any, dtype: torch.dtype) -> Magnitudes:
    """The same on all ranks, whose pages must have one size. Only a projection with a bias is tried."""
    attention = _parent(layer)
    projection: Any = getattr(attention, "qkv_proj", None) or getattr(attention, "query_key_value", None)
    if (bias := getattr(projection, "bias", None)) is None:
        return Magnitudes()
    x = noise_like(bias, projection.input_size).to(dtype)
    if norm := getattr(_parent(attention), "input_layernorm", None):
        x = norm(x)
    heads = layer.num_kv_heads
    joined = projection.quant_method.apply(projection, x, bias).unflatten(1, (-1, layer.head_size))
    answers = joined.split([joined.shape[1] - 2 * heads, heads, heads], 1)
    own = measure(answers, layer.impl.scale, None, normed=key_norm_of(attention) is not None)
    largest = torch.tensor([own.offset, own.sharpness], dtype=torch.float64, device="cpu")
    torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX, get_tp_group().cpu_group)
    offset, sharpness = largest.tolist()
    return Magnitudes(offset=offset, turned_offset=offset, sharpness=sharpness)
