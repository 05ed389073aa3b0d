"""Attention in Gemma 4 E2B and E4B, whose later blocks have only queries, and read the pages of an earlier one."""

from dataclasses import dataclass

from torch import Tensor

from tailbite.cache import Rotary
from tailbite.layers.attention_variants import NormedValuesAttention
from tailbite.layers.linear import Linear, joined
from tailbite.layers.norm import Norm
from tailbite.layers.rope import Rope
from tailbite.memory.lending import Loan
from tailbite.memory.needs import Needs
from tailbite.memory.state import LayerState, PagedLayer
from tailbite.memory.step import Step


class LendingAttention(NormedValuesAttention):
    """It leaves a loan of its keys and values in the step. Both are normed, so their pages have no scales."""

    def _attend(self, keys: PagedLayer, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        own, k, v = (each.to(keys.needs.dtype) for each in (q, k, v))
        rotary, options = Rotary(own, *step.turns[self.rope], **self._norm_weights), self._options_in(step)
        loan = step.carried[self] = Loan(keys, step, k, v, rotary, options)
        return loan.views.attend(step, own, options).to(q)


@dataclass(eq=False)
class BorrowingAttention:
    """The `lender`'s attention, with other queries and another output. The last borrower ends the loan."""

    lender: LendingAttention
    queries: Linear
    query_norm: Tensor  # the weight of an RMS norm like the lender's
    output: Linear
    is_last: bool

    @property
    def ropes(self) -> list[Rope]:
        return []

    def needs(self, like: Tensor, norm: Norm | None, *, trials: int) -> Needs:
        return Needs(like.device)

    def __call__(
        self, x: Tensor, step: Step, state: LayerState, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        loan: Loan = step.carried.pop(self.lender) if self.is_last else step.carried[self.lender]
        q = joined(self.queries([x], norm=norm)).view(len(x), -1, self.lender.size)
        attended = loan.attend(q, self.query_norm)
        return joined(self.output([attended.flatten(1)], residual=residual))
