"""The feedback matrices of LDLQ: block LDL factors of Hessians, as the rotated weights see them."""

from typing import NamedTuple

import torch

from tailbite.errors import InputError
from tailbite.trellis.format.packing import TILE
from tailbite.trellis.format.rotation import BLOCK, rotate

_RETRIES = 12
_PANEL = 2048  # rows handled at a time, so that no second copy of a large matrix is made
_PROBES = 32


class Factor(NamedTuple):
    lower: torch.Tensor  # fp32 [panels, size, size], lower triangular with 16 x 16 identities on its diagonal
    ridge: float  # what the factorization needed
    cost: torch.Tensor  # what rounding noise of unit variance costs after feedback, by the undamped Hessian
    growth: torch.Tensor  # the variance of the errors that feedback leaves in the weights, over that of the noise


def typical(energy: torch.Tensor) -> torch.Tensor:
    """The typical entry of a Hessian's diagonal; 1 if it saw nothing but zeros.

    The mean is not typical: a few channels can hold nearly all of it, and damping by a share of that would drown the
    others. So the largest hundredth is cut down first. The floor keeps the factorization within fp32's reach.
    """
    cap = energy.sort().values[-1 - len(energy) // 100]
    value = torch.maximum(energy.clamp(max=cap).mean(), energy.mean() * 1e-3)
    return torch.where(value > 1e-30, value, 1.0)


def factor(
    hessian: torch.Tensor, weights: torch.Tensor, scales: torch.Tensor, ridge: float, floor: torch.Tensor
) -> Factor:
    """L of L D L' = P S (W hessian W + ridge + floor) S P, panel by panel, with W, S and floor diagonal.

    hessian: fp32 [panels, at most size, at most size]; weights, scales, floor: fp32 [panels, size].
    """
    (panels, size), given = scales.shape, hessian.shape[1]
    unit = scales.abs().mean()
    used = (scales * weights / unit)[:, :given]
    seen = hessian.new_empty(panels, size, size)
    for _ in range(_RETRIES):
        seen.zero_()
        torch.mul(hessian, used[:, None], out=seen[:, :given, :given]).mul_(used[:, :, None])
        seen.diagonal(dim1=1, dim2=2).addcmul_((scales / unit).square(), floor + ridge)
        for strip in seen.view(-1, size).split(8 * BLOCK):
            strip.copy_(rotate(rotate(strip, dim=0)))
        if cholesky(seen):
            _make_unit(seen)
            errors = _sample_errors(seen)
            met = rotate(errors, dim=1)[:, :given] * used[:, :, None]
            return Factor(seen, ridge, (hessian @ met * met).sum() * unit.square() / _PROBES, errors.square().mean())
        ridge *= 4
    raise InputError("a layer's calibration inputs give no usable Hessian; try other calibration text")


def cholesky(matrices: torch.Tensor) -> bool:
    """In place. Returns whether it worked."""
    size, failures = matrices.shape[1], []
    for start in range(0, size, _PANEL):
        stop = start + _PANEL
        done, column = matrices[:, start:, :start], matrices[:, start:, start:stop]
        if start:
            column -= done @ done[:, :_PANEL].mT
        lower, failed = torch.linalg.cholesky_ex(column[:, :_PANEL])
        column[:, :_PANEL] = lower
        if stop < size:
            column[:, _PANEL:] = torch.linalg.solve_triangular(lower.mT, column[:, _PANEL:], upper=True, left=False)
            matrices[:, start:stop, stop:] = 0
        failures.append(failed.any() | ~lower.isfinite().all())
    return not torch.stack(failures).any()


def _make_unit(lower: torch.Tensor) -> None:
    """Divide each strip of 16 columns by its diagonal block, in place."""
    strips = lower.unflatten(2, (-1, TILE)).transpose(1, 2)  # [panels, strips, size, 16]
    blocks = strips.unflatten(2, (-1, TILE)).diagonal(dim1=1, dim2=2).permute(0, 3, 1, 2).contiguous()
    identity = torch.eye(TILE, device=lower.device).expand_as(blocks)
    inverses = torch.linalg.solve_triangular(blocks, identity, upper=False)
    for part in strips.split(_PANEL, dim=2):
        part.copy_(part @ inverses)


def _sample_errors(lower: torch.Tensor) -> torch.Tensor:
    """[panels, size, probes]: what feedback makes of white noise, which is L'^-1 times it."""
    signs = torch.randint(2, (lower.shape[1], _PROBES), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    noise = signs.to(lower.device, non_blocking=True).expand(len(lower), -1, -1)
    return torch.linalg.solve_triangular(lower.mT, noise, upper=True).contiguous()
