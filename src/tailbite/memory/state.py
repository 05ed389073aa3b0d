"""One layer's share of the memory, and attention over it."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tailbite.attention import ExactTokens, PagedKV, append_and_attend, attend
from tailbite.cache import Centring, Pages, Rotary
from tailbite.cache.codes import LARGEST
from tailbite.cache.formats import Width
from tailbite.memory.centring import estimate
from tailbite.memory.exact_tokens import Ring
from tailbite.memory.needs import Needs, PageNeeds
from tailbite.memory.page_table import PAGE_SIZE
from tailbite.memory.step import Step
from tailbite.recurrent.log import Log


@cache
def _no_pages(
    heads: int, sizes: tuple[int, int], bits: tuple[Width, Width], dtype: torch.dtype, device: torch.device
) -> Pages:
    return Pages.allocate(0, PAGE_SIZE, heads, sizes[0], bits=bits, value_size=sizes[1], dtype=dtype, device=device)


def _indices(step: Step) -> list[Tensor]:
    """The prompts' `lent`, `returned` and `seats` as int64, to which torch would convert them at each use."""
    if _indices not in step.derived:
        step.derived[_indices] = [
            each.long() for each in (step.prompts.lent, step.prompts.returned, step.prompts.seats)
        ]
    return cast(list[Tensor], step.derived[_indices])


class Views(NamedTuple):
    """The tokens of a step's singles and of its prompts, if it has any. The prompts' exact tokens are borrowed."""

    singles: PagedKV | None
    prompts: PagedKV | None

    def attend(self, step: Step, q: Tensor, options: dict[str, Any]) -> Tensor:
        (singles, prompts), count = self, step.shape.singles
        if prompts is None:
            assert singles is not None
            return attend(q, singles, return_lse=False, **options)
        # Idle rows are never written, and must not bring NaN to a router.
        out = (q.new_zeros if count else q.new_empty)(*q.shape[:2], prompts.pages.values.size)
        if singles is not None:  # first, since the rows of idle singles may be a prompt's
            attend(q[:count], singles, out=out[:count], return_lse=False, **options | {"ahead": None})
        return attend(q, prompts, query_starts=step.prompts.starts, most_queries=step.shape.longest, out=out, **options)


class LayerState:
    """What a mixer is given. `recurrent` has the tensors that it asked for, each with a first axis of seats."""

    def __init__(self, needs: Needs) -> None:
        self.device = needs.device
        self.keys: PagedLayer | None = None  # if it asked for pages
        self.logged, self.drafts = needs.logged, bool(needs.hints)
        self.log: Log | None = None  # once the memory has been asked to take tokens back
        self.recurrent = {
            name: torch.zeros(0, *shape, dtype=dtype, device=needs.device)
            for name, (shape, dtype) in {**needs.recurrent, **needs.hints}.items()
        }


class PagedLayer:
    """A layer's pages, and for each seat a ring of exact tokens and the statistics: views that its bank hands out.

    `exact` is [seats * ring rows + 1, heads, key size + value size]. Its last row takes what idle sequences copy.
    """

    def __init__(self, needs: PageNeeds, device: torch.device, bits: tuple[Width, Width], table: int) -> None:
        self.needs, self.device, self.bits, self.table = needs, device, bits, table
        self.pages = _no_pages(needs.heads, (needs.key_size, needs.value_size), bits, needs.dtype, device)
        self.scales = needs.magnitudes.scales(bits)
        # fp16 would round keys too coarsely if their offset has cost them their packing.
        halved = needs.dtype == torch.float32 and not (bits[0] == 16 and needs.magnitudes.offset > 1)
        self.exact_dtype = torch.float16 if halved else needs.dtype
        self.ring: Ring | None = None
        self.exact: Tensor | None = None
        self.centring: Centring | None = None

    def halves(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values of exact rows."""
        return rows[..., : self.needs.key_size], rows[..., self.needs.key_size :]

    def statistics(self, rings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tensors of a Centring, from rings [sequences, rows, ...] that have not gone round."""
        assert self.ring is not None
        (keys, values), sample, drift = self.halves(rings), slice(self.ring.first, self.ring.kept), self.needs.drift
        fits = drift is not None and len(drift.angles) == self.needs.key_size
        return estimate(keys[:, sample], values[:, sample], keys[:, 0], drift if fits else None)

    def attend(
        self, step: Step, q: Tensor, k: Tensor, v: Tensor, *, rotary: Rotary | None = None, **options: Any
    ) -> Tensor:
        """Stores k and v, and attends. All are [rows, heads, size]; `options` are those of `tailbite.attend`."""
        (key_scale, value_scale), given, dtype = self.scales, q.dtype, self.needs.dtype
        if key_scale != 1 and given != dtype:  # the queries of large keys would vanish in fp16
            q = q / key_scale
        elif key_scale != 1:
            options = {**options, "k_scale": 1 / key_scale}
        q, k, v, rotary = self._fitted(q, k, v, rotary)
        if step.shape.prompts:
            out = self.store(step, k, v, rotary).attend(step, q, options)
        else:
            out = self.append(step, q, k, v, rotary, **options)
        out = out if given == dtype else out.to(given)
        return out if value_scale == 1 else out.div_(value_scale)

    def keep(self, step: Step, q: Tensor, k: Tensor, v: Tensor, rotary: Rotary | None) -> None:
        """`attend` for rows whose results no one needs."""
        self.store(step, *self._fitted(q, k, v, rotary)[1:])

    def _fitted(
        self, q: Tensor, k: Tensor, v: Tensor, rotary: Rotary | None
    ) -> tuple[Tensor, Tensor, Tensor, Rotary | None]:
        """With the type and the `scales` of the pages."""
        (key_scale, value_scale), given, dtype = self.scales, q.dtype, self.needs.dtype
        k = k if key_scale == 1 else k * key_scale
        if value_scale != 1 and rotary is not None and rotary.value_norm is not None:
            rotary = replace(rotary, value_norm=rotary.value_norm.float() * value_scale)
        elif value_scale != 1:
            v = v * value_scale
        if not given == k.dtype == v.dtype == dtype:  # an fp32 model on a GPU, or autocast
            q, k, v = ((x.clamp(-LARGEST, LARGEST) if dtype == torch.float16 else x).to(dtype) for x in (q, k, v))
            rotary = rotary and replace(rotary, queries=q)
        return q, k, v, rotary

    def append(self, step: Step, q: Tensor, k: Tensor, v: Tensor, rotary: Rotary | None, **options: Any) -> Tensor:
        """`attend` for a step with no prompts, and for rows that have the type and the `scales` of the pages."""
        return append_and_attend(
            q, k, v, step.slots[self.table], self._singles(step), requests=step.seats,
            exact_slots=None if self.exact is None else step.ring_slots, rotary=rotary, **options,
        )  # fmt: skip

    def _exact_tokens(self, rings: Tensor) -> ExactTokens:
        assert self.ring is not None
        return ExactTokens(Pages(*self.halves(rings)), first=self.ring.first, latest=self.ring.latest)

    def _singles(self, step: Step) -> PagedKV:
        table, lengths = step.singles.tables[self.table], step.singles.lengths
        if self.exact is None:
            return PagedKV(self.pages, table, lengths)
        assert self.ring is not None
        exact = self._exact_tokens(self.exact[:-1].unflatten(0, (-1, self.ring.rows)))
        return PagedKV(self.pages, table, lengths, exact=exact, centring=self.centring, seats=step.singles.seats)

    def store(self, step: Step, k: Tensor, v: Tensor, rotary: Rotary | None) -> Views:
        """Only writes rows such as `append` takes, of any step."""
        prompts, shape, exact, centring = step.prompts, step.shape, None, self.centring
        singles = self._singles(step) if shape.singles else None
        if self.exact is None:
            self.pages.write(k, v, step.slots[self.table], rotary=rotary)
        elif not shape.prompts:
            copy = Pages(*self.halves(self.exact[:, None])), step.ring_slots
            self.pages.write(
                k, v, step.slots[self.table], centring=centring, requests=step.seats, copy=copy, rotary=rotary
            )
        else:
            wide = shape.prompts * step.borrowed_ring.rows
            borrowed = self.exact.new_zeros(wide + shape.singles + 1, *self.exact.shape[1:])
            lent, returned, _ = _indices(step)
            borrowed[lent[1]] = self.exact[lent[0]]
            copy = Pages(*self.halves(borrowed[:, None])), step.ring_slots
            self.pages.write(
                k, v, step.slots[self.table], centring=centring, requests=step.seats, copy=copy, rotary=rotary
            )
            self.exact[returned[0]] = borrowed[returned[1]]
            rings = borrowed[:wide].unflatten(0, (shape.prompts, -1))
            if centring is not None and step.images is not None and step.images.ahead is not None:
                self._centre_within(step, rings)
            exact = self._exact_tokens(rings)
        if not shape.prompts:
            return Views(singles, None)
        if centring is not None:
            key_mean, key_spread, value_mean = (tensor[_indices(step)[2]] for tensor in centring.tensors)
            centring = replace(centring, key_mean=key_mean, key_spread=key_spread, value_mean=value_mean)
        table = prompts.tables[self.table]
        view = PagedKV(
            self.pages, table, prompts.lengths, table_starts=prompts.table_starts, exact=exact, centring=centring
        )
        return Views(singles, view)

    @torch.autocast("cpu", enabled=False)
    def _centre_within(self, step: Step, rings: Tensor) -> None:
        """`Bank.centre` for the prompts that pass the end of their sample, as an image that cannot be cut makes them.

        Their borrowed rings have not gone round, so row j holds token j. All those are written to the pages again.
        """
        assert self.ring is not None and self.centring is not None
        prompts, ring, seats = step.prompts, self.ring, step.prompts.seats.long()
        passing = (prompts.lengths - prompts.starts.diff() < ring.kept) & (prompts.lengths > ring.kept)
        estimated = self.statistics(rings)
        for statistic, found in zip(self.centring.tensors, estimated, strict=True):
            # Idle prompts share a seat with another, so the new rows are sent by way of a spare one.
            wider = torch.cat([statistic, statistic[:1]]).index_copy_(0, seats.where(passing, len(statistic)), found)
            statistic.copy_(wider[:-1])
        positions, table = torch.arange(rings.shape[1], device=self.device), prompts.tables[self.table]
        pages = table[(prompts.table_starts[:-1, None] + positions // PAGE_SIZE).clamp(max=len(table) - 1)]
        held = passing[:, None] & (positions < prompts.lengths[:, None])
        slots = (pages * PAGE_SIZE + positions % PAGE_SIZE).where(held, -1).flatten()
        requests = seats[:, None].expand_as(held).flatten().contiguous()
        self.pages.write(*self.halves(rings.flatten(0, 1)), slots, centring=self.centring, requests=requests)
