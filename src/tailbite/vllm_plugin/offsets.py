"""How large the constant part of a layer's keys is, from the projection that stands beside vLLM's attention layer."""

import weakref
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_tp_group

from tailbite.memory.magnitudes import Magnitudes, measure, noise_like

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
    """The same on all ranks, whose pages must have one size."""
    attention = _parent(layer)
    projection: Any = getattr(attention, "qkv_proj", None)
    if (bias := getattr(projection, "bias", None)) is None:
        return Magnitudes()
    x = noise_like(bias, projection.input_size).to(dtype)
    if norm := getattr(_parent(attention), "input_layernorm", None):
        x = norm(x)
    shape = 2, layer.num_kv_heads, layer.head_size
    joined = projection.quant_method.apply(projection, x, bias)
    keys, values = joined[:, -torch.Size(shape).numel() :].unflatten(1, shape).unbind(1)
    offset, ranks = torch.tensor(measure(keys, values, None, normed=False).offset, device="cpu"), get_tp_group()
    torch.distributed.all_reduce(offset, torch.distributed.ReduceOp.MAX, ranks.cpu_group)
    return Magnitudes(offset=float(offset), turned_offset=float(offset))
