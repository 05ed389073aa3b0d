"""A long prefill on a GPU unpacks its pages once into scratch memory, some heads at a time.

The kernel would unpack them again for every tile of queries, which nearly doubles its time.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tailbite.attention.problem import Problem
from tailbite.cache.formats import Store
from tailbite.cache.pages import Pages

SCRATCH_BYTES = 128 << 20
LEAST_ROWS = 512  # of (query, head of a group), in the mean request


def can_unpack(problem: Problem) -> bool:
    return problem.table is not None and bool(problem.pages.keys.bits or problem.pages.values.bits)


def in_parts(problem: Problem, out: Tensor, lse: Tensor | None) -> Iterator[tuple[Problem, Tensor, Tensor | None]]:
    """The problem itself, or parts of it on plain pages. Only shapes decide, so the whole table counts as in use."""
    q, pages, table = problem.q, problem.pages, problem.table
    group, heads = q.shape[1] // pages.heads, 0
    # Without `split` a request's bits must not depend on its batch, as the choice of this route does.
    if table is not None and can_unpack(problem) and problem.split and len(q) * group >= LEAST_ROWS * problem.requests:
        head_bytes = table.numel() * pages.page_size * (pages.keys.size + pages.values.size) * q.itemsize
        heads = head_bytes and SCRATCH_BYTES // head_bytes
    if not heads:
        yield problem, out, lse
        return
    heads = -(-pages.heads // -(-pages.heads // heads))  # as many parts, of even sizes
    for first in range(0, pages.heads, heads):
        members = slice(first * group, (first + heads) * group)
        yield unpack(problem, slice(first, first + heads)), out[:, members], None if lse is None else lse[:, members]


def _heads(pages: Pages, heads: slice) -> Pages:
    keys, values = (Store(*(t[:, :, heads] for t in s.tensors), size=s.size) for s in (pages.keys, pages.values))
    return Pages(keys, values)


def unpack(problem: Problem, heads: slice, *, entries: int | None = None) -> Problem:
    """The problem of these key heads, with a page of plain numbers for each entry of the table (or the first few)."""
    q, table, exact, centring = problem.q, problem.table, problem.exact, problem.centring
    assert table is not None
    source, group = _heads(problem.pages, heads), q.shape[1] // problem.pages.heads
    # Entries that are not in use may hold anything: the reader skips negative slots.
    used = table.flatten()[:entries, None].long().clamp(max=source.count - 1)
    slots = used * source.page_size + torch.arange(source.page_size, device=q.device)
    keys, values = (q.new_empty(*slots.shape, source.heads, store.size) for store in (source.keys, source.values))
    source.read(slots.flatten(), out=(keys.flatten(0, 1), values.flatten(0, 1)))
    members = slice(heads.start * group, heads.stop * group)
    return replace(
        problem,
        q=q[:, members],
        value_queries=None if problem.value_queries is None else problem.value_queries[:, members],
        pages=Pages(keys, values),
        table=torch.arange(table.numel(), dtype=torch.int32, device=q.device).view(table.shape),
        exact=exact and replace(exact, pages=_heads(exact.pages, heads)),
        centring=centring and centring.select(slice(None), heads),
        sinks=None if problem.sinks is None else problem.sinks[members],
        alibi=None if problem.alibi is None else problem.alibi[members],
    )
