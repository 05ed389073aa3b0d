"""Turns a Transfer into a launch of the kernel that writes and reads pages."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from tailbite.cache import kernel
from tailbite.cache.tiles import as_bytes, tile_size
from tailbite.cache.transfer import Transfer
from tailbite.runtime.device import Card
from tailbite.runtime.triton_launch import INTERPRETED, Launch, Strided, strided

STEP_VALUES, MOST_STEPS, WARPS, STAGES = 2048, 4, 2, 1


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


@dataclass(frozen=True)
class Settings:
    writing: bool
    rows: int
    page_size: int
    overlap: bool
    turned: int  # dimensions that RoPE turns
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
    fields: list[Any] = []
    formats: list[int] = []
    for store, rows in ((place.keys, keys), (place.values, values)):
        (data, fp8), (rows, rows_fp8) = as_bytes(store.data), as_bytes(rows)
        fields += strided(rows), strided(data), strided(store.scales)
        formats += store.size, tile_size(store), store.bits, 0 if rows_fp8 else fp8  # FP8 rows are copied as bytes
    step_rows = STEP_VALUES // max(formats[1], formats[5])
    blocks = -(-tokens // step_rows)
    # A large copy spreads the making of the rotation's matrix over several steps; a small one needs the processors.
    steps = MOST_STEPS if blocks * heads > 64 * card.processors else 1
    fields += place.slots, tokens, heads, steps, count * page_size
    fields += (None, 0, None, None, None) if centring is None else (requests, len(centring.key_mean), *centring.tensors)
    fields += (1.0, 1.0) if centring is None else map(float, centring.gains)
    if copy is None:
        fields += None, None, None, 0, 1
    else:
        pages, ring = copy.keys.data.shape[:2]
        fields += strided(copy.keys.data), strided(copy.values.data), copy.slots, pages * ring, ring
    group = turned = 0
    if rotary is None:
        fields += None, None, None, None, None, 0.0
    else:
        group, turned = rotary.queries.shape[1] // heads, rotary.cos.shape[1]
        fields += map(strided, (rotary.queries, rotary.cos, rotary.sin))
        fields += rotary.query_norm, rotary.key_norm, float(rotary.eps)
    overlap = card.overlaps and not INTERPRETED
    settings = _settings(writing, step_rows, page_size, overlap, turned, *formats)
    grid = (-(-blocks // steps) * heads, 2 + group, 1)
    return Launch(kernel.copy_rows, grid, Arguments._make(fields), settings, WARPS, STAGES, overlap)
