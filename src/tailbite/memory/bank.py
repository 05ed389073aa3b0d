"""The tensors of several paged layers that are alike, stacked, so that one launch does the same to them all.

Between two steps a request may be forked, cleared and given statistics. Layer by layer, that would take the host longer
than a step takes a GPU.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tailbite.cache import Centring, Pages
from tailbite.cache.formats import Store
from tailbite.memory.centring import gains
from tailbite.memory.exact_tokens import Ring
from tailbite.memory.page_table import PAGE_SIZE, PageTable
from tailbite.memory.state import PagedLayer
from tailbite.memory.step import send

_SAMPLES = 256  # of (layer, sequence) that get their statistics at once


def kind_of(layer: PagedLayer) -> tuple[object, ...]:
    """Layers can share a bank if this is the same."""
    needs = layer.needs
    sizes = needs.heads, needs.key_size, needs.value_size
    return layer.device, layer.table, layer.bits, layer.exact_dtype, needs.dtype, sizes, id(needs.drift)


class Bank:
    """Page p of layer n is page n * count + p of `pages`, and its seat s has row n * seats + s of the statistics."""

    def __init__(self, layers: Sequence[PagedLayer], table: PageTable, ring: Ring | None) -> None:
        self.layers, self.table, self.ring = layers, table, ring
        first, needs = layers[0], layers[0].needs
        self.device, self.pages, self.count, self.seats = first.device, first.pages, 0, 0
        self.page_bytes = len(layers) * sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in self.pages.tensors)
        self.exact: Tensor | None = None  # [layers, seats * ring rows + 1, heads, key size + value size]
        self.centring: Centring | None = None
        if ring is not None:
            sizes = len(layers), 1, needs.heads, needs.key_size + needs.value_size
            self.exact = torch.empty(sizes, dtype=first.exact_dtype, device=self.device)
            key_mean, value_mean = (half.float() for half in first.halves(self.exact[0, :0]))
            self.centring = Centring(key_mean, key_mean, value_mean, gains(first.bits)) if ring.centres else None

    def __setstate__(self, state: dict[str, object]) -> None:
        """pickle parts views from their bases."""
        vars(self).update(state)
        self._hand_out()

    @property
    def nbytes(self) -> int:
        held = *self.pages.tensors, self.exact, *(self.centring.tensors if self.centring else ())
        return sum(tensor.nbytes for tensor in held if tensor is not None)

    @property
    def seated(self) -> list[Tensor]:
        """Views whose first two axes are the layers and the seats: the rings, and then the statistics."""
        if self.exact is None or self.ring is None:
            return []
        statistics = (self._by_layer(tensor, self.seats) for tensor in (self.centring.tensors if self.centring else ()))
        return [self.exact[:, :-1].unflatten(1, (self.seats, self.ring.rows)), *statistics]

    @property
    def paged(self) -> list[Tensor]:
        """Views whose first two axes are the layers and the pages."""
        return [self._by_layer(tensor, self.count) for tensor in self.pages.tensors]

    def resize_pages(self, count: int) -> None:
        old, kept = self.paged, min(count, self.count)
        self.pages, self.count = self._pages(slice(0)).resized(len(self.layers) * count), count
        for new, tensor in zip(self.paged, old, strict=True):
            new[:, :kept] = tensor[:, :kept]
        self._hand_out()

    def resize_seats(self, seats: int) -> None:
        if self.exact is None or self.ring is None:
            return
        old, kept, layers = self.seated, min(seats, self.seats), len(self.layers)
        exact = self.exact.new_zeros(layers, seats * self.ring.rows + 1, *self.exact.shape[2:])
        if self.centring is not None:
            mean, spread, value_mean = (t.new_zeros(layers * seats, *t.shape[1:]) for t in self.centring.tensors)
            self.centring = Centring(mean, spread.fill_(1), value_mean, self.centring.gains)
        self.exact, self.seats = exact, seats
        for new, tensor in zip(self.seated, old, strict=True):
            new[:, :kept] = tensor[:, :kept]
        self._hand_out()

    def widen_rings(self, ring: Ring, slots: Tensor) -> None:
        """`slots` says where each row of the present rings goes."""
        assert self.exact is not None
        wider = self.exact.new_zeros(len(self.layers), self.seats * ring.rows + 1, *self.exact.shape[2:])
        self.exact, self.ring = wider.index_copy_(1, slots, self.exact[:, :-1]), ring
        self._hand_out()

    @torch.autocast("cpu", enabled=False)
    def centre(self, seats: Sequence[int]) -> None:
        """Estimates the statistics of seats whose rings hold the whole sample, and then writes that to the pages."""
        assert self.ring is not None and self.centring is not None
        ring, first, at_once = self.ring, self.layers[0], max(_SAMPLES // len(self.layers), 1)
        for start in range(0, len(seats), at_once):
            some = np.array(seats[start : start + at_once])
            rows, slots = self._places(some.repeat(ring.latest), np.tile(np.arange(ring.first, ring.kept), len(some)))
            rings = self.seated[0][:, rows[: len(some) * ring.latest : ring.latest]].flatten(0, 1)
            for statistic, found in zip(self.centring.tensors, first.statistics(rings), strict=True):
                statistic[rows[:: ring.latest]] = found
            samples = rings[:, ring.first : ring.kept].flatten(0, 1)
            self.pages.write(*first.halves(samples), slots, centring=self.centring, requests=rows)

    def refill(self, seat: int, positions: np.ndarray) -> None:
        """Fills rows of a ring from the pages, which is all that is left of them after a deep crop."""
        assert self.exact is not None and self.ring is not None
        seats = np.full(len(positions), seat)
        rows, slots = self._places(seats, positions)
        found = torch.zeros(len(slots), *self.exact.shape[2:], dtype=torch.float32, device=self.device)
        keys, values = self.pages.read(slots, out=self.layers[0].halves(found))
        if self.centring is not None:
            key_mean, key_spread, value_mean = (tensor[rows] for tensor in self.centring.tensors)
            torch.addcmul(key_mean, keys, key_spread, out=keys)
            values += value_mean
        ring_slots = send(self.ring.slots(seats, positions), self.device)
        self.exact[:, ring_slots] = self._by_layer(found, len(positions)).to(self.exact.dtype)

    def _places(self, seats: np.ndarray, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        """For these tokens in each layer: the rows of their statistics, and their slots in the pages or -1."""
        layers, slots = np.arange(len(self.layers))[:, None], self.table.slots(seats, positions)
        slots = np.where(slots < 0, -1, slots + layers * self.count * PAGE_SIZE)
        rows, slots = send(np.stack([(seats + layers * self.seats).ravel(), slots.ravel()]), self.device)
        return rows, slots

    def _by_layer(self, tensor: Tensor, each: int) -> Tensor:
        return tensor.unflatten(0, (len(self.layers), each))

    def _pages(self, span: slice) -> Pages:
        keys, values = (Store(*(t[span] for t in s.tensors), size=s.size) for s in (self.pages.keys, self.pages.values))
        return Pages(keys, values)

    def _hand_out(self) -> None:
        for number, layer in enumerate(self.layers):
            layer.pages, layer.ring = self._pages(slice(number * self.count, (number + 1) * self.count)), self.ring
            layer.exact = None if self.exact is None else self.exact[number]
            layer.centring = self.centring and self.centring.select(
                slice(number * self.seats, (number + 1) * self.seats)
            )
