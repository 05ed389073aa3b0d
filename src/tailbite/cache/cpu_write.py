"""A whole write on a CPU in one numba call: norms, RoPE, the exact copy, centring and packing."""

from array import array
from functools import cache
from typing import Any

import numpy as np

from tailbite.cache.codes import LARGEST
from tailbite.cache.cpu_rows import (
    HALF,
    STORE_FIELDS,
    VIEW_FIELDS,
    address,
    index_at,
    load_numbers,
    store_fields,
    store_numbers,
    store_row,
    view_fields,
)
from tailbite.cache.formats import MAX_HEAD_SIZE
from tailbite.cache.transfer import PageSlots, Transfer
from tailbite.runtime.cpu import ARGUMENTS, Kernel, integer, pieces, pointer, subroutine

_VALUES_PER_MICROSECOND = 150

# The numbers of a job. A place is its keys' and its values' stores, a view of its slots, and its page size.
SLOTS, PAGE_SIZE, PLACE_FIELDS = 2 * STORE_FIELDS, 2 * STORE_FIELDS + VIEW_FIELDS, 2 * STORE_FIELDS + VIEW_FIELDS + 1
PAGES, COPY, VIEWS = range(ARGUMENTS, ARGUMENTS + 3 * PLACE_FIELDS, PLACE_FIELDS)
KEYS, VALUES, REQUESTS, QUERIES, COS, SIN, QUERY_NORM, KEY_NORM, VALUE_NORM, COUNTS = range(
    VIEWS, VIEWS + 10 * VIEW_FIELDS, VIEW_FIELDS
)
(
    TOKENS, HEADS, KEY_SIZE, VALUE_SIZE, MEMBERS, TURNED, ADJACENT, REQUEST_COUNT, KEY_MEAN, VALUE_MEAN, KEY_SPREAD,
    FACTORS,
) = range(COUNTS, COUNTS + 12)  # fmt: skip
KEY_GAIN, VALUE_GAIN, EPS = range(3)  # the float64 numbers at FACTORS
ROW = 4 * MAX_HEAD_SIZE  # bytes of scratch memory for a head. There are five: the head, a spare, cos, sin, a norm


def write(transfer: Transfer) -> None:
    """The caller has checked that no slot lies past the pages."""
    place, keys, values, centring, requests, copy, rotary = transfer
    job = [
        *_place_fields(place),
        *_place_fields(copy),
        *view_fields(keys),
        *view_fields(values),
        *view_fields(requests),
    ]
    tokens, heads, size = keys.shape
    if rotary is None:
        job += *[0] * 6 * VIEW_FIELDS, tokens, heads, size, values.shape[2], 0, 0, 0
    else:
        for tensor in (rotary.queries, rotary.cos, rotary.sin, rotary.query_norm, rotary.key_norm, rotary.value_norm):
            job += view_fields(tensor)
        job += tokens, heads, size, values.shape[2], rotary.queries.shape[1] // heads, rotary.cos.shape[1]
        job += [int(rotary.adjacent)]
    if centring is None:
        job += 0, 0, 0, 0
    else:
        key_mean, key_spread, value_mean = centring.tensors
        job += key_mean.shape[0], key_mean.data_ptr(), value_mean.data_ptr(), key_spread.data_ptr()
    factors = array("d", (*((1, 1) if centring is None else centring.gains), 0 if rotary is None else rotary.eps))
    # A decode step is not worth waking another thread for.
    microseconds = (tokens - 1) * heads * 2 * size / _VALUES_PER_MICROSECOND
    _kernel().run(*job, factors.buffer_info()[0], microseconds=microseconds, hold=factors)


def _place_fields(place: PageSlots | None) -> tuple[int, ...]:
    if place is None:
        return (0,) * PLACE_FIELDS
    return *store_fields(place.keys), *store_fields(place.values), *view_fields(place.slots), place.keys.data.shape[1]


@cache
def _kernel() -> Kernel:
    return Kernel(_write)


@subroutine
def _normalize(job: Any, norm: int, size: int, floats: int) -> None:
    x, weight = pointer(floats, np.float32), pointer(floats + 4 * ROW, np.float32)
    if job[norm]:
        load_numbers(job[norm], job[norm + 1], size, floats + 4 * ROW)
        squares = 0.0
        for i in range(size):
            squares += x[i] * x[i]
        shrink = np.float32(1 / np.sqrt(squares / size + pointer(job[FACTORS], np.float64)[EPS]))
        for i in range(size):
            x[i] = x[i] * shrink * weight[i]


@subroutine
def _turn(job: Any, norm: int, floats: int) -> None:
    """Rotary.apply on the head at `floats`, before its rounding."""
    half, x, spare = job[TURNED] // 2, pointer(floats, np.float32), pointer(floats + ROW, np.float32)
    cos, sin = pointer(floats + 2 * ROW, np.float32), pointer(floats + 3 * ROW, np.float32)
    if job[ADJACENT]:
        for i in range(half):
            x[i], spare[i] = x[2 * i], x[2 * i + 1]
        for i in range(half):
            x[i + half] = spare[i]
    _normalize(job, norm, job[KEY_SIZE], floats)
    for i in range(half):
        low, high = x[i], x[i + half]
        x[i], x[i + half] = low * cos[i] - high * sin[i], high * cos[i + half] + low * sin[i + half]


@subroutine
def _put(job: Any, place: int, side: int, token: int, head: int, floats: int) -> None:
    slot = index_at(job[place + SLOTS], job[place + SLOTS + 1], token) if job[place] else -1
    if slot >= 0:
        page, row = divmod(slot, job[place + PAGE_SIZE])
        steered = side == 0 and job[KEY_SPREAD] != 0
        store_row(job, place + side * STORE_FIELDS, page, row, head, job[KEY_SIZE + side], floats, steered)


@subroutine
def _saturated(job: Any, side: int, floats: int) -> int:
    """The head as its exact copy takes it. An fp32 model's copies are fp16, in which an overflow would become NaN."""
    if job[COPY] != HALF or job[KEYS] == HALF:
        return floats
    x, bounded = pointer(floats, np.float32), pointer(floats + ROW, np.float32)
    for i in range(job[KEY_SIZE + side]):
        bounded[i] = LARGEST if x[i] > LARGEST else -LARGEST if x[i] < -LARGEST else x[i]
    return floats + ROW


@subroutine
def _centre(job: Any, side: int, token: int, head: int, floats: int) -> None:
    request, size = index_at(job[REQUESTS], job[REQUESTS + 1], token), job[KEY_SIZE + side]
    if 0 <= request < job[REQUEST_COUNT]:
        at, x = 4 * (request * job[HEADS] + head) * size, pointer(floats, np.float32)
        mean, spread = pointer(job[KEY_MEAN + side] + at, np.float32), pointer(job[KEY_SPREAD] + at, np.float32)
        gain = np.float32(pointer(job[FACTORS], np.float64)[KEY_GAIN + side])
        for i in range(size):
            x[i] = (x[i] - mean[i] if side else (x[i] - mean[i]) / spread[i]) * gain


def _write(job: Any) -> None:
    # The end of the function uses this, so that numba does not free it while its address is held.
    memory = np.empty(5 * MAX_HEAD_SIZE, np.float32)
    floats, zero = integer(memory.ctypes.data), integer(0)
    for token in pieces(job, job[TOKENS]):
        for wave in range(2 if job[TURNED] else 0):
            view = COS + wave * VIEW_FIELDS
            load_numbers(job[view], address(job, view, token, zero, zero), job[TURNED], floats + (2 + wave) * ROW)
        for head in range(job[HEADS] * job[MEMBERS]):
            query = address(job, integer(QUERIES), token, head, zero)
            load_numbers(job[QUERIES], query, job[KEY_SIZE], floats)
            _turn(job, integer(QUERY_NORM), floats)
            store_numbers(job[QUERIES], floats, job[KEY_SIZE], query)
        for head in range(job[HEADS]):
            for side in range(2):
                rows, size = KEYS + side * VIEW_FIELDS, job[KEY_SIZE + side]
                load_numbers(job[rows], address(job, rows, token, head, zero), size, floats)
                if job[VALUE_NORM if side else TURNED]:
                    if side:
                        _normalize(job, integer(VALUE_NORM), size, floats)
                    else:
                        _turn(job, integer(KEY_NORM), floats)
                    store_numbers(job[rows], floats, size, floats + ROW)
                    load_numbers(job[rows], floats + ROW, size, floats)
                _put(job, integer(COPY), side, token, head, _saturated(job, side, floats))
                if job[KEY_MEAN]:
                    _centre(job, side, token, head, floats)
                _put(job, integer(PAGES), side, token, head, floats)
    memory[0] = 0
