"""The gated delta rule, by the kernels of the device that holds its tokens."""

import torch
from torch import Tensor

from tailbite.recurrent import serial
from tailbite.recurrent.log import Log
from tailbite.recurrent.rule import Batch, Gates, GateWeights, Rule, States, Tokens
from tailbite.rowwise.kernels import is_aligned


def takes_weights(x: Tensor, weights: list[Tensor], batch: Batch, log: Log | None = None) -> bool:
    """Whether `advance` can work out the gates from x and these weights."""
    types = (torch.float16, torch.bfloat16) if x.is_cuda else (torch.float32,)
    fitting = all(each.dtype == x.dtype and is_aligned(each) for each in (x, *weights))
    return (
        fitting
        and x.dtype in types
        and not (batch.has_chunks(log.undo if log else 0) if x.is_cuda else len(batch.prompt_seats))
    )


def advance(
    rule: Rule, tokens: Tokens, gates: Gates | GateWeights, states: States, batch: Batch, log: Log | None = None
) -> Tensor:
    """As `reference.advance`."""
    if tokens.q.is_cuda:
        return advance_on_gpu(rule, tokens, gates, states, batch, log)
    from tailbite.recurrent import cpu  # brings in numba

    if isinstance(gates, Gates):
        gates = Gates(*(each.float() for each in gates))
    return cpu.advance(rule, Tokens(*(each.float() for each in tokens)), gates, states, batch, log).to(tokens.q.dtype)


def advance_on_gpu(
    rule: Rule, tokens: Tokens, gates: Gates | GateWeights, states: States, batch: Batch, log: Log | None = None
) -> Tensor:
    out = tokens.q.new_empty(len(tokens.q), rule.sizes.heads * rule.sizes.value)
    if len(batch.lengths):  # first, since the rows of idle singles may be a prompt's
        serial.advance(rule, tokens, gates, states, batch, log, out)
    if batch.has_chunks(log.undo if log else 0):
        from tailbite.recurrent import prompts  # brings in Triton

        assert isinstance(gates, Gates)
        if log:
            serial.advance(rule, tokens, gates, states, batch, log, out, "starts")
        prompts.advance(rule, tokens, gates, states, batch, out, log.undo if log else 0)
    if log and len(batch.prompt_seats):
        serial.advance(rule, tokens, gates, states, batch, log, out, "ends")
    return out
