"""Chooses the kernels of a product and their launch settings: pure functions of the shape and the card."""

import functools
from dataclasses import dataclass, replace

from tailbite.rowwise.kernels import activation_constants
from tailbite.rowwise.reference import Activation
from tailbite.runtime.device import Card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.format.codebooks import CODEBOOKS
from tailbite.trellis.format.rotation import BLOCK

# What a kernel does to its input first: "bare" for nothing, "norm" for an RMSNorm, or else an activation.
Input = str | Activation
BARE, NORMED, ACTIVATED = range(3)

GEMV_ROWS = 4
GROUP_ROWS = 64
FUSED_ROWS = 128
_HOPPER_ROWS = 32, 64, 128, 192, 256  # of a group, in gemm_hopper.cu
_MOST_ROTATIONS = 8  # rows x runs of 128 inputs that a warp holds in registers; twice that with no gate
_MOST_SHARERS = 8  # blocks on one panel: each four more cost a trip through the L2
_MOST_RANKS = 128  # of an update within gemv.cu: four for each lane
_MOST_HELPERS = 16


def staged_bytes(size: int) -> int:
    """What a row of tiles of `size` bytes takes in shared memory, padded to 32 more than a multiple of 128."""
    return (size + 95) // 128 * 128 + 32


def input_kind(given: Input) -> int:
    return BARE if given == "bare" else NORMED if given == "norm" else ACTIVATED


def input_activation(given: Input) -> dict[str, int]:
    """The kernels need an activation's constants even where they apply none."""
    return activation_constants(given if input_kind(given) == ACTIVATED else Activation("silu", gated=False))


@dataclass(frozen=True)
class Format:
    """What the kernels are compiled for, shapes aside."""

    bits: float
    codebook: str
    bf16: bool
    input: Input = "bare"
    routed: bool = False
    extra: int = 0  # if not 0, the number of one more expert, which lies apart from the stacks
    adapted: bool = False  # gemv.cu adds low-rank updates

    @property
    def constants(self) -> dict[str, int]:
        return {"HALF_BITS": int(2 * self.bits), "CODEBOOK": CODEBOOKS.index(self.codebook), "IN_BF16": self.bf16}


@dataclass(frozen=True)
class Tiling:
    """The constants of product.cuh, which also say which kernel runs."""

    rows: int
    warps: int
    columns: int
    blocks: int  # that fit a processor
    rounds: int
    stages: int = 3
    held: int = 8  # rows (gemm.cu) or panels (gemv.cu) whose partial sums shared memory holds

    @property
    def kernel(self) -> str:
        return "gemv" if self.rows <= GEMV_ROWS else "gemm_hopper" if self.columns == 1 else "gemm"

    @property
    def threads(self) -> int:
        return 32 * (self.warps + {"gemv": self.rows, "gemm": 0, "gemm_hopper": 4}[self.kernel])

    def shared_bytes(self, bits: float) -> int:
        def stage(tiles: int) -> int:
            return 4 * staged_bytes(tiles * int(32 * bits))

        if self.kernel == "gemm_hopper":
            return self.stages * (self.rows * 256 + 2 * stage(8) + 16)
        rings = self.warps * self.stages * stage(self.columns)
        partials = self.warps * self.columns // 8 * 132 * 4
        if self.kernel == "gemm":
            return rings + self.held * partials
        return rings + self.rows * (self.held * partials + self.rounds * self.warps * 260 + 16 + 4 * self.warps)


@dataclass(frozen=True, eq=False)
class Plan:
    tiling: Tiling
    shares: tuple[tuple[int, int], ...]  # for each matrix: where its blocks end, and the units that each takes
    prepare: Kernel | None
    product: Kernel
    finish: Kernel | None
    helpers: int = 0  # the first blocks, which serve low-rank updates
    row_sums: int = 0  # floats of scratch for each row, if the kernel is sliced.cu


def most_fused_rows(card: Card) -> int:
    """Beyond this, decoding the matrix once for cuBLAS is quicker."""
    return 3 * _HOPPER_ROWS[-1] if card.is_hopper else FUSED_ROWS


def group_rows(rows: int, card: Card) -> int:
    """The size of the groups that `rows` are cut into: one of few, so that few variants are ever compiled."""
    sizes = (1, 2, 4, 8, 16, *(_HOPPER_ROWS if card.is_hopper else (32, GROUP_ROWS)))
    groups = -(-rows // sizes[-1])
    return next(size for size in sizes if size * groups >= rows)


def divide(k: int, widths: tuple[int, ...], blocks: int) -> tuple[tuple[int, int], ...]:
    """Shares `blocks` among matrices by their widths, and each one's units among its blocks."""
    shares, end, blocks = [], 0, max(blocks, len(widths))
    for index, width in enumerate(widths):
        due = round(blocks * sum(widths[: index + 1]) / sum(widths))
        start, end = end, min(max(end + 1, due), blocks - len(widths[index + 1 :]))
        panels = width // BLOCK
        shares.append((end, -(-panels * (k // BLOCK) // min(end - start, _MOST_SHARERS * panels))))
    return tuple(shares)


def _program(name: str, tiling: Tiling, form: Format, matrices: int, shared: int) -> Program:
    return Program.of(
        f"trellis/linear/{name}.cu",
        **form.constants,
        **input_activation(form.input),
        **{setting.upper(): getattr(tiling, setting) for setting in ("rows", "warps", "columns", "stages", "blocks")},
        ROUNDS=tiling.rounds,
        PASS=tiling.held,
        MATRICES=matrices,
        INPUT=input_kind(form.input),
        ROUTED=form.routed,
        EXTRA=form.extra,
        ADAPTED=form.adapted,
        SHARED_BYTES=shared,
    )


@functools.cache
def _kernels(tiling: Tiling, form: Format, matrices: int, overlap: bool) -> tuple[Kernel | None, Kernel, Kernel | None]:
    name, shared = tiling.kernel, tiling.shared_bytes(form.bits)
    program = _program(name, tiling, form, matrices, shared)
    product = Kernel(program, name, tiling.threads, shared, overlap)
    if name == "gemv":
        return None, product, None
    return Kernel(program, "prepare", 512, 192, overlap), product, Kernel(program, "finish", 256, 0, overlap)


def plan_with(tiling: Tiling, shares: tuple[tuple[int, int], ...], form: Format, card: Card) -> Plan:
    return Plan(tiling, shares, *_kernels(tiling, form, len(shares), card.overlaps))


def _fitted(tiling: Tiling, bits: float, card: Card) -> Tiling | None:
    """With as many of its stages as the block's part of the shared memory holds, if that is two."""
    part = (card.shared_bytes + 1024) // tiling.blocks - 1024  # the driver keeps 1 KB a block
    deeper = (replace(tiling, stages=stages) for stages in range(tiling.stages, 1, -1))
    return next((each for each in deeper if each.shared_bytes(bits) <= part), None)


def _prepare_rounds(k: int) -> int:
    return min(_MOST_ROTATIONS, -(-k // 2048))


def _tilings(rows: int, k: int, units: int, form: Format, card: Card) -> list[Tiling]:
    """In order of preference. `units` is the most that a block takes.

    A block of 16 warps has its processor to itself. An overlapped launch puts blocks wherever there is room, so with
    smaller ones some processors would get two and others none. Experts come in enough blocks to fill two places.
    """
    blocks = 2 if form.routed and card.is_hopper else 1
    most = _MOST_ROTATIONS * (2 if blocks == 1 and input_kind(form.input) != ACTIVATED else 1)
    tilings = []
    shapes = [(8, 4, 3), (16, 4, 3), (16, 2, 3)] if form.routed else [(16, 4, 2), (16, 2, 3), (8, 2, 3)]
    if units < 8 and not form.routed:
        del shapes[0]  # so short a run is shared better in narrower steps
    for warps, columns, stages in shapes:
        rounds = -(-min(units, k // BLOCK) // warps)
        if rows <= GEMV_ROWS and rounds <= _MOST_ROTATIONS and rows * rounds <= most:
            tilings.append(Tiling(rows, warps, columns, blocks, rounds, stages, held=3))
    rows, rounds = max(8, rows), _prepare_rounds(k)
    if rows <= 16:
        tilings.append(Tiling(rows, 16, 4, 1, rounds, held=rows))
    return [*tilings, Tiling(rows, 8, 4, 1, rounds, held=min(rows, 32)), Tiling(rows, 8, 2, 1, rounds)]


@functools.cache
def fused_plan(rows: int, groups: int, k: int, widths: tuple[int, ...], form: Format, card: Card) -> Plan:
    """For `groups` of up to `rows` rows each, a size that `group_rows` gives."""
    if card.is_hopper and rows in _HOPPER_ROWS:
        # With few rows decoding is the limit, and a second block on each processor hides its latency. It also doubles
        # the sums that are left to add up. From 64 rows, a block that is planned alone leaves no registers for another.
        blocks = 2 if rows <= (64 if form.routed else 32) else 1
        tiling = _fitted(Tiling(rows, 8, 1, blocks, _prepare_rounds(k), stages=4), form.bits, card)
        assert tiling is not None
        return plan_with(tiling, divide(k, widths, blocks * card.processors // groups), form, card)
    shares = divide(k, widths, card.processors // groups)
    units = max(units for _, units in shares)
    fitting = (_fitted(tiling, form.bits, card) for tiling in _tilings(rows, k, units, form, card))
    return plan_with(next(filter(None, fitting)), shares, form, card)


@functools.cache
def adapted_plan(
    rows: int, k: int, widths: tuple[int, ...], ranks: tuple[int, ...], form: Format, card: Card
) -> Plan | None:
    """For one group of rows, and matrices with updates of these ranks. None unless one launch can do it all.

    Helpers take processors from the product. Each gets up to eight ranks, which it should finish well before the
    shortest product ends; but four helpers cost nothing at the usual shapes, which leave that many processors idle.
    """
    helpers = min(max(4, -(-sum(ranks) // 8)), sum(ranks) // 4, _MOST_HELPERS, card.processors // 2)
    if rows > GEMV_ROWS or max(ranks) > _MOST_RANKS:
        return None
    others = replace(card, processors=card.processors - helpers)
    plan = fused_plan(rows, 1, k, widths, replace(form, adapted=True), others)
    shares = tuple((helpers + end, units) for end, units in plan.shares)
    return replace(plan, shares=shares, helpers=helpers) if plan.tiling.kernel == "gemv" else None


@functools.cache
def update_kernels(form: Format, matrices: int, card: Card) -> tuple[Kernel, Kernel]:
    """Of low_rank.cu."""
    shared = 5 * 16 * 4
    program = _program("low_rank", Tiling(1, 16, 4, 1, 1), form, matrices, shared)
    return Kernel(program, "lower", 512, shared, card.overlaps), Kernel(program, "lift", 256, 0, card.overlaps)


@functools.cache
def dense_kernel(form: Format, card: Card) -> Kernel:
    shared = BLOCK * 136 * 2
    return Kernel(
        Program.of("trellis/linear/dense.cu", **form.constants, SHARED_BYTES=shared),
        "dense",
        256,
        shared,
        card.overlaps,
    )
