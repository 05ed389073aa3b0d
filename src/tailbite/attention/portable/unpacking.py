"""A long prefill on a GPU unpacks its pages once into scratch memory, some heads at a time.

The kernel would unpack them again for every tile of queries, which nearly doubles its time. FP8 pages are widened in
the same way for the Hopper kernel, which reads only 16-bit numbers.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailbite.attention.hopper import launch as hopper
from tailbite.attention.problem import Problem
from tailbite.cache.formats import FP8_TYPES, Store
from tailbite.cache.pages import Pages
from tailbite.runtime.device import Card
from tailbite.runtime.triton_launch import Launch

SCRATCH_BYTES = 128 << 20
LEAST_ROWS = 512  # of (query, head of a group), in the mean request


def can_unpack(problem: Problem, card: Card) -> bool:
    stores = problem.pages.keys, problem.pages.values
    if problem.table is None:
        return False
    if any(store.bits for store in stores):
        return True
    return any(store.data.dtype in FP8_TYPES for store in stores) and hopper.computes(problem, card)


def in_parts(
    problem: Problem, out: Tensor, lse: Tensor | None, card: Card
) -> Iterator[tuple[Problem, Tensor, Tensor | None]]:
    """The problem itself, or parts of it on plain pages. Only shapes decide, so the whole table counts as in use."""
    q, pages, table = problem.q, problem.pages, problem.table
    group, heads = q.shape[1] // pages.heads, 0
    # Without `split` a request's bits must not depend on its batch, as the choice of this route does.
    is_long = problem.split and len(q) * group >= LEAST_ROWS * problem.requests
    pays = pages.keys.bits or pages.values.bits or hopper.suits(problem, card, 0)  # the portable kernel reads FP8 well
    if table is not None and is_long and pays and can_unpack(problem, card):
        head_bytes = table.numel() * pages.page_size * (pages.keys.size + pages.values.size) * q.itemsize
        heads = head_bytes and SCRATCH_BYTES // head_bytes
    if table is None or not heads:
        yield problem, out, lse
        return
    heads = -(-pages.heads // -(-pages.heads // heads))  # as many parts, of even sizes
    room = make_room(problem, heads, table.numel())
    for first in range(0, pages.heads, heads):
        members = slice(first * group, (first + heads) * group)
        part = unpack(problem, slice(first, first + heads), room, card)
        yield part, out[:, members], None if lse is None else lse[:, members]


def _heads(pages: Pages, heads: slice) -> Pages:
    keys, values = (Store(*(t[:, :, heads] for t in s.tensors), size=s.size) for s in (pages.keys, pages.values))
    return Pages(keys, values)


def make_room(problem: Problem, heads: int, entries: int) -> list[Tensor]:
    """Plain keys and values for the table's first entries. The parts share them, so one replay can hold all."""
    pages = problem.pages
    return [problem.q.new_empty(entries, pages.page_size, heads, store.size) for store in (pages.keys, pages.values)]


def unpack(problem: Problem, heads: slice, room: list[Tensor], card: Card) -> Problem:
    """The problem of these key heads, with a page of plain numbers for each entry of the table that has room."""
    q, table, exact, centring = problem.q, problem.table, problem.exact, problem.centring
    assert table is not None
    source, group = _heads(problem.pages, heads), q.shape[1] // problem.pages.heads
    slots = q.new_empty(room[0].shape[:2], dtype=torch.int64)
    numbers = q.new_empty(table.shape, dtype=torch.int32)
    plan_slots(problem, slots, numbers).run(q.device, card)
    keys, values = (each[:, :, : source.heads] for each in room)
    source.read(slots.flatten(), out=(keys.flatten(0, 1), values.flatten(0, 1)))
    members = slice(heads.start * group, heads.stop * group)
    return replace(
        problem,
        q=q[:, members],
        value_queries=None if problem.value_queries is None else problem.value_queries[:, members],
        pages=Pages(keys, values),
        table=numbers,
        exact=exact and replace(exact, pages=_heads(exact.pages, heads)),
        centring=centring and centring.select(slice(None), heads),
        sinks=None if problem.sinks is None else problem.sinks[members],
        alibi=None if problem.alibi is None else problem.alibi[members],
    )


class Arguments(NamedTuple):
    table: Tensor
    table_stride: int
    width: int  # of the table
    starts: Tensor | None
    lengths: Tensor | None
    requests: int
    pages: int
    page_size: int
    slots: Tensor
    slot_count: int
    numbers: Tensor


@dataclass(frozen=True)
class Settings:
    block: int = 512


def plan_slots(problem: Problem, slots: Tensor, numbers: Tensor) -> Launch:
    table, pages, settings = problem.table, problem.pages, Settings()
    assert table is not None
    arguments = Arguments(
        table=table, table_stride=table.stride(0), width=table.shape[-1], starts=problem.starts,
        lengths=problem.lengths, requests=problem.requests, pages=pages.count, page_size=pages.page_size,
        slots=slots, slot_count=slots.numel(), numbers=numbers,
    )  # fmt: skip
    return Launch(list_slots, (-(-slots.numel() // settings.block), 1, 1), arguments, settings, 4)


@triton.jit
def list_slots(a: tl.tuple, C: tl.constexpr) -> None:
    """Numbers the table's entries, and lists the slots of each. Those not in use get -1, which the reader skips."""
    index = tl.program_id(0) * C.block + tl.arange(0, C.block)
    entry, row, real = index // a.page_size, index % a.page_size, index < a.slot_count
    if a.starts is None:
        request, column = entry // a.width, entry % a.width
        at = request.to(tl.int64) * a.table_stride + column
        used = column * a.page_size < tl.load(a.lengths + request, real, 0)
    else:
        at = entry.to(tl.int64)
        used = entry < tl.load(a.starts + a.requests)
    page = tl.load(a.table + at, real & used, -1).to(tl.int64)
    tl.store(a.slots + index, tl.where((page >= 0) & (page < a.pages), page * a.page_size + row, -1), real)
    tl.store(a.numbers + entry, entry, real & (row == 0))
