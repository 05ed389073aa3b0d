"""The tensors of all layers: how many pages and seats they have, and changing that within the devices' memory.

All is allocated outside inference mode, or `model.generate` could not write it after `tailbite.generate`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from tailbite.cache.formats import Width
from tailbite.errors import CapacityError
from tailbite.memory.exact_tokens import Ring
from tailbite.memory.magnitudes import layer_widths
from tailbite.memory.needs import Needs, PageNeeds
from tailbite.memory.page_table import PAGE_SIZE, Moves, PageTable
from tailbite.memory.state import LayerState, PagedLayer
from tailbite.memory.step import send
from tailbite.runtime.device import free_bytes

_FEW_MOVES = 4  # so many pages are copied by one launch for all layers, through views that the host must make


def rounded(pages: int) -> int:
    """Up by less than 1/64, which keeps the copying linear. A power of two stays."""
    return pages + -pages % (1 << max(pages.bit_length() - 7, 0))


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies each (source, target), with one launch for all of a device and type."""
    groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for source, target in pairs:
        sources, targets = groups.setdefault((target.device, target.dtype), ([], []))
        sources.append(source)
        targets.append(target)
    for sources, targets in groups.values():
        if targets[0].itemsize == 1:  # FP8 has no such copy
            sources, targets = ([tensor.view(torch.uint8) for tensor in side] for side in (sources, targets))
        torch._foreach_copy_(targets, sources)


class Pools:
    """Layers with the same window share a page table and its pool of page numbers."""

    def __init__(self, needs: Sequence[Needs], bits: tuple[Width, Width], ring: Ring | None) -> None:
        paged = [each.pages for each in needs if each.pages]
        windows = list(dict.fromkeys(each.window for each in paged))
        widths = iter(layer_widths([each.magnitudes for each in paged], bits, centred=bool(ring and ring.centres)))
        self.tables = [PageTable(window) for window in windows]
        self.layers = [LayerState(each) for each in needs]
        for layer, each in zip(self.layers, needs, strict=True):
            if each.pages is not None:
                layer.keys = PagedLayer(each.pages, each.device, next(widths), ring, windows.index(each.pages.window))
        self.devices = list(dict.fromkeys(each.device for each in needs))
        self.seats = 0
        self.version = 0  # rises whenever a tensor changes its address

    @property
    def paged(self) -> list[PagedLayer]:
        return [layer.keys for layer in self.layers if layer.keys]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def serves(self, needs: Sequence[Needs]) -> bool:
        """Whether layers with these needs can run on what was made for others."""

        def facts(device: torch.device, pages: PageNeeds | None) -> tuple[object, ...]:
            return device, pages and (pages.heads, pages.key_size, pages.value_size, pages.dtype, pages.window)

        own = [facts(layer.device, layer.keys.needs if layer.keys else None) for layer in self.layers]
        return own == [facts(each.device, each.pages) for each in needs]

    def on_devices(self, array: np.ndarray) -> dict[torch.device, Tensor]:
        return {device: send(array, device) for device in self.devices}

    @torch.inference_mode(False)
    def refit(self, number: int, needs: PageNeeds) -> PagedLayer:
        """Replaces the keys of a layer, which must hold no tokens, by others of these sizes."""
        old = self.layers[number].keys
        assert old is not None
        new = self.layers[number].keys = PagedLayer(needs, old.device, old.bits, old.ring, old.table)
        new.pages = new.pages.resized(old.pages.count)
        new.resize_seats(self.seats)
        return new

    @torch.inference_mode(False)
    def resize_seats(self, seats: int) -> None:
        self.version += 1
        try:
            for layer in self.layers:
                layer.resize_seats(seats)
        except torch.OutOfMemoryError:
            raise CapacityError(f"{seats} sequences do not fit on {layer.device}; use a smaller batch") from None
        self.seats = seats
        for table in self.tables:
            table.resize_seats(seats)

    def copy_seats(self, pairs: Sequence[tuple[int, int]]) -> None:
        seated = [tensor for layer in self.layers for tensor in layer.seated]
        copy_all((tensor[source], tensor[target]) for tensor in seated for source, target in pairs)

    def clear_seats(self, seats: Sequence[int]) -> None:
        """Statistics stay: they are always finite, and none is read before it has been estimated again."""
        for layer in self.layers:
            rings = [layer.keys.rings] if layer.keys and layer.keys.exact is not None else []
            if views := [tensor[seat] for tensor in (*layer.recurrent.values(), *rings) for seat in seats]:
                torch._foreach_zero_(views)

    def copy_pages(self, number: int, moves: Moves) -> None:
        members = [layer for layer in self.paged if layer.table == number] if moves else []
        if len(moves) <= _FEW_MOVES:
            copy_all(
                (t[source], t[target]) for layer in members for t in layer.pages.tensors for source, target in moves
            )
            return
        pairs = self.on_devices(np.array(moves).T)
        for layer in members:
            layer.pages.copy_pages(*pairs[layer.device])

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
            layers = [layer for layer in self.paged if layer.device == device]
            held = [layer.page_bytes * layer.pages.count for layer in layers]
            # Layers grow one at a time, so the old pages of one exist beside the new ones.
            room = sum(held) + max(free_bytes(device) - margin - max(held, default=0), 0)
            page_bytes: Counter[int] = Counter()
            for layer in layers:
                page_bytes[layer.table] += layer.page_bytes
            if sum(counts[number] * size for number, size in page_bytes.items()) > room:
                longest = max(page_bytes, key=counts.__getitem__)
                rest = sum(counts[number] * size for number, size in page_bytes.items() if number != longest)
                fitting = max((room - rest) // page_bytes[longest], room // page_bytes.total())
                raise _too_many(counts[longest], fitting, device)

    @torch.inference_mode(False)
    def _resize(self, number: int, count: int) -> None:
        self.version += 1
        for layer in self.paged:
            try:
                layer.pages = layer.pages.resized(count) if layer.table == number else layer.pages
            except torch.OutOfMemoryError:  # free memory may lie in pieces that are each too small
                raise _too_many(count, len(self.tables[number].pool), layer.device) from None


def _too_many(pages: int, fitting: int, device: torch.device) -> CapacityError:
    return CapacityError(
        f"the cache needs room for {pages * PAGE_SIZE} tokens, but only {fitting * PAGE_SIZE} fit on {device}; "
        "use fewer bits, fewer tokens or a smaller batch"
    )
