"""What a conversion reports back."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from tailbite.convert.divergence import Divergence


@dataclass(frozen=True)
class LayerReport:
    key: str
    block: int | None  # None for the head, the embedding and the draft layers
    bits: float
    weights: int  # with padding
    size: int  # bytes, with scales and bias
    error: float  # squared error of the layer's outputs over their energy, on the calibration text
    damping: float  # what was added to the Hessian's diagonal, as a share of its typical entry
    tokens: int  # of the calibration text that reached it: for an expert, those routed to it

    @property
    def kind(self) -> str:
        """The layer's name within its block, such as `q_proj`; all experts' layers of one name are one kind."""
        *_, parent, leaf = "", *self.key.split(".")
        return f"experts.{leaf}" if parent.isdecimal() and ".experts." in self.key else leaf


@dataclass(frozen=True)
class Report:
    folder: Path
    bits: float  # the blocks' mean, over padded weights
    effort: str
    pruned: bool  # whether the tile search was
    calibration_tokens: int
    source_size: int  # bytes of tensors
    size: int
    layers: tuple[LayerReport, ...]
    resumed_blocks: int  # taken over from an interrupted run
    tuned_kl: tuple[float, float] | None  # on calibration rows held out from the tuning, before and after it
    drafts: tuple[LayerReport, ...] = ()  # these two have no calibration, so their errors are those of the weights
    embedding: LayerReport | None = None
    held_out: Divergence | None = None  # from the original, on rows that no stage has learnt from
    drift: tuple[float, ...] = ()  # on those rows, the error of each block's output, as a share of its energy


def by_kind(layers: Sequence[LayerReport]) -> dict[str, list[LayerReport]]:
    kinds = defaultdict(list)
    for layer in layers:
        kinds[layer.kind].append(layer)
    return kinds


def mean_bits(layers: Sequence[LayerReport]) -> float:
    return fmean([layer.bits for layer in layers], [layer.weights for layer in layers])
