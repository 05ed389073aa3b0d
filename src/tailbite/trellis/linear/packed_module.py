"""What the modules on packed weights share: buffers whose types the format fixes, their inputs, and no gradients."""

from collections.abc import Callable
from typing import Any, Self

import torch

from tailbite.errors import InputError, UnsupportedError


class PackedModule(torch.nn.Module):
    """Kernels read its buffers by address, so one of another type or size would give noise, or a fault."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`.to(dtype)` and its kin move the buffers and leave their types."""

        def move(tensor: torch.Tensor) -> torch.Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(move, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        """Also the way in of `load_state_dict(assign=True)`."""
        old = vars(self).get("_buffers", {}).get(name)
        if old is not None and isinstance(value, torch.Tensor):
            if (value.dtype, value.shape) != (old.dtype, old.shape):
                raise InputError(
                    f"{name} must stay {old.dtype} {list(old.shape)}, not {value.dtype} {list(value.shape)}; "
                    "for other sizes or rates, make a new layer"
                )
            value = value.contiguous()
        super().__setattr__(name, value)


def checked_input(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """x in a type that the kernels of `device` take."""
    if x.device != device:
        raise InputError(f"the input is on {x.device} and the weights on {device}: move one of them")
    if x.dtype in (torch.float16, torch.bfloat16) or (x.dtype == torch.float32 and not x.is_cuda):
        return x
    if x.dtype == torch.float32 and torch.is_autocast_enabled("cuda"):  # norms then answer in fp32
        return x.to(torch.get_autocast_dtype("cuda"))
    raise InputError(f"the input is {x.dtype}: use float16 or bfloat16, or float32 on a CPU")


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise UnsupportedError("packed layers pass no gradient to their inputs; train the original model instead")


def refusing_gradient(y: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """y, on which a backward pass raises. Were it only detached, the residual path would give a wrong gradient."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return _NoGradient.apply(y, *inputs)
    return y
