"""The structs of product.cuh and low_rank.cuh, field for field. Those files say what each field means."""

from typing import NamedTuple

from torch import Tensor


class MatrixArguments(NamedTuple):
    trellis: Tensor
    suh: Tensor
    svh: Tensor
    bias: Tensor | None
    n: int
    out_features: int
    first_output: int
    blocks_end: int
    units: int


class ProductArguments(NamedTuple):
    matrices: list[MatrixArguments]
    x: Tensor
    norm: Tensor | None
    residual: Tensor | None
    y: Tensor
    sums: Tensor
    prepared: Tensor | None
    experts: Tensor | None
    places: Tensor | None
    fan: int
    x_stride: int
    y_stride: int
    rows: int
    in_features: int
    k: int
    epsilon: float
    norm_offset: float


class UpdateArguments(NamedTuple):
    down: Tensor | None
    up: Tensor | None
    rank: int
    first_panel: int


class UpdatesArguments(NamedTuple):
    of: list[UpdateArguments]
    letters: Tensor
    helpers: int
