"""What a step costs, in plain steps of one request, by a rule that is the same in every run."""

from typing import NamedTuple

from torch import nn

from tailbite.layers.decoder import Decoder
from tailbite.layers.mlp import Mixture


class Costs(NamedTuple):
    row: float  # each after the first
    wait: float  # of any step that checks drafts; a GPU idles after it until the host has queued the next

    @classmethod
    def of(cls, decoder: Decoder) -> "Costs":
        """On an H100, 16 rows cost 1.6 steps of a dense model and 3.1 of a mixture, whose rows bring other experts.

        On a CPU with AVX2, 8 rows cost 2.3 steps of a dense model, and 5 rows cost 3.2 of a mixture.
        """
        is_mixture = any(isinstance(block.mlp, Mixture) for block in decoder.blocks)
        if decoder.device.type == "cuda":
            return cls(0.14 if is_mixture else 0.04, 0.15)
        if _is_plain(decoder):  # torch takes as long for each of a few rows as for one alone
            return cls(0.3, 1.5)
        return cls(0.55 if is_mixture else 0.18, 0.05)

    def of_step(self, requests: int, depth: int, draft: float) -> float:
        """`draft` is the cost of one draft for one request."""
        drafting = self.wait + (depth - 1) * draft * (1 + self.row * (requests - 1)) if depth > 1 else 0
        return 1 + self.row * (requests * depth - 1) + drafting


def _is_plain(decoder: Decoder) -> bool:
    output = getattr(decoder.blocks[0].mixer, "output", None)
    return output is not None and type(output.layers[0]) is nn.Linear
