"""What a step costs, in plain steps of one request, by a rule that is the same in every run."""

from typing import NamedTuple

from torch import nn

from tailbite.layers.decoder import Decoder
from tailbite.layers.mlp import Branches, LatentMixture, Mixture

_DENSE_EXTRAS = 0.0, 0.06, 0.135, 0.13, 0.22, 0.21, 0.2, 0.19, 0.37


class Costs(NamedTuple):
    row: float  # each after the first
    wait: float  # of a step with drafts that does not run ahead: a GPU then idles until the host has queued the next
    extras: tuple[float, ...] = (0.0,)  # on top, for a step of 1, 2, ... rows; the last serves for more too

    @classmethod
    def of(cls, decoder: Decoder) -> "Costs":
        """On a GPU, 2, 4, 8, 16 and 64 rows count as 1.08, 1.18, 1.31, 1.63 and 2.44 steps of a dense model, about as
        on an H100. For a mixture, whose rows bring other experts, 16 are estimated at 3.1.

        On a CPU with AVX2, 8 rows cost 2.3 steps of a dense model, and 5 rows cost 3.2 of a mixture.
        """
        is_mixture = any(isinstance(block.mlp, Mixture) for block in decoder.blocks)
        if any(_fetches(block.mlp) for block in decoder.blocks):  # a row then costs the copies of its own experts
            return cls(0.7, 0.05)
        if decoder.device.type == "cuda":
            return cls(0.14, 0.25) if is_mixture else cls(0.017, 0.25, _DENSE_EXTRAS)
        if _is_plain(decoder):  # torch takes as long for each of a few rows as for one alone
            return cls(0.3, 1.5)
        return cls(0.55 if is_mixture else 0.18, 0.05)

    def of_step(self, requests: int, depth: int, draft: float, waits: bool = True) -> float:
        """`draft` is the cost of one draft for one request."""
        drafting = self.wait * waits + (depth - 1) * draft * (1 + self.row * (requests - 1)) if depth > 1 else 0
        rows = requests * depth
        return 1 + self.row * (rows - 1) + self.extras[min(rows, len(self.extras)) - 1] + drafting


def _fetches(mlp: object) -> bool:
    if isinstance(mlp, Branches):
        return any(_fetches(each) for _, each, _ in mlp.branches)
    return isinstance(mlp, Mixture | LatentMixture) and mlp.experts.on_host


def _is_plain(decoder: Decoder) -> bool:
    output = getattr(decoder.blocks[0].mixer, "output", None)
    return output is not None and type(output.layers[0]) is nn.Linear
