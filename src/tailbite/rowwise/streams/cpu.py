"""The streams as one numba kernel for fp32, since torch would take a hundred calls. 16-bit streams go through fp32."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailbite.rowwise.streams.reference import MIX, STREAMS, Gates, Update
from tailbite.runtime.cpu import ARGUMENTS, Kernel, pieces, pointer, subroutine, vectorised

VALUES, ROWS, HIDDEN, RESULT, OLD_MIX, WEIGHT, BASE, SCALE, GATES, ROUNDS, NORM, EPSILONS, X, NEW_MIX = range(
    ARGUMENTS, ARGUMENTS + 14
)


@subroutine
def _floats(address: int, start: int) -> Any:
    return pointer(address + 4 * start, np.float32)


@vectorised
def _dot(first: Any, second: Any, count: int) -> Any:
    total = np.float32(0)
    for i in range(count):
        total += first[i] * second[i]
    return total


@subroutine
def _sigmoid(value: float) -> float:
    return 1 / (1 + math.exp(-value))


@subroutine
def _merge(values: Any, result: Any, mix: Any, hidden: int) -> None:
    for c in range(hidden):
        old = values[c], values[hidden + c], values[2 * hidden + c], values[3 * hidden + c]
        for j in range(STREAMS):
            kept = mix[4 + j] * old[0] + mix[8 + j] * old[1] + mix[12 + j] * old[2] + mix[16 + j] * old[3]
            values[j * hidden + c] = mix[j] * result[c] + kept


@subroutine
def _normalize(shares: Any, between: int, within: int, epsilon: float) -> None:
    """The rows of a 4 x 4 matrix with strides of 4 and 1, and its columns with 1 and 4."""
    for line in range(STREAMS):
        total = epsilon
        for i in range(STREAMS):
            total += shares[line * between + i * within]
        for i in range(STREAMS):
            shares[line * between + i * within] /= total


@subroutine
def _sinkhorn(shares: Any, rounds: int, epsilon: float) -> None:
    for i in range(0, STREAMS**2, STREAMS):
        peak = max(shares[i], shares[i + 1], shares[i + 2], shares[i + 3])
        for j in range(i, i + STREAMS):
            shares[j] = math.exp(shares[j] - peak)
    _normalize(shares, STREAMS, 1, 0.0)
    for i in range(STREAMS**2):
        shares[i] += epsilon
    _normalize(shares, 1, STREAMS, epsilon)
    for _ in range(rounds - 1):
        _normalize(shares, STREAMS, 1, epsilon)
        _normalize(shares, 1, STREAMS, epsilon)


@subroutine
def _read(job: Any, values: Any, x: Any, mix_address: int) -> None:
    hidden, epsilons, mix = job[HIDDEN], pointer(job[EPSILONS], np.float64), _floats(mix_address, 0)
    width, base, scale = STREAMS * hidden, _floats(job[BASE], 0), _floats(job[SCALE], 0)
    factor = 1 / math.sqrt(_dot(values, values, width) / width + epsilons[0])
    for c in range(hidden):
        x[c] = 0
    for n in range(job[GATES]):
        logit = _dot(values, _floats(job[WEIGHT], n * width), width) * factor * scale[min(n // STREAMS, 2)] + base[n]
        if n < STREAMS:
            share = np.float32(_sigmoid(logit) + epsilons[1])
            for c in range(hidden):
                x[c] += share * values[n * hidden + c]
        else:
            mix[n - STREAMS] = 2 * _sigmoid(logit) if n < 2 * STREAMS else logit
    if job[GATES] > STREAMS:
        _sinkhorn(_floats(mix_address, STREAMS), job[ROUNDS], epsilons[1])
    if job[NORM]:
        weights, gain = _floats(job[NORM], 0), np.float32(1 / math.sqrt(_dot(x, x, hidden) / hidden + epsilons[2]))
        for c in range(hidden):
            x[c] *= gain * weights[c]


@cache
def _kernel() -> Kernel:
    def streams(job: Any) -> None:
        hidden = job[HIDDEN]
        for row in pieces(job, job[ROWS]):
            values = _floats(job[VALUES], row * STREAMS * hidden)
            if job[RESULT]:
                _merge(values, _floats(job[RESULT], row * hidden), _floats(job[OLD_MIX], row * MIX), hidden)
            if job[GATES]:
                _read(job, values, _floats(job[X], row * hidden), job[NEW_MIX] + 4 * row * MIX)

    return Kernel(streams)


def _run(streams: Tensor, update: Update | None, reading: tuple[int, ...], hold: object = None) -> None:
    wide, (rows, _, hidden) = streams.float(), streams.shape
    result = None if update is None else update.result.float()
    merged = (0, 0) if update is None or result is None else (result.data_ptr(), update.mix.data_ptr())
    cost = rows * hidden / (100 if any(reading) else 500)
    _kernel().run(wide.data_ptr(), rows, hidden, *merged, *reading, microseconds=cost, hold=hold)
    if update is not None and wide is not streams:
        streams.copy_(wide)


def merge(streams: Tensor, update: Update) -> None:
    _run(streams, update, (0,) * (NEW_MIX + 1 - WEIGHT))


def read(streams: Tensor, update: Update | None, gates: Gates, x: Tensor, mix: Tensor) -> None:
    norm, wide = gates.norm, x if x.dtype == torch.float32 else torch.empty_like(x, dtype=torch.float32)
    epsilons = np.array([gates.rms_epsilon, gates.epsilon, norm.epsilon if norm else 0], np.float64)
    reading = (
        gates.weight.data_ptr(), gates.base.data_ptr(), gates.scale.data_ptr(), len(gates.base), gates.rounds,
        norm.weight.data_ptr() if norm else 0, epsilons.ctypes.data, wide.data_ptr(), mix.data_ptr(),
    )  # fmt: skip
    _run(streams, update, reading, epsilons)
    if wide is not x:
        x.copy_(wide)
