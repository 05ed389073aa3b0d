"""The kernels for many rows and their settings: pure functions of the shape and the card."""

import functools
from typing import NamedTuple

from tailbite.rowwise.kernels import activation_constants
from tailbite.rowwise.reference import Activation
from tailbite.runtime.device import Card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.format.codebooks import CODEBOOKS
from tailbite.trellis.format.rotation import BLOCK

SORTED_PAIRS = 1024  # by one block, which also has a thread for each expert
MOST_WIDTH = 32768  # a block of inputs.cu holds a whole row in its registers
_FOLDER = "trellis/experts/grouped"


class Tiling(NamedTuple):
    """The constants of product.cuh."""

    most_rows: int
    grain: int
    strips: int
    blocks: int
    staged: int = 1
    ablate: int = 0


class Pass(NamedTuple):
    kernel: Kernel
    share: int  # the places or the panels that a block takes


def tiling(pairs: int, count: int, card: Card) -> Tiling:
    """Larger groups decode an expert less often. Smaller ones leave room for a second block, which hides latency."""
    if not card.is_hopper:
        return Tiling(128, 32, 4, 1)
    return Tiling(96, 16, 4, 1, 0) if pairs <= 48 * count else Tiling(320, 32, 2, 1)


@functools.cache
def sort_kernel(tiling: Tiling, card: Card) -> Kernel:
    program = Program.of(f"{_FOLDER}/sort.cu", THREADS=SORTED_PAIRS, MOST_ROWS=tiling.most_rows, GRAIN=tiling.grain)
    return Kernel(program, "sort_pairs", SORTED_PAIRS, 8 * SORTED_PAIRS + 256, card.is_hopper)


WATCH = 0


@functools.cache
def product_kernel(tiling: Tiling, bits: float, codebook: str, card: Card) -> Kernel:
    stage = tiling.most_rows * 128 + 4 * ((int(128 * bits) * tiling.strips + 95) // 128 * 128 + 32)
    stage, rest = (stage + 32, 32 * tiling.strips + 16) if card.is_hopper else (stage, 0)
    room = (card.shared_bytes + 1024) // tiling.blocks - 1024  # the driver keeps 1 KB a block
    stages = min(8 if card.is_hopper else 4, (room - rest) // stage)
    shared = stages * stage + rest
    program = Program.of(
        f"{_FOLDER}/{'gemm_hopper' if card.is_hopper else 'gemm'}.cu",
        HALF_BITS=int(2 * bits),
        CODEBOOK=CODEBOOKS.index(codebook),
        **{name.upper(): value for name, value in tiling._asdict().items()},
        STAGES=stages,
        SHARED_BYTES=shared,
        WATCH=WATCH,
    )
    if not card.is_hopper:
        return Kernel(program, "grouped", 64 * tiling.strips, shared)
    others = 128 if tiling.blocks == 1 else (96 if tiling.staged else 32) + 32 * WATCH
    return Kernel(program, "grouped_hopper", 128 * tiling.strips + others, shared, True)


def _shape(name: str, runs: int) -> tuple[int, int, int]:
    rounds = -(-runs // (8 if runs <= 64 else 16))
    return -(-runs // rounds), 8 if rounds == 1 else 4 if rounds == 2 else 2 if rounds <= 4 else 1, 128 if name == 'spread' else 80


@functools.cache
def inputs_pass(name: str, width: int, activation: Activation, bf16: bool, normed: bool, biased: bool, card: Card) -> Pass:
    """`spread` or `activate`."""
    warps, rows, registers = _shape(name, -(-width // BLOCK))
    flags = {"BF16": bf16, "NORMED": normed, "BIASED": biased, **activation_constants(activation)}
    blocks = max(1, min(16, 2048 // (registers * warps)))
    program = Program.of(f"{_FOLDER}/inputs.cu", **flags, FEATURES=width, WARPS=warps, ROWS=rows, BLOCKS=blocks)
    return Pass(Kernel(program, name, 32 * warps, 4 * (activation.inputs + 1) * rows * warps, card.is_hopper), rows)


COLLECT = 4, 2, 8, 5


@functools.cache
def collect_pass(width: int, top_k: int, bf16: bool, biased: bool, card: Card) -> Pass:
    warps, rounds, most, blocks = COLLECT
    sizes = {"FEATURES": width, "WARPS": warps, "ROUNDS": rounds, "AT_ONCE": -(-top_k // -(-top_k // most))}
    program = Program.of(f"{_FOLDER}/collect.cu", BF16=bf16, BIASED=biased, **sizes, BLOCKS=blocks)
    return Pass(Kernel(program, "collect", 32 * warps, 0, card.is_hopper), warps * rounds)
