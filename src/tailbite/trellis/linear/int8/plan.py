"""Chooses the kernels of an int8 product and divides its work: pure functions of the shape and the card."""

import functools
from typing import NamedTuple

from tailbite.runtime.device import Card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.plan import Format, input_activation, input_kind, staged_bytes

MOST_INPUTS = 1 << 15  # a block of prepare.cu holds a row in its registers
SAMPLES = 8  # rows that are searched for outliers
PADDING = 127  # the last rows, which may be idle in a captured step, and so are not among those
_GROUP_ROWS = 64, 128, 192, 256
_CUTTING_STEPS = 8  # take about as long as it does to store the sums of runs and add them up
_LEAST_RUN = 4  # steps
_LONE_ROWS = 256  # up to this, each has a block of prepare.cu to itself


class Kernels(NamedTuple):
    prepare: Kernel
    product: Kernel
    finish: Kernel


class Ending(NamedTuple):
    """What is added to the outputs."""

    bias: bool
    residual: bool


class Division(NamedTuple):
    """See job.cuh."""

    blocks: int
    whole: int
    run: int


def group_rows(rows: int) -> int:
    """The size of the groups that `rows` are cut into: the smallest that needs no more of them."""
    groups = -(-rows // _GROUP_ROWS[-1])
    return next(size for size in _GROUP_ROWS if size * groups >= rows)


def turn_rows(rows: int, most: int) -> int:
    """The rows of each of the fewest turns of about one size, in whole groups."""
    turns = -(-rows // most)
    return -(-rows // (turns * _GROUP_ROWS[-1])) * _GROUP_ROWS[-1]


def loops(rows: int, steps: int) -> bool:
    """Whether a block of prepare.cu takes one row after another. In a longer row its threads lack the registers."""
    return rows > _LONE_ROWS and steps <= 128


def preparing_blocks(rows: int, threads: int, matrices: int, processors: int) -> int:
    """Of prepare.cu, for each matrix, if they loop."""
    return min(rows, max(1, 512 // threads * processors // matrices))


def divide(patches: int, steps: int, processors: int) -> Division:
    left = patches % processors
    run = max(_LEAST_RUN, -(-left * steps // processors))
    # Runs share less in the L2 than whole patches do, so a card that is three quarters full gains nothing.
    if not left or 4 * left > 3 * processors or run + _CUTTING_STEPS >= steps:
        return Division(min(patches, processors), patches, 0)
    return Division(processors if patches > left else -(-left * steps // run), patches - left, run)


@functools.cache
def kernels(
    rows: int, steps: int, matrices: int, form: Format, ending: Ending, card: Card, looping: bool = False
) -> Kernels:
    """For groups of so many rows."""
    threads = -(-steps // 8) * 32
    job = {"IN_BF16": form.bf16, "MATRICES": matrices, "ROWS": rows, "SAMPLES": SAMPLES}
    prepare = Program.of(
        "trellis/linear/int8/prepare.cu",
        **job,
        **input_activation(form.input),
        INPUT=input_kind(form.input),
        LOOPS=looping,
        PADDING=PADDING,
        THREADS=threads,
        SHARED_BYTES=768,
    )
    inputs, weights = rows * BLOCK, 8 * staged_bytes(int(256 * form.bits))
    input_stages, weight_stages = 8 if rows == 64 else 4, 8 if rows < 256 else 4
    if card.is_hopper:
        name, warps = "hopper", 12
        shared = 2 * inputs + 16 + input_stages * (inputs + 16) + weight_stages * (weights + 16)
    else:
        name, warps, shared = "portable", 8, 2 * (inputs + weights)
    product = Program.of(
        f"trellis/linear/int8/{name}.cu",
        **form.constants | job,
        BIASED=ending.bias,
        RESIDUAL=ending.residual,
        INPUT_STAGES=input_stages,
        WEIGHT_STAGES=weight_stages,
        REGISTERS={64: 96, 128: 128}.get(rows, 168),  # what a block leaves lets the next launches start early
        SHARED_BYTES=shared,
    )
    return Kernels(
        Kernel(prepare, "prepare", threads, 768, card.overlaps),
        Kernel(product, "product", 32 * warps, shared, card.overlaps),
        Kernel(product, "finish", 128, 4096, card.overlaps),
    )
