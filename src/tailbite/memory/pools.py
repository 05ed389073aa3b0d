"""The tensors of all layers: how many pages and seats they have, and changing that within the devices' memory.

All is allocated outside inference mode, or `model.generate` could not write it after `tailbite.generate`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tailbite.cache.formats import Width
from tailbite.errors import CapacityError
from tailbite.memory.bank import Bank, kind_of
from tailbite.memory.exact_tokens import Ring
from tailbite.memory.magnitudes import layer_widths
from tailbite.memory.needs import Needs, PageNeeds
from tailbite.memory.page_table import Moves, PageTable
from tailbite.memory.reach import traded
from tailbite.memory.records import RecordBank, Records, RecordState
from tailbite.memory.state import LayerState, PagedLayer
from tailbite.memory.step import send
from tailbite.recurrent.log import Log
from tailbite.runtime.device import free_bytes

Item = TypeVar("Item")


def rounded(pages: int) -> int:
    """Up by less than 1/64, which keeps the copying linear. A power of two stays."""
    return pages + -pages % (1 << max(pages.bit_length() - 7, 0))


def _widths(layers: Sequence[PageNeeds], bits: tuple[Width, Width], ring: Ring | None) -> list[tuple[Width, Width]]:
    return traded(layers, layer_widths([each.magnitudes for each in layers], bits, centred=bool(ring and ring.centres)))


class Pools:
    """Layers with the same window and page size share a page table and its pool of page numbers.

    Up to `stacked` layers share a bank. While a bank grows, its old pages exist beside the new ones.
    """

    def __init__(self, needs: Sequence[Needs], bits: tuple[Width, Width], ring: Ring | None, stacked: int) -> None:
        paged = [each.pages for each in needs if each.pages]
        records = [each for layer in needs for each in layer.records]
        pagings = list(dict.fromkeys([each.paging for each in paged] + [each.paging for each in records]))
        own = sum(bool(n.pages and not n.hints) for n in needs)  # a draft layer must not change how these round
        widths = (each for part in (paged[:own], paged[own:]) for each in _widths(part, bits, ring))
        self.tables = [PageTable(*paging) for paging in pagings]
        self.layers = [RecordState(each, pagings) if each.records else LayerState(each) for each in needs]
        for layer, each in zip(self.layers, needs, strict=True):
            if each.pages is not None:
                layer.keys = PagedLayer(each.pages, each.device, next(widths), pagings.index(each.pages.paging))
        self.banks = [Bank(group, self.tables[group[0].table], ring) for group in _stacks(self.paged, kind_of, stacked)]
        held = (each for layer in self.layers for each in _records_of(layer))
        groups = _stacks(held, lambda each: (each.needs, each.storage.device), stacked)
        self._record_banks = [RecordBank(group, self.tables[group[0].table]) for group in groups]
        self.devices = list(dict.fromkeys(each.device for each in needs))
        self.seats = 0
        self.version = 0  # rises whenever a tensor changes its address

    @property
    def paged(self) -> list[PagedLayer]:
        return [layer.keys for layer in self.layers if layer.keys]

    @property
    def nbytes(self) -> int:
        return sum(bank.nbytes for bank in self._all_banks) + sum(tensor.nbytes for tensor in self._recurrent)

    @property
    def _all_banks(self) -> list[Bank | RecordBank]:
        return [*self.banks, *self._record_banks]

    @property
    def _recurrent(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in (*layer.recurrent.values(), *(layer.log or ()))]

    def bank_of(self, layer: PagedLayer) -> Bank:
        return next(bank for bank in self.banks if layer in bank.layers)

    def page_bytes(self, table: PageTable) -> int:
        return sum(bank.page_bytes for bank in self._all_banks if bank.table is table)

    def share_of(self, device: torch.device) -> float:
        """The largest share that it holds of the layers, or of the bytes of one kind of page."""
        own = [bank for bank in self._all_banks if bank.device == device]
        held = {table: sum(bank.page_bytes for bank in own if bank.table is table) for table in self.tables}
        layers = sum(layer.device == device for layer in self.layers) / len(self.layers)
        return max([layers, *(nbytes / self.page_bytes(table) for table, nbytes in held.items())])

    def serves(self, needs: Sequence[Needs]) -> bool:
        """Whether layers with these needs can run on what was made for others."""

        def facts(device: torch.device, pages: PageNeeds | None) -> tuple[object, ...]:
            return device, pages and (pages.heads, pages.key_size, pages.value_size, pages.dtype, pages.window)

        layers = [layer for layer in self.layers if not layer.drafts]
        own = [facts(layer.device, layer.keys.needs if layer.keys else None) for layer in layers]
        states = [{name: (t.shape[1:], t.dtype) for name, t in layer.recurrent.items()} for layer in layers]
        if [tuple(each.needs for each in _records_of(layer)) for layer in layers] != [n.records for n in needs]:
            return False
        return own == [facts(n.device, n.pages) for n in needs] and states == [n.recurrent for n in needs]

    def on_devices(self, array: np.ndarray) -> dict[torch.device, Tensor]:
        return {device: send(array, device) for device in self.devices}

    @torch.inference_mode(False)
    def refit(self, number: int, needs: PageNeeds) -> PagedLayer:
        """Replaces the keys of a layer, which has a bank of its own and no tokens, by others of these sizes."""
        old = self.layers[number].keys
        assert old is not None
        new = self.layers[number].keys = PagedLayer(needs, old.device, old.bits, old.table)
        before = self.bank_of(old)
        self.banks[self.banks.index(before)] = _bank_beside(before, new)
        return new

    @torch.inference_mode(False)
    def add_draft_layer(self, needs: Needs) -> None:
        """It takes the widths of the last layer that has such pages, and knows nothing of the tokens so far."""
        assert needs.pages is not None
        like = next(keys for keys in reversed(self.paged) if keys.needs.paging == needs.pages.paging)
        layer, before = LayerState(needs), self.bank_of(like)
        layer.keys = PagedLayer(needs.pages, needs.device, like.bits, like.table)
        layer.recurrent = {name: _resized(tensor, self.seats) for name, tensor in layer.recurrent.items()}
        self.banks.append(_bank_beside(before, layer.keys))
        self.layers.append(layer)

    @torch.inference_mode(False)
    def resize_seats(self, seats: int) -> None:
        if seats == self.seats:
            return
        self.version += 1
        try:
            for bank in self.banks:
                bank.resize_seats(seats)
            for layer in self.layers:
                layer.recurrent = {name: _resized(tensor, seats) for name, tensor in layer.recurrent.items()}
                layer.log = layer.log and Log(*(_resized(tensor, seats) for tensor in layer.log))
        except torch.OutOfMemoryError:
            raise CapacityError(f"the states of {seats} sequences do not fit; use a smaller batch") from None
        self.seats = seats
        for table in self.tables:
            table.resize_seats(seats)

    def widen_logs(self, undo: int, lengths: np.ndarray) -> None:
        """`lengths` are those of all seats."""
        sent, logged = self.on_devices(lengths), {layer: layer.logged for layer in self.layers if layer.logged}
        try:
            logs = [(each.log or Log.empty(sent[each.device], *sizes)).widened(undo) for each, sizes in logged.items()]
        except torch.OutOfMemoryError:
            raise CapacityError(f"the states have no room to take back {undo} tokens; draft fewer") from None
        self.version += 1
        for layer, log in zip(logged, logs, strict=True):
            layer.log = log

    def copy_seats(self, pairs: Moves) -> None:
        seated = [tensor for bank in self.banks for tensor in bank.seated]
        self._copy([*seated, *(tensor[None] for tensor in self._recurrent)], pairs)

    def clear_seats(self, seats: Sequence[int]) -> None:
        """Statistics stay: they are always finite, and none is read before it has been estimated again."""
        rings = [tensor for bank in self.banks for tensor in bank.seated[:1]]
        if tensors := [*rings, *(tensor[None] for tensor in self._recurrent)]:
            chosen = self.on_devices(np.array(seats))
            for tensor in tensors:
                tensor.index_fill_(1, chosen[tensor.device], 0)

    def copy_pages(self, number: int, moves: Moves) -> None:
        banks = [bank for bank in self._all_banks if bank.table is self.tables[number]] if moves else []
        self._copy([tensor for bank in banks for tensor in bank.paged], moves)

    def _copy(self, tensors: list[Tensor], pairs: Moves) -> None:
        """Along their second axis."""
        sent = self.on_devices(np.array(pairs).T) if tensors and pairs else {}
        for tensor in tensors if sent else ():
            sources, targets = sent[tensor.device]
            tensor[:, targets] = tensor[:, sources]

    def grow(self, counts: Sequence[int], wished: Sequence[int], margin: int = 0) -> None:
        """To the `wished` numbers of pages if those fit with `margin` bytes to spare, and else to `counts`."""
        held = [len(table.pool) for table in self.tables]
        counts = [max(count, old, 1) for count, old in zip(counts, held, strict=True)]
        if counts == held:
            return
        roomy = [old if n == old else max(n, wish) for n, wish, old in zip(counts, wished, held, strict=True)]
        try:
            self.check_fits(roomy, margin)
            counts = roomy
        except CapacityError:
            self.check_fits(counts, margin)
        for number, count in enumerate(counts):
            if count > held[number]:
                self._resize(number, count)
                self.tables[number].pool.grow(count)

    def shrink(self, number: int, count: int) -> None:
        self.copy_pages(number, self.tables[number].shrink(count))
        self._resize(number, count)

    def check_fits(self, counts: Sequence[int], margin: int = 0) -> None:
        for device in self.devices:
            banks = [bank for bank in self._all_banks if bank.device == device]
            held = [bank.page_bytes * bank.count for bank in banks]
            room = sum(held) + max(free_bytes(device) - margin - max(held, default=0), 0)
            page_bytes: Counter[int] = Counter()
            for bank in banks:
                page_bytes[self.tables.index(bank.table)] += bank.page_bytes
            if sum(counts[number] * size for number, size in page_bytes.items()) > room:
                longest = max(page_bytes, key=lambda number: counts[number] * self.tables[number].page_size)
                rest = sum(counts[number] * size for number, size in page_bytes.items() if number != longest)
                fitting = max((room - rest) // page_bytes[longest], room // page_bytes.total())
                raise _too_many(counts[longest], fitting, self.tables[longest], device)

    @torch.inference_mode(False)
    def _resize(self, number: int, count: int) -> None:
        self.version += 1
        for bank in (bank for bank in self._all_banks if bank.table is self.tables[number]):
            try:
                bank.resize_pages(count)
            except torch.OutOfMemoryError:  # free memory may lie in pieces that are each too small
                raise _too_many(count, len(bank.table.pool), bank.table, bank.device) from None


def _stacks(items: Iterable[Item], kind: Callable[[Item], object], most: int) -> Iterator[list[Item]]:
    alike: dict[object, list[Item]] = defaultdict(list)
    for item in items:
        alike[kind(item)].append(item)
    return (group[start : start + most] for group in alike.values() for start in range(0, len(group), most))


def _bank_beside(other: Bank, layer: PagedLayer) -> Bank:
    bank = Bank([layer], other.table, other.ring)
    bank.resize_pages(other.count)
    bank.resize_seats(other.seats)
    return bank


def _records_of(layer: LayerState) -> list[Records]:
    return layer.records if isinstance(layer, RecordState) else []


def _resized(tensor: Tensor, count: int) -> Tensor:
    new = tensor.new_zeros(count, *tensor.shape[1:])
    new[: len(tensor)] = tensor[:count]
    return new


def _too_many(pages: int, fitting: int, table: PageTable, device: torch.device) -> CapacityError:
    size = table.page_size
    return CapacityError(
        f"the cache needs room for {pages * size} tokens, but only {fitting * size} fit on {device}; "
        "use fewer bits, fewer tokens or a smaller batch"
    )
