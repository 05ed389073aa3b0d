"""The launches of chunks.py, and their scratch memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from tailbite.recurrent import chunks
from tailbite.recurrent.rule import Batch, Gates, Rule, Sizes, States, Tokens
from tailbite.runtime.device import Card, card
from tailbite.runtime.triton_launch import Launch, Strided, strided

_WARPS, _TILE = 4, 32  # the tile is the tokens of a block of `convolve` and of `finish`


class Tiling(NamedTuple):
    chunk: int
    columns: int  # this and the next are those of `scan`
    stages: int


def _block(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


def tiling(sizes: Sizes, dtype: torch.dtype, card: Card) -> Tiling:
    if dtype == torch.float32 or sizes.key > 128:
        return Tiling(chunk=16, columns=16, stages=1)
    if card.is_hopper:
        return Tiling(chunk=64, columns=64, stages=3)
    return Tiling(chunk=64, columns=32, stages=2)


def plan(
    rule: Rule, tokens: Tokens, gates: Gates, states: States, batch: Batch, out: Tensor, tiling: Tiling, undo: int = 0
) -> list[Launch]:
    sizes, rows, prompts, chunk = rule.sizes, len(out), len(batch.prompt_seats), tiling.chunk
    key_block, value_block, tap_block = _block(sizes.key), _block(sizes.value), 1 << (sizes.taps - 1).bit_length()
    tile, columns = max(_TILE, tap_block), min(tiling.columns, value_block)
    settings = chunks.Settings(
        *sizes, key_block, value_block, tap_block, tile, chunk, chunk.bit_length() - 1, columns, tiling.stages, undo
    )
    count = rows // chunk + prompts
    scratch = [out.new_empty(sizes.key_heads, rows, key_block) for _ in range(2)]
    scratch += [out.new_empty(sizes.heads, rows, width) for width in (value_block, chunk, chunk)]
    scratch.append(out.new_empty(sizes.heads, count, 2, chunk, dtype=torch.float32))
    fields = (
        *map(strided, (*tokens, *gates, rule.convolution)), rule.rates, rule.biases, Strided(rule.norm_weight, 0),
        rule.epsilon, *map(strided, states), batch.prompt_starts, batch.prompt_seats, prompts, rows,
        *map(strided, scratch), strided(out.view(rows, sizes.heads, sizes.value)),
    )  # fmt: skip
    arguments = chunks.Arguments._make(fields)
    parts, runs = 2 * sizes.key_heads + sizes.heads, value_block // columns
    return [
        Launch(chunks.convolve, (parts, rows // tile + prompts, 1), arguments, settings, _WARPS),
        Launch(chunks.solve, (sizes.heads, count, 1), arguments, settings, _WARPS),
        Launch(chunks.scan, (runs, sizes.heads, prompts), arguments, settings, _WARPS, tiling.stages),
        Launch(chunks.finish, (sizes.heads, -(-rows // tile), 1), arguments, settings, _WARPS),
    ]


def advance(rule: Rule, tokens: Tokens, gates: Gates, states: States, batch: Batch, out: Tensor, undo: int) -> None:
    """Fills the rows of `out` from the first prompt's on, with zeros for those that are idle.

    It leaves out the last `undo` tokens of each prompt, whose rows then hold anything.
    """
    facts = card(out.device)
    for launch in plan(rule, tokens, gates, states, batch, out, tiling(rule.sizes, out.dtype, facts), undo):
        launch.run(out.device, facts)
