"""How a model's recurrent layers come to keep their states in a KVCache.

Given one, such a module hands its input to the cache, which runs our mixer. With any other cache it works as before.
"""

import weakref
from typing import Any

from torch import Tensor, nn


def route(module: nn.Module) -> None:
    if not isinstance(vars(module).get("forward"), _Forward):
        module.forward = _Forward(module, vars(module).get("forward"))


class _Forward:
    def __init__(self, module: Any, replaced: Any) -> None:
        self._module, self._replaced = weakref.ref(module), replaced  # or deleting a model would not free it at once
        self.is_transparent = replaced is None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self._replaced)

    def __call__(self, hidden_states: Tensor, *given: Any, **named: Any) -> Tensor:
        module: Any = self._module()
        if cache := next((each for each in (*given, *named.values()) if hasattr(each, "recur")), None):
            return cache.recur(module, hidden_states)
        return (self._replaced or type(module).forward.__get__(module))(hidden_states, *given, **named)
