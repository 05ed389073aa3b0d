"""numba code that converts, packs and unpacks one head of one token. In torch, a decode step spends its time calling
small ops.

A tensor reaches a kernel as VIEW_FIELDS numbers of its job: its kind, its address, and three strides in bytes. A store
is two of them, its data and its scales. A kind is the width of packed data, or one of KINDS; 0 where there is none.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailbite.cache.codes import GROUP, LARGEST, MARGIN, planes, shifts
from tailbite.cache.formats import Store
from tailbite.runtime.cpu import pointer, subroutine
from tailbite.runtime.simd import F32, I32, Code, Value, concatenate, emitter, vector

VIEW_FIELDS, STORE_FIELDS = 5, 10
HALF, BRAIN, SINGLE, E4M3, E5M2, INT, LONG = range(16, 23)
KINDS = {
    torch.float16: HALF, torch.bfloat16: BRAIN, torch.float32: SINGLE, torch.float8_e4m3fn: E4M3,
    torch.float8_e5m2: E5M2, torch.int32: INT, torch.int64: LONG,
}  # fmt: skip
FLOATS = vector(F32, GROUP)
_PAIRS = GROUP // 2
_ABSENT = (0,) * VIEW_FIELDS
_SHIFTS = np.array([shifts(width) for width in range(9)])
_BYTES = torch.arange(256, dtype=torch.uint8, device="cpu")
_FP8_VALUES = np.stack([_BYTES.view(dtype).float().numpy() for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)])


def view_fields(tensor: Tensor | None, bits: int = 0) -> tuple[int, ...]:
    if tensor is None:
        return _ABSENT
    first, second, third, *_ = *tensor.stride(), 0, 0
    size = tensor.itemsize
    return bits or KINDS[tensor.dtype], tensor.data_ptr(), first * size, second * size, third * size


def store_fields(store: Store) -> tuple[int, ...]:
    return view_fields(store.data, store.bits) + view_fields(store.scales)


@subroutine
def address(job: Any, view: int, first: int, second: int, third: int) -> int:
    return job[view + 1] + first * job[view + 2] + second * job[view + 3] + third * job[view + 4]


@subroutine
def index_at(kind: int, indices: int, i: int) -> int:
    return pointer(indices, np.int32)[i] if kind == INT else pointer(indices, np.int64)[i]


@emitter
def rotate_groups(code: Code, _: int, floats: Value, groups: Value) -> None:
    """In place."""
    with code.loop(groups * 4 * GROUP, 4 * GROUP) as at:
        x = code.load(floats + at, FLOATS)
        for step in (1, 2, 4, 8, 16):
            x = x.multiply_add(
                [-1.0 if i & step else 1.0 for i in range(GROUP)], x.shuffle([i ^ step for i in range(GROUP)])
            )
        code.store(floats + at, x * GROUP**-0.5)


@emitter
def _load_halves(code: Code, lanes: int, source: Value, count: Value, floats: Value) -> None:
    with code.loop(count, lanes) as i:
        code.store(floats + i * 4, code.load_halves(source + i * 2, lanes))


@subroutine
def load_numbers(kind: int, source: int, count: int, floats: int) -> None:
    """Writes numbers as fp32 to `floats`, and zeros up to the end of their last group."""
    target = pointer(floats, np.float32)
    if kind == HALF:
        whole = count & -8
        _load_halves(8, (source, whole, floats))
        _load_halves(1, (source + 2 * whole, count - whole, floats + 4 * whole))
    elif kind == BRAIN:
        for i in range(count):
            pointer(floats, np.uint32)[i] = pointer(source, np.uint16)[i] << 16
    elif kind == SINGLE:
        for i in range(count):
            target[i] = pointer(source, np.float32)[i]
    else:
        for i in range(count):
            target[i] = _FP8_VALUES[kind - E4M3, pointer(source, np.uint8)[i]]
    for i in range(-count % GROUP):
        target[count + i] = 0


@subroutine
def _narrowed(bits: int, exponent: int, mantissa: int, most: int) -> int:
    """The bits of an fp32 number as those of the nearest in a narrower type, whose magnitude stops at `most`."""
    size, rebias = bits & 0x7FFFFFFF, 128 - (1 << exponent - 1)
    scaled, drop = size - (rebias << 23), 23 - mantissa
    if scaled < 1 << 23 and rebias:  # subnormal
        scaled, drop = size & 0x7FFFFF | 1 << 23, min(drop + 1 + rebias - (size >> 23), 25)
    rounded = min(scaled + (1 << drop - 1) - 1 + (scaled >> drop & 1) >> drop, most)
    return ((1 << exponent + mantissa) - 1 if size > 0x7F800000 else rounded) | bits >> 31 << exponent + mantissa


@subroutine
def store_numbers(kind: int, floats: int, count: int, target: int) -> None:
    """Rounds as torch does, but for FP8, which saturates."""
    source = pointer(floats, np.uint32)
    exponent, mantissa, most = (
        (5, 10, 0x7C00) if kind == HALF else (8, 7, 0x7F80) if kind == BRAIN else (4, 3, 0x7E) if kind == E4M3
        else (5, 2, 0x7B)
    )  # fmt: skip
    for i in range(count):
        if kind == SINGLE:
            pointer(target, np.uint32)[i] = source[i]
        elif kind < SINGLE:
            pointer(target, np.uint16)[i] = _narrowed(np.int64(source[i]), exponent, mantissa, most)
        else:
            pointer(target, np.uint8)[i] = _narrowed(np.int64(source[i]), exponent, mantissa, most)


@emitter
def _unpack(code: Code, bits: int, data: Value, scales: Value, groups: Value, floats: Value) -> None:
    with code.loop(groups) as group:
        levels = code.constant(vector(I32, GROUP), -(1 << bits - 1))
        for width, lowest in planes(bits):
            first = data + (groups * lowest + group * width) * 4
            words = concatenate([code.load(first + 4 * i, I32).splat(GROUP // width) for i in range(width)])
            levels += (words >> shifts(width) & (1 << width) - 1) << lowest
        scale = code.load_halves(scales + group * 2, 1).shuffle([0] * GROUP)
        code.store(floats + group * 4 * GROUP, levels.to_float() * scale)


@subroutine
def load_row(job: Any, store: int, page: int, row: int, head: int, size: int, floats: int) -> None:
    """Writes a head as whole groups of fp32 to `floats`, still rotated if it was packed."""
    kind, data = job[store], address(job, store, page, row, head)
    where = (data, address(job, store + VIEW_FIELDS, page, row, head), -(-size // GROUP), floats)
    # Each width is compiled apart, so each needs its literal.
    if kind == 2:
        _unpack(2, where)
    elif kind == 3:
        _unpack(3, where)
    elif kind == 4:
        _unpack(4, where)
    elif kind == 5:
        _unpack(5, where)
    elif kind == 6:
        _unpack(6, where)
    elif kind == 7:
        _unpack(7, where)
    elif kind == 8:
        _unpack(8, where)
    else:
        load_numbers(kind, data, size, floats)


@subroutine
def _correlation(x: Any, step: float) -> np.float32:
    product = power = np.float32(0)
    for i in range(_PAIRS):
        first, second = x[i] * step, x[i + _PAIRS] * step
        product, power = product + first * second, power + first * first + second * second
    return (product + product) / max(power, np.float32(1))


@subroutine
def _nearest(wanted: float, middle: int) -> np.float32:
    return max(min(np.rint(wanted), np.float32(middle - 1)), np.float32(-middle)) if wanted == wanted else np.float32(0)


@subroutine
def _levels(first: float, second: float, correlation: np.float32, middle: int) -> tuple[np.float32, np.float32]:
    """codes._steered for one pair. With no correlation they are the nearest levels."""
    levels = _nearest(first, middle), _nearest(second, middle)
    aims = first + correlation * (second - levels[1]), second + correlation * (first - levels[0])
    moved = _nearest(aims[0], middle), _nearest(aims[1], middle)
    first_saving = (aims[0] - levels[0]) ** 2 - (aims[0] - moved[0]) ** 2
    second_saving = (aims[1] - levels[1]) ** 2 - (aims[1] - moved[1]) ** 2
    return (moved[0], levels[1]) if first_saving > second_saving + MARGIN else (levels[0], moved[1])


@subroutine
def _encode_group(x: Any, bits: int, words: Any, groups: int, group: int, steered: bool) -> float:
    """codes.encode for one rotated group, which it overwrites. Returns the scale."""
    middle = 1 << bits - 1
    low = high = fit = power = np.float32(0)
    for i in range(GROUP):
        low, high = min(low, x[i]), max(high, x[i])
    peak = high if high > -low else low
    step = np.float32(-middle) / peak if abs(peak) > 1e-30 else np.float32(0)
    correlation = _correlation(x, step) if steered else np.float32(0)
    for i in range(_PAIRS):
        first, second = _levels(x[i] * step, x[i + _PAIRS] * step, correlation, middle)
        fit, power = fit + first * x[i] + second * x[i + _PAIRS], power + first * first + second * second
        x[i], x[i + _PAIRS] = first + middle, second + middle
    for width in (8, 4, 2, 1):
        if bits & width:
            lowest, count = bits & -2 * width, GROUP // width
            for word in range(width):
                packed = 0
                for i in range(count):
                    packed |= (int(x[word * count + i]) >> lowest & (1 << width) - 1) << _SHIFTS[width, i]
                words[groups * lowest + group * width + word] = packed
    scale = float(fit / max(power, np.float32(1)))
    return math.copysign(LARGEST / middle, scale) if abs(scale) > LARGEST / middle else scale


@subroutine
def store_row(job: Any, store: int, page: int, row: int, head: int, size: int, floats: int, steered: bool) -> None:
    """Stores a head from `floats`, which are padded with zeros to whole groups. Packing overwrites them."""
    kind, data, groups = job[store], address(job, store, page, row, head), -(-size // GROUP)
    if kind >= HALF:
        store_numbers(kind, floats, size, data)
        return
    rotate_groups(0, (floats, groups))
    for group in range(groups):
        values, words = pointer(floats + 4 * GROUP * group, np.float32), pointer(data, np.uint32)
        pointer(floats, np.float32)[group] = _encode_group(values, kind, words, groups, group, steered)
    store_numbers(job[store + VIEW_FIELDS], floats, groups, address(job, store + VIEW_FIELDS, page, row, head))
