"""Banks whose experts stay in pinned memory, and the slots on the card from which the usual kernels read them.

The host takes no part in a call but to launch it, so a step can be captured, and nothing can keep the card waiting.
Which experts had a slot before changes no bit of a result.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from tailbite.errors import UnsupportedError
from tailbite.runtime.capture import exclusive
from tailbite.runtime.device import card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.runtime.pinned import Pinned
from tailbite.trellis.experts.module import Activate, Bank, TrellisExperts
from tailbite.trellis.experts.offload.plan import MOST_SLOTS, plan_pools
from tailbite.trellis.experts.ops import mix
from tailbite.trellis.experts.plain import Experts

_PARTS, _COPIERS = 12, 256
PROGRAM = Program.of("trellis/experts/offload/fetch.cu", MOST_SLOTS=MOST_SLOTS, PARTS=_PARTS, COPIERS=_COPIERS)
_CHOOSE = Kernel(PROGRAM, "choose", MOST_SLOTS, 16 * MOST_SLOTS + 12)
_FETCH = Kernel(PROGRAM, "fetch", _COPIERS)
_HALF_LIFE = 32  # rows, after which a use counts half. A call of more rows counts as so many


class Pool:
    """Slots for the experts of some banks. It is no module, so that no `state_dict` has what is only a copy."""

    def __init__(self, like: Bank, slots: int, experts: int, device: torch.device) -> None:
        self.slots = like.over([each.new_zeros(slots, *each.shape[1:], device=device) for each in like.tensors()])
        self.owners = torch.full((slots,), -1, dtype=torch.int32, device=device)
        self.uses = torch.zeros(experts, dtype=torch.float32, device=device)
        self.fetched = torch.zeros(1, dtype=torch.int64, device=device)  # experts, so far
        self.expert_bytes = sum(each[0].nbytes for each in self.slots.tensors())


class HostBank(nn.Module):
    """It takes the place of `bank`, whose members the pool numbers from `first` on."""

    on_host = True

    def __init__(self, bank: Bank, pool: Pool, first: int) -> None:
        super().__init__()
        self.pool, self.first, self.codebooks, device = pool, first, bank.codebooks, pool.owners.device
        self.pinned = Pinned(bank.tensors(), device)
        self.members = len(self.pinned.tensors[0])
        numbers = torch.arange(self.members, dtype=torch.int32, device="cpu") if bank.numbers is None else bank.numbers
        self.numbers: Tensor
        self.register_buffer("numbers", numbers.to(device), persistent=bank.numbers is not None)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._as_bank()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: dict[str, Any], *args: Any) -> None:
        """It copies even if asked to assign, since the card reads by address."""
        with exclusive(self.numbers.device):
            self.pool.fetched.tolist()  # waits for the work that reads the old ones
            self._as_bank()._load_from_state_dict(state, prefix, metadata | {"assign_to_params_buffers": False}, *args)
            self.pool.owners.fill_(-1)

    def _as_bank(self) -> Bank:
        """The one whose place this took, over the pinned tensors."""
        bank = self.pool.slots.over(self.pinned.tensors)
        bank.numbers = None if "numbers" in self._non_persistent_buffers_set else self.numbers
        return bank

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (device := fn(self.numbers).device) != self.numbers.device:
            raise UnsupportedError(
                f"a model with experts on the host cannot be moved; load it again with device={device}"
            )
        return self

    def experts(self, inner: int, activation: Activate) -> Experts:
        """As they lie on the host."""
        return self.pool.slots.over(self.pinned.tensors).experts(inner, activation)._replace(numbers=self.numbers)

    @torch.compiler.disable
    def mix(self, x: Tensor, ids: Tensor, weights: Tensor, inner: int, activation: Activate, **options: Any) -> Tensor:
        with exclusive(self.numbers.device):
            experts = self.pool.slots.experts(inner, activation)._replace(numbers=self._fetch(ids))
            return mix(x, ids, weights, experts, **options)

    def _fetch(self, ids: Tensor) -> Tensor:
        """Gives a slot to each member that `ids` [rows, top_k] name. Returns the slots by id."""
        pool, device, rows = self.pool, self.numbers.device, len(ids)
        places, moves = torch.empty_like(self.numbers), self.numbers.new_empty(1 + self.members, 2)
        fade = 0.5 ** min(rows / _HALF_LIFE, 1)
        tables = ids.contiguous(), self.numbers, pool.owners, pool.uses, places, moves
        sizes = int(ids.dtype == torch.int64), ids.numel(), len(places), self.first, self.members, len(pool.owners)
        _CHOOSE.launch(device, (1,), *tables, *sizes, fade, (1 - fade) / max(rows, 1))
        pairs = zip(self.pinned.addresses, pool.slots.tensors(), strict=True)
        parts: list[Any] = [(address, slots, slots.stride(0) * slots.itemsize // 16) for address, slots in pairs]
        parts += [(None, None, 0)] * (_PARTS - len(parts))
        _FETCH.launch(device, (card(device).processors,), parts, moves, pool.owners, pool.fetched, self.first)
        return places


def offload(modules: Sequence[TrellisExperts], device: torch.device, room: int) -> None:
    """Has `device` run experts that lie on the host, from slots of `room` bytes, or else the fewest that serve."""
    places = {id(bank): (module, index) for module in modules for index, bank in enumerate(module.banks)}
    for banks, slots in plan_pools((bank for module in modules for bank in module.each_bank()), room):
        pool, first = Pool(banks[0], slots, sum(len(bank.tensors()[0]) for bank in banks), device), 0
        while banks:  # each is freed as soon as it has been pinned
            module, index = places[id(banks[0])]
            module.banks[index] = hosted = HostBank(banks.pop(0), pool, first)
            first += hosted.members


class Usage(NamedTuple):
    """In bytes."""

    pinned: int
    slots: int
    fetched: int  # so far


def usage(model: nn.Module) -> Usage:
    """Of its experts on the host. It waits for the cards."""
    banks = [module for module in model.modules() if isinstance(module, HostBank)]
    pools = {bank.pool for bank in banks}
    return Usage(
        sum(bank.members * bank.pool.expert_bytes for bank in banks),
        sum(len(pool.owners) * pool.expert_bytes for pool in pools),
        sum(int(pool.fetched) * pool.expert_bytes for pool in pools),
    )
