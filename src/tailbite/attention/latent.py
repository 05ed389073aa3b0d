"""Latent attention, whose pages have one head: a short key that all heads share, and a latent in place of the values.

A head's key is [key_up latent | shared key], and its value is value_up latent. Few queries are *absorbed*: they take in
key_up and meet the pages as they are stored. For many it is less work to *expand* the latents, some heads at a time.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tailbite.attention.api import attend
from tailbite.attention.views import PagedKV
from tailbite.cache.pages import Pages

SCRATCH_BYTES = 640 << 20
_EXPANDED_BYTES = 256 << 20  # for the keys and values of the heads that are taken together, unless one needs more
_READ_TOKENS = 16384  # at once, since a CPU unpacks them in fp32
# A GPU's time for an absorbed product over that for an expanded one. An estimate: latents leave room for small tiles.
_ABSORBED_COST = 12


@dataclass(frozen=True)
class Expansion:
    """key_up and value_up are [heads, size, latent size]. The pages hold the latents times `stored_scale`."""

    key_up: Tensor
    value_up: Tensor
    stored_scale: float = 1.0

    def absorb(self, q: Tensor) -> Tensor:
        """The `value_queries` of q [rows, heads, key size]."""
        _, size, rank = self.key_up.shape
        return self._multiply(q[..., :size], self.key_up, q.new_empty(*q.shape[:2], rank))

    def values(self, latents: Tensor, out: Tensor | None = None) -> Tensor:
        """Of latents [rows, heads, latent size], or of their weighted sums."""
        out = latents.new_empty(*latents.shape[:2], self.value_up.shape[1]) if out is None else out
        return self._multiply(latents, self.value_up.mT, out)

    def is_worth_expanding(self, q: Tensor, kv: PagedKV) -> bool:
        """By the products of one head, if scratch memory has room for it. Only shapes decide."""
        (rows, _, key_size), (_, value_size, rank) = q.shape, self.value_up.shape
        tokens, shared = _count_rows(kv), kv.pages.keys.size
        if tokens * (shared + rank + key_size + value_size) * q.itemsize > SCRATCH_BYTES:
            return False
        up, seen = (self.key_up.shape[1] + value_size) * rank, kv.table.numel() * kv.pages.page_size // len(kv.lengths)
        absorbed = rows * (up + seen * (shared + 2 * rank) * (_ABSORBED_COST if q.is_cuda else 1))
        return tokens * up + rows * seen * (key_size + value_size) < absorbed

    def attend_expanded(self, q: Tensor, kv: PagedKV, out: Tensor, **options: Any) -> None:
        """q is [rows, heads, key size], and kv as `restored` takes it. `options` are those of `attend`."""
        (heads, own, _), key_size, value_size = self.key_up.shape, q.shape[2], self.value_up.shape[1]
        shared, latents = restored(kv, q.dtype)
        room = min(_EXPANDED_BYTES, SCRATCH_BYTES - shared.nbytes - latents.nbytes)
        most = max(room // (len(latents) * (key_size + value_size) * q.itemsize), 1)
        at_once = -(-heads // -(-heads // most))  # as many rounds, of even sizes
        keys, values = (q.new_empty(at_once, len(latents), size).transpose(0, 1) for size in (key_size, value_size))
        keys[..., own:] = shared[..., : key_size - own]
        table = torch.arange(len(kv.table), dtype=torch.int32, device=q.device)
        for first in range(0, heads, at_once):
            some, count = slice(first, first + at_once), min(at_once, heads - first)
            k, v, repeated = keys[:, :count], values[:, :count], latents.expand(-1, count, -1)
            self._multiply(repeated, self.key_up[some].mT, k[..., :own])
            self._multiply(repeated, self.value_up[some].mT, v)
            attend(q[:, some], _laid_out_as(kv, table, k, v), out=out[:, some], **options)

    def _multiply(self, x: Tensor, weights: Tensor, out: Tensor) -> Tensor:
        """x [rows, heads, m] by weights [heads, m, n]."""
        out.transpose(0, 1).baddbmm_(x.transpose(0, 1), weights, beta=0, alpha=1 / self.stored_scale)
        return out


def restored(kv: PagedKV, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The keys and values [tokens, heads, size] of a view with a flat table and no seats, with any centring undone.

    They are a page for each entry of the table, and then the pages of the exact tokens. Unused rows hold anything.
    """
    pages, device, entries = kv.pages, kv.pages.device, len(kv.table)
    assert kv.table_starts is not None and kv.seats is None
    keys, values = (
        torch.empty(_count_rows(kv), pages.heads, store.size, dtype=dtype, device=device)
        for store in (pages.keys, pages.values)
    )
    slots = (kv.table[:, None].long() * pages.page_size + torch.arange(pages.page_size, device=device)).flatten()
    for start in range(0, len(slots), _READ_TOKENS):
        span = slice(start, min(start + _READ_TOKENS, len(slots)))
        pages.read(slots[span], out=(keys[span], values[span]))
    if kv.centring is not None:
        owners = torch.searchsorted(kv.table_starts[1:], torch.arange(entries, device=device), right=True)
        owners.clamp_(max=len(kv.lengths) - 1)  # of spare entries
        key_mean, key_spread, value_mean = (each.index_select(0, owners)[:, None] for each in kv.centring.tensors)
        paged_keys, paged_values = (each[: len(slots)].unflatten(0, (entries, -1)) for each in (keys, values))
        torch.addcmul(key_mean, paged_keys, key_spread, out=paged_keys)
        paged_values += value_mean
    if kv.exact is not None:
        for rows, copies in zip((keys, values), kv.exact.pages.tensors, strict=True):
            rows[len(slots) :].view(copies.shape).copy_(copies)
    return keys, values


def _count_rows(kv: PagedKV) -> int:
    exact = 0 if kv.exact is None else kv.exact.pages.count * kv.exact.pages.page_size
    return kv.table.numel() * kv.pages.page_size + exact


def _laid_out_as(kv: PagedKV, table: Tensor, keys: Tensor, values: Tensor) -> PagedKV:
    """The view of rows in the order of `restored`."""
    paged, exact = len(table) * kv.pages.page_size, kv.exact
    pages = Pages(*(each[:paged].unflatten(0, (len(table), -1)) for each in (keys, values)))
    if exact is not None:
        copies = Pages(*(each[paged:].unflatten(0, (exact.pages.count, -1)) for each in (keys, values)))
        exact = replace(exact, pages=copies)
    return PagedKV(pages, table, kv.lengths, table_starts=kv.table_starts, exact=exact)
