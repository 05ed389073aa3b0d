"""Turns a Transfer into a launch of the kernel that writes and reads pages."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from torch import Tensor

from tailbite.cache import kernel
from tailbite.cache.formats import Store
from tailbite.cache.tiles import as_bytes, tile_size
from tailbite.cache.transfer import Transfer
from tailbite.runtime.device import Card
from tailbite.runtime.triton_launch import INTERPRETED, Launch, Strided, strided

STEP_VALUES, MOST_STEPS, WARPS = 2048, 4, 2


class Arguments(NamedTuple):
    key_rows: Strided | None  # [tokens, heads, size]
    key_data: Strided | None
    key_scales: Strided | None
    value_rows: Strided | None
    value_data: Strided | None
    value_scales: Strided | None
    slots: Tensor
    tokens: int
    heads: int
    steps: int
    capacity: int
    requests: Tensor | None
    request_count: int
    key_mean: Tensor | None
    key_spread: Tensor | None
    value_mean: Tensor | None
    key_gain: float
    value_gain: float
    key_copy: Strided | None
    value_copy: Strided | None
    copy_slots: Tensor | None
    copy_capacity: int
    copy_page_size: int  # not a constant: a prefill's exact tokens have as many rows as it has queries
    queries: Strided | None
    cos: Strided | None
    sin: Strided | None
    query_norm: Tensor | None
    key_norm: Tensor | None
    eps: float
    value_norm: Tensor | None


@dataclass(frozen=True)
class Settings:
    writing: bool
    rows: int
    page_size: int
    overlap: bool
    turned: int  # dimensions that RoPE turns
    adjacent: bool
    key_size: int
    key_block: int
    key_bits: int
    key_fp8: int
    value_size: int
    value_block: int
    value_bits: int
    value_fp8: int


_settings = cache(Settings)


def plan(writing: bool, transfer: Transfer, card: Card) -> Launch:
    """Copies the transfer's rows to its pages when `writing`, and the other way when not."""
    place, keys, values, centring, requests, copy, rotary = transfer
    tokens, (count, page_size, heads, _) = keys.shape[0], place.keys.data.shape
    key_rows, key_data, key_scales, key_format = _side(place.keys, keys)
    value_rows, value_data, value_scales, value_format = _side(place.values, values)
    step_rows = STEP_VALUES // max(key_format[1], value_format[1])
    blocks = -(-tokens // step_rows)
    # A large copy spreads the making of the rotation's matrix over several steps; a small one needs the processors.
    steps = MOST_STEPS if blocks * heads > 64 * card.processors else 1
    key_mean, key_spread, value_mean = (None, None, None) if centring is None else centring.tensors
    key_gain, value_gain = (1.0, 1.0) if centring is None else centring.gains
    key_copy = value_copy = copy_slots = queries = cos = sin = query_norm = key_norm = value_norm = None
    copy_pages, copy_page_size, group, turned, eps, adjacent = 0, 1, 0, 0, 0.0, False
    if copy is not None:
        key_copy, value_copy, copy_slots = strided(copy.keys.data), strided(copy.values.data), copy.slots
        copy_pages, copy_page_size, _, _ = copy.keys.data.shape
    if rotary is not None:
        queries, cos, sin = strided(rotary.queries), strided(rotary.cos), strided(rotary.sin)
        query_norm, key_norm, value_norm = rotary.query_norm, rotary.key_norm, rotary.value_norm
        eps, adjacent = float(rotary.eps), rotary.adjacent
        group, turned = rotary.queries.shape[1] // heads, rotary.cos.shape[1]
    arguments = Arguments(
        key_rows=key_rows, key_data=key_data, key_scales=key_scales,
        value_rows=value_rows, value_data=value_data, value_scales=value_scales,
        slots=place.slots, tokens=tokens, heads=heads, steps=steps, capacity=count * page_size,
        requests=None if key_mean is None else requests, request_count=0 if key_mean is None else key_mean.shape[0],
        key_mean=key_mean, key_spread=key_spread, value_mean=value_mean,
        key_gain=float(key_gain), value_gain=float(value_gain),
        key_copy=key_copy, value_copy=value_copy, copy_slots=copy_slots,
        copy_capacity=copy_pages * copy_page_size, copy_page_size=copy_page_size,
        queries=queries, cos=cos, sin=sin, query_norm=query_norm, key_norm=key_norm, eps=eps, value_norm=value_norm,
    )  # fmt: skip
    overlap = card.overlaps and not INTERPRETED
    settings = _settings(writing, step_rows, page_size, overlap, turned, adjacent, *key_format, *value_format)
    grid = (-(-blocks // steps) * heads, 2 + group, 1)
    return Launch(kernel.copy_rows, grid, arguments, settings, WARPS, overlap=overlap)


def _side(store: Store, rows: Tensor) -> tuple[Strided | None, Strided | None, Strided | None, tuple[int, ...]]:
    """The rows, data and scales of the keys or the values, and the size, block, bits and FP8 of their Settings."""
    (data, fp8), (rows, rows_fp8) = as_bytes(store.data), as_bytes(rows)
    form = store.size, tile_size(store), store.bits, 0 if rows_fp8 else fp8  # FP8 rows are copied as bytes
    return strided(rows), strided(data), strided(store.scales), form
