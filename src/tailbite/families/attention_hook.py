"""How a transformers model comes to attend over pages.

A model hands whatever its cache returns, and whatever its mask function returns, to its attention function. Ours
return the opaque objects below. With any other cache, or none, the functions defer to the ones they replaced, so the
hook holds no state and the model goes on working as before.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tailbite.errors import InputError, UnsupportedError

_PREFIX = "tailbite_"
_REPLACEABLE = ("sdpa", "eager")  # the others find their kernels by the name that we would change
_MEND = "use transformers' own cache"
# Tensors that reach an attention function without being part of the attention.
_BYSTANDERS = {"position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "num_items_in_batch"}


class PagedOffset(int):
    """The number of cached columns. Its type is all that tells a mask function which cache is in use."""


class _Opaque:
    """Stands where a model may expect a tensor, and says why it is none."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise UnsupportedError(
            "this model computes on its cached keys or its mask outside the attention function, or the KVCache was "
            f"made for another model or attention implementation; make a new KVCache for it, or {_MEND}"
        )

    __getitem__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        _Opaque()._refuse()


@dataclass(slots=True)
class NewTokens(_Opaque):
    """Keys and values [batch, heads, new, size] on their way to a layer of the cache."""

    attend: Callable[..., torch.Tensor]
    keys: torch.Tensor
    values: torch.Tensor
    depth: int | None = None  # the cache's number of layers, for the first layer to hold against the model's


@dataclass(slots=True)
class Visibility(_Opaque):
    """What a mask says, in the terms of `attend`."""

    padding: torch.Tensor | None  # bool [batch, cached + new]
    window: int | None
    expressible: bool  # false if a query sees anything but the `window` tokens up to itself


def install(model: Any) -> None:
    """Route the attention of the model's decoder through this module."""
    config = model.config.get_text_config()
    current = config._attn_implementation or "eager"
    if current.startswith(_PREFIX):
        return
    if not model._can_set_attn_implementation():
        raise UnsupportedError(
            f"{type(model).__name__} has attention code of its own, which cannot read pages; {_MEND}"
        )
    if current not in _REPLACEABLE:
        raise UnsupportedError(f"KVCache cannot take the place of {current}; load with attn_implementation='sdpa'")
    config._attn_implementation = _PREFIX + current


def _mask(replaced: str, **arguments: Any) -> Any:
    if not isinstance(arguments.get("q_offset"), PagedOffset):
        return ALL_MASK_ATTENTION_FUNCTIONS[replaced](**arguments)
    window = arguments.get("local_size")
    expressible = arguments["mask_function"] is causal_mask_function or _is_window(window, **arguments)
    return Visibility(arguments.get("attention_mask"), window, expressible)


def _is_window(
    window: int | None,
    *,
    mask_function: Callable[..., torch.Tensor],
    batch_size: int,
    q_offset: int,
    kv_length: int,
    device: torch.device,
    use_vmap: bool = False,
    **unused: Any,
) -> bool:
    """Try each query at the edges of its window. Chunks move the older edge, and image blocks the newer one."""
    if use_vmap:  # the model has laid a function of its own over the mask, which may differ anywhere
        return False
    reach = window or kv_length
    rows = torch.arange(batch_size, device=device)[:, None, None]
    queries = torch.arange(q_offset, kv_length, device=device)[None, :, None]
    keys = (queries + torch.tensor([-reach, 1 - reach, 0, 1], device=device)).clamp(0, kv_length - 1)
    seen = mask_function(rows, rows.new_zeros(1, 1, 1), queries, keys)
    return bool((seen == ((keys <= queries) & (keys > queries - reach))).all())


def _attention(
    replaced: str, module: Any, query: torch.Tensor, key: Any, value: Any, *rest: Any, **options: Any
) -> Any:
    if isinstance(key, NewTokens):
        depth = key.depth and getattr(getattr(module, "config", None), "num_hidden_layers", key.depth)
        if depth != key.depth:
            raise InputError(f"the KVCache was made for {key.depth} layers, but the model has {depth}; make a new one")
        return _attend_pages(query, key, *rest, **options), None
    if replaced == "eager":  # each architecture has its own, beside its attention class
        return sys.modules[type(module).__module__].eager_attention_forward(module, query, key, value, *rest, **options)
    return ALL_ATTENTION_FUNCTIONS[replaced](module, query, key, value, *rest, **options)


@torch.compiler.disable  # the cache keeps its books on the host
def _attend_pages(
    query: torch.Tensor,
    new: NewTokens,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    if not isinstance(attention_mask, Visibility) or not attention_mask.expressible:
        raise UnsupportedError(f"KVCache serves causal and sliding-window masks with padding, and no others; {_MEND}")
    for name, option in options.items():
        if (isinstance(option, torch.Tensor) and name not in _BYSTANDERS) or (
            name in ("dropout", "output_attentions") and option
        ):
            raise UnsupportedError(f"KVCache cannot serve attention with {name}; {_MEND}")
    return new.attend(
        query,
        new.keys,
        new.values,
        attention_mask.padding,
        window=attention_mask.window,
        scale=scaling,
        soft_cap=softcap,
        sinks=s_aux,
    )


for _name in _REPLACEABLE:
    AttentionInterface.register(_PREFIX + _name, partial(_attention, _name))
    AttentionMaskInterface.register(_PREFIX + _name, partial(_mask, _name))
