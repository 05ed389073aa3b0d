"""One layer of a cache: its pages, the ring of exact tokens and the statistics of each sequence."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tailbite.attention import ExactTokens, PagedKV, append_and_attend, attend
from tailbite.cache import Bits, Centring, Pages, Rotary
from tailbite.cache.formats import parse_bits
from tailbite.memory.centring import estimate, gain
from tailbite.memory.exact_tokens import Ring
from tailbite.memory.magnitudes import Magnitudes
from tailbite.memory.page_table import PAGE_SIZE
from tailbite.memory.step import Indices, Sample


@dataclass(frozen=True)
class LayerFacts:
    """What is known of a layer before it runs. The sizes only serve to foresee its memory."""

    heads: int
    size: int
    dtype: torch.dtype
    device: torch.device
    window: int | None = None
    steadiness: Tensor | None = None  # see centring.steadiness; None without RoPE
    magnitudes: Magnitudes = field(default_factory=Magnitudes)


@cache
def _page_bytes(heads: int, size: int, bits: Bits, dtype: torch.dtype) -> int:
    return Pages.allocate(1, PAGE_SIZE, heads, size, bits=bits, dtype=dtype, device="meta").nbytes


def _flat(ring: Pages) -> list[Tensor]:
    """[sequences * rows, heads, size], for keys and for values."""
    return [tensor.flatten(0, 1) for tensor in ring.tensors]


def _as_ring(tensors: list[Tensor], rows: int) -> Pages:
    return Pages(*(tensor.unflatten(0, (-1, rows)) for tensor in tensors))


class CacheLayer:
    """All is allocated outside inference mode, or `model.generate` could not write it after `tailbite.generate`."""

    def __init__(self, facts: LayerFacts, bits: Bits, table: int) -> None:
        key_bits, value_bits = parse_bits(bits)
        self.facts, self.bits, self.table = facts, (key_bits, value_bits), table
        self.scales = facts.magnitudes.scales(self.bits)
        self._gains = gain(key_bits), gain(value_bits)
        self.page_bytes = _page_bytes(facts.heads, facts.size, (key_bits, value_bits), facts.dtype)
        self.pages: Pages | None = None
        self.exact: Pages | None = None
        self.centring: Centring | None = None
        self._next_exact: list[Tensor] | None = None  # what a wide step leaves in the ring, if it is committed
        self._view: tuple[Indices, PagedKV] | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for part in (self.pages, self.exact, self.centring) if part for tensor in part.tensors]

    @torch.inference_mode(False)
    def allocate(self, k: Tensor, v: Tensor, pages: int, batch: int, ring: Ring | None) -> None:
        """Whatever is missing, for keys and values like these."""
        heads, sizes = k.shape[1], (k.shape[2], v.shape[2])
        if self.pages is None:
            self.pages = Pages.allocate(
                pages, PAGE_SIZE, heads, sizes[0], bits=self.bits, value_size=sizes[1], dtype=k.dtype, device=k.device
            )
        if ring is None:
            return
        if ring.centres:
            key_mean, value_mean = (torch.zeros(batch, heads, size, device=k.device).float() for size in sizes)
            self.centring = Centring(key_mean, torch.ones_like(key_mean), value_mean, self._gains)
        widened = self.bits[0] == 16 and self.facts.magnitudes.offset > 1  # fp16 would round such keys too coarsely
        dtype = torch.float16 if k.dtype == torch.float32 and not widened else k.dtype
        self.exact = Pages(*(k.new_zeros(batch, ring.rows, heads, size, dtype=dtype) for size in sizes))

    def forget_sequences(self) -> None:
        self.exact = self.centring = self._next_exact = self._view = None

    @torch.inference_mode(False)
    def resize(self, count: int) -> None:
        if self.pages is not None:
            self.pages, self._view = self.pages.resized(count), None

    @torch.inference_mode(False)
    def select(self, sequences: Tensor) -> None:
        self._next_exact = self._view = None
        if self.exact is not None:
            self.exact = Pages(*(tensor[sequences] for tensor in self.exact.tensors))
        if self.centring is not None:
            key_mean, key_spread, value_mean = (tensor[sequences] for tensor in self.centring.tensors)
            self.centring = Centring(key_mean, key_spread, value_mean, self._gains)

    @torch.inference_mode(False)
    def widen(self, ring: Ring, slots: Tensor) -> None:
        if self.exact is not None:
            self.exact, self._view = self._widened(self.exact, ring, slots), None

    def restore(self, slots: Tensor, ring_slots: Tensor, requests: Tensor) -> None:
        """Refill rows of the ring from the pages, which is all that is left of them after a deep crop."""
        if self.pages is None or self.exact is None:
            return
        keys, values = self.pages.read(slots, dtype=torch.float32)
        if self.centring is not None:
            key_mean, key_spread, value_mean = (tensor[requests] for tensor in self.centring.tensors)
            keys, values = keys * key_spread + key_mean, values + value_mean
        for rows, found in zip(_flat(self.exact), (keys, values), strict=True):
            rows[ring_slots] = found.to(rows.dtype)

    def centre(self, sample: Sample, exact: Pages | None = None) -> None:
        """Estimate the statistics that are due, and only now write their samples to the pages."""
        exact = exact or self.exact
        if self.pages is None or exact is None or self.centring is None:
            return
        keys, values = (rows[sample.ring_slots] for rows in _flat(exact))
        due, steadiness = len(sample.sequences), self.facts.steadiness
        steadiness = steadiness if steadiness is not None and steadiness.shape[1] == keys.shape[2] else None
        found = estimate(keys.unflatten(0, (due, -1)), values.unflatten(0, (due, -1)), steadiness)
        for statistic, part in zip(self.centring.tensors, found, strict=True):
            statistic[sample.sequences] = part
        self.pages.write(keys, values, sample.slots[self.table], centring=self.centring, requests=sample.requests)

    def attend(
        self, step: Indices, ring: Ring | None, q: Tensor, k: Tensor, v: Tensor, rotary: Rotary | None,
        out: Tensor | None, options: dict[str, Any],
    ) -> Tensor:  # fmt: skip
        view = self._view[1] if self._view is not None and self._view[0] is step else self._make_view(step, ring)
        slots, copy = step.slots[self.table], None if view.exact is None else (view.exact.pages, step.ring_slots)
        if step.sample is not None and step.early_rows is not None and copy is not None:
            self._write_early(view.pages, copy, step.early_rows, k, v, slots, rotary)
            self.centre(step.sample, copy[0])
        if step.ragged is None:
            out = append_and_attend(
                q, k, v, slots, view, requests=step.requests, exact_slots=copy and copy[1], rotary=rotary, out=out,
                **options,
            )  # fmt: skip
        else:
            view.pages.write(k, v, slots, centring=view.centring, requests=step.requests, copy=copy, rotary=rotary)
            out = q.new_zeros(*q.shape[:2], v.shape[2]) if out is None else out.zero_()
            if len(step.ragged.rows):
                found = attend(q[step.ragged.rows], view, query_starts=step.ragged.starts, **options)
                out.index_copy_(0, step.ragged.rows, found.to(out.dtype))
        if step.wide is not None and copy is not None:
            self._next_exact = [rows[step.wide.after] for rows in _flat(copy[0])]
        return out

    def commit_wide(self) -> None:
        if self.exact is not None and self._next_exact is not None:
            for rows, tail in zip(_flat(self.exact), self._next_exact, strict=True):
                rows.copy_(tail)
        self._next_exact = None

    def _make_view(self, step: Indices, ring: Ring | None) -> PagedKV:
        assert self.pages is not None
        exact = None
        if ring is not None and self.exact is not None:
            rows = self.exact if step.wide is None else self._widened(self.exact, step.wide.ring, step.wide.before)
            exact = ExactTokens(rows, first=ring.first, latest=ring.latest)
        view = PagedKV(self.pages, step.tables[self.table], step.lengths, exact=exact, centring=self.centring)
        self._view = (step, view) if step.wide is None else None
        return view

    @staticmethod
    def _widened(exact: Pages, ring: Ring, slots: Tensor) -> Pages:
        count = exact.count * ring.rows
        return _as_ring(
            [old.new_zeros(count, *old.shape[1:]).index_copy_(0, slots, old) for old in _flat(exact)], ring.rows
        )

    @staticmethod
    def _write_early(
        pages: Pages,
        copy: tuple[Pages, Tensor],
        rows: Tensor,
        k: Tensor,
        v: Tensor,
        slots: Tensor,
        rotary: Rotary | None,
    ) -> None:
        """Put into the ring the new tokens that complete a sample. Their slots in the pages are -1."""
        if rotary is not None:
            rotary = replace(rotary, queries=rotary.queries[rows], cos=rotary.cos[rows], sin=rotary.sin[rows])
        pages.write(k[rows], v[rows], slots[rows], copy=(copy[0], copy[1][rows]), rotary=rotary)
