"""Which experts of a mixture stay on the host when it does not fit its GPUs, and how much room their slots get."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import nn
from transformers import PreTrainedModel

from tailbite.checkpoint.placement import FILL, Placement, Request, enclosing, module_bytes, share_blocks
from tailbite.trellis.experts.module import TrellisExperts
from tailbite.trellis.experts.offload.bank import HostBank, offload
from tailbite.trellis.experts.offload.plan import plan_pools

HOST = torch.device("cpu")
WORK_BYTES = 10**9  # on a GPU, for a step's activations and scratch


@dataclass(frozen=True, kw_only=True)
class Offload(Placement):
    """All blocks run on GPUs."""

    hosted: dict[str, int]  # the bytes of the experts that stay on the host, by their module's path
    slots: dict[torch.device, int]  # in bytes

    def read_to(self, name: str) -> torch.device:
        return HOST if name in self.hosted else self[name]

    def apply(self, model: PreTrainedModel) -> None:
        for gpu, room in self.slots.items():
            offload([model.get_submodule(path) for path in self.hosted if self[path] == gpu], gpu, room)
        super().apply(model)
        for whole in {model, model.base_model}:
            vars(whole)["_apply"] = _AskBanksFirst(whole)


class _AskBanksFirst:
    """A module's `_apply`, which serves `to` and its kin. A move is so refused before any tensor has gone."""

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = weakref.ref(module)  # a cycle would keep the model's memory after `del`

    def __call__(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        module = self._module()
        for bank in module.modules():
            if isinstance(bank, HostBank):
                bank._apply(fn)
        return type(module)._apply(module, fn, recurse)

    def __reduce__(self) -> tuple[Any, ...]:
        """That of a copied module serves the copy."""
        return _AskBanksFirst, (self._module(),)


def spills(request: Request) -> TypeGuard[list[torch.device]]:
    """Whether the host is to take what the GPUs have no room for."""
    return isinstance(request, list) and HOST in request[1:]


def usually_kept(free: int) -> int:
    """Of a GPU's free bytes, those that the slots leave for the cache and the work."""
    return int(max((1 - FILL) * free, min(2 * WORK_BYTES, free / 3)))


def plan_offload(
    sizes: Mapping[str, int], experts: Mapping[str, TrellisExperts], free: Mapping[torch.device, int],
    keep_free: int | None = None,
) -> Offload | None:  # fmt: skip
    """None if the model fits the GPUs as it is, or not even so. `free` has the GPUs in their order, and the host.

    `sizes` has the bytes of each block, and under '' those of the rest. The `experts` among them may have no data.
    """
    gpus = {device: size for device, size in free.items() if device != HOST}
    rooms = {gpu: size - (usually_kept(size) if keep_free is None else keep_free) for gpu, size in gpus.items()}
    if not experts or sum(sizes.values()) <= sum(rooms.values()):
        return None
    hosted, bare = {path: module_bytes(module) for path, module in experts.items()}, dict(sizes)
    for path, size in hosted.items():
        bare[enclosing(path, sizes)] -= size
    rest = bare.pop("")
    placement = Placement(next(iter(gpus)), share_blocks(bare, rest, gpus))
    for path, size in {"": rest, **bare}.items():
        rooms[placement[path]] -= size

    def on(gpu: torch.device) -> list[str]:
        return [path for path in hosted if placement[path] == gpu]

    for gpu in (gpu for gpu in gpus if sum(map(hosted.__getitem__, on(gpu))) <= rooms[gpu]):
        rooms[gpu] -= sum(map(hosted.pop, on(gpu)))
    while sum(hosted.values()) > FILL * free[HOST]:  # a slot holds only a copy, so whole blocks' experts go instead
        path = max(hosted, key=lambda path: rooms[placement[path]])
        rooms[placement[path]] -= hosted.pop(path)
    pools = {
        gpu: plan_pools((bank for path in on(gpu) for bank in experts[path].each_bank()), rooms[gpu]) for gpu in gpus
    }
    slots = {gpu: sum(pool.nbytes for pool in own) for gpu, own in pools.items()}
    if any(slots[gpu] > rooms[gpu] for gpu in gpus):
        return None
    return Offload(placement.home, placement.blocks, hosted=hosted, slots=slots)
