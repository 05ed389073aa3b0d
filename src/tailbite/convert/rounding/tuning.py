"""Tuning the scales of all quantized layers together, so that the model's predictions come close to the original's.

The codes stay as they are. A norm's weight would add nothing, since the scales next to it can do the same.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.nn import functional

from tailbite.convert.blocks import BlockRunner, batch_tokens
from tailbite.convert.output.shards import ShardWriter
from tailbite.convert.output.work import Work
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.ranks import Ranks
from tailbite.convert.source.driver import Driver, replaced
from tailbite.convert.source.layer import SourceLayer
from tailbite.trellis.linear.tensors import read_layer

STEP_TOKENS = 8192
# Adam's step is this share of a scale, over 2^(1.5 bits): fitted to SmolLM2's best steps at 2 and 4 bits.
_RATE = 0.04
_MOMENTS = 0.9, 0.99
_WARM_UP = 1 / 16  # of the steps
_SAVES = 4


def tune(
    plan: ConversionPlan,
    driver: Driver,
    rows: torch.Tensor,
    ranks: Ranks,
    work: Work,
    writer: ShardWriter,
    advance: Callable[[int, int], None],
) -> tuple[float, float] | None:
    """Rewrite the scales in the output. Returns the KL on rows that were held out, before and after.

    Scales that would raise it are not kept. With too little text to hold any out, nothing is done.
    """
    source, steps = plan.source, plan.effort.tuning_steps
    tall = max(1, min(min(STEP_TOKENS, batch_tokens(source, backward=True)) // rows.shape[1], len(rows) // 8))
    batches = rows[: len(rows) // tall * tall].split(tall)[: steps + 1]
    if len(batches) < 2:
        return None
    advance(0, steps)
    originals = BlockRunner(driver, torch.cat(batches), ranks, batches[0].numel())
    for index in source.in_turn(range(len(source.blocks))):
        with source.loaded(source.names(source.block_paths[index])):
            originals.advance(index)

    student = _Student(plan, driver, writer)
    (held_out, *examples), chance = list(zip(batches, originals.hidden, strict=True)), torch.Generator()
    with student.in_place():
        before, done = student.divergence(*held_out), 0
        if saved := work.load("tuning"):
            done = saved[1]
            student.state.copy_(saved[0]["state"])
        for step in range(done, steps):
            epoch, turn = divmod(step, len(examples))
            order = torch.randperm(len(examples), generator=chance.manual_seed(plan.seed + epoch))
            share = min((step + 1) / math.ceil(steps * _WARM_UP), 1 - step / steps)
            student.learn(*examples[order[turn]], _RATE * 2 ** (-1.5 * plan.target_bits) * share, step + 1)
            if (step + 1) % math.ceil(steps / _SAVES) == 0:
                work.save("tuning", ({"state": student.state}, step + 1))
            advance(step + 1, steps)
        after = student.divergence(*held_out)
    scales = student.scales()
    if not (after < before and all(scale.isfinite().all() for scale in scales.values())):
        return before, before
    writer.write(scales)
    return before, after


def factor_sizes(plan: ConversionPlan) -> dict[str, int]:
    """The scales that are tuned and their lengths, in the order in which the saved state has them."""
    sizes = {}
    for layer in plan.layers:
        sizes[f"{layer.key}.suh"] = layer.inputs
        if layer is not plan.source.head:  # most tokens are too rare for their scales to be learnt
            sizes[f"{layer.key}.svh"] = layer.outputs
    return sizes


class _Student:
    """The quantized model, decoded, with a factor on each row and column of each layer."""

    def __init__(self, plan: ConversionPlan, driver: Driver, writer: ShardWriter) -> None:
        self._driver, self._source = driver, (source := plan.source)
        self._parts: dict[str, list[SourceLayer]] = defaultdict(list)
        self._weights: dict[SourceLayer, torch.Tensor] = {}  # [outputs, inputs]
        self._stored: dict[str, torch.Tensor] = {}  # the scales as they were
        # Finer than bf16, so that a small factor still changes how a product is rounded.
        precise = torch.float16 if source.dtype == torch.bfloat16 else source.dtype
        sizes = factor_sizes(plan)
        for layer in plan.layers:
            self._parts[layer.path].append(layer)
            tensors = {name: writer.read(name).to(source.device) for name in plan.modules[layer.key]}
            weight = read_layer(layer.key, tensors).weight_matrix(precise)
            self._weights[layer] = weight[: layer.inputs, : layer.outputs].T.contiguous()
            self._stored |= {name: tensor for name, tensor in tensors.items() if name in sizes}
        self.state = torch.zeros(3, sum(sizes.values()), device=source.device)  # the factors, and Adam's moments
        self.state[0] = 1
        parts = self.state[0].split(list(sizes.values()))
        self._factors = {name: part.detach().requires_grad_() for name, part in zip(sizes, parts, strict=True)}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Load the rest of the model, and the original's head, around the quantized blocks."""
        source = self._source
        paths = self._parts.keys() - {source.head.path}
        names = [name for name in source.text_names() if name.removesuffix(".weight") not in paths]
        forwards: dict[torch.nn.Module, Callable[..., torch.Tensor]] = {
            source.model.get_submodule(path): partial(self._linear, path) for path in paths
        }
        if source.head in self._weights:
            self._weights[source.head] = self._weights[source.head].to(source.dtype)
        with source.loaded(names), replaced(forwards):
            yield

    def divergence(self, tokens: torch.Tensor, original: torch.Tensor) -> float:
        hidden, total = self._states(tokens)[-1], 0.0
        for piece in self._driver.logit_pieces(hidden):
            found, wanted = (
                x.log_softmax(-1, dtype=torch.float32) for x in self._logits(hidden[piece], original[piece])
            )
            total += float(functional.kl_div(found, wanted, reduction="sum", log_target=True))
        return total / tokens.numel()

    def learn(self, tokens: torch.Tensor, original: torch.Tensor, rate: float, step: int) -> None:
        """One step of Adam on the KL from the original, whose last block gave `original`."""
        states = self._states(tokens)
        hidden = states.pop()
        gradient = torch.empty_like(hidden)
        for piece in self._driver.logit_pieces(hidden):
            last = hidden[piece].clone().requires_grad_()
            with torch.enable_grad():
                found, wanted = self._logits(last, original[piece])
            slope = found.softmax(-1, dtype=torch.float32).sub_(wanted.softmax(-1, dtype=torch.float32))
            found.backward(slope.to(found.dtype))
            assert last.grad is not None
            gradient[piece] = last.grad
        for index in reversed(range(len(states))):
            gradient = self._driver.backward(index, states.pop(), tokens, gradient)

        slopes = torch.cat([torch.zeros_like(f) if f.grad is None else f.grad for f in self._factors.values()])
        for factor in self._factors.values():
            factor.grad = None
        factors, mean, square = self.state
        mean.lerp_(slopes.nan_to_num_(0, 0, 0), 1 - _MOMENTS[0])
        square.lerp_(slopes.square(), 1 - _MOMENTS[1])
        spread = (square / (1 - _MOMENTS[1] ** step)).sqrt_().add_(1e-12)
        factors.addcdiv_(mean, spread, value=-rate / (1 - _MOMENTS[0] ** step))

    def scales(self) -> dict[str, torch.Tensor]:
        def scaled(stored: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
            return (stored * functional.pad(factor.detach(), (0, len(stored) - len(factor)))).half()

        return {name: scaled(self._stored[name], factor) for name, factor in self._factors.items()}

    def _states(self, tokens: torch.Tensor) -> list[torch.Tensor]:
        """Each block's input, and the last one's output."""
        states = [self._driver.embed(tokens)]
        for index in range(len(self._source.blocks)):
            states.append(self._driver.block(index, states[-1], tokens))
        return states

    def _logits(self, hidden: torch.Tensor, original: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The quantized model's and the original's, from their last blocks' outputs."""
        head = self._source.head
        with replaced({self._source.model.get_submodule(head.path): self._head} if head in self._weights else {}):
            found = self._driver.logits(hidden)
        return found, self._driver.logits(original.to(hidden.device))

    def _linear(self, path: str, x: torch.Tensor) -> torch.Tensor:
        weights = [
            self._weights[layer] * self._factors[f"{layer.key}.svh"].outer(self._factors[f"{layer.key}.suh"])
            for layer in self._parts[path]
        ]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return functional.linear(x, weight.to(x.dtype), self._source.model.get_submodule(path).bias)  # type: ignore[arg-type]

    def _head(self, x: torch.Tensor) -> torch.Tensor:
        head = self._source.head
        bias = self._source.model.get_submodule(head.path).bias
        return functional.linear((x * self._factors[f"{head.key}.suh"]).to(x.dtype), self._weights[head], bias)
