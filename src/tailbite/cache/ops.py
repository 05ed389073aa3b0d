"""Sends a checked transfer to the CPU path or the kernel, and is the torch.library operator of the write."""

from typing import cast

import torch
from torch import Tensor

from tailbite.cache import cpu
from tailbite.cache.formats import Centring, Store
from tailbite.cache.transfer import PageSlots, Rotary, Transfer
from tailbite.errors import InputError
from tailbite.runtime.checks import checks_indices
from tailbite.runtime.device import card
from tailbite.runtime.recording import unrecorded


@unrecorded()
def check_slots(transfer: Transfer) -> None:
    for store, _, slots in filter(None, (transfer.place, transfer.copy)):
        if (last := max(slots.tolist(), default=-1)) >= (room := store.data.shape[0] * store.data.shape[1]):
            raise InputError(f"slots holds {last}, but the pages have {room} slots")
    if transfer.centring is not None and transfer.requests is not None:
        count = len(transfer.centring.key_mean)
        for request, slot in zip(transfer.requests.tolist(), transfer.place.slots.tolist(), strict=True):
            if slot >= 0 and not 0 <= request < count:
                raise InputError(f"requests holds {request}, but the centring has statistics for {count}")


def run(writing: bool, transfer: Transfer) -> None:
    device = transfer.keys.device
    if checks_indices(device):
        check_slots(transfer)
    if transfer.keys.is_cpu:
        (cpu.write if writing else cpu.read)(transfer)
    else:
        facts = card(device)  # which says so if Triton is missing
        from tailbite.cache import gpu

        gpu.plan(writing, transfer, facts).run(device, facts)


def write(transfer: Transfer) -> None:
    if not torch.compiler.is_compiling():
        run(True, transfer)  # the dispatcher would double the host's time
        return
    place, keys, values, centring, requests, copy, rotary = transfer
    _write(
        place.keys.data, place.keys.scales, place.values.data, place.values.scales,
        *((None, None) if copy is None else (copy.keys.data, copy.values.data)),
        None if rotary is None else rotary.queries,
        [keys, values, place.slots, None if copy is None else copy.slots, requests],
        [] if centring is None else list(centring.tensors),
        [] if rotary is None else [rotary.cos, rotary.sin, rotary.query_norm, rotary.key_norm, rotary.value_norm],
        0.0 if rotary is None else rotary.eps, *((1.0, 1.0) if centring is None else centring.gains),
        rotary is not None and rotary.adjacent,
    )  # fmt: skip


@torch.library.custom_op(
    "tailbite::write_pages",
    mutates_args=("key_data", "key_scales", "value_data", "value_scales", "key_copy", "value_copy", "queries"),
)
def _write(
    key_data: Tensor, key_scales: Tensor | None, value_data: Tensor, value_scales: Tensor | None,
    key_copy: Tensor | None, value_copy: Tensor | None, queries: Tensor | None,
    inputs: list[Tensor | None], statistics: list[Tensor], rotation: list[Tensor | None], eps: float,
    key_gain: float, value_gain: float, adjacent: bool,
) -> None:  # fmt: skip
    keys, values, slots, copy_slots, requests, *rotation_given = cast(list[Tensor], inputs + rotation)
    stores = Store(key_data, key_scales, size=keys.shape[2]), Store(value_data, value_scales, size=values.shape[2])
    copy = rotary = None
    if key_copy is not None and value_copy is not None:
        copy = PageSlots(Store(key_copy), Store(value_copy), copy_slots)
    if queries is not None:
        cos, sin, query_norm, key_norm, value_norm = rotation_given
        rotary = Rotary(
            queries,
            cos,
            sin,
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=value_norm,
            eps=eps,
            adjacent=adjacent,
        )
    centring = Centring(statistics[0], statistics[1], statistics[2], (key_gain, value_gain)) if statistics else None
    run(True, Transfer(PageSlots(*stores, slots), keys, values, centring, requests, copy, rotary))
