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
EARLY_ROWS = 8  # whose states are fetched while the kernel before ends; later blocks start too late to gain by it
_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@cache
def kernel(
    sizes: Sizes, dtype: torch.dtype, gate_dtype: torch.dtype, weights: bool, overlap: bool, logs: bool, prompts: bool
) -> Kernel:
    warps, run = THREADS // 32, 32 if sizes.value % 4 else 128
    shared = 4 * (2 * warps * -(-sizes.value // run) * run + sizes.channels + sizes.value + 3 * warps)
    program = Program.of(
        "recurrent/serial.cu", KEY=sizes.key, VALUE=sizes.value, TAPS=sizes.taps, GROUP=sizes.group,
        TYPE=_TYPES.index(dtype), GATE_TYPE=_TYPES.index(gate_dtype), WEIGHTS=weights, THREADS=THREADS,
        EARLY_ROWS=EARLY_ROWS if overlap else 0, SHARED_BYTES=shared, LOGS=logs, PROMPTS=prompts,
    )  # fmt: skip
    return Kernel(program, "advance", THREADS, shared, overlap)


def advance(
    rule: Rule, tokens: Tokens, gates: Gates | GateWeights, states: States, batch: Batch, log: Log | None, out: Tensor,
    part: Literal["singles", "starts", "ends"] = "singles",
) -> None:  # fmt: skip
    """Fills the singles' rows of `out`, with zeros for those that are idle, or the last `log.undo` rows of each prompt.

    Prompts that are longer than that first need their "starts", which bring their states up to their first tokens.
    """
    x, norm = (gates.x, gates.norm) if isinstance(gates, GateWeights) else (None, None)
    views = [(each, each.stride(0), each.stride(1)) for each in (*tokens, gates.b, gates.a)]
    prompts, overlap = part != "singles", card(out.device).is_hopper
    lengths, seats = (batch.prompt_lengths, batch.prompt_seats) if prompts else (batch.lengths, batch.seats)
    kernel(rule.sizes, out.dtype, gates.b.dtype, x is not None, overlap, log is not None, prompts).launch(
        out.device, (rule.sizes.heads, len(lengths)), views, x, norm.weight if norm else None,
        (0, 0) if x is None else (x.stride(0), x.shape[1]),
        (float(norm.epsilon), float(norm.offset)) if norm else (0.0, 0.0),
        rule.convolution, rule.rates, rule.biases, rule.norm_weight, rule.epsilon, states, lengths, seats, out,
        (log, log.undo, batch.prompt_starts, int(part == "starts")) if log else (),
    )  # fmt: skip
