"""How much work each level of effort spends."""

from dataclasses import dataclass, replace

import torch

from tailbite.errors import InputError

TOKENS_AN_INPUT = 4  # with fewer, the rounding hides its error in directions that the text happens to miss
_SHORT_ROW, _FEWEST_WRITTEN = 256, 4096  # tokens


@dataclass(frozen=True)
class Effort:
    name: str
    prune: bool  # whether the tile search may drop unpromising paths
    length: int  # tokens in a calibration row
    rows: int  # taken from a file
    written_rows: int  # written by the model, which costs more a token
    piece: int  # tokens written in one go; a step of a GPU takes the same time for any batch
    probed_rows: int  # that also go backwards through the model, for the output Hessians
    panel: int = 1  # the widest diagonal block of an output Hessian
    weighs_rates: bool = False  # whether bits go where they measurably save the most KL
    corrects: bool = False  # whether each layer makes up for the errors of those before it
    tuning_steps: int = 0
    wary: bool = False  # whether the Hessians allow for text that is unlike the calibration's
    sparing: bool = False  # whether it makes do with the fewest tokens, as `fast` does on a CPU, where they are dear
    coarse: bool = False  # whether the rows pass the blocks on the rounded weights that wrote them

    def for_writing(self, widest: int) -> "Effort":
        """As it is spent on a model that writes its own text, and whose widest layer has so many inputs."""
        if not self.sparing or self.length <= _SHORT_ROW:
            return self
        tokens = min(self.written_rows * self.length, max(TOKENS_AN_INPUT * widest, _FEWEST_WRITTEN))
        rows, probed = -(-tokens // _SHORT_ROW), self.probed_rows * self.length // 2 // _SHORT_ROW
        return replace(self, length=_SHORT_ROW, written_rows=rows, probed_rows=probed, coarse=True)

    def doubt(self, inputs: int, tokens: int) -> float:
        """More damping for a Hessian of so many inputs. The fewer its tokens, the more of it is chance."""
        return min(2 * inputs / tokens, 1.0) if self.sparing else 0.0


PRUNING_COST = "adds about 10% to the squared error"  # on Gaussian tiles

_FAST = Effort("fast", prune=True, length=1024, rows=24, written_rows=12, piece=128, probed_rows=2)
_NORMAL = Effort("normal", prune=False, length=2048, rows=250, written_rows=128, piece=256, probed_rows=16, panel=128)
_BEST = replace(
    _NORMAL, name="best", written_rows=240, probed_rows=64, panel=2048, weighs_rates=True, corrects=True,
    tuning_steps=64, wary=True,
)  # fmt: skip
EFFORTS = {effort.name: effort for effort in (_FAST, _NORMAL, _BEST)}


def choose_effort(name: str | None, device: torch.device) -> Effort:
    if name is None:
        name = "fast" if device.type == "cpu" else "normal"
    if name not in EFFORTS:
        raise InputError(f"there is no effort {name!r}; choose fast, normal or best")
    return replace(EFFORTS[name], sparing=name == "fast" and device.type == "cpu")
