"""Turns a Problem into launches of the attention kernel and its merge."""

import math
from dataclasses import dataclass, replace
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailbite.attention.hopper import launch as hopper
from tailbite.attention.portable import kernel, merge
from tailbite.attention.portable.tiling import FEW_ROWS, Tiling, choose_tiling
from tailbite.attention.portable.unpacking import can_unpack, in_parts, make_room, unpack
from tailbite.attention.problem import Problem
from tailbite.attention.views import ExactTokens
from tailbite.cache.tiles import as_bytes, tile_size
from tailbite.runtime.device import Card
from tailbite.runtime.triton_launch import INTERPRETED, Launch, Strided, strided

MANY_PIECES = 24  # from this many to a tile, the merge is spread over the columns


class Arguments(NamedTuple):
    """What is None is compiled out."""

    q: Strided | None
    out: Strided | None
    lse: Tensor | None
    lse_row_stride: int
    lse_head_stride: int
    scratch: Strided  # the pieces' results [budget, heads, block_rows, value_block], and stride0 further on their LSE
    budget: int
    heads: int  # of keys
    requests: int
    query_starts: Tensor | None
    queries: int  # of each request; with query_starts, of all
    least_queries: int  # with query_starts, requests that have fewer or more are left to another launch
    most_queries: int
    key_data: Strided | None
    key_scales: Strided | None
    value_data: Strided | None
    value_scales: Strided | None
    table: Tensor | None
    table_stride: int
    starts: Tensor | None
    lengths: Tensor | None
    length: int  # where there are neither lengths nor starts
    exact_keys: Strided | None
    exact_values: Strided | None
    first: int
    latest: int
    ring: int
    key_mean: Tensor | None
    key_spread: Tensor | None
    value_mean: Tensor | None
    seats: Tensor | None
    window: int | None
    scale: float
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_factor: float
    v_scale: Tensor | None
    soft_cap: float | None
    sinks: Tensor | None
    alibi: Tensor | None
    mask: Tensor | None
    mask_starts: Tensor | None
    mask_size: int
    rope_rate: float | None
    rope_decay: float | None  # log2 of the ratio between the rates of neighbouring dimensions
    ahead: Tensor | None
    value_q: Strided | None


@dataclass(frozen=True, eq=False)  # made once for each set of values, so identity is the quickest key
class Settings:
    group: int
    page_size: int
    block_pages: int  # in a block of keys; 0 where each key looks up its own
    block_rows: int
    block_keys: int
    least_keys: int
    narrow: bool  # few rows: keys and values go to the tensor cores from registers
    merge_rows: int
    causal: bool
    signed: bool  # the scale may be negative
    alibi_from_row: bool
    mask_bits: int  # elements in a byte of the mask
    overlap: bool
    key_size: int
    key_block: int
    key_bits: int
    key_fp8: int
    value_size: int
    value_block: int
    value_bits: int
    value_fp8: int


@cache
def _settings(tiling: Tiling, group: int, page_size: int, paged: bool, *others: Any) -> Settings:
    block_pages = 0
    if paged and (page_size % tiling.keys == 0 or (tiling.keys % page_size == 0 and tiling.keys <= 8 * page_size)):
        block_pages = max(tiling.keys // page_size, 1)
    narrow = tiling.rows <= 16
    return Settings(
        group, page_size, block_pages, tiling.rows, tiling.keys, tiling.least_keys, narrow, 1 if narrow else 8, *others
    )  # fmt: skip


# The merge is compiled without what it does not read, so that one binary serves every page format.
_NOT_MERGED = {
    "q", "key_data", "key_scales", "value_data", "value_scales", "table", "exact_keys", "exact_values", "key_mean",
    "key_spread", "value_mean", "q_scale", "k_scale", "soft_cap", "alibi", "mask", "mask_starts", "rope_rate",
    "rope_decay", "seats", "ahead", "value_q",
}  # fmt: skip
# Picks from the arguments followed by None, in a third of the time of `_replace`.
_pick_merged = itemgetter(*(-1 if name in _NOT_MERGED else index for index, name in enumerate(Arguments._fields)))


@cache
def _for_merge(settings: Settings) -> Settings:
    unread = "page_size block_pages causal signed alibi_from_row mask_bits"
    unread += " key_size key_block key_bits key_fp8 value_bits value_fp8"
    return replace(settings, **dict.fromkeys(unread.split(), 0))  # type: ignore[arg-type]


def run(problem: Problem, out: Tensor, lse: Tensor | None, card: Card) -> None:
    for part in in_parts(problem, out, lse, card):
        for launch in choose(*part, card):
            launch.run(problem.pages.device, card)
        del launch  # its scratch memory serves the next part


def choose(problem: Problem, out: Tensor, lse: Tensor | None, card: Card) -> list[Launch | hopper.Prefill]:
    """The launches of the Hopper kernel, of the portable one, or of each for its own requests."""
    few, sort = _few_queries(problem), _sorts_requests(problem)
    if (sort or hopper.suits(problem, card, few)) and hopper.takes(problem, out, card):
        if not (sort or hopper.may_straggle(problem)):
            return [hopper.plan(problem, out, lse, card)]
        decodes = plan(problem, out, lse, card, few_rows=True, sort=True)
        return [hopper.plan(problem, out, lse, card, least_queries=few + 1), *decodes]
    phases = (True, False) if sort else (None,)
    return [launch for few_rows in phases for launch in plan(problem, out, lse, card, few_rows=few_rows, sort=sort)]


def _few_queries(problem: Problem) -> int:
    return max(FEW_ROWS // (problem.q.shape[1] // problem.pages.heads), 1)


def _sorts_requests(problem: Problem) -> bool:
    """Whether each request gets the settings that it would get alone, and so the same bits, at a second launch."""
    return not problem.split and problem.query_starts is not None


def load(problem: Problem, out: Tensor, lse: Tensor | None, card: Card) -> None:
    """Readies what `run` would launch for any number of queries."""
    launches: list[Launch | hopper.Prefill] = [*plan(problem, out, lse, card, few_rows=True)]
    parts = [problem]
    if problem.table is not None and can_unpack(problem, card):
        parts.append(unpack(problem, slice(0, 1), make_room(problem, 1, min(problem.table.numel(), 1)), card))
    for part in parts:
        launches += plan(part, out, lse, card, few_rows=False)
        if hopper.takes(part, out, card):
            launches.append(hopper.plan(part, out, lse, card))
            launches += plan(part, out, lse, card, few_rows=True) if part.query_starts is not None else ()
    for launch in launches:
        launch.load(problem.pages.device, card)


def _tiling(problem: Problem, card: Card, few_rows: bool) -> Tiling:
    stores = problem.pages.keys, problem.pages.values
    token_bytes = sum(tile_size(s) * (2 * s.bits + 1 if s.bits else 16 * s.data.itemsize) // 16 for s in stores)
    group, packed = problem.q.shape[1] // problem.pages.heads, any(store.bits for store in stores)
    number_bytes = problem.q.itemsize * (1 if problem.rope is None else 2)
    return choose_tiling(card, few_rows, group, max(map(tile_size, stores)), token_bytes, packed, number_bytes)


def plan(
    problem: Problem, out: Tensor, lse: Tensor | None, card: Card, *, few_rows: bool | None = None, sort: bool = False
) -> list[Launch]:
    """Depends on shapes alone. `few_rows` picks the decode or the prefill settings.

    With `sort`, the launches serve only the requests that would get these settings alone.
    """
    pages, requests, mask = problem.pages, problem.requests, problem.mask
    k, v, heads = pages.keys, pages.values, pages.heads
    tokens, group = problem.q.shape[0], problem.q.shape[1] // heads
    few = _few_queries(problem)
    if few_rows is None:
        few_rows = tokens <= few * requests
    chosen = ((0, few) if few_rows else (few + 1, tokens)) if sort else (0, tokens)
    tiling = _tiling(problem, card, few_rows)
    (keys, key_fp8), (values, value_fp8) = as_bytes(k.data, card), as_bytes(v.data, card)
    overlap = card.overlaps and not INTERPRETED
    settings = _settings(
        tiling, group, pages.page_size, problem.table is not None, problem.causal,
        problem.scale < 0 or bool(problem.score_scales), problem.alibi_from_row,
        1 if mask is None or mask.data.dtype == torch.bool else 8,
        overlap, k.size, tile_size(k), k.bits, key_fp8, v.size, tile_size(v), v.bits, value_fp8,
    )  # fmt: skip

    if problem.query_starts is None:
        queries = tokens // max(requests, 1)
        tiles = requests * -(-queries * group // tiling.rows)
    else:  # a bound
        queries, tiles = tokens, (tokens * group + min(requests, tokens) * (tiling.rows - 1)) // tiling.rows
        tiles = min(tiles, requests * -(-chosen[1] * group // tiling.rows))
    budget = card.processors * tiling.programs // heads
    if settings.narrow and tiles and 5 * (budget % tiles) > budget and tiles < 2 * budget:
        budget *= 3  # equal requests would fill the card badly with one round of programs
    if tiles == 1 and 16 * (budget % merge.STEP.value) < budget:
        budget -= budget % merge.STEP.value  # a few more pieces are not worth another step of the merge
    if problem.table is not None and problem.starts is None:  # idle programs take time too
        budget = min(budget, tiles * (problem.table.shape[1] * pages.page_size // tiling.keys + 2))
    if not problem.split or not tiles or (requests == 1 and problem.query_starts is None and 2 * tiles > budget):
        budget = 0  # no tile would earn two pieces
    rows = budget * heads * tiling.rows
    scratch = problem.q.new_empty(rows * (settings.value_block + 1), dtype=torch.float32)
    table, centring, rope, v_scale = problem.table, problem.centring, problem.rope, problem.v_scale
    lse_row_stride, lse_head_stride = (0, 0) if lse is None else lse.stride()
    exact_keys, exact_values, first, latest, ring = _exact(problem.exact)
    key_mean, key_spread, value_mean = (None, None, None) if centring is None else centring.tensors
    q_scale, k_scale = (*problem.score_scales, None, None)[:2]
    v_factor, v_tensor = (1.0, v_scale) if isinstance(v_scale, Tensor) else (v_scale, None)
    arguments = Arguments(
        q=strided(problem.q), out=strided(out), lse=lse, lse_row_stride=lse_row_stride, lse_head_stride=lse_head_stride,
        scratch=Strided(scratch, rows * settings.value_block, 0), budget=budget, heads=heads, requests=requests,
        query_starts=problem.query_starts, queries=queries, least_queries=chosen[0], most_queries=chosen[1],
        key_data=strided(keys), key_scales=strided(k.scales),
        value_data=strided(values), value_scales=strided(v.scales),
        table=table, table_stride=0 if table is None else table.stride(0), starts=problem.starts,
        lengths=problem.lengths, length=pages.count,
        exact_keys=exact_keys, exact_values=exact_values, first=first, latest=latest, ring=ring,
        key_mean=key_mean, key_spread=key_spread, value_mean=value_mean, seats=problem.seats,
        window=problem.window, scale=problem.scale, q_scale=q_scale, k_scale=k_scale, v_factor=v_factor,
        v_scale=v_tensor, soft_cap=problem.soft_cap, sinks=problem.sinks, alibi=problem.alibi,
        mask=mask.data.view(torch.uint8) if mask else None, mask_starts=mask.starts if mask else None,
        mask_size=len(mask.data) if mask else 0,
        rope_rate=1 / rope.scale if rope else None, rope_decay=-2 * math.log2(rope.theta) / k.size if rope else None,
        ahead=problem.ahead, value_q=strided(problem.value_queries),
    )  # fmt: skip

    merge_grid = (
        min(tiles, budget // 2) * heads,
        -(-min(queries * group, tiling.rows) // settings.merge_rows),
        settings.value_block // merge.SLICE.value if settings.narrow and budget > MANY_PIECES * tiles else 1,
    )
    grid, merged = ((tiles + budget) * heads, 1, 1), Arguments._make(_pick_merged((*arguments, None)))
    # Attention does not start early itself: programs that are placed among another kernel's leave gaps that no later
    # one fits, and then need a second round.
    return [
        Launch(kernel.attention, grid, arguments, settings, tiling.warps, tiling.stages, False, tiling.registers),
        Launch(merge.merge_pieces, merge_grid, merged, _for_merge(settings), 1, 1, overlap),
    ]


def _exact(exact: ExactTokens | None) -> tuple[Strided | None, Strided | None, int, int, int]:
    """Their keys and values, how many first and latest ones are read, and the rows that the latest go round."""
    if exact is None:
        return None, None, 0, 0, 1
    pages = exact.pages
    return (
        strided(pages.keys.data),
        strided(pages.values.data),
        exact.first,
        exact.latest,
        pages.page_size - exact.first,
    )


class MergeArguments(NamedTuple):
    results: Strided | None
    lses: Tensor
    out: Tensor
    lse: Tensor
    states: int
    heads: int


@dataclass(frozen=True)
class MergeSettings:
    size: int
    block: int


def plan_merge(results: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> Launch:
    rows, states, heads, size = results.shape
    arguments = MergeArguments(results=strided(results), lses=lses, out=out, lse=lse, states=states, heads=heads)
    return Launch(
        merge.merge_states, (rows * heads, 1, 1), arguments, MergeSettings(size, 1 << (size - 1).bit_length()), 1
    )
