"""The launch of serial.cu."""

from functools import cache
from typing import Literal

import torch
from torch import Tensor

from tailbite.recurrent.log import Log
from tailbite.recurrent.rule import Batch, Gates, GateWeights, Rule, Sizes, States, Tokens
from tailbite.runtime.device import card
from tailbite.runtime.launch import Kernel
from tailbite.runtime.nvrtc import Program

THREADS = 256
# The rows whose logs and weights are fetched while the kernel before ends. Later blocks start too late to gain by it.
EARLY_ROWS = 8
_TOKENS, _RECORDS = 5, 5  # in one pass: as many as a step with drafts brings, and goes through again
_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@cache
def kernel(
    sizes: Sizes, dtype: torch.dtype, gate_dtype: torch.dtype, hidden: int, overlap: bool, logs: bool, prompts: bool
) -> Kernel:
    """`hidden` is the width of the input from which it works out the gates, or 0."""
    warps, run = THREADS // 32, 32 if sizes.value % 4 else 128
    tall, wide = -(-sizes.key // 32) * 32, -(-sizes.value // run) * run
    tokens, records = max(_TOKENS * 128 // max(wide, 128), 1) if prompts else 1, _RECORDS * logs
    shared = 4 * (tokens * (2 * tall + (1 + 2 * warps) * wide + 5 * warps + 4) + max(records, 1) * (tall + wide + 4))
    program = Program.of(
        "recurrent/serial.cu", KEY=sizes.key, VALUE=sizes.value, TAPS=sizes.taps, GROUP=sizes.group,
        TYPE=_TYPES.index(dtype), GATE_TYPE=_TYPES.index(gate_dtype), HIDDEN=hidden, THREADS=THREADS,
        EARLY_ROWS=EARLY_ROWS if overlap else 0, SHARED_BYTES=shared, RECORDS=records, PROMPTS=prompts, TOKENS=tokens,
    )  # fmt: skip
    return Kernel(program, "advance", THREADS * (1 + prompts), shared, overlap)


def advance(
    rule: Rule, tokens: Tokens, gates: Gates | GateWeights, states: States, batch: Batch, log: Log | None, out: Tensor,
    part: Literal["singles", "starts", "ends"] = "singles",
) -> None:  # fmt: skip
    """Fills the singles' rows of `out`, or the last `log.undo` rows of each prompt. Idle rows get zeros.

    Prompts that are longer than that first need their "starts", which bring their states up to their first tokens.
    Without such prompts it reads the states and the batch while the kernels ahead still run. So a launch that does not
    overlap must have followed the last write to those, as a step's embedding does.
    """
    x, norm = (gates.x, gates.norm) if isinstance(gates, GateWeights) else (None, None)
    views = [(each, each.stride(0), each.stride(1)) for each in (*tokens, gates.b, gates.a)]
    prompts, overlap = part != "singles", card(out.device).overlaps
    lengths, seats = (batch.prompt_lengths, batch.prompt_seats) if prompts else (batch.lengths, batch.seats)
    hidden, stride = (0, 0) if x is None else (x.shape[1], x.stride(0))
    kernel(rule.sizes, out.dtype, gates.b.dtype, hidden, overlap, log is not None, prompts).launch(
        out.device, (rule.sizes.heads, len(lengths)), views, x, norm.weight if norm else None, stride,
        (float(norm.epsilon), float(norm.offset)) if norm else (0.0, 0.0),
        rule.convolution, rule.rates, rule.biases, rule.norm_weight, rule.epsilon, states, lengths, seats, out,
        (log, log.undo) if log else (None, None, 0), batch.prompt_starts, len(out), int(part == "starts"),
        int(not batch.has_chunks(log.undo if log else 0)),
    )  # fmt: skip
