"""Tuning the scales of all quantized layers together, so that the model's predictions come close to the original's.

The codes stay as they are. A norm's weight would add nothing, since the scales next to it can do the same. Each step
reads the blocks from the output and decodes them one at a time, forwards and then backwards.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from tailbite.convert.blocks import BlockRunner, batch_tokens
from tailbite.convert.output.shards import ShardWriter
from tailbite.convert.output.work import Work
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.ranks import Ranks
from tailbite.convert.rounded import Weights, decoded, in_place, others, rounded_block
from tailbite.convert.source.driver import Driver, replaced
from tailbite.convert.source.layer import SourceLayer
from tailbite.convert.stash import Stash

STEP_TOKENS = 8192
# Adam's step is this share of a scale, over 2^(1.5 bits): fitted to SmolLM2's best steps at 2 and 4 bits.
_RATE = 0.04
_MOMENTS = 0.9, 0.99
_WARM_UP = 1 / 16  # of the steps
_SAVES = 4
STASH_ON_DEVICE = 2**29  # bytes of a step's hidden states; more wait in a temporary file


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
        with source.loaded_block(index):
            originals.advance(index)

    is_small = originals.hidden[0].nbytes * len(source.blocks) <= STASH_ON_DEVICE
    student = _Student(plan, driver, writer, None if is_small else work.path)
    (held_out, *examples), chance = list(zip(batches, originals.hidden, strict=True)), torch.Generator()
    with source.loaded(source.end_names()):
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


def _scale_names(layers: list[SourceLayer]) -> list[str]:
    return [f"{layer.key}.{side}" for layer in layers for side in ("suh", "svh")]


class _Student:
    """The quantized model with a factor on each scale. The factors are on the host."""

    def __init__(self, plan: ConversionPlan, driver: Driver, writer: ShardWriter, scratch: Path | None) -> None:
        self._plan, self._driver, self._source, self._writer, self._scratch = plan, driver, plan.source, writer, scratch
        sizes = factor_sizes(plan)
        self.state = torch.zeros(3, sum(sizes.values()))  # the factors, and Adam's moments
        self.state[0] = 1
        self._slopes = torch.zeros(sum(sizes.values()), pin_memory=plan.source.device.type == "cuda")
        self._factors, self._slope_of = (
            dict(zip(sizes, each.split(list(sizes.values())), strict=True)) for each in (self.state[0], self._slopes)
        )
        self._stored = writer.read_all(_scale_names(plan.layers))

    def divergence(self, tokens: torch.Tensor, original: torch.Tensor) -> float:
        hidden, head, total = self._forward(tokens, None), self._decoded(self._plan.heads), 0.0
        for piece in self._driver.logit_pieces(hidden):
            with in_place(self._source, head):
                found = self._driver.logits(hidden[piece]).log_softmax(-1, dtype=torch.float32)
            wanted = self._driver.logits(original[piece].to(hidden.device)).log_softmax(-1, dtype=torch.float32)
            total += float(functional.kl_div(found, wanted, reduction="sum", log_target=True))
        return total / tokens.numel()

    def learn(self, tokens: torch.Tensor, original: torch.Tensor, rate: float, step: int) -> None:
        """One step of Adam on the KL from the original, whose last block gave `original`."""
        source = self._source
        self._slopes.zero_()
        with ExitStack() as stack:
            stash = Stash(stack, self._scratch, source.device)
            gradient = self._gradient(self._forward(tokens, stash), original)
            for index in reversed(range(len(source.blocks))):
                weights = self._decoded(source.blocks[index])
                with (
                    source.loaded(others(source, index, weights)),
                    self._sloped(source.blocks[index], weights) as use,
                    use(),
                ):
                    gradient = self._driver.backward(index, stash.pop()[0], tokens, gradient)
                weights.clear()
        if source.device.type == "cuda":
            torch.cuda.synchronize(source.device)  # the slopes are on their way

        factors, mean, square = self.state
        slopes = (self._slopes / factors).nan_to_num_(0, 0, 0)
        mean.lerp_(slopes, 1 - _MOMENTS[0])
        square.lerp_(slopes.square(), 1 - _MOMENTS[1])
        spread = (square / (1 - _MOMENTS[1] ** step)).sqrt_().add_(1e-12)
        factors.addcdiv_(mean, spread, value=-rate / (1 - _MOMENTS[0] ** step))

    def scales(self) -> dict[str, torch.Tensor]:
        """Those that are tuned, with their factors."""
        return {name: self._scaled(name) for name in self._factors}

    def _scaled(self, name: str) -> torch.Tensor:
        scale = self._stored[name].clone()
        if name in self._factors:
            scale[: len(self._factors[name])] *= self._factors[name]
        return scale

    def _decoded(self, layers: list[SourceLayer]) -> Weights:
        scales = {name: self._scaled(name) for name in _scale_names(layers)}
        return decoded(self._plan, layers, scales | self._writer.read_all(f"{layer.key}.trellis" for layer in layers))

    def _forward(self, tokens: torch.Tensor, stash: Stash | None) -> torch.Tensor:
        """The last block's output. Each block's input goes into the stash."""
        source, hidden = self._source, self._driver.embed(tokens)
        for index, layers in enumerate(source.blocks):
            if stash:
                stash.push([hidden])
            weights = self._decoded(layers)
            with rounded_block(source, index, weights):
                hidden = self._driver.block(index, hidden, tokens)
            weights.clear()
        return hidden

    def _gradient(self, hidden: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
        """Of the KL, at the last block's output."""
        gradient, original = torch.empty_like(hidden), original.to(hidden.device, non_blocking=True)
        with self._sloped(self._plan.heads, self._decoded(self._plan.heads)) as use:
            for piece in self._driver.logit_pieces(hidden):
                last = hidden[piece].clone().requires_grad_()
                with torch.enable_grad(), use():
                    found = self._driver.logits(last)
                slope = found.softmax(-1, dtype=torch.float32)
                slope -= self._driver.logits(original[piece]).softmax(-1, dtype=torch.float32)
                found.backward(slope.to(found.dtype))
                assert last.grad is not None
                gradient[piece] = last.grad
        return gradient

    @contextmanager
    def _sloped(
        self, layers: list[SourceLayer], weights: Weights
    ) -> Iterator[Callable[[], AbstractContextManager[None]]]:
        """Yields what puts the weights in place. At the end, the slopes by their scales' logarithms go to the host.

        Each layer's inputs and outputs are multiplied by ones, whose gradients those slopes are. So no gradient of a
        whole matrix is ever formed.
        """
        source, parts = self._source, defaultdict(list)
        names = [name for name in _scale_names(layers) if name in self._factors]
        ones = {
            name: torch.ones(len(self._factors[name]), dtype=source.dtype, device=source.device, requires_grad=True)
            for name in names
        }
        for layer in layers:
            parts[layer.path].append(layer)

        def linear(path: str, x: torch.Tensor) -> torch.Tensor:
            outputs = []
            for layer in parts[path]:
                y = functional.linear(x * ones[f"{layer.key}.suh"], weights[path][layer.start : layer.stop])
                outputs.append(y * ones[f"{layer.key}.svh"] if f"{layer.key}.svh" in ones else y)
            y, bias = torch.cat(outputs, -1) if outputs[1:] else outputs[0], source.model.get_submodule(path).bias
            return y if bias is None else y + bias  # type: ignore[operator]

        yield partial(replaced, {source.model.get_submodule(path): partial(linear, path) for path in parts})
        for name, one in ones.items():
            if one.grad is not None:
                self._slope_of[name].copy_(one.grad.float(), non_blocking=True)
