"""Attention of a few queries on a CPU, in one numba call that makes one pass over the pages as they are stored."""

import math
from array import array
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailbite.attention.problem import Problem, Request
from tailbite.cache import cpu_rows
from tailbite.cache.codes import GROUP
from tailbite.cache.cpu_rows import (
    FLOATS,
    HALF,
    LONG,
    STORE_FIELDS,
    VIEW_FIELDS,
    address,
    index_at,
    load_numbers,
    load_row,
    rotate_groups,
    store_fields,
    store_numbers,
    view_fields,
)
from tailbite.runtime.cpu import ARGUMENTS, Kernel, integer, pieces, pointer, subroutine
from tailbite.runtime.simd import F32, Code, Value, Variable, emitter

_PRODUCTS_PER_MICROSECOND = 4000
BLOCK = 16  # keys that are unpacked together
RUN = 4  # queries of a request that share that work
_LEAST_MEMBERS = 4  # query heads that are worth unpacking their keys once more, on another thread

# The numbers of a job. Stores: the paged keys and values, then the exact ones. Addresses of what is absent are 0.
PAGED, EXACT, VIEWS = range(ARGUMENTS, ARGUMENTS + 6 * STORE_FIELDS, 2 * STORE_FIELDS)
Q, VALUE_Q, OUT, LSE, SINKS, LENGTHS, SEATS, COUNTS = range(VIEWS, VIEWS + 8 * VIEW_FIELDS, VIEW_FIELDS)
(
    HEADS, TEAMS, MEMBERS, KEY_SIZE, VALUE_SIZE, PAGE_SIZE, CAUSAL, WINDOW, FIRST, LATEST, RING,
    KEY_MEAN, KEY_SPREAD, VALUE_MEAN, FACTORS, TABLE_KIND, QUERY_COUNT, QUERIES,
) = range(COUNTS, COUNTS + 18)  # fmt: skip
# Of each run of queries, from QUERIES on. Lengths and seats are read as a job runs, so that it can be replayed.
REQUEST, ROW, ROWS, LATER_QUERIES, LENGTH, TABLE, QUERY_FIELDS = range(7)
SCALE, VALUE_SCALE, SOFT_CAP = range(3)  # the float64 numbers at FACTORS
TOP, TOTAL, SHIFT = range(3)  # the float64 numbers kept for each query and member
FIRST_TOKENS, PAGED_TOKENS, LATEST_TOKENS = range(3)  # the stretches of a request
# The addresses of those numbers, queries, sums, unpacked rows and value queries.
Scratch: TypeAlias = tuple[int, int, int, int, int]


def serves(problem: Problem) -> bool:
    return all(option is None for option in (problem.mask, problem.alibi, problem.rope, problem.ahead))


def run(problem: Problem, requests: list[Request], out: Tensor, lse: Tensor | None) -> None:
    q, pages, exact, centring = problem.q, problem.pages, problem.exact, problem.centring
    factors = array("d", (problem.host_scale(), float(problem.v_scale), problem.soft_cap or 0.0))
    queries: list[int] = []
    for number, _, rows, length, table in requests:
        for row in range(rows.start, rows.stop, RUN):
            count = min(RUN, rows.stop - row)
            queries += number, row, count, rows.stop - row - count, length, table.data_ptr()
    job = [*store_fields(pages.keys), *store_fields(pages.values)]
    if exact is None:
        job += job
    else:
        job += *store_fields(exact.pages.keys), *store_fields(exact.pages.values)
    job += *view_fields(q), *view_fields(problem.value_queries)
    job += *view_fields(out), *view_fields(lse), *view_fields(problem.sinks)
    job += *view_fields(problem.lengths), *view_fields(problem.seats)
    group, idle = q.shape[1] // pages.heads, torch.get_num_threads() * QUERY_FIELDS // (len(queries) * pages.heads)
    teams = max((n for n in range(1, min(idle, group // _LEAST_MEMBERS) + 1) if group % n == 0), default=1)
    job += pages.heads, teams, group // teams, pages.keys.size, pages.values.size, pages.page_size
    job += problem.causal, problem.window or 0
    job += (0, 0, 1) if exact is None else (exact.first, exact.latest, exact.pages.page_size - exact.first)
    job += (0, 0, 0) if centring is None else [tensor.data_ptr() for tensor in centring.tensors]
    job += factors.buffer_info()[0], LONG if problem.table is None else cpu_rows.KINDS[problem.table.dtype]
    products = sum(each.length * each.queries for each in requests) * q.shape[1] * (pages.keys.size + pages.values.size)
    job += len(queries) // QUERY_FIELDS, *queries
    _kernel().run(*job, microseconds=products / _PRODUCTS_PER_MICROSECOND, hold=factors)


@cache
def _kernel() -> Kernel:
    return Kernel(_attend)


@emitter
def _multiply(code: Code, _: int, q: Value, keys: Value, width: Value, count: Value, scores: Value) -> None:
    with code.loop(count) as key:
        total, row = Variable(code.constant(FLOATS, 0.0)), keys + key * width * 4
        with code.loop(width * 4, 4 * GROUP) as at:
            total.value = code.load(q + at, FLOATS).multiply_add(code.load(row + at, FLOATS), total.value)
        code.store(scores + key * 4, total.value.sum())


@emitter
def _add_values(code: Code, _: int, sums: Value, values: Value, width: Value, count: Value, weights: Value) -> None:
    """sums = sums * weights[BLOCK] + the weighted values."""
    with code.loop(width * 4, 4 * GROUP) as at:
        total = Variable(code.load(sums + at, FLOATS) * code.load(weights + 4 * BLOCK, F32).splat(GROUP))
        with code.loop(count) as key:
            weight = code.load(weights + key * 4, F32).splat(GROUP)
            total.value = code.load(values + key * width * 4 + at, FLOATS).multiply_add(weight, total.value)
        code.store(sums + at, total.value)


@subroutine
def _widths(job: Any) -> tuple[int, int]:
    """The floats that a key and a value take in scratch memory."""
    return job[KEY_SIZE] + GROUP - 1 & -GROUP, job[VALUE_SIZE] + GROUP - 1 & -GROUP


@subroutine
def _seat(job: Any, query: int) -> int:
    request = job[query + REQUEST]
    return index_at(job[SEATS], job[SEATS + 1], request) if job[SEATS] else request


@subroutine
def _length(job: Any, query: int) -> int:
    return index_at(job[LENGTHS], job[LENGTHS + 1], job[query + REQUEST]) if job[LENGTHS] else job[query + LENGTH]


@subroutine
def _seen(job: Any, query: int, row: int, stretch: int) -> tuple[int, int]:
    """The positions that one query of a run reads of this stretch of its request."""
    length = _length(job, query)
    after = length - job[query + LATER_QUERIES] - job[query + ROWS] + row + 1
    start, stop = max(after - job[WINDOW], 0) if job[WINDOW] else 0, after if job[CAUSAL] else length
    if stretch == FIRST_TOKENS:
        return start, min(job[FIRST], stop)
    if stretch == LATEST_TOKENS:
        return max(start, job[FIRST], stop - job[LATEST]), stop
    return max(start, job[FIRST]), stop - job[LATEST]


@subroutine
def _add_block(job: Any, member: int, first: int, count: int, scratch: Scratch) -> None:
    """A step of one running softmax, over some of the unpacked rows."""
    (key_width, value_width), (state, q, sums, rows, value_q) = _widths(job), scratch
    keys, values = rows + 4 * first * key_width, rows + 4 * (BLOCK * key_width + first * value_width)
    weights = rows + 4 * BLOCK * (key_width + value_width)
    cap, scores = pointer(job[FACTORS], np.float64)[SOFT_CAP], pointer(weights, np.float32)
    _multiply(0, (q + 4 * member * key_width, keys, key_width, count, weights))
    if job[VALUE_Q]:
        _multiply(0, (value_q + 4 * member * value_width, values, value_width, count, weights + 4 * BLOCK))
        for i in range(count):
            scores[i] += scores[BLOCK + i]
    kept = pointer(state + 8 * 3 * member, np.float64)
    top, shift, total = kept[TOP], kept[SHIFT], 0.0
    if cap:
        for i in range(count):
            scores[i] = cap * math.tanh((scores[i] + shift) / cap)
        shift = 0.0
    for i in range(count):
        top = max(top, scores[i] + shift)
    for i in range(count):
        scores[i] = math.exp(np.float32(scores[i] + shift - top))
        total += scores[i]
    scores[BLOCK] = math.exp(kept[TOP] - top) if top > kept[TOP] else 1
    kept[TOP], kept[TOTAL] = top, kept[TOTAL] * scores[BLOCK] + total
    _add_values(0, (sums + 4 * member * value_width, values, value_width, count, weights))


@subroutine
def _add_keys(job: Any, stretch: int, query: int, head: int, scratch: Scratch) -> None:
    """Unpacks a stretch once, for all queries of a run and all members of a team."""
    (key_width, value_width), keys, seat = _widths(job), scratch[3], _seat(job, query)
    store, values = PAGED if stretch == PAGED_TOKENS else EXACT, keys + 4 * BLOCK * key_width
    start, stop = _seen(job, query, integer(0), stretch)[0], _seen(job, query, job[query + ROWS] - 1, stretch)[1]
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for i in range(count):
            key, page = first + i, seat
            if store == PAGED:
                entry, row = divmod(key, job[PAGE_SIZE])
                page = index_at(job[TABLE_KIND], job[query + TABLE], entry)
            else:
                row = key if key < job[FIRST] else job[FIRST] + (key - job[FIRST]) % job[RING]
            load_row(job, store, page, row, head, job[KEY_SIZE], keys + 4 * i * key_width)
            load_row(job, store + STORE_FIELDS, page, row, head, job[VALUE_SIZE], values + 4 * i * value_width)
        for own in range(job[query + ROWS]):
            low, high = _seen(job, query, own, stretch)
            low, high = max(low - first, 0), min(high - first, count)
            for member in range(job[MEMBERS] if low < high else 0):
                _add_block(job, own * job[MEMBERS] + member, low, high - low, scratch)


@subroutine
def _load_queries(job: Any, store: int, query: int, team: int, scratch: Scratch) -> None:
    """The queries, and any value queries, in the form that the rows of this store need."""
    members, scale, kept = job[MEMBERS], pointer(job[FACTORS], np.float64)[SCALE], pointer(scratch[0], np.float64)
    for side in range(2 if job[VALUE_Q] else 1):
        view, size, width = Q + side * VIEW_FIELDS, job[KEY_SIZE + side], _widths(job)[side]
        first, means = (scratch[4], job[VALUE_MEAN]) if side else (scratch[1], job[KEY_MEAN])
        at, centred = 4 * (_seat(job, query) * job[HEADS] + team // job[TEAMS]) * size, store == PAGED and means != 0
        mean, spread = pointer(means + at, np.float32), pointer(job[KEY_SPREAD] + at, np.float32)
        for member in range(job[query + ROWS] * members):
            floats, shift = first + 4 * member * width, kept[3 * member + SHIFT] if side else 0.0
            row, own = divmod(member, members)
            source = address(job, view, job[query + ROW] + row, team * members + own, integer(0))
            load_numbers(job[view], source, size, floats)
            q = pointer(floats, np.float32)
            for i in range(size):
                x = q[i] * scale
                if centred:
                    shift, x = shift + x * mean[i], x if side else x * spread[i]
                q[i] = x
            kept[3 * member + SHIFT] = shift
        if job[store + side * STORE_FIELDS] < HALF:
            rotate_groups(0, (first, job[query + ROWS] * members * width // GROUP))


@subroutine
def _finish(job: Any, row: int, head: int, state: int, sums: int, spare: int) -> None:
    """Writes the result of one query head."""
    top, total, sink = pointer(state, np.float64)[TOP], pointer(state, np.float64)[TOTAL], -np.inf
    if job[SINKS]:
        load_numbers(job[SINKS], job[SINKS + 1] + head * job[SINKS + 2], integer(1), spare)
        sink = pointer(spare, np.float32)[0]
    best = max(top, sink)
    whole = total * math.exp(top - best) + math.exp(sink - best)
    gain = pointer(job[FACTORS], np.float64)[VALUE_SCALE] * math.exp(top - best) / whole if whole else 0.0
    if job[LSE]:
        pointer(address(job, integer(LSE), row, head, integer(0)), np.float32)[0] = best + math.log(whole)
    for i in range(job[VALUE_SIZE]):
        pointer(sums, np.float32)[i] *= gain
    store_numbers(job[OUT], sums, job[VALUE_SIZE], address(job, integer(OUT), row, head, integer(0)))


def _attend(job: Any) -> None:
    """A piece of work is one run of queries and one team: some or all of the query heads that share a key head."""
    heads, teams, members, most = job[HEADS], job[HEADS] * job[TEAMS], job[MEMBERS], RUN * job[MEMBERS]
    key_width, value_width = _widths(job)
    # One allocation, which the end of the function uses, so that numba does not free it while its addresses are held.
    memory = np.empty((2 * most + BLOCK) * (key_width + value_width) + 6 * most + 2 * BLOCK + 16, np.float32)
    q = integer(memory.ctypes.data) + 63 & -64
    value_q = q + 4 * most * key_width
    sums = value_q + 4 * most * value_width
    state = sums + 4 * most * value_width + 4 * BLOCK * (key_width + value_width + 2)
    scratch = (state, q, sums, sums + 4 * most * value_width, value_q)
    kept, values = pointer(state, np.float64), pointer(sums, np.float32)

    for piece in pieces(job, job[QUERY_COUNT] * teams):
        query, team = QUERIES + piece // teams * QUERY_FIELDS, piece % teams
        head, count = team // job[TEAMS], job[query + ROWS] * members
        for member in range(count):
            kept[3 * member + TOP], kept[3 * member + TOTAL] = -1e300, 0.0
        for i in range(count * value_width):
            values[i] = 0

        _load_queries(job, integer(PAGED), query, team, scratch)
        _add_keys(job, integer(PAGED_TOKENS), query, head, scratch)
        if job[PAGED + STORE_FIELDS] < HALF:
            rotate_groups(0, (sums, count * value_width // GROUP))
        mean = pointer(job[VALUE_MEAN] + 4 * (_seat(job, query) * heads + head) * job[VALUE_SIZE], np.float32)
        for member in range(count if job[VALUE_MEAN] and _length(job, query) else 0):  # an idle seat may hold NaN
            for i in range(job[VALUE_SIZE]):
                values[member * value_width + i] += kept[3 * member + TOTAL] * mean[i]

        if job[LATEST]:
            _load_queries(job, integer(EXACT), query, team, scratch)
            _add_keys(job, integer(FIRST_TOKENS), query, head, scratch)
            _add_keys(job, integer(LATEST_TOKENS), query, head, scratch)
        for member in range(count):
            (row, own), at = divmod(member, members), sums + 4 * member * value_width
            _finish(job, job[query + ROW] + row, team * members + own, state + 8 * 3 * member, at, scratch[3])
    memory[0] = 0
