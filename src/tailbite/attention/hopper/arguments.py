"""The structs of work.cuh, field for field. It says what each field means."""

from typing import NamedTuple

import torch
from torch import Tensor


class Indices(NamedTuple):
    data: Tensor | None = None
    wide: int = 0


class Rows(NamedTuple):
    data: Tensor | None = None
    row_stride: int = 0
    head_stride: int = 0


class Source(NamedTuple):
    rows: Rows
    page_stride: int


class Arguments(NamedTuple):
    boxes: list[bytes]
    sources: list[Source]
    q: Rows
    out: Rows
    lse: Rows
    query_starts: Indices
    table: Indices
    starts: Indices
    lengths: Indices
    seats: Indices
    requests: int
    heads: int
    queries: int
    least_queries: int
    length: int
    table_stride: int
    page_size: int
    causal: int
    window: int
    first: int
    latest: int
    exact_rows: int
    key_mean: Tensor | None
    key_spread: Tensor | None
    value_mean: Tensor | None
    scale: float
    soft_cap: float
    score_factor: Tensor | None
    value_factor: Tensor | None
    v_scale: float
    sinks: Tensor | None
    sinks_type: int
    tickets: Tensor


_NO_INDICES, _NO_ROWS = Indices(), Rows()


def indices_of(tensor: Tensor | None) -> Indices:
    return _NO_INDICES if tensor is None else Indices(tensor, int(tensor.dtype == torch.int64))


def rows_of(tensor: Tensor | None) -> Rows:
    if tensor is None:
        return _NO_ROWS
    strides, size = tensor.stride(), tensor.itemsize
    return Rows(tensor, strides[0] * size, strides[1] * size)
