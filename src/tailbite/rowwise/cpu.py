"""The output gate as a numba kernel, which a recording can hold."""

import math
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from tailbite.runtime.cpu import ARGUMENTS, Kernel, pieces, pointer

HEADS, GATES, ROWS, COUNT, SIZE, ROW_STRIDE, HEAD_STRIDE = range(ARGUMENTS, ARGUMENTS + 7)


@cache
def _kernel() -> Kernel:
    def gate(job: Any) -> None:
        for piece in pieces(job, job[ROWS] * job[COUNT]):
            row, head = piece // job[COUNT], piece % job[COUNT]
            values = pointer(job[HEADS] + 4 * piece * job[SIZE], np.float32)
            gates = pointer(job[GATES] + 4 * (row * job[ROW_STRIDE] + head * job[HEAD_STRIDE]), np.float32)
            for i in range(job[SIZE]):
                values[i] /= np.float32(1) + math.exp(-gates[i])

    return Kernel(gate)


def gate_heads(heads: Tensor, gates: Tensor) -> Tensor:
    _kernel().run(
        heads.data_ptr(), gates.data_ptr(), *heads.shape, *gates.stride()[:2], microseconds=heads.numel() / 200
    )
    return heads
