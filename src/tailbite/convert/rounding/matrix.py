"""From weight matrices and their Hessians to the tensors of trellis layers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from tailbite.convert.rounding.factors import factor, typical
from tailbite.convert.rounding.scales import GAINS, Scaled, leave_headroom, scale_and_rotate
from tailbite.convert.rounding.wavefront import Rounding, round_together
from tailbite.trellis.format.codebooks import SPREAD
from tailbite.trellis.format.packing import TILE
from tailbite.trellis.format.reference import decode_inner
from tailbite.trellis.format.rotation import BLOCK, padded, rotate
from tailbite.trellis.linear.module import TrellisLinear

DAMPING = 0.025
OUTPUT_DAMPING = 0.2  # gradients have heavy tails and come from fewer tokens, so they are trusted less
_MOST_DOUBTED = 4  # typical inputs' energies
BATCH_BYTES = {"cpu": 2**28, "cuda": 2**32}  # of matrices that are rounded together; a larger one goes alone
_SLAB = 2**23  # weights refitted at a time, which bounds the temporaries of a head


@dataclass(frozen=True)
class RoundingProblem:
    weight: torch.Tensor  # [inputs, outputs]
    hessian: torch.Tensor  # fp32 [inputs, inputs], finite
    output_hessian: torch.Tensor | None  # fp32 [panels, width, width] over the padded outputs, finite
    bits: float
    seed: int
    damping: float = DAMPING
    doubt: float = 0.0  # more of it, which is not for the factorization's sake, and so is not reported


@dataclass(frozen=True)
class Quantized:
    """On the CPU, unless `to` moves it."""

    trellis: torch.Tensor  # int16 [k/16, n/16, 16 * bits]
    suh: torch.Tensor  # fp16 [k]
    svh: torch.Tensor  # fp16 [n]
    codebook: str
    error: float  # |X (W - decoded)|^2 / |X W|^2 over the calibration inputs X
    damping: float  # what was added to the Hessian's diagonal, as a share of its typical entry

    def to(self, device: torch.device) -> "Quantized":
        return replace(self, trellis=self.trellis.to(device), suh=self.suh.to(device), svh=self.svh.to(device))

    def layer(self, bias: torch.Tensor | None = None) -> TrellisLinear:
        """The layer at its padded sizes. bias: [true outputs]."""
        if bias is not None:
            bias = functional.pad(bias.to(self.svh), (0, len(self.svh) - len(bias)))
        return TrellisLinear(self.trellis, self.suh, self.svh, codebook=self.codebook, bias=bias)


def quantize_matrix(
    weight: torch.Tensor,
    hessian: torch.Tensor,
    bits: float,
    codebook: str,
    *,
    seed: int = 0,
    prune: bool = False,
    damping: float = DAMPING,
) -> Quantized:
    """Quantize one matrix [inputs, outputs] by the Hessian of its inputs alone, and leave it on that one's device."""
    (result,) = solve([RoundingProblem(weight, hessian, None, bits, seed, damping)], codebook, prune=prune)
    return result.to(hessian.device)


@torch.no_grad()
def solve(problems: Iterable[RoundingProblem], codebook: str, *, prune: bool) -> list[Quantized]:
    """Round all at once, which keeps a GPU full. No result depends on the others."""
    prepared = [_Prepared(problem, codebook) for problem in problems]
    trellises = round_together([each.hand_over() for each in prepared], codebook, prune=prune)
    return [each.refit(trellis, codebook) for each, trellis in zip(prepared, trellises, strict=True)]


@torch.no_grad()
def sensitivity(problem: RoundingProblem, codebook: str) -> torch.Tensor:
    """The KL that rounding would add, to second order, for each unit of the search's relative squared error."""
    return _Prepared(problem, codebook).cost / 2


def working_bytes(inputs: int, outputs: int) -> int:
    """What `solve` holds for one matrix: weights, target, errors and states, and the Hessian with its factor."""
    return 12 * padded(inputs) * padded(outputs) + 8 * padded(inputs) ** 2


def batches(sizes: Sequence[int], device: torch.device) -> Iterator[slice]:
    """Runs of matrices whose `working_bytes` fit together."""
    start = filled = 0
    for stop, size in enumerate(sizes):
        if filled and filled + size > BATCH_BYTES[device.type]:
            yield slice(start, stop)
            start, filled = stop, 0
        filled += size
    if filled:
        yield slice(start, len(sizes))


class _Prepared:
    """A matrix scaled and rotated, with the feedback for both its sides."""

    def __init__(self, problem: RoundingProblem, codebook: str) -> None:
        weight, hessian, bits = problem.weight, problem.hessian, problem.bits
        self._weight, self._hessian, self._doubt = weight, hessian, problem.doubt
        self._unit = typical(hessian.diagonal())
        spread, outputs = SPREAD[codebook] * GAINS[bits], _OutputSide(weight, problem.output_hessian)
        energy = hessian.diagonal() / self._unit
        floor = problem.doubt / 2 * (1 + energy.clamp(max=_MOST_DOUBTED))  # half goes by each input's own energy
        energy = energy + problem.damping + floor
        generator = torch.Generator().manual_seed(problem.seed)
        scaled = scale_and_rotate(weight, energy, outputs.energy, spread, generator, output_feedback=outputs.feeds_back)

        # A dead row's scale is stored as zero, so its inputs never meet an error.
        live, rows = scaled.live_rows[None], scaled.rows[None]
        floor = functional.pad(floor, (0, rows.shape[1] - len(floor)))[None]
        left = factor(hessian[None], live / self._unit**0.5, rows, problem.damping, floor)
        right, cost, growth = outputs.feedback(scaled)
        leave_headroom(scaled, left.growth * growth, bits, codebook)
        self.cost = left.cost * self._unit * cost * spread**2
        self._rounding: Rounding | None = Rounding(scaled.target, left.lower[0], right, bits)
        self._suh, self._columns, self._ridge = (scaled.rows * scaled.live_rows).half(), scaled.columns, left.ridge

    def hand_over(self) -> Rounding:
        """The large tensors, which are then freed as soon as the rounding is done."""
        rounding, self._rounding = self._rounding, None
        assert rounding is not None
        return rounding

    def refit(self, trellis: torch.Tensor, codebook: str) -> Quantized:
        """Give each column the scale that suits the codes as they came out, and measure what error is left."""
        (inputs, outputs), suh, hessian = self._weight.shape, self._suh, self._hessian
        sums = torch.zeros(2, dtype=torch.float64, device=suh.device)
        step = max(4, _SLAB // (len(suh) * BLOCK)) * BLOCK
        for start in range(0, outputs, step):
            wanted = self._weight[:, start : start + step].float()
            scale = self._columns[start : start + wanted.shape[1]]
            codes = decode_inner(trellis[:, start // TILE : (start + step) // TILE], codebook).float()
            codes = rotate(rotate(codes, dim=0))[:inputs, : len(scale)] * suh[:inputs, None]
            seen_codes, seen_wanted = (hessian @ codes).div_(self._unit), (hessian @ wanted).div_(self._unit)
            damped = seen_codes.add(codes, alpha=self._ridge + self._doubt)
            best = (damped * wanted).sum(0) / (damped * codes).sum(0)
            scale.copy_(torch.where(best.isfinite() & (scale != 0), best, scale).half())
            sums[0] += ((wanted - codes * scale) * (seen_wanted - seen_codes * scale)).sum()
            sums[1] += (wanted * seen_wanted).sum()
        lost, whole = sums.tolist()
        error = max(lost, 0) / whole if whole > 0 else 0.0
        return Quantized(trellis.cpu(), suh.cpu(), self._columns.half().cpu(), codebook, error, self._ridge)


class _OutputSide:
    """What the output Hessian asks of the columns. Padding counts as typical, so no error is steered into it."""

    def __init__(self, weight: torch.Tensor, hessian: torch.Tensor | None) -> None:
        self._hessian, self.feeds_back = hessian, hessian is not None and hessian.shape[1] > 1
        self.energy: torch.Tensor | None = None
        if hessian is not None:
            diagonal = hessian.diagonal(dim1=1, dim2=2).flatten()
            self._live = functional.pad(weight.any(0), (0, len(diagonal) - weight.shape[1]))
            self._unit = typical(diagonal * self._live) * len(diagonal) / self._live.sum().clamp_min(1)
            self.energy = torch.where(self._live, diagonal / self._unit, 1.0) + OUTPUT_DAMPING

    def feedback(self, scaled: Scaled) -> tuple[torch.Tensor | None, torch.Tensor | float, torch.Tensor | float]:
        """R, and the cost and growth of `factors.Factor`."""
        if self._hessian is None:
            return None, 0.0, 1.0
        if not self.feeds_back:
            return None, (self._hessian.flatten() * scaled.columns.square()).sum(), 1.0
        live, columns = (vector.view(len(self._hessian), -1) for vector in (self._live, scaled.columns))
        columns = torch.where(live, columns, (columns.abs().sum() / live.sum()).nan_to_num(1.0))
        right = factor(self._hessian, live / self._unit**0.5, columns, OUTPUT_DAMPING, (~live).float())
        return right.lower, self._unit * right.cost, right.growth
