"""Moving calibration rows through the blocks, one block in memory at a time, and gathering each layer's Hessian."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tailbite.convert.ranks import Ranks
from tailbite.convert.rounding.correction import Correction
from tailbite.convert.rounding.hessian import Hessian
from tailbite.convert.source.driver import Driver
from tailbite.convert.source.layer import SourceLayer
from tailbite.convert.source.model import Source
from tailbite.errors import InputError
from tailbite.runtime.device import free_bytes

_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}  # a CPU's caches like small batches, a GPU's launches large ones
_BATCH_NUMBERS = 2**28  # in the widest activation of a batch
_STATES_ON_CARD = 9 * 2**29  # bytes; more go in the host's memory
_BORROWED = 2  # tokens that every expert sees, for each input of its widest layer


@dataclass
class InputGroup:
    """Layers that read the same input."""

    layers: list[SourceLayer]
    tokens: int  # that reached them, not counting any that an expert borrowed
    sums: Hessian | None
    correction: Correction | None = None  # for their weights; `hessian` solves it
    _mean: torch.Tensor | None = None

    def hessian(self) -> torch.Tensor:
        """fp32 [inputs, inputs]. The sums are freed."""
        if self.sums is not None:
            self._mean, self.sums = self.sums.mean(), None
            if not self._mean.diagonal().isfinite().all():
                raise overflow(self.layers[0])
            if self.correction:
                self.correction.solve(self._mean, self.tokens)
        assert self._mean is not None
        return self._mean


def overflow(layer: SourceLayer) -> InputError:
    return InputError(f"the inputs of {layer.key} overflow or are NaN on the calibration text; check the model")


def batch_tokens(source: Source, *, backward: bool = False) -> int:
    widest = max(layer.outputs for layer in source.layers)
    return min(_BATCH_TOKENS[source.device.type], _BATCH_NUMBERS // widest // (1 + backward))


def states_stay_on_device(size: int, device: torch.device) -> bool:
    return device.type == "cpu" or size <= min(_STATES_ON_CARD, free_bytes(device) / 4)


def by_position(tensor: torch.Tensor, hidden: torch.Tensor, layer: SourceLayer) -> torch.Tensor | None:
    """A layer's inputs or outputs as [rows, tokens, size], if it has one for each of the hidden states."""
    if layer.is_expert or tensor.shape[:-1].numel() != hidden.shape[:2].numel():
        return None
    return tensor.reshape(*hidden.shape[:2], -1)


def emphasis_factors(
    layers: list[SourceLayer], emphasis: Mapping[str, torch.Tensor], device: torch.device
) -> torch.Tensor | None:
    """[first tokens, 1], for the input that these layers share. emphasis: by key, the weights of those tokens."""
    weights = [emphasis[layer.key] for layer in layers if layer.key in emphasis]
    return torch.stack(weights).to(device, non_blocking=True).mean(0).sqrt()[:, None] if weights else None


def emphasized(x: torch.Tensor, factors: torch.Tensor | None, length: int) -> torch.Tensor:
    """x: [..., size], for rows of this length."""
    if factors is not None:
        x = x.reshape(-1, length, x.shape[-1]).clone()
        x[:, : len(factors)] *= factors
    return x


class BlockRunner:
    """Holds the hidden states of this rank's share of the rows. The batches are the same for any number of ranks."""

    def __init__(self, driver: Driver, rows: torch.Tensor, ranks: Ranks, tokens: int, streams: int = 1) -> None:
        """rows: int64 [rows, length]; tokens: in a batch; streams: how many such runners share the device."""
        self._driver, self._source, self._ranks, self.tokens = driver, driver.source, ranks, rows.numel()
        source, batches = driver.source, list(enumerate(rows.split(max(1, tokens // rows.shape[1]))))
        self.numbers = [number for number, _ in ranks.mine(batches)]
        self.batches = [batch for _, batch in ranks.mine(batches)]
        size = rows.numel() * source.state_width * source.dtype.itemsize // ranks.count
        stays = states_stay_on_device(streams * size, source.device)
        self.hidden: list[torch.Tensor] = []  # [rows, length, width] for each batch
        with source.loaded(source.outside_names()):
            for batch in self.batches:
                hidden = driver.embed(batch)
                self.hidden.append(
                    hidden if stays else torch.empty_like(hidden, device="cpu", pin_memory=True).copy_(hidden)
                )

    def advance(self, index: int) -> None:
        """Pass the hidden states through a block, which must be loaded."""
        widest = max((layer.inputs for layer in self._source.blocks[index] if layer.is_expert), default=0)
        with self._driver.borrowing(index, min(1, _BORROWED * widest / self.tokens)):
            for hidden, batch in zip(self.hidden, self.batches, strict=True):
                hidden.copy_(self._driver.block(index, hidden, batch), non_blocking=True)

    def gather(
        self, index: int, emphasis: Mapping[str, torch.Tensor], groups: list[list[SourceLayer]] | None = None
    ) -> list[InputGroup]:
        """`advance`, and sum the Hessians of these groups of layers, or of all, over all ranks."""
        device, groups = self._source.device, self._driver.groups(index) if groups is None else groups
        hessians = {layers[0].path: Hessian(layers[0].inputs, device) for layers in groups}
        leaders = {layers[0].path: layers[0] for layers in groups}
        factors = {layers[0].path: emphasis_factors(layers, emphasis, device) for layers in groups}

        def see(path: str, x: torch.Tensor) -> None:
            hessians[path].add(emphasized(x, factors[path], self.hidden[0].shape[1]))

        with self._driver.watching(leaders.values(), see):
            self.advance(index)
        routed: dict[str, int] = {}
        for path, experts in self._source.experts(index).items():
            self._ranks.add_up(counts := experts.routed.to(device, copy=True))
            routed |= {f"{path}.{number}": count for number, count in enumerate(counts.tolist())}
        return [
            self._group(layers, hessians[layers[0].path], routed.get(layers[0].path.rpartition(".")[0], self.tokens))
            for layers in groups
        ]

    def gather_head(self) -> InputGroup:
        """Once every block has been run. The hidden states are used up."""
        source = self._source
        hessian = Hessian(source.head.inputs, source.device)
        with source.loaded(source.outside_names()):
            for hidden in self.hidden:
                hessian.add(self._driver.head_inputs(hidden))
        self.hidden.clear()
        return self._group([source.head], hessian, self.tokens)

    def _group(self, layers: list[SourceLayer], hessian: Hessian, tokens: int) -> InputGroup:
        self._ranks.add_up(hessian.sums)
        return InputGroup(layers, tokens, hessian)
