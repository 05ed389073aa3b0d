"""The block-diagonal Hadamard rotation that stands on both sides of a quantized matrix."""

import functools

import torch

BLOCK = 128


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


@functools.cache
@torch.inference_mode(False)
def hadamard(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The orthonormal 128 x 128 Sylvester matrix, which is its own inverse."""
    step = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64, device="cpu")
    matrix = step
    while len(matrix) < BLOCK:
        matrix = torch.kron(matrix, step)
    return (matrix / BLOCK**0.5).to(device, dtype)


def rotate(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """Rotates each run of 128 entries along `dim`, in x's own precision."""
    matrix = hadamard(x.dtype, x.device)
    trailing = x.shape[dim % x.dim() + 1 :].numel()
    if trailing == 1:
        return (x.reshape(-1, BLOCK) @ matrix).view(x.shape)
    return (matrix @ x.reshape(-1, BLOCK, trailing)).view(x.shape)
