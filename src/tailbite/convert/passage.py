"""The calibration rows' way through the model while it is rounded: which layers go together, and what they see."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial

import torch

from tailbite.convert.blocks import BlockRunner, InputGroup, batch_tokens, emphasis_factors, emphasized
from tailbite.convert.plan import ConversionPlan
from tailbite.convert.ranks import Ranks
from tailbite.convert.rounded import Weights, decoded, in_place, rounded_block
from tailbite.convert.rounding.correction import Correction
from tailbite.convert.rounding.hessian import Hessian
from tailbite.convert.source.coarse import coarsely_loaded
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.layer import SourceLayer

Tensors = Mapping[str, torch.Tensor]


class Passage:
    """Through the original model. No layer depends on how the others are rounded, so a block is a single stage."""

    def __init__(self, driver: Driver, original: BlockRunner) -> None:
        self._driver, self._source, self._original = driver, driver.source, original

    def stages(self, index: int, emphasis: Tensors) -> Iterator[list[InputGroup]]:
        """Go through a block. Each stage's layers are to be rounded, and handed to `take`, before the next."""
        with self._loaded(index):
            stage = self._original.gather(index, emphasis)
        yield stage

    def take(self, layers: list[SourceLayer], tensors: Tensors) -> None:
        pass

    def skip(self, index: int, saved: Callable[[], Tensors]) -> None:
        """Go through a block that an earlier run finished."""
        with self._loaded(index):
            self._original.advance(index)

    def head(self) -> InputGroup:
        return self._original.gather_head()

    def _loaded(self, index: int) -> AbstractContextManager[None]:
        return self._source.loaded_block(index)


class CoarsePassage(Passage):
    """The same in less time, on a CPU's integer products."""

    def _loaded(self, index: int) -> AbstractContextManager[None]:
        source = self._source
        return coarsely_loaded(source, source.block_names(index), source.blocks[index])


class CorrectingPassage(Passage):
    """Through the original and the rounded model side by side, so that each layer can make up for the difference."""

    def __init__(self, plan: ConversionPlan, driver: Driver, rows: torch.Tensor, ranks: Ranks) -> None:
        start = partial(BlockRunner, driver, rows, ranks, batch_tokens(plan.source), streams=2)
        super().__init__(driver, start())
        self._plan, self._ranks, self._rounded = plan, ranks, start()
        self._weights: Weights = {}  # of the present block's layers that are rounded

    def stages(self, index: int, emphasis: Tensors) -> Iterator[list[InputGroup]]:
        """In the order in which they run. Experts come last and uncorrected: the models send them different tokens."""
        with self._loaded(index):
            groups = self._driver.groups(index, as_called=True)
            dense = [layers for layers in groups if not layers[0].is_expert]
            writers = self._driver.writers(index, [layers[0] for layers in dense if len(layers) == 1])
        for layers in dense:
            earlier = [writer for writer in writers if writer.path in self._weights] if layers[0] in writers else None
            with self._loaded(index):
                stage = [self._gather(index, layers, earlier, emphasis)]
            yield stage
        with self._loaded(index):
            stage = self._original.gather(index, emphasis, [layers for layers in groups if layers[0].is_expert])
        if stage:
            yield stage
        self._follow(index)

    def take(self, layers: list[SourceLayer], tensors: Tensors) -> None:
        self._weights |= decoded(self._plan, layers, tensors)

    def skip(self, index: int, saved: Callable[[], Tensors]) -> None:
        super().skip(index, saved)
        self.take(self._source.blocks[index], saved())
        self._follow(index)

    def head(self) -> InputGroup:
        self._original.hidden.clear()
        return self._rounded.gather_head()

    def _follow(self, index: int) -> None:
        with rounded_block(self._source, index, self._weights):
            self._rounded.advance(index)
        self._weights = {}

    def _gather(
        self,
        index: int,
        layers: list[SourceLayer],
        earlier: list[SourceLayer] | None,
        emphasis: Tensors,
    ) -> InputGroup:
        """earlier: if the layer adds to the residual stream, those that did so before it."""
        layer, device, original = layers[0], self._source.device, self._original
        by_outputs = earlier is not None or (len(layers) == 1 and layer.outputs < layer.inputs)
        weight = self._source.model.get_parameter(f"{layer.path}.weight")[layer.start : layer.stop]
        hessian = Hessian(layer.inputs, device)
        correction = Correction(layer.inputs, layer.outputs if by_outputs else None, device)
        factors = emphasis_factors(layers, emphasis, device)
        for number, tokens, *states in zip(
            original.numbers, original.batches, original.hidden, self._rounded.hidden, strict=True
        ):
            wanted, wanted_stream = self._inputs(index, layer, earlier, states[0], tokens)
            with in_place(self._source, self._weights):
                x, stream = self._inputs(index, layer, earlier, states[1], tokens)
            shortfall = (wanted - x) @ weight.T if by_outputs else wanted - x
            if earlier is not None:
                shortfall += (wanted_stream - stream).view_as(shortfall)
            x, shortfall = (emphasized(each, factors, tokens.shape[1]) for each in (x, correction.limited(shortfall)))
            hessian.add(x)
            correction.add(number, x, shortfall)
            del wanted, x, shortfall
        self._ranks.add_up(hessian.sums)
        self._ranks.add_up(correction.sums)
        return InputGroup(layers, original.tokens, hessian, correction)

    def _inputs(
        self,
        index: int,
        layer: SourceLayer,
        earlier: list[SourceLayer] | None,
        hidden: torch.Tensor,
        tokens: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The layer's inputs, and the residual stream with the outputs of the `earlier` layers."""
        parts = [hidden.to(self._source.device, non_blocking=True)]
        with self._driver.watching(
            earlier or (), lambda _, y: parts.append(y.reshape_as(hidden).clone()), outputs=True
        ):
            x = self._driver.inputs_of(layer, index, parts[0], tokens)
        return x, sum(parts[1:], parts[0])
