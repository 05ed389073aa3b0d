"""How the card's memory for experts is divided into pools of slots. It needs only the shapes of the banks."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from tailbite.trellis.experts.cuda import MAX_EXPERTS
from tailbite.trellis.experts.module import Bank

MOST_SLOTS = MAX_EXPERTS  # the products take a pool for a stack of experts
_STEPS = 1 << 16  # in which the share of the experts that have a slot is sought


class PoolPlan(NamedTuple):
    """The banks are coded alike. There are slots enough for all experts of any one of them, as a prompt needs."""

    banks: list[Bank]
    slots: int

    @property
    def nbytes(self) -> int:
        return self.slots * sum(tensor.nbytes // len(tensor) for tensor in self.banks[0].tensors())


def _kind(bank: Bank) -> Hashable:
    return bank.codebooks, *((tensor.shape[1:], tensor.dtype) for tensor in bank.tensors())


def _pools(kinds: Iterable[list[tuple[Bank, int]]], share: float) -> list[PoolPlan]:
    pools = []
    for alike in kinds:
        count = max(1, -(-int(share * sum(members for _, members in alike)) // MOST_SLOTS))
        for banks, members in (zip(*alike[i::count], strict=True) for i in range(count)):
            pools.append(PoolPlan(list(banks), min(max(int(share * sum(members)), *members), MOST_SLOTS)))
    return pools


def plan_pools(banks: Iterable[Bank], room: int) -> list[PoolPlan]:
    """Slots for as large a share of the experts as fits into `room` bytes; if none does, the fewest that will serve."""
    kinds = defaultdict(list)
    for bank in banks:
        kinds[_kind(bank)].append((bank, len(bank.tensors()[0])))

    def nbytes(step: int) -> int:
        return sum(pool.nbytes for pool in _pools(kinds.values(), step / _STEPS))

    return _pools(kinds.values(), bisect_right(range(1, _STEPS + 1), room, key=nbytes) / _STEPS)
