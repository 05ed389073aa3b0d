"""A layer's keys and values as later layers, which have none of their own, read them in the same step."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tailbite.cache import Rotary
from tailbite.memory.state import PagedLayer
from tailbite.memory.step import Step


class Loan:
    """Stores k and v, and turns the queries of `rotary`. The layer must have no `scales`."""

    def __init__(
        self, keys: PagedLayer, step: Step, k: Tensor, v: Tensor, rotary: Rotary, options: dict[str, Any]
    ) -> None:
        self.keys, self._step, self._rows, self._rotary, self._options = keys, step, (k, v), rotary, options
        self.views = keys.store(step, k, v, rotary)
        self._nowhere = torch.full_like(step.positions, -1)

    def attend(self, q: Tensor, query_norm: Tensor) -> Tensor:
        """For other queries of these rows, on any device. A write that stores nothing norms and turns them."""
        own = q.to(self.keys.device, self.keys.needs.dtype)
        rotary = replace(self._rotary, queries=own, query_norm=query_norm.to(own.device))
        self.keys.pages.write(*self._rows, self._nowhere, rotary=rotary)
        return self.views.attend(self._step, own, self._options).to(q)


def keep_loans(step: Step, keys: PagedLayer) -> None:
    """Before a layer goes on to another step, whose tokens take the rings that its singles' loans read."""
    for loan in step.carried.values():
        if isinstance(loan, Loan) and loan.keys is keys and (singles := loan.views.singles) is not None:
            loan.views = loan.views._replace(singles=replace(singles, exact=deepcopy(singles.exact)))
