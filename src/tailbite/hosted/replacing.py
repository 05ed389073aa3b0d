"""How modules that keep more than plain keys and values come to keep it in a KVCache.

Given one, such a module hands its input and its family's mixer to the cache. With any other cache it works as before.
The mixers are made anew for each new text, since the model may have changed, and no copy of a model takes them along.
"""

import inspect
import weakref
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from tailbite.errors import InputError, UnsupportedError
from tailbite.families.attention_hook import Visibility
from tailbite.families.needs import replaced_in, working_needs
from tailbite.families.replaced import Place, Replaced
from tailbite.hosted.watching import paged_cache
from tailbite.memory.needs import Needs


def route(model: PreTrainedModel, replaced: Replaced) -> None:
    for module, place in replaced.places.items():
        if not isinstance(forward := vars(module).get("forward"), _Forward):
            forward = module.forward = _Forward(module, forward)
        forward.place = place
    if (entrance := _entrance(model)) is None:
        model.get_decoder().register_forward_pre_hook(entrance := _Entrance(), with_kwargs=True)
        model.register_forward_pre_hook(_renew, with_kwargs=True)
    entrance.needs = working_needs(replaced.needs(trials=0))


def _entrance(model: PreTrainedModel) -> "_Entrance | None":
    return next((hook for hook in model.get_decoder()._forward_pre_hooks.values() if isinstance(hook, _Entrance)), None)


def _renew(model: PreTrainedModel, given: tuple[Any, ...], arguments: dict[str, Any]) -> None:
    if (cache := paged_cache(arguments)) is None:
        return
    is_current = cache.get_seq_length() and (entrance := _entrance(model)) and entrance.needs
    if not is_current and (replaced := replaced_in(model)):
        route(model, replaced)


class _Entrance:
    """Tells the cache of a pass's padding, which a replaced module gets in some other form or not at all."""

    needs: list[Needs] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __call__(self, body: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        arguments = dict(zip(inspect.signature(body.forward).parameters, given, strict=False)) if given else {}
        if (cache := paged_cache(arguments := arguments | named)) is None:
            return
        if self.needs is None or not cache.batch.memory.pools.serves(self.needs):
            raise InputError("the KVCache was made for another model, device or type; make a new one")
        cache.padding_mask = _padding_in(arguments.get("attention_mask"))
        if "logits_to_keep" in named:  # given a number, Gemma 4 leaves rows out of its last blocks
            named["logits_to_keep"] = None


def _padding_in(mask: Any) -> Tensor | None:
    """A wrapper with a tower has already made a mask for each kind of layer."""
    if isinstance(mask, dict) and all(isinstance(each, Visibility) and each.expressible for each in mask.values()):
        mask = next(iter(mask.values())).padding
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        raise UnsupportedError("KVCache takes padding masks for this model, and no others; use its own cache")
    return mask


class _Forward:
    place: Place

    def __init__(self, module: Any, replaced: Any) -> None:
        self._module, self._replaced = weakref.ref(module), replaced  # or deleting a model would not free it at once
        self.is_transparent = replaced is None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self._replaced)

    def __call__(self, hidden_states: Tensor, *given: Any, **named: Any) -> Any:
        if cache := next((each for each in (*given, *named.values()) if hasattr(type(each), "mix")), None):
            layer, mixer, results = self.place
            out = cache.mix(layer, mixer, hidden_states)
            return out if results == 1 else (out, *[None] * (results - 1))
        module: Any = self._module()
        return (self._replaced or type(module).forward.__get__(module))(hidden_states, *given, **named)
