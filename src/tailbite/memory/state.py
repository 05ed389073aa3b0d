"""One layer's share of the memory, and attention over it."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tailbite.attention import ExactTokens, PagedKV, append_and_attend, attend
from tailbite.cache import Centring, Pages, Rotary
from tailbite.cache.codes import LARGEST
from tailbite.cache.formats import Width
from tailbite.memory.centring import gain
from tailbite.memory.exact_tokens import Ring
from tailbite.memory.needs import Needs, PageNeeds
from tailbite.memory.page_table import PAGE_SIZE
from tailbite.memory.step import Step


@cache
def _no_pages(
    heads: int, sizes: tuple[int, int], bits: tuple[Width, Width], dtype: torch.dtype, device: torch.device
) -> Pages:
    return Pages.allocate(0, PAGE_SIZE, heads, sizes[0], bits=bits, value_size=sizes[1], dtype=dtype, device=device)


def _resized(tensor: Tensor, count: int) -> Tensor:
    new = tensor.new_zeros(count, *tensor.shape[1:])
    new[: len(tensor)] = tensor[:count]
    return new


class LayerState:
    """What a mixer is given. `recurrent` has the tensors that it asked for, each with a first axis of seats."""

    def __init__(self, needs: Needs) -> None:
        self.device = needs.device
        self.keys: PagedLayer | None = None  # if it asked for pages
        self.recurrent = {
            name: torch.zeros(0, *shape, dtype=dtype, device=needs.device)
            for name, (shape, dtype) in needs.recurrent.items()
        }

    @property
    def seated(self) -> list[Tensor]:
        """The tensors whose first axis is the seats."""
        return [*self.recurrent.values(), *(self.keys.seated if self.keys else ())]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.recurrent.values()) + (self.keys.nbytes if self.keys else 0)

    def resize_seats(self, seats: int) -> None:
        self.recurrent = {name: _resized(tensor, seats) for name, tensor in self.recurrent.items()}
        if self.keys:
            self.keys.resize_seats(seats)


class PagedLayer:
    """A layer's pages, and for each seat a ring of exact tokens and the statistics.

    `exact` is [seats * ring rows + 1, heads, key size + value size]. Its last row takes what idle sequences copy.
    """

    def __init__(
        self, needs: PageNeeds, device: torch.device, bits: tuple[Width, Width], ring: Ring | None, table: int
    ) -> None:
        self.needs, self.device, self.bits, self.ring, self.table = needs, device, bits, ring, table
        heads, sizes = needs.heads, (needs.key_size, needs.value_size)
        self.pages = _no_pages(heads, sizes, bits, needs.dtype, device)
        self.page_bytes = sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in self.pages.tensors)
        self.scales = needs.magnitudes.scales(bits)
        self.exact: Tensor | None = None
        self.centring: Centring | None = None

    @property
    def seated(self) -> list[Tensor]:
        return [*([] if self.exact is None else [self.rings]), *(self.centring.tensors if self.centring else ())]

    @property
    def rings(self) -> Tensor:
        """[seats, ring rows, heads, key size + value size]"""
        assert self.exact is not None and self.ring is not None
        return self.exact[:-1].unflatten(0, (-1, self.ring.rows))

    @property
    def nbytes(self) -> int:
        held = *self.pages.tensors, self.exact, *(self.centring.tensors if self.centring else ())
        return sum(tensor.nbytes for tensor in held if tensor is not None)

    def resize_seats(self, seats: int) -> None:
        needs, ring = self.needs, self.ring
        if ring is None:
            return
        if self.exact is None:
            # fp16 would round keys too coarsely if their offset has cost them their packing.
            halved = needs.dtype == torch.float32 and not (self.bits[0] == 16 and needs.magnitudes.offset > 1)
            sizes = 0, needs.heads, needs.key_size + needs.value_size
            self.exact = torch.empty(sizes, dtype=torch.float16 if halved else needs.dtype, device=self.device)
            if ring.centres:
                key_mean, value_mean = (half.float() for half in self.halves(self.exact))
                self.centring = Centring(key_mean, key_mean, value_mean, (gain(self.bits[0]), gain(self.bits[1])))
        self.exact = _resized(self.exact, seats * ring.rows + 1)
        if self.centring is not None:
            key_mean, key_spread, value_mean = (_resized(tensor, seats) for tensor in self.centring.tensors)
            key_spread[len(self.centring.key_spread) :] = 1
            self.centring = Centring(key_mean, key_spread, value_mean, self.centring.gains)

    def widen_rings(self, ring: Ring, slots: Tensor) -> None:
        """`slots` says where each row of the present rings goes."""
        if self.exact is not None:
            wider = self.exact.new_zeros(len(self.rings) * ring.rows + 1, *self.exact.shape[1:])
            self.exact = wider.index_copy_(0, slots, self.exact[:-1])
        self.ring = ring

    def halves(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values of exact rows."""
        return rows[..., : self.needs.key_size], rows[..., self.needs.key_size :]

    def refill(self, seat: int, slots: Tensor, ring_slots: Tensor) -> None:
        """Fills rows of a ring from the pages, which is all that is left of them after a deep crop."""
        assert self.exact is not None
        rows = torch.zeros(len(slots), *self.exact.shape[1:], dtype=torch.float32, device=self.device)
        keys, values = self.pages.read(slots, out=self.halves(rows))
        if self.centring is not None:
            key_mean, key_spread, value_mean = (tensor[seat] for tensor in self.centring.tensors)
            torch.addcmul(key_mean, keys, key_spread, out=keys)
            values += value_mean
        self.exact[ring_slots] = rows.to(self.exact.dtype)

    def attend(
        self, step: Step, q: Tensor, k: Tensor, v: Tensor, *, rotary: Rotary | None = None, **options: Any
    ) -> Tensor:
        """Stores k and v, and attends. All are [rows, heads, size]; `options` are those of `tailbite.attend`."""
        (key_scale, value_scale), given, dtype = self.scales, q.dtype, self.needs.dtype
        if key_scale != 1:
            k, options = k * key_scale, {**options, "k_scale": 1 / key_scale}
        v = v if value_scale == 1 else v * value_scale
        if not given == k.dtype == v.dtype == dtype:  # an fp32 model on a GPU, or autocast
            q, k, v = ((x.clamp(-LARGEST, LARGEST) if dtype == torch.float16 else x).to(dtype) for x in (q, k, v))
        if step.shape.prompts:
            out = self._attend_mixed(step, q, k, v, rotary, options)
        else:
            out = append_and_attend(
                q, k, v, step.slots[self.table], self._singles(step), requests=step.seats,
                exact_slots=None if self.exact is None else step.ring_slots, rotary=rotary, **options,
            )  # fmt: skip
        out = out if given == dtype else out.to(given)
        return out if value_scale == 1 else out.div_(value_scale)

    def _exact_tokens(self, rings: Tensor) -> ExactTokens:
        assert self.ring is not None
        return ExactTokens(Pages(*self.halves(rings)), first=self.ring.first, latest=self.ring.latest)

    def _singles(self, step: Step) -> PagedKV:
        table, lengths = step.singles.tables[self.table], step.singles.lengths
        if self.exact is None:
            return PagedKV(self.pages, table, lengths)
        exact, seats = self._exact_tokens(self.rings), step.seats[: step.shape.singles]
        return PagedKV(self.pages, table, lengths, exact=exact, centring=self.centring, seats=seats)

    def _attend_mixed(
        self, step: Step, q: Tensor, k: Tensor, v: Tensor, rotary: Rotary | None, options: dict[str, Any]
    ) -> Tensor:
        prompts, shape, exact, centring = step.prompts, step.shape, None, self.centring
        if self.exact is None:
            self.pages.write(k, v, step.slots[self.table], rotary=rotary)
        else:
            wide = shape.prompts * step.borrowed_ring.rows
            borrowed = self.exact.new_zeros(wide + shape.singles + 1, *self.exact.shape[1:])
            borrowed[prompts.lent[1]] = self.exact[prompts.lent[0]]
            copy = Pages(*self.halves(borrowed[:, None])), step.ring_slots
            self.pages.write(
                k, v, step.slots[self.table], centring=centring, requests=step.seats, copy=copy, rotary=rotary
            )
            self.exact[prompts.returned[0]] = borrowed[prompts.returned[1]]
            exact = self._exact_tokens(borrowed[:wide].unflatten(0, (shape.prompts, -1)))
        if centring is not None:
            key_mean, key_spread, value_mean = (tensor.index_select(0, prompts.seats) for tensor in centring.tensors)
            centring = replace(centring, key_mean=key_mean, key_spread=key_spread, value_mean=value_mean)
        # Idle rows are never written, and must not bring NaN to a router.
        out = (q.new_zeros if shape.singles else q.new_empty)(*q.shape[:2], v.shape[2])
        if shape.singles:  # first, since the rows of idle singles may be a prompt's
            attend(q[: shape.singles], self._singles(step), out=out[: shape.singles], **options)
        table = prompts.tables[self.table]
        view = PagedKV(
            self.pages, table, prompts.lengths, table_starts=prompts.table_starts, exact=exact, centring=centring
        )
        return attend(q, view, query_starts=prompts.starts, out=out, **options)
