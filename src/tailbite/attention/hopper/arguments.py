"""The structs of work.cuh, field for field. It says what each field means."""

from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.attention.decode.arguments import Rows


class Indices(NamedTuple):
    data: Tensor | None = None
    wide: int = 0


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


_NO_INDICES = Indices()


def indices_of(tensor: Tensor | None) -> Indices:
    return _NO_INDICES if tensor is None else Indices(tensor, int(tensor.dtype == torch.int64))
