"""Which calls dealt.cu takes, and its launch."""

import functools
from typing import NamedTuple

import torch

from tailbite.rowwise.kernels import activation_constants
from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime.device import Card, card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.experts.arguments import pairs_arguments, stacks_arguments
from tailbite.trellis.experts.plain import Experts
from tailbite.trellis.format.codebooks import CODEBOOKS
from tailbite.trellis.format.packing import rate_of
from tailbite.trellis.format.rotation import BLOCK, padded
from tailbite.trellis.linear.plan import staged_bytes

_ROWS, _THREADS = 4, 768  # of a group, and of a block
_MOST_PAIRS, _MOST_JOBS = 1024, 127  # that a block's tables hold
_MOST_HIDDEN, _MOST_INNER = 4096, 3072  # a team of feeders holds a row in its registers
_LEAST_WIDTH = 512  # or a job has no step for some multipliers
_LEAST_JOBS = 3  # of gate and up, for each block; fewer are shared too unevenly
_MOST_BUFFERS = 3  # of inputs, so that a short series need not wait for the feeders


class _Form(NamedTuple):
    """The constants that follow from the mixture alone, but for those of its activation."""

    in_bf16: bool
    normed: bool
    hidden: int
    inner: int
    half_bits: int
    down_half_bits: int
    codebook: int
    extra: int
    each: int


@functools.cache
def _kernel(form: _Form, activation: Activation, card: Card) -> Kernel | None:
    stages, partials = 128 * staged_bytes(64 * max(form.half_bits, form.down_half_bits)), 16 * _ROWS * 544 + 32
    tables = 24 * (_MOST_JOBS + 1) + 6 * _MOST_PAIRS + 128 * form.each + 16
    series = _ROWS * (2 * padded(max(form.hidden, form.inner)) + 64) + 16
    buffers = min(_MOST_BUFFERS, (card.shared_bytes - stages - partials - tables) // series)
    if buffers < 2:
        return None
    shared = stages + partials + tables + buffers * series
    program = Program.of(
        "trellis/experts/dealt/dealt.cu",
        **{name.upper(): value for name, value in form._asdict().items()},
        **activation_constants(activation),
        BLOCKS=card.processors,
        THREADS=_THREADS,
        MOST_PAIRS=_MOST_PAIRS,
        MOST_JOBS=_MOST_JOBS,
        BUFFERS=buffers,
        SHARED_BYTES=shared,
    )
    return Kernel(program, "dealt", _THREADS, shared, card.overlaps, together=True)


def _suits(pairs: int, experts: Experts, hidden: int, card: Card) -> bool:
    """Whether the sizes are within the kernel's limits, and it is the quicker route for them."""
    fitting = _LEAST_WIDTH <= hidden <= _MOST_HIDDEN and _LEAST_WIDTH <= experts.inner <= _MOST_INNER
    if not (fitting and 0 < pairs <= _MOST_PAIRS):
        return False
    hidden_runs, inner_runs = padded(hidden) // BLOCK, padded(experts.inner) // BLOCK
    busy, ups = min(pairs, experts.known), (len(experts.stacks) - 1) * inner_runs
    most_jobs = (busy + (pairs - busy) // _ROWS) * (ups + hidden_runs) // card.processors
    uneven = hidden_runs // inner_runs + 8  # a block that gets an up job less makes up for that in down jobs
    return busy * ups >= _LEAST_JOBS * card.processors and most_jobs + uneven <= _MOST_JOBS


def plan(x: torch.Tensor, pairs: int, experts: Experts, norm: Norm | None, card: Card) -> Kernel | None:
    """None unless the kernel can do it all: that needs one codebook, and gate and up at one rate."""
    if not (card.is_hopper and _suits(pairs, experts, x.shape[1], card)):  # no other card has been measured
        return None
    (*firsts, down), activation = experts.stacks, experts.activation
    alike = len({stack.codebook for stack in experts.stacks}) == len({stack.trellis.shape for stack in firsts}) == 1
    if not (alike and isinstance(activation, Activation)):
        return None
    count, listed = len(down.suh), bool(experts.extra)
    form = _Form(
        in_bf16=x.dtype == torch.bfloat16, normed=norm is not None, hidden=x.shape[1], inner=experts.inner,
        half_bits=int(2 * rate_of(experts.up.trellis)), down_half_bits=int(2 * rate_of(down.trellis)),
        codebook=CODEBOOKS.index(down.codebook), extra=count * listed, each=-(-(count + listed) // 32),
    )  # fmt: skip
    return _kernel(form, activation, card)


def letters(x: torch.Tensor, ids: torch.Tensor, experts: Experts) -> torch.Tensor:
    """Room for what each row's up jobs post to its down jobs. The launch after `run` must wipe it."""
    (rows, top_k), each = ids.shape, (len(experts.stacks) - 1) * padded(experts.inner) // 4
    return x.new_empty(rows, top_k * each, 16, dtype=torch.uint8)


def run(
    kernel: Kernel, x: torch.Tensor, ids: torch.Tensor, experts: Experts, norm: Norm | None, letters: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pair's outputs, and the number of its expert."""
    outputs, chosen = x.new_empty(ids.numel(), x.shape[1]), x.new_empty(ids.numel(), dtype=torch.int32)
    stacks, pairs, grid = stacks_arguments(experts), pairs_arguments(ids, experts), (card(x.device).processors,)
    kernel.launch(x.device, grid, stacks, pairs, chosen, x, norm or (None, 0.0, 0.0), letters, outputs)
    return outputs, chosen
