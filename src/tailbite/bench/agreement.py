"""Whether a model's fused route computes what its own code does, in a prompt and in the steps after it."""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tailbite.bench.results import checked
from tailbite.engine.runner import FusedRunner
from tailbite.families.choice import fused
from tailbite.hosted.forward import Forward
from tailbite.layers.block import Block
from tailbite.layers.decoder import Decoder
from tailbite.memory.sequence import Chunk
from tailbite.memory.sequences import Memory
from tailbite.memory.step import Step

_PROMPT = 136


def error_of_whole(name: str, model: PreTrainedModel) -> float:
    """That of the logits."""
    pieces, own_code = _tokens(model, _PROMPT + 4).split([_PROMPT, *[1] * 4]), Forward(model)
    expected = torch.cat([own_code.logits(piece[None], last=1)[0] for piece in pieces])
    return checked(name, _logits(fused(model), torch.cat(pieces), _PROMPT), expected, 0.03)


def error_by_block(name: str, model: PreTrainedModel, prompt: int = _PROMPT) -> float:
    """The largest of what a block adds to the model's own input for it, or of the logits, at the median token.

    Rounding sends some tokens of a mixture to another expert, after which two whole passes would drift apart. And in
    the logits of a random Gemma, its scaled embedding would hide a wrong block.
    """
    tokens, decoder = _tokens(model, prompt + 16), fused(model)
    inputs, logits = _own_pass(model, tokens)
    outputs = [torch.zeros_like(x) for x in inputs[1:]]
    blocks = map(_LedBlock, decoder.blocks, [None, *inputs[1:]], [*outputs, None])
    found = _logits(replace(decoder, blocks=cast(list[Block], list(blocks))), tokens, prompt)
    errors = [
        _at_median(f"block {number} of {name}", (ours.float() - x)[rows], (theirs.float() - x)[rows])
        for number, (x, ours, theirs) in enumerate(zip(inputs, outputs, inputs[1:], strict=False))
        for rows in (slice(prompt), slice(prompt, None))
    ]
    return max([*errors, _at_median(name, found, logits[prompt - 1 :])])


@dataclass(eq=False)
class _LedBlock:
    """A block that takes its input from `given` and leaves its result in `found`, each with a row for a position."""

    block: Block
    given: Tensor | None
    found: Tensor | None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.block, name)

    def __call__(self, x: Tensor, step: Step, *others: Any) -> Tensor:
        positions = step.positions.long()
        y = self.block(x if self.given is None else self.given[positions].to(x.dtype), step, *others)
        if self.found is not None:
            self.found.index_copy_(0, positions, y.to(self.found.dtype))
        return y


def _tokens(model: PreTrainedModel, count: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (count,)).to(model.device)


def _own_pass(model: PreTrainedModel, tokens: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each block's input, and the logits."""
    inputs: list[Tensor] = []
    layers = model.get_decoder().layers
    hooks = [layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0].clone())) for layer in layers]
    try:
        return inputs, model(tokens[None], use_cache=False).logits[0]
    finally:
        for hook in hooks:
            hook.remove()


def _logits(decoder: Decoder, tokens: Tensor, prompt: int) -> Tensor:
    """After the prompt, and after each token that follows it."""
    memory, found = Memory(decoder.needs(trials=0), bits=16), []
    runner, (sequence,) = FusedRunner(decoder, memory, batch=1, longest=len(tokens)), memory.open(1)
    for piece in tokens.split([prompt, *[1] * (len(tokens) - prompt)]):
        memory.extend([sequence], [end := sequence.length + len(piece)])
        found.append(runner.forward([Chunk(sequence, sequence.length, piece.tolist(), 1, end)], None).clone())
        memory.commit([sequence], [len(piece)])
    return torch.cat(found)


def _at_median(case: str, actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    row = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median(0).indices
    return checked(case, actual[row], expected[row], 0.1)
