"""The linear layer on trellis-coded weights, and the torch operator behind it."""

from collections.abc import Callable
from typing import Any

import torch

from tailbite.errors import InputError
from tailbite.runtime.replay import is_eager, replayed
from tailbite.trellis.format.codebooks import MULTIPLIER, check_codebook
from tailbite.trellis.format.packing import TILE, check_rate, rate_of
from tailbite.trellis.format.reference import decode_weight
from tailbite.trellis.format.rotation import BLOCK, padded
from tailbite.trellis.linear import cuda as linear_cuda
from tailbite.trellis.linear.packed_module import PackedModule, checked_input, refusing_gradient

MARKED_CODEBOOKS = ("mcg", "mul1")  # a checkpoint names these by a marker tensor, and 3inst by having none
MAX_FEATURES = 1 << 22  # the kernels count columns and steps in 32 bits; the widest heads in use have 2^18
_DECODED_AT_ONCE = 1 << 22  # weights; bounds the temporaries of `weight_matrix`

_library = torch.library.Library("tailbite", "FRAGMENT")
_library.define(
    "trellis_linear(Tensor x, Tensor trellis, Tensor suh, Tensor svh, Tensor? bias, str codebook, int out_features)"
    " -> Tensor"
)


def _linear_cpu(*arguments: Any) -> torch.Tensor:
    from tailbite.trellis.linear import cpu as linear_cpu  # brings in numba, which only this device needs

    return linear_cpu.linear(*arguments)


def _linear_fake(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return x.new_empty(x.shape[0], arguments[-1])


_library.impl("trellis_linear", _linear_cpu, "CPU")
_library.impl("trellis_linear", linear_cuda.linear, "CUDA")
torch.library.register_fake("tailbite::trellis_linear", _linear_fake, lib=_library)
_trellis_linear = torch.ops.tailbite.trellis_linear.default


def marker_value(codebook: str) -> int:
    """The multiplier as a checkpoint stores it, in a signed 32-bit number."""
    return MULTIPLIER[codebook] - (1 << 32)


def _check_tensors(trellis: torch.Tensor, codebook: str, vectors: dict[str, torch.Tensor | None]) -> None:
    check_codebook(codebook)
    tiles = BLOCK // TILE
    if trellis.dtype != torch.int16 or trellis.dim() != 3 or any(n % tiles or not n for n in trellis.shape[:2]):
        raise InputError(
            f"trellis must be int16 [k/16, n/16, 16 * bits] with k and n multiples of {BLOCK}, "
            f"not {trellis.dtype} {list(trellis.shape)}"
        )
    if max(trellis.shape[:2]) * TILE > MAX_FEATURES:
        raise InputError(f"trellis is {list(trellis.shape)}, past the limit of {MAX_FEATURES} inputs or outputs")
    check_rate(rate_of(trellis), codebook)
    for name, vector in vectors.items():
        size = trellis.shape[0 if name == "suh" else 1] * TILE
        if vector is None:
            continue
        if vector.dtype != torch.float16 or vector.shape != (size,):
            raise InputError(f"{name} must be float16 [{size}], not {vector.dtype} {list(vector.shape)}")
        if vector.device != trellis.device:
            raise InputError(f"{name} is on {vector.device} and trellis on {trellis.device}: move them to one device")


def _true_size(name: str, size: int | None, stored: int) -> int:
    if size is not None and (size < 1 or padded(size) != stored):
        raise InputError(f"{name} is {size}, which pads to {padded(size)}, but the tensors have {stored}")
    return size or stored


class TrellisLinear(PackedModule):
    """y = x W + bias, with W = diag(suh) P Q P diag(svh) and Q kept packed in `trellis`. For inference only.

    trellis: int16 [k/16, n/16, 16 * bits]; suh: fp16 [k]; svh and bias: fp16 [n]. k and n are the sizes padded to
    multiples of 128, and `in_features` and `out_features` the true ones. The buffers bear a checkpoint's names.
    """

    trellis: torch.Tensor
    suh: torch.Tensor
    svh: torch.Tensor
    bias: torch.Tensor | None

    def __init__(
        self,
        trellis: torch.Tensor,
        suh: torch.Tensor,
        svh: torch.Tensor,
        *,
        codebook: str,
        bias: torch.Tensor | None = None,
        in_features: int | None = None,
        out_features: int | None = None,
    ) -> None:
        super().__init__()
        vectors = {"suh": suh, "svh": svh, "bias": bias}
        _check_tensors(trellis, codebook, vectors)
        self.codebook = codebook
        self.in_features = _true_size("in_features", in_features, len(suh))
        self.out_features = _true_size("out_features", out_features, len(svh))
        for name, tensor in {"trellis": trellis, **vectors}.items():
            self.register_buffer(name, None if tensor is None else tensor.detach().contiguous())
        if codebook in MARKED_CODEBOOKS:
            marker = torch.tensor(marker_value(codebook), dtype=torch.int32, device=trellis.device)
            self.register_buffer(codebook, marker)

    @property
    def bits(self) -> float:
        return rate_of(self.trellis)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        buffers = self._buffers  # a dictionary is ten times quicker than Module.__getattr__
        weights = buffers["trellis"], buffers["suh"], buffers["svh"], buffers["bias"]
        if is_eager(x):
            sizes = self.codebook, self.in_features, self.out_features
            y = replayed(sizes, (x, *weights), lambda: self._multiply(linear_cuda.linear, x, weights))
        else:
            y = self._multiply(_trellis_linear, x, weights)
        return refusing_gradient(y, x) if x.requires_grad else y

    def _multiply(
        self, product: Callable[..., torch.Tensor], x: torch.Tensor, weights: tuple[Any, ...]
    ) -> torch.Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise InputError(f"the layer takes [..., {self.in_features}], not {list(x.shape)}")
        rows = checked_input(x.detach(), weights[0].device).reshape(-1, self.in_features)
        return product(rows, *weights, self.codebook, self.out_features).view(*x.shape[:-1], self.out_features)

    def weight_matrix(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """W, decoded: [k, n] with its padding."""
        weight = self.suh.new_empty(len(self.suh), len(self.svh), dtype=dtype)
        precise = torch.promote_types(dtype, torch.float32)
        width = padded(-(-_DECODED_AT_ONCE // len(self.suh)))
        for start in range(0, len(self.svh), width):
            tiles, columns = self.trellis[:, start // TILE : (start + width) // TILE], slice(start, start + width)
            weight[:, columns] = decode_weight(tiles, self.suh, self.svh[columns], self.codebook, precise)
        return weight

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bits={self.bits:g}, codebook={self.codebook}, bias={self.bias is not None}"
