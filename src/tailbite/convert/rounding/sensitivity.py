"""How the whole model's KL depends on each layer's outputs, measured with one block in memory at a time.

Some rows go forwards through the model, and each block's input is put aside. A random vector whose covariance is the
Hessian of the KL at the logits then goes backwards. Its second moment at a layer's outputs is the KL's Hessian there.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from tailbite.convert.blocks import BlockRunner, batch_tokens, by_position, overflow
from tailbite.convert.output.work import Piece
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.ranks import Ranks
from tailbite.convert.rounding.hessian import OutputHessian
from tailbite.convert.rounding.matrix import RoundingProblem, sensitivity
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.layer import SourceLayer
from tailbite.convert.stash import Stash
from tailbite.trellis.format.rotation import BLOCK

# Later tokens attend to a row's first ones so much that, in SmolLM2's values, those weigh up to 20000 times as much.
# They count in the input Hessian by their weight, and are left out of the output Hessian, which they would swamp.
_FIRST_TOKENS = 16
_LEAST_EMPHASIS, _MOST_EMPHASIS = 2**-4, 2**16
_STASHED_WHOLE = 2**36  # bytes of all blocks' inputs


class Measured:
    """What was found for one block, or for the head."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors = tensors
        names = (name.removesuffix(".emphasis") for name in self._tensors if name.endswith(".emphasis"))
        self.emphasis = {key: self._tensors[f"{key}.emphasis"] for key in names}

    def covers(self, layers: list[SourceLayer]) -> bool:
        """What an earlier release saved may have other layers, or other names for them."""
        return all(f"{layer.key}.spread" in self._tensors for layer in layers)

    def output_hessian(self, key: str, device: torch.device) -> torch.Tensor:
        spread, correlation = (
            self._tensors[f"{key}.{name}"].to(device, non_blocking=True) for name in ("spread", "correlation")
        )
        return correlation.float().mul_(spread[:, None]).mul_(spread[:, :, None])


def panel_limit(plan: ConversionPlan, layer: SourceLayer) -> int:
    """Experts see too few tokens for more than the diagonal, and a head is too wide.

    The channels of queries and keys are so alike that even a sparing effort's tokens show it.
    """
    if plan.effort.sparing and layer.key.endswith((".q_proj", ".k_proj")):
        return max(plan.effort.panel, BLOCK)
    return 1 if layer.is_expert or layer is plan.source.head else plan.effort.panel


def stashed_runs(blocks: int, size: int) -> list[range]:
    """The runs of blocks whose inputs, of `size` bytes each, are on disk together. Of earlier runs only the first's is.

    All runs but the last go forwards twice, which gives the same numbers, so only a large model has several.
    """
    span = blocks if blocks * size <= _STASHED_WHOLE else math.ceil(blocks**0.5)
    return [range(first, min(first + span, blocks)) for first in range(0, blocks, span)]


def measure(
    plan: ConversionPlan,
    driver: Driver,
    rows: torch.Tensor,
    ranks: Ranks,
    scratch: Path,
    advance: Callable[[int, int], None],
) -> Iterator[tuple[int, Piece]]:
    """The pieces of `Measured`: the head's, which is numbered after the blocks, then each block's from the last.

    The blocks' inputs wait in a temporary file in `scratch`.
    """
    source, count = plan.source, len(plan.source.blocks)
    runner = BlockRunner(driver, rows, ranks, batch_tokens(source, backward=True))
    runs = stashed_runs(count, rows.numel() * source.state_width * source.dtype.itemsize)

    def forwards(index: int, *, stashing: bool) -> None:
        if stashing:
            stash.push(runner.hidden)
        with source.loaded_block(index):
            runner.advance(index)

    with ExitStack() as stack:
        stash = Stash(stack, scratch, source.device)
        for index in source.in_turn(range(count)):
            advance(index, 4 * count)
            forwards(index, stashing=index in runs[-1] or any(index == run.start for run in runs))

        head = _Moments(plan, [source.head], rows.shape)
        with source.loaded(source.end_names()):
            seeds = [zlib.crc32(str(number).encode(), plan.seed) for number in runner.numbers]
            gradients = [_probe(driver, hidden, head, seed) for hidden, seed in zip(runner.hidden, seeds, strict=True)]
        yield count, (head.finish(ranks), {})

        for run in reversed(runs):
            if run is not runs[-1]:
                runner.hidden = stash.pop()
                for index in source.in_turn(run):
                    forwards(index, stashing=True)
            for index in source.in_turn(reversed(run)):
                runner.hidden, moments = stash.pop(), _Moments(plan, source.blocks[index], rows.shape)
                with source.loaded_block(index):
                    for number, hidden in enumerate(runner.hidden):
                        with driver.watching(source.blocks[index], partial(moments.watch, hidden), outputs=True):
                            gradients[number] = driver.backward(
                                index, hidden, runner.batches[number], gradients[number]
                            )
                    tensors = moments.finish(ranks)
                costs = _costs(plan, runner, index, Measured(tensors), ranks) if plan.effort.weighs_rates else {}
                yield index, (tensors, costs)
                advance(4 * count - 3 * index, 4 * count)


def _probe(driver: Driver, hidden: torch.Tensor, head: "_Moments", seed: int) -> torch.Tensor:
    """A random gradient at the last block's output."""
    source = driver.source
    generator = torch.Generator(source.device).manual_seed(seed)
    gradient = torch.empty_like(hidden, device=source.device)
    for piece in driver.logit_pieces(hidden):
        states = hidden[piece].to(source.device, copy=True).requires_grad_()
        with torch.enable_grad(), driver.watching([source.head], partial(head.watch, None), outputs=True):
            logits = driver.logits(states)
        # Its covariance is diag(p) - p p', as with a sampled token's gradient, but its tails are lighter.
        p = logits.softmax(-1, dtype=torch.float32)
        probe = torch.empty_like(p).bernoulli_(generator=generator).mul_(2).sub_(1).mul_(p.sqrt())
        probe.addcmul_(p, probe.sum(-1, keepdim=True), value=-1)
        (gradient[piece],) = torch.autograd.grad(logits, states, probe.to(logits.dtype))
    return gradient


def _costs(plan: ConversionPlan, runner: BlockRunner, index: int, measured: Measured, ranks: Ranks) -> dict[str, float]:
    source, keys = plan.source, [layer.key for layer in plan.source.blocks[index]]
    with source.loaded_block(index):
        groups, mine = runner.gather(index, measured.emphasis), set(ranks.mine(keys))
    totals = torch.zeros(len(keys), dtype=torch.float64, device=source.device)
    costs = dict(zip(keys, totals, strict=True))
    while groups:
        group = groups.pop()
        for layer in (layer for layer in group.layers if layer.key in mine):
            hessians = group.hessian(), measured.output_hessian(layer.key, source.device)
            problem = RoundingProblem(source.weight(layer), *hessians, plan.rates[layer.key], plan.layer_seed(layer))
            costs[layer.key] += sensitivity(problem, plan.codebook)
    ranks.add_up(totals)
    return dict(zip(keys, totals.nan_to_num().tolist(), strict=True))


def _tempered(gradients: torch.Tensor) -> torch.Tensor:
    """[..., size], with the same energy in all, but less of it in the few tokens that would otherwise decide a sum."""
    energy = torch.linalg.vector_norm(gradients, dim=-1, keepdim=True, dtype=torch.float32).square()
    weights = (energy / energy.mean() + 0.1).rsqrt()
    weights *= energy.sum() / (weights * energy).sum()
    return gradients * weights.sqrt().nan_to_num(1.0).to(gradients.dtype)


class _Moments:
    """The sums over the gradients at some layers' outputs."""

    def __init__(self, plan: ConversionPlan, layers: list[SourceLayer], shape: torch.Size) -> None:
        device, (self._rows, self._length) = plan.source.device, shape
        self._first = min(_FIRST_TOKENS, self._length // 4)
        self._wary = plan.effort.wary
        self._parts: dict[str, list[SourceLayer]] = defaultdict(list)
        for layer in layers:
            self._parts[layer.path].append(layer)
        self._hessians = {layer: OutputHessian(layer.outputs, panel_limit(plan, layer), device) for layer in layers}
        self._energies = torch.zeros(len(layers), self._first, dtype=torch.float64, device=device)
        self._energy = dict(zip(layers, self._energies, strict=True))

    def watch(self, hidden: torch.Tensor | None, path: str, output: torch.Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(self._add, hidden, path))

    def _add(self, hidden: torch.Tensor | None, path: str, gradient: torch.Tensor) -> None:
        for layer in self._parts[path]:
            own = gradient[..., layer.start : layer.stop]
            if hidden is not None and (ordered := by_position(own, hidden, layer)) is not None:
                self._energy[layer] += ordered[:, : self._first].float().square().sum((0, 2))
                own = _tempered(ordered[:, self._first :]) if self._wary else ordered[:, self._first :]
            self._hessians[layer].add(own)

    def finish(self, ranks: Ranks) -> dict[str, torch.Tensor]:
        ranks.add_up(self._energies)
        tensors, wholes = {}, []
        for layer, energy in self._energy.items():
            ranks.add_up(sums := self._hessians.pop(layer).sums)
            hessian = sums.float() / (self._rows * (self._length - self._first))
            spread = tensors[f"{layer.key}.spread"] = hessian.diagonal(dim1=1, dim2=2).sqrt()
            tensors[f"{layer.key}.correlation"] = (hessian / spread[:, None] / spread[:, :, None]).nan_to_num().half()
            wholes.append(spread.square().sum())
            emphasis = energy.float() / (self._rows * wholes[-1])
            tensors[f"{layer.key}.emphasis"] = emphasis.clamp(_LEAST_EMPHASIS, _MOST_EMPHASIS)
        totals = torch.stack([torch.stack(wholes), self._energies.sum(1).float()], 1).tolist()
        for layer, (whole, first) in zip(self._energy, totals, strict=True):
            if not whole + first < torch.inf:
                raise overflow(layer)
            if not (whole and first):
                del tensors[f"{layer.key}.emphasis"]
        return tensors
