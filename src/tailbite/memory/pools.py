"""The pages of all layers of a cache: how many there are, and growing and shrinking them within the devices' memory."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from tailbite.cache.formats import Width
from tailbite.errors import CapacityError
from tailbite.memory.magnitudes import layer_widths
from tailbite.memory.page_table import PAGE_SIZE, Moves, PageTable, pages_for
from tailbite.memory.state import CacheLayer, LayerFacts
from tailbite.memory.step import send
from tailbite.runtime.device import free_bytes

BEHIND_WINDOW = 64  # tokens that outlive a window, so that so many can always be cropped


def _rounded(pages: int) -> int:
    """Up by less than 1/64, which keeps the copying linear. A power of two stays."""
    return pages + -pages % (1 << max(pages.bit_length() - 7, 0))


class CacheMemory:
    """Layers with the same window share a page table and a pool."""

    def __init__(self, layers: Sequence[LayerFacts], bits: tuple[Width, Width], *, centred: bool) -> None:
        windows = list(dict.fromkeys(facts.window for facts in layers))
        widths = layer_widths([facts.magnitudes for facts in layers], bits, centred=centred)
        self.tables = [PageTable(window) for window in windows]
        self.layers = [
            CacheLayer(facts, own, windows.index(facts.window)) for facts, own in zip(layers, widths, strict=True)
        ]
        self.devices = list(dict.fromkeys(facts.device for facts in layers))
        self.moves = 0  # rises whenever pages change their address
        self._reserved = [0] * len(windows)

    def check_fits(self, tokens: int) -> None:
        """For one sequence."""
        self._affordable([self._at_most(table, np.array([tokens])) for table in self.tables])

    def reserve(self, lengths: np.ndarray, ends: np.ndarray) -> None:
        """Room for the sequences to reach `ends` by short steps."""
        counts = [table.used + table.lacking(lengths, ends) for table in self.tables]
        for number, table in enumerate(self.tables):
            if table.window is not None:
                counts[number] = min(counts[number], max(table.used, self._at_most(table, ends)))
        self._grow(counts)
        self._reserved = list(map(max, counts, self._reserved))

    def open(self, batch: int) -> None:
        self._reserved = [0] * len(self.tables)
        for table in self.tables:
            table.open(batch)

    def make_room(self, lengths: np.ndarray, ends: np.ndarray) -> None:
        if all(table.is_ready(ends) for table in self.tables):
            return
        self.free_behind(lengths)
        self._grow([table.used + table.lacking(lengths, ends) for table in self.tables])
        for number, table in enumerate(self.tables):
            self._copy(number, table.unshare(lengths))
            table.extend(ends)

    def free_behind(self, lengths: np.ndarray) -> None:
        for table in self.tables:
            table.free_behind(lengths - BEHIND_WINDOW)

    def trim(self, batch: int, *, windows_only: bool) -> None:
        """Give back the memory of a pool of which much is free, and more than the next steps will want."""
        for number, table in enumerate(self.tables):
            count = max(_rounded(table.used + batch), self._reserved[number])
            if len(table.pool) > count + max(count // 4, batch) and not (windows_only and table.window is None):
                self._copy(number, table.shrink(count))
                self._resize(number, count)

    def _at_most(self, table: PageTable, ends: np.ndarray) -> int:
        """The pages that sequences hold at once on their way to `ends`. A window has a part of a page at each end."""
        if table.window is not None:
            ends = np.minimum(ends, table.window + BEHIND_WINDOW + 2 * PAGE_SIZE)
        return int(pages_for(ends).sum())

    def _members(self, number: int) -> list[CacheLayer]:
        return [layer for layer in self.layers if layer.table == number]

    def _grow(self, counts: list[int]) -> None:
        held = [len(table.pool) for table in self.tables]
        counts = [max(count, old, 1) for count, old in zip(counts, held, strict=True)]
        if counts == held:
            return
        roomy = [old if count == old else _rounded(count) for count, old in zip(counts, held, strict=True)]
        try:
            self._affordable(roomy)
            counts = roomy
        except CapacityError:
            self._affordable(counts)
        for number, count in enumerate(counts):
            if count > held[number]:
                self._resize(number, count)
                self.tables[number].pool.grow(count)

    def _affordable(self, counts: list[int]) -> None:
        for device in self.devices:
            layers = [layer for layer in self.layers if layer.facts.device == device]
            held = [0 if layer.pages is None else layer.pages.nbytes for layer in layers]
            # Layers grow one at a time, so the old pages of one exist beside the new ones.
            room = sum(held) + max(free_bytes(device) - max(held), 0)
            page_bytes: Counter[int] = Counter()
            for layer in layers:
                page_bytes[layer.table] += layer.page_bytes
            if sum(counts[number] * size for number, size in page_bytes.items()) > room:
                longest = max(page_bytes, key=counts.__getitem__)
                rest = sum(counts[number] * size for number, size in page_bytes.items() if number != longest)
                fitting = max((room - rest) // page_bytes[longest], room // page_bytes.total())
                raise CapacityError(
                    f"the cache needs room for {counts[longest] * PAGE_SIZE} tokens, but only {fitting * PAGE_SIZE} "
                    f"fit on {device}; use fewer bits, fewer tokens or a smaller batch"
                )

    def _resize(self, number: int, count: int) -> None:
        self.moves += 1
        for layer in self._members(number):
            try:
                layer.resize(count)
            except torch.OutOfMemoryError:  # free memory may lie in pieces that are each too small
                raise CapacityError(
                    f"the cache needs room for {count * PAGE_SIZE} tokens, but only "
                    f"{len(self.tables[number].pool) * PAGE_SIZE} fit on {layer.facts.device}; "
                    "use fewer bits, fewer tokens or a smaller batch"
                ) from None

    def _copy(self, number: int, moves: Moves) -> None:
        if moves[0]:
            pairs = {device: send(np.array(moves), device) for device in self.devices}
            for layer in self._members(number):
                if layer.pages is not None:
                    layer.pages.copy_pages(*pairs[layer.facts.device])
