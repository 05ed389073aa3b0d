"""The structs of decode.cuh and cache/tiles.cuh, field for field. Strides of tensors are in bytes."""

from typing import NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    data: Tensor | None = None
    row_stride: int = 0
    head_stride: int = 0


class View(NamedTuple):
    data: Tensor | None = None
    page_stride: int = 0
    row_stride: int = 0
    head_stride: int = 0


class StoreViews(NamedTuple):
    data: View
    scales: View


class Arguments(NamedTuple):
    q: Rows
    out: Rows
    lse: Rows
    keys: Rows
    values: Rows
    cos: Rows
    sin: Rows
    query_norm: Tensor | None
    key_norm: Tensor | None
    sinks: Tensor | None
    key_pages: StoreViews
    value_pages: StoreViews
    exact_keys: View
    exact_values: View
    table: Tensor
    table_starts: Tensor | None
    lengths: Tensor | None
    slots: Tensor | None
    exact_slots: Tensor | None
    table_stride: int
    table_end: int
    pages: int
    exact_pages: int
    exact_rows: int
    first: int
    latest: int
    window: int
    requests: int
    heads: int
    budget: int
    key_mean: Tensor | None
    key_spread: Tensor | None
    value_mean: Tensor | None
    key_gain: float
    value_gain: float
    eps: float
    scale: float
    v_factor: float
    soft_cap: float
    boxes: Tensor
    posters: int
    apart: int
    seats: Tensor | None
    last_seat: int
    value_norm: Tensor | None
    value_q: Rows
    query_starts: Tensor | None
    queries: int
    tokens: int


_NO_ROWS, _NO_VIEW = Rows(), View()


def rows_of(tensor: Tensor | None) -> Rows:
    if tensor is None:
        return _NO_ROWS
    strides, size = tensor.stride(), tensor.itemsize
    return Rows(tensor, strides[0] * size, strides[1] * size)


def view_of(tensor: Tensor | None) -> View:
    if tensor is None:
        return _NO_VIEW
    (page, row, head, _), size = tensor.stride(), tensor.itemsize
    return View(tensor, page * size, row * size, head * size)
