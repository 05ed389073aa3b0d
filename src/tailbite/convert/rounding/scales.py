"""Signs and scales that turn a weight matrix into what the trellis codes best: Gaussian noise of one spread."""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional

from tailbite.trellis.format.codebooks import SPREAD
from tailbite.trellis.format.rotation import BLOCK, padded, rotate

_FLOOR = 1 / 64  # no channel's scale is below this share of the mean, so that all of them fit fp16 together
_SUMMED_AT_ONCE = 2**24
_WITH_FEEDBACK, _WITHOUT_FEEDBACK = 0.125, 0.25  # see `_channel_scales`

# By rate, the spread at which Gaussian tiles are coded best, as a share of the codebook's own. It falls as the rate
# rises, because clipping at the codebook's ends comes to outweigh the rounding. All three codebooks agree on it.
GAINS = {1: 1.1, 1.5: 1.03, 2: 0.98, 2.5: 0.95, 3: 0.92, 3.5: 0.89, 4: 0.87, 5: 0.84, 6: 0.81, 7: 0.74, 8: 0.7}


@dataclass
class Scaled:
    """weight = diag(rows) P target P diag(columns), with all sizes padded."""

    target: torch.Tensor  # fp32 [k, n]
    rows: torch.Tensor  # fp32 [k]; of a typical size where the row is dead
    columns: torch.Tensor  # fp32 [n]; zero where the column is
    live_rows: torch.Tensor  # bool [k]: neither padding nor all zero


def scale_and_rotate(
    weight: torch.Tensor,
    energy: torch.Tensor,
    output_energy: torch.Tensor | None,
    spread: float,
    generator: torch.Generator,
    *,
    output_feedback: bool,
) -> Scaled:
    """weight: [inputs, outputs]. The energies are the diagonals of the damped Hessians: fp32 [inputs], and [n].

    The target comes out with the RMS `spread`.
    """
    inputs, outputs = weight.shape
    target = torch.zeros(padded(inputs), padded(outputs), device=weight.device)
    target[:inputs, :outputs] = weight
    size = _rms(target, 0)
    live_columns = size > 0
    if output_energy is None:
        columns = _relative(size, live_columns)
    else:
        power = _WITH_FEEDBACK if output_feedback else _WITHOUT_FEEDBACK
        columns = _channel_scales(size, output_energy, live_columns, power)
    target /= columns
    size = _rms(target, 1)
    live_rows = size > 0
    rows = _channel_scales(size, functional.pad(energy, (0, len(size) - inputs)), live_rows, _WITH_FEEDBACK)
    target /= rows[:, None]
    # A rotation keeps the energy of its 128 channels, so each such block is brought to the codebook's range. Dead
    # columns are filled with noise, which their scale of zero hides: they then neither cost nor gain any accuracy.
    size = _block_rms(_rms(target, 0), live_columns)
    columns *= size / size.mean()
    target /= size / size.mean()
    size = _rms(target, 1) / live_columns.float().mean().sqrt().clamp_min(1e-6)
    (dead,) = (~live_columns).nonzero(as_tuple=True)
    noise = torch.randn(len(target), len(dead), generator=generator).to(target.device, non_blocking=True)
    target[:, dead] = noise * size[:, None]
    size = _block_rms(size, torch.ones_like(live_rows)) / spread
    rows *= size
    target /= size[:, None]

    # The rows carry the weights' size, unless that would take them near the ends of fp16's range.
    typical = rows.mean()
    shift = typical.clamp(min=1).sqrt() * (typical * 2**8).clamp(max=1)
    row_signs, column_signs = (_signs(n, generator).to(weight.device, non_blocking=True) for n in target.shape)
    target *= row_signs[:, None]
    target *= column_signs
    for strip in target.split(8 * BLOCK):  # in place, to spare a second copy of a head
        strip.copy_(rotate(rotate(strip, dim=0)))
    return Scaled(target, rows * row_signs / shift, columns * column_signs * shift * live_columns, live_rows)


def leave_headroom(scaled: Scaled, growth: torch.Tensor, bits: float, codebook: str) -> None:
    """Shrink the target where the search would meet larger values than those of the Gaussian that `GAINS` is for.

    That has two causes. A matrix of low rank, as heads are, keeps heavy tails after rotation; the higher the rate, the
    further out they matter, so the spread is read from a moment that rises with it. And the errors fed back add to it.
    """
    power, spread = bits + 2, SPREAD[codebook] * GAINS[bits]
    gaussian = 2 ** (power / 2) * math.gamma((power + 1) / 2) / math.sqrt(math.pi)  # E |z|^power
    sums = sum(strip.abs().pow_(power).sum() for strip in scaled.target.view(-1).split(_SUMMED_AT_ONCE))
    count = _live_width(scaled.live_rows) * len(scaled.columns)
    tails = (sums / (count * gaussian)) ** (1 / power) / spread
    fed_back = 4.0**-bits * (growth - 1)
    # Past a half, the errors that are fed back would grow as fast as the grid does.
    factor = tails.nan_to_num(1.0).clamp(min=1) / (1 - fed_back.clamp(0, 0.5)).sqrt()
    scaled.target /= factor
    scaled.columns *= factor


def _channel_scales(size: torch.Tensor, energy: torch.Tensor, live: torch.Tensor, power: float) -> torch.Tensor:
    """Each row's or column's scale, from its RMS and its entry of the Hessian.

    With perfect error feedback the best scale is the RMS. With none it is that times (RMS^2 x energy)^-1/4,
    which gives the channels that matter most a finer grid. Feedback between strips of 16 lies between the two, and
    so does the power that gave SmolLM2 the least KL.
    """
    size = _relative(size, live)
    importance = size.square() * _relative(energy, live, floor=1e-8)
    return _relative(size * importance**-power, live)


def _rms(matrix: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.linalg.vector_norm(matrix, dim=dim) / matrix.shape[dim] ** 0.5


def _relative(values: torch.Tensor, live: torch.Tensor, floor: float = _FLOOR) -> torch.Tensor:
    """Values over the mean of the live ones; 1 for the dead."""
    mean = (values * live).sum() / live.sum()
    return torch.where(live, (values / mean).clamp_min(floor), 1.0)


def _block_rms(size: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """From each channel's RMS to that of its rotation block's counted channels. The others must be zero."""
    blocks = (size.view(-1, BLOCK).square().sum(1) / counted.view(-1, BLOCK).sum(1).clamp_min(1)).sqrt()
    largest = blocks.max()
    blocks = torch.where(blocks > 0, torch.maximum(blocks, largest * _FLOOR), torch.where(largest > 0, largest, 1.0))
    return blocks.repeat_interleave(BLOCK)


def _live_width(live: torch.Tensor) -> torch.Tensor:
    """The channels of the rotation blocks that are not wholly dead, and at least one block's."""
    return live.view(-1, BLOCK).any(1).sum().clamp_min(1) * BLOCK


def _signs(count: int, generator: torch.Generator) -> torch.Tensor:
    return torch.randint(2, (count,), generator=generator).float() * 2 - 1
