"""The launches for many rows and their settings: pure functions of the shape and the card."""

import functools
from itertools import accumulate
from typing import NamedTuple

from tailbite.rowwise.kernels import activation_constants
from tailbite.rowwise.reference import Activation
from tailbite.runtime.device import Card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.format.codebooks import CODEBOOKS
from tailbite.trellis.format.rotation import BLOCK, padded
from tailbite.trellis.linear.plan import staged_bytes

MOST_WIDTH = 32768  # a block of inputs.cu holds a whole row in its registers
_SCRATCH_BYTES = 480 << 20  # more rows than fit are taken in turns
_MOST_PAIRS = 1 << 16  # each block of sort.cu counts them all
_SORTED_PAIRS = 1024  # by one block, which also has a thread for each expert
_FOLDER = "trellis/experts/grouped"


class Coding(NamedTuple):
    bits: float
    codebook: str
    biased: bool


class Form(NamedTuple):
    """All that the launches depend on, but for the number of rows."""

    stacked: int  # experts
    known: int  # the experts that the rows choose from
    hidden: int
    inner: int
    top_k: int
    codings: tuple[Coding, ...]  # of gate, if there is one, up and down
    activation: Activation
    bf16: bool
    normed: bool

    @property
    def widths(self) -> tuple[int, int]:
        """Of a place in `Scratch.inputs` and in `Scratch.sums`."""
        firsts, hidden, inner = self.activation.inputs, padded(self.hidden), padded(self.inner)
        return max(firsts * hidden, inner), firsts * inner


class Scratch(NamedTuple):
    """Where the parts of one allocation start. The down product uses `inputs` again, and its sums follow its inputs."""

    inputs: int
    sums: int
    first_scales: int
    down_scales: int
    place_of: int
    row_at: int
    expert_at: int
    groups: int
    counters: int
    end: int


class Tiling(NamedTuple):
    """The constants of product.cuh, and the blocks that fit a processor."""

    most_rows: int
    grain: int
    strips: int
    blocks: int


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]


class Plan(NamedTuple):
    places: int
    scratch: Scratch
    sort: Launch
    spread: Launch
    firsts: tuple[Launch, ...]  # gate and up share one if they are coded alike
    activate: Launch
    down: Launch
    collect: Launch


def _tiling(pairs: int, known: int, card: Card) -> Tiling:
    """Larger groups decode an expert less often. Smaller ones leave registers for more warps, which decode quicker."""
    if card.is_hopper:
        return Tiling(96, 16, 4, 1) if pairs <= 72 * known else Tiling(320, 32, 2, 1)
    return Tiling(64, 16, 2, 3) if pairs <= 96 * known else Tiling(128, 32, 2, 2)


@functools.cache
def _sort_kernel(tiling: Tiling, card: Card) -> Kernel:
    program = Program.of(f"{_FOLDER}/sort.cu", THREADS=_SORTED_PAIRS, MOST_ROWS=tiling.most_rows, GRAIN=tiling.grain)
    return Kernel(program, "sort_pairs", _SORTED_PAIRS, 8 * _SORTED_PAIRS + 256, card.overlaps)


@functools.cache
def _product_kernel(tiling: Tiling, bits: float, codebook: str, card: Card) -> Kernel:
    stage = tiling.most_rows * 128 + 4 * staged_bytes(int(128 * bits) * tiling.strips)
    stage += 32 * card.is_hopper  # a ticket and two barriers
    room = (card.shared_bytes + 1024) // tiling.blocks - 1024  # the driver keeps 1 KB a block
    stages = min(8 if card.is_hopper else 4, room // stage)
    program = Program.of(
        f"{_FOLDER}/{'gemm_hopper' if card.is_hopper else 'gemm'}.cu",
        HALF_BITS=int(2 * bits),
        CODEBOOK=CODEBOOKS.index(codebook),
        **{name.upper(): value for name, value in tiling._asdict().items()},
        STAGES=stages,
        SHARED_BYTES=stages * stage,
    )
    name, warps = ("grouped_hopper", 4 * tiling.strips + 4) if card.is_hopper else ("grouped", 2 * tiling.strips)
    return Kernel(program, name, 32 * warps, stages * stage, card.overlaps)


def _batch(name: str, runs: int) -> tuple[int, int, int]:
    """The warps of a block of inputs.cu, its places, and the registers of a thread, which holds about 32 values."""
    rounds = max(min(runs, 4 if name == "spread" else 1), -(-runs // (8 if runs <= 32 else 16)))
    rows, registers = (8, 64) if rounds == 1 else (4, 80) if rounds == 2 else (2, 80) if rounds <= 4 else (1, 128)
    return -(-runs // rounds), rows, registers


@functools.cache
def _inputs_kernel(name: str, form: Form, card: Card) -> tuple[Kernel, int]:
    """`spread` or `activate`, and the places that a block takes."""
    first = name == "spread"
    width, biased = form.hidden if first else form.inner, any(coding.biased for coding in form.codings[:-1])
    warps, rows, registers = _batch(name, padded(width) // BLOCK)
    flags = {"BF16": first and form.bf16, "NORMED": first and form.normed, "BIASED": biased and not first}
    sizes = {"FEATURES": width, "WARPS": warps, "ROWS": rows, "BLOCKS": max(1, min(16, 2048 // (registers * warps)))}
    program = Program.of(f"{_FOLDER}/inputs.cu", **flags, **sizes, **activation_constants(form.activation))
    return Kernel(program, name, 32 * warps, 4 * (form.activation.inputs + 1) * rows * warps, card.overlaps), rows


@functools.cache
def _collect_kernel(form: Form, card: Card) -> Kernel:
    sizes = {"FEATURES": form.hidden, "AT_ONCE": -(-form.top_k // -(-form.top_k // 8))}
    program = Program.of(f"{_FOLDER}/collect.cu", BF16=form.bf16, BIASED=form.codings[-1].biased, **sizes)
    return Kernel(program, "collect", 128, 0, card.overlaps)


def most_rows(form: Form) -> int:
    """Of one turn. Each expert may leave seven places empty."""
    places = _SCRATCH_BYTES // (2 * sum(form.widths) + 24)
    return max(1, min(_MOST_PAIRS, max(places - 7 * form.stacked, places // 8)) // form.top_k)


@functools.lru_cache(1024)
def plan(form: Form, rows: int, card: Card) -> Plan:
    pairs = rows * form.top_k
    places, tiling = (pairs + 7 * min(pairs, form.stacked)) // 8 * 8, _tiling(pairs, form.known, card)
    most_groups = min(places // 8, places // tiling.most_rows + form.stacked)
    a_place = 8, 4, 4, 4, 1, 2  # bytes, from `first_scales` to `groups`
    sizes = (*(2 * width * places for width in form.widths), *(size * places for size in a_place), 16)

    def product(coding: Coding, matrices: int, width: int) -> Launch:
        jobs = most_groups * matrices * -(-padded(width) // (64 * tiling.strips))
        return Launch(_product_kernel(tiling, *coding[:2], card), (card.processors if card.is_hopper else jobs,))

    def inputs(name: str) -> Launch:
        kernel, share = _inputs_kernel(name, form, card)
        return Launch(kernel, (places // share,))

    *firsts, down = form.codings
    each = len(firsts) if firsts[0][:2] == firsts[-1][:2] else 1
    return Plan(
        places,
        Scratch._make(accumulate((-(-size // 128) * 128 for size in sizes), initial=0)),
        Launch(_sort_kernel(tiling, card), (-(-pairs // _SORTED_PAIRS),)),
        inputs("spread"),
        tuple(product(coding, each, form.inner) for coding in firsts[::each]),
        inputs("activate"),
        product(down, 1, form.hidden),
        Launch(_collect_kernel(form, card), (rows, -(-form.hidden // (4 * BLOCK)))),
    )
