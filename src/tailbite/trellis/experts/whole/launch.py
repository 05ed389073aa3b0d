"""Which mixtures whole.cu takes, and its launch."""

import functools
from typing import NamedTuple

import torch

from tailbite.rowwise.kernels import activation_constants
from tailbite.rowwise.reference import Activation, Norm
from tailbite.runtime.device import Card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program
from tailbite.trellis.experts.arguments import dense, router_arguments, stacks_arguments
from tailbite.trellis.experts.plain import RULES, Experts, Router
from tailbite.trellis.format.codebooks import CODEBOOKS
from tailbite.trellis.format.packing import rate_of
from tailbite.trellis.format.rotation import BLOCK
from tailbite.trellis.linear.plan import staged_bytes

MOST_ROWS = 4
_MOST_ROUTER_LOADS = 16  # of four weights, which a thread holds while it waits for the row
_WORKERS, _CLERKS = 16, 8  # warps
_FEW_ROUNDS = 9  # in so short a launch, a third stage delays the letters by more than it gains


class Plan(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    mail_bytes: int  # of a row


class _Form(NamedTuple):
    """The constants that follow from the mixture alone, but for those of its activation."""

    bf16: bool
    wide: bool
    rule: int
    hashed: bool
    each: int
    logits: int
    top_k: int
    lists_shared: bool
    hidden_runs: int
    inner_runs: int
    half_bits: int
    down_half_bits: int
    codebook: int


def _over(a: int, b: int) -> int:
    return -(-a // b)


@functools.cache
def _plan(rows: int, form: _Form, activation: Activation, card: Card) -> Plan | None:
    choices, firsts = form.top_k + form.lists_shared, activation.inputs
    hidden, inner, letters = form.hidden_runs, form.inner_runs, _over(form.logits, 2)
    sharers = min(card.processors // (rows * choices), 8 * firsts * inner, 8 * hidden)
    if not sharers:
        return None
    own_logits = 2 * _over(letters, sharers * choices)
    items = hidden * _over(8 * firsts * inner, sharers), inner * _over(8 * hidden, sharers)
    rounds = sum(_over(each, _WORKERS) for each in items)
    stages = 2 if rounds <= _FEW_ROUNDS else 3
    stride = staged_bytes(16 * max(form.half_bits, form.down_half_bits))
    strips = _WORKERS * (stages * 8 * stride + 16 * rounds) + 1040 * (firsts * hidden + inner) + 64 * sum(items)
    shared = strips + 512 * choices + 4 * _WORKERS * (own_logits + 1) + 256 * form.each + 288
    if shared > card.shared_bytes or own_logits * _over(hidden, _WORKERS) > _MOST_ROUTER_LOADS:
        return None
    mail = 1024 * choices * (firsts * inner + hidden) + 128 * (4 * _over(letters, 8) + choices * _over(sharers, 8))
    program = Program.of(
        "trellis/experts/whole/whole.cu",
        **{name.upper(): value for name, value in form._asdict().items()},
        **activation_constants(activation),
        CHOICES=choices,
        SHARERS=sharers,
        WORKERS=_WORKERS,
        CLERKS=_CLERKS,
        STAGES=stages,
        SHARED_BYTES=shared,
        MAIL_BYTES=mail,
    )
    kernel = Kernel(program, "whole", 32 * (_WORKERS + _CLERKS), shared, card.overlaps, together=True)
    return Plan(kernel, (sharers, choices, rows), mail)


def plan(rows: int, dtype: torch.dtype, router: Router, experts: Experts, card: Card) -> Plan | None:
    """None unless one launch can do it all: that needs one bank, one codebook, and gate and up at one rate."""
    if not (card.is_hopper and 0 < rows <= MOST_ROWS):  # no other card has been measured
        return None
    (*firsts, down), activation, weight, gate = experts.stacks, experts.activation, router.weight, router.shared_gate
    readable = weight.dtype in (dtype, torch.float32) and (gate is None or gate.dtype == weight.dtype)
    alike = len({stack.codebook for stack in experts.stacks}) == len({stack.trellis.shape for stack in firsts}) == 1
    if not (readable and alike and experts.numbers is None and isinstance(activation, Activation)):
        return None
    form = _Form(
        bf16=dtype == torch.bfloat16, wide=weight.dtype == torch.float32, rule=RULES.index(router.rule.kind),
        hashed=router.rule.table is not None, each=_over(len(weight), 32), logits=len(weight) + (gate is not None),
        top_k=router.top_k, lists_shared=bool(experts.extra), hidden_runs=down.svh.shape[1] // BLOCK,
        inner_runs=down.suh.shape[1] // BLOCK, half_bits=int(2 * rate_of(experts.up.trellis)),
        down_half_bits=int(2 * rate_of(down.trellis)), codebook=CODEBOOKS.index(down.codebook),
    )  # fmt: skip
    return _plan(rows, form, activation, card)


def run(
    plan: Plan,
    x: torch.Tensor,
    router: Router,
    experts: Experts,
    *,
    router_norm: Norm | None = None,
    norm: Norm | None = None,
    tokens: torch.Tensor | None = None,
    shared: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """`route` of router_norm(x), then `mix` of norm(x). `shared` are an unlisted shared expert's outputs."""
    y, mail = x.new_empty(x.shape), x.new_empty(len(x) * plan.mail_bytes, dtype=torch.uint8)
    stacks = stacks_arguments(experts)
    addends = [None if tensor is None else dense(tensor) for tensor in (shared, residual)]
    chooser, norm_fields = router_arguments(router, router_norm, tokens), norm or (None, 0.0, 0.0)
    plan.kernel.launch(x.device, plan.grid, chooser, stacks, dense(x), norm_fields, experts.inner, addends, y, mail)
    return y
