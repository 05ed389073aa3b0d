"""Which prefills the Hopper kernel takes, and its launch. Only shapes and addresses decide."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailbite.attention.checks import MAX_LENGTH
from tailbite.attention.decode.arguments import Rows, rows_of
from tailbite.attention.hopper.arguments import Arguments, Source, indices_of
from tailbite.attention.problem import Problem
from tailbite.runtime.device import Card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.runtime.tensor_map import MAX_STRIDE, tensor_map

LEAST_PAGE = 16
FEW_KEYS = 1024  # a request: one block goes through them in about the time that merging pieces would take
LEAST_PROMPT = 256  # queries that are worth this kernel's launch in a batch of decodes
FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)  # as the kernel numbers them


class Shape(NamedTuple):
    consumers: int  # warpgroups, of 64 rows each
    keys: int  # in a block, at most 128
    values: int  # the channels that one launch sums: more than 256 would not fit the registers
    stages: int  # blocks of keys, and of values, in shared memory
    query_stages: int
    queries_in_registers: bool
    turns: bool
    rescale_late: bool  # the sums are rescaled while the next scores are made, and not before


# By head size; measured on an H100. At 64 the softmax takes as long as the products, and a third consumer pays.
SHAPES = {
    64: Shape(3, 128, 64, 4, 2, queries_in_registers=False, turns=False, rescale_late=True),
    128: Shape(2, 128, 128, 3, 1, queries_in_registers=True, turns=True, rescale_late=True),
    256: Shape(2, 80, 256, 2, 1, queries_in_registers=False, turns=True, rescale_late=False),
    512: Shape(2, 32, 256, 2, 1, queries_in_registers=False, turns=True, rescale_late=False),
}


class Prefill(NamedTuple):
    reset: Kernel
    kernel: Kernel
    blocks: int
    launches: list[Arguments]

    def load(self, device: torch.device, _card: Card) -> None:
        self.reset.load(device)
        self.kernel.load(device)

    def run(self, device: torch.device, _card: Card) -> None:
        for arguments in self.launches:
            self.reset.launch(device, (1,), arguments.tickets)
            self.kernel.launch(device, (self.blocks,), arguments)


def computes(problem: Problem, card: Card) -> bool:
    """Whether it has the call's sizes and options, however the keys are stored."""
    q, pages, centring = problem.q, problem.pages, problem.centring
    if not card.is_hopper or q.shape[2] not in SHAPES or q.dtype == torch.float32 or not problem.requests:
        return False
    if any(
        option is not None
        for option in (problem.mask, problem.alibi, problem.rope, problem.ahead, problem.value_queries)
    ):
        return False
    if centring is not None and (problem.exact is None or any(t.data_ptr() % 8 for t in centring.tensors)):
        return False
    return (
        1e-30 < problem.scale < 1e30
        and pages.values.size == q.shape[2]
        and (problem.table is None or pages.page_size >= LEAST_PAGE)
    )


def takes(problem: Problem, out: Tensor, card: Card) -> bool:
    q, pages, sources = problem.q, problem.pages, _sources(problem)
    # The kernel counts rows, and the copy engine its coordinates, in 32 bits.
    counts = [q.shape[0] * q.shape[1], pages.count, *((pages.heads - 1) * t.stride(2) for t in sources)]
    return (
        computes(problem, card)
        and max(counts) <= MAX_LENGTH
        and all(
            t.dtype == q.dtype and t.shape[-1] == q.shape[2] and t.numel() and _aligned(t) for t in (q, out, *sources)
        )
    )


def suits(problem: Problem, card: Card, few_queries: int) -> bool:
    """False for a decode, and for a few tiles over many keys: only the portable kernel shares a tile's keys out."""
    (tokens, _, size), requests = problem.q.shape, problem.requests
    prompt = tokens > few_queries * requests or (problem.query_starts is not None and tokens >= requests + LEAST_PROMPT)
    if not prompt or not requests or size not in SHAPES:
        return False
    return not problem.split or _room(problem) <= FEW_KEYS * requests or 2 * _tiles(problem) > card.processors


def may_straggle(problem: Problem) -> bool:
    """Whether the batch may hold a decode over many keys, which would keep one block busy after the others."""
    cached = _room(problem) - problem.q.shape[0] - problem.requests * problem.pages.page_size
    return problem.query_starts is not None and problem.requests > 1 and cached > 4 * FEW_KEYS


def plan(problem: Problem, out: Tensor, lse: Tensor | None, card: Card, *, least_queries: int = 0) -> Prefill:
    """Leaves out the requests of a ragged batch that have fewer than `least_queries`."""
    q, pages, table, requests = problem.q, problem.pages, problem.table, problem.requests
    exact, centring, sinks, (tokens, heads, size) = problem.exact, problem.centring, problem.sinks, q.shape
    score_factor, v_scale = None, problem.v_scale
    if problem.score_scales:  # the kernel needs a positive factor, so its sign goes to the queries
        factor = math.prod(
            (scale.float().view(1) for scale in problem.score_scales), start=q.new_ones(1, dtype=torch.float32)
        )
        q, score_factor = q * factor.sign().to(q.dtype), factor.abs().clamp(min=1e-30 / problem.scale)
    box = 16 if table is None or pages.page_size % 16 == 0 else 8
    options = q.dtype == torch.bfloat16, problem.soft_cap is not None, exact is not None
    value_factor, v_scale = (v_scale.float(), 1.0) if isinstance(v_scale, Tensor) else (None, float(v_scale))
    first, latest, exact_rows = (0, 0, 0) if exact is None else (exact.first, exact.latest, exact.pages.page_size)
    key_mean, key_spread = (None, None) if centring is None else centring.tensors[:2]
    arguments = Arguments(
        **_channels(problem, out, 0, box), q=rows_of(q), lse=rows_of(lse),
        query_starts=indices_of(problem.query_starts),
        table=indices_of(table), starts=indices_of(problem.starts), lengths=indices_of(problem.lengths),
        seats=indices_of(problem.seats), requests=requests, heads=pages.heads,
        queries=tokens // requests if problem.query_starts is None else tokens, least_queries=least_queries,
        length=pages.count, table_stride=0 if table is None else table.stride(0),
        page_size=pages.count if table is None else pages.page_size,
        causal=int(problem.causal), window=problem.window or MAX_LENGTH,
        first=first, latest=latest, exact_rows=exact_rows,
        key_mean=key_mean, key_spread=key_spread,
        scale=problem.scale, soft_cap=problem.soft_cap or 0.0,
        score_factor=score_factor, value_factor=value_factor, v_scale=v_scale,
        sinks=sinks, sinks_type=0 if sinks is None else FLOAT_TYPES.index(sinks.dtype),
        tickets=q.new_empty(1, dtype=torch.int32),
    )  # fmt: skip
    blocks, width = min(_tiles(problem), card.processors), SHAPES[size].values
    others = [arguments._replace(**_channels(problem, out, start, box)) for start in range(width, size, width)]
    return Prefill(*kernels(size, heads // pages.heads, box, *options), blocks, [arguments, *others])


def _channels(problem: Problem, out: Tensor, start: int, box: int) -> dict[str, Any]:
    """The arguments that make a launch sum the values' channels from `start`."""
    boxes, sources, width = [], [], SHAPES[out.shape[2]].values

    def part(values: Tensor) -> Tensor:
        return values if width == out.shape[2] else values[..., start : start + width]

    for number, tensor in enumerate(_sources(problem)):
        data = part(tensor) if number % 2 else tensor
        # Keys that are not paged are pages of one token to a Problem, and one page to the kernel.
        data = data.transpose(0, 1) if problem.table is None else data
        page_stride, row_stride, head_stride = strides = _strides(data)
        boxes.append(_boxes(data, strides, box))
        sources.append(Source(Rows(data, row_stride, head_stride), page_stride))
    value_mean = None if problem.centring is None else part(problem.centring.value_mean)
    return {"boxes": boxes, "sources": sources, "out": rows_of(part(out)), "value_mean": value_mean}


@cache
def kernels(size: int, group: int, box: int, bfloat16: bool, capped: bool, exact: bool) -> tuple[Kernel, Kernel]:
    """The one that resets the count of tiles, and the prefill."""
    shape = SHAPES[size]
    queries = 64 * shape.consumers * shape.query_stages
    shared = 2 * (shape.stages * shape.keys * (size + shape.values) + queries * size) + 1024
    program = Program.of(
        "attention/hopper/hopper.cu", SIZE=size, GROUP=group, BOX=box, BFLOAT16=bfloat16, CAPPED=capped, EXACT=exact,
        SHARED_BYTES=shared, **{name.upper(): value for name, value in shape._asdict().items()},
    )  # fmt: skip
    threads = 128 * (1 + shape.consumers)
    return Kernel(program, "reset", 32, overlap=True), Kernel(program, "prefill", threads, shared, overlap=True)


def _room(problem: Problem) -> int:
    """The most keys that the batch can have."""
    return problem.pages.count if problem.table is None else problem.table.numel() * problem.pages.page_size


def _tiles(problem: Problem) -> int:
    """A bound, which is exact where all requests have as many queries."""
    heads, requests, height = problem.pages.heads, problem.requests, 64 * SHAPES[problem.q.shape[2]].consumers
    rows = problem.q.shape[0] * problem.q.shape[1] // heads
    if problem.query_starts is None:
        return heads * requests * -(-rows // requests // height)
    return heads * ((rows + requests * (height - 1)) // height)


def _sources(problem: Problem) -> list[Tensor]:
    held = [problem.pages] if problem.exact is None else [problem.pages, problem.exact.pages]
    return [store.data for pages in held for store in (pages.keys, pages.values)]


def _strides(tensor: Tensor) -> list[int]:
    """In bytes. An axis of one entry may state any."""
    return [s * tensor.itemsize if n > 1 else 16 for n, s in zip(tensor.shape[:-1], tensor.stride(), strict=False)]


def _aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0 and all(s % 16 == 0 and 0 < 8 * s <= MAX_STRIDE for s in _strides(tensor))


def _boxes(data: Tensor, byte_strides: list[int], box: int) -> bytes:
    """The map of [pages, page_size, heads, size] by `box` rows of one head."""
    (pages, rows, heads, size), (page_stride, row_stride, head_stride) = data.shape, byte_strides
    # A box lands as a Tile has it: 128 bytes of 8 rows, then the rest of those rows, then the next 8.
    atoms, strides = (size // 64, box // 8), (2, row_stride, 128, 8 * row_stride, page_stride)
    sizes = ((heads - 1) * head_stride // 2 + size, rows, *atoms, pages)
    return tensor_map(data.device, data.data_ptr(), sizes, strides, (64, 8, *atoms, 1))
