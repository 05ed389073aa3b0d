"""Random inputs of the gated delta rule, and what the reference makes of them in float64."""

from itertools import accumulate
from typing import NamedTuple

import torch

from tailbite.recurrent import reference
from tailbite.recurrent.rule import Batch, Gates, Rule, States, Tokens, by_key_head


class Case(NamedTuple):
    rule: Rule
    tokens: Tokens
    gates: Gates
    states: States
    batch: Batch


def random_case(sizes, dtype, device, singles=(), prompts=(), *, idle_rows=0, interleaved=False):
    """`singles` has 1 for each that is live and then 0 for each that is idle; `prompts` has their lengths.

    Idle sequences name seat 0, as a step's do, and a live one holds it. The last seat is nobody's.
    """
    live, heads, key_heads = sum(singles), sizes.heads, sizes.key_heads
    starts = list(accumulate(prompts, initial=live))
    rows, count = max(starts[-1], len(singles)) + idle_rows, live + sum(map(bool, prompts))
    free = torch.randperm(count).tolist()
    seats, prompt_seats = ([free.pop() if length else 0 for length in each] for each in (singles, prompts))
    lists = singles, seats, starts, prompt_seats, prompts
    batch = Batch(*(torch.tensor(each, device=device).int() for each in lists), max(prompts, default=0))

    def random(*shape):
        return torch.randn(shape, device=device)

    convolution = random(2 * key_heads * sizes.key + heads * sizes.value, 1, sizes.taps) / 2
    a_log = torch.linspace(-5, 1, heads, device=device)
    # With a small epsilon the norm would hide a wrong scale, and magnify outputs that are nothing but rounding.
    rule = Rule.of(sizes, convolution, a_log, random(heads), 1 + random(sizes.value) / 4, 1e-3)
    widths = [sizes.key] * 2 + [sizes.group * sizes.value] * 2
    inputs, gates = random(rows, key_heads * sum(widths)).to(dtype), random(rows, 2 * heads).to(dtype)
    inputs[starts[-1] :] = gates[starts[-1] :] = torch.nan
    tokens = Tokens(*by_key_head([inputs], key_heads, widths, interleaved=interleaved))
    gates = Gates(*by_key_head([gates], key_heads, [sizes.group] * 2, interleaved=interleaved))
    states = States(**{name: random(count + 1, *shape) for name, (shape, _) in States.needs(sizes).items()})
    copies = states.recent[..., : 2 * sizes.key].unflatten(1, (key_heads, -1))
    copies[:] = copies[:, :, :1].clone()  # the heads of a group have seen the same queries and keys
    return Case(rule, tokens, gates, states, batch)


def expected(case):
    """The output and the new states. The case's own states stay as they are."""
    rule, tokens, gates, states, batch = case
    states = States(*(each.double() for each in states))
    return reference.advance(rule, Tokens(*(each.double() for each in tokens)), gates, states, batch), states
