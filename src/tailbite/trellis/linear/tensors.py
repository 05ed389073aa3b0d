"""One quantized layer as the named tensors of a checkpoint."""

from collections.abc import Container, Mapping

import torch

from tailbite.errors import InputError, UnsupportedError
from tailbite.trellis.linear.module import MARKED_CODEBOOKS, TrellisLinear, marker_value

# Every suffix that a quantized layer's tensors can have. `su` and `sv` are packed signs; `scale` is ignored.
SUFFIXES = ("trellis", "suh", "svh", "su", "sv", "mcg", "mul1", "bias", "scale")


def layer_tensors(key: str, layer: TrellisLinear) -> dict[str, torch.Tensor]:
    return {f"{key}.{name}": tensor for name, tensor in layer.named_buffers()}


def codebook_of(key: str, names: Container[str]) -> str:
    marked = [codebook for codebook in MARKED_CODEBOOKS if f"{key}.{codebook}" in names]
    if len(marked) > 1:
        raise InputError(f"{key} is marked as both mcg and mul1: the checkpoint is damaged, fetch or convert it again")
    return marked[0] if marked else "3inst"


def check_marker(key: str, codebook: str, marker: torch.Tensor) -> None:
    if marker.dtype != torch.int32 or marker.numel() != 1:
        raise InputError(f"{key}.{codebook} must be one int32, not {marker.dtype} {list(marker.shape)}")
    if not marker.is_meta and int(marker) != marker_value(codebook):
        raise UnsupportedError(
            f"{key}.{codebook} holds the experimental multiplier {int(marker) & 0xFFFFFFFF:#x}: convert the model again"
        )


def unpack_signs(name: str, packed: torch.Tensor) -> torch.Tensor:
    """int16 [size/16] -> fp16 [size]: bit j of element i is set where channel 16 i + j is -1."""
    if packed.dtype != torch.int16 or packed.dim() != 1:
        raise InputError(f"{name} must be a vector of int16, not {packed.dtype} {list(packed.shape)}")
    bits = packed.int()[:, None] >> torch.arange(16, device=packed.device) & 1
    return (1 - 2 * bits).flatten().half()


def _factors(key: str, side: str, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    if f"{key}.{side}h" in tensors:
        return tensors[f"{key}.{side}h"]
    if f"{key}.{side}" in tensors:
        return unpack_signs(f"{key}.{side}", tensors[f"{key}.{side}"])
    raise InputError(f"the checkpoint lacks {key}.{side}h: fetch or convert it again")


def read_layer(
    key: str, tensors: Mapping[str, torch.Tensor], *, in_features: int | None = None, out_features: int | None = None
) -> TrellisLinear:
    """The layer stored under `key`. Meta tensors give a meta layer, checked as far as shapes and types go."""
    if f"{key}.trellis" not in tensors:
        raise InputError(f"the checkpoint lacks {key}.trellis: fetch or convert it again")
    codebook = codebook_of(key, tensors)
    if codebook in MARKED_CODEBOOKS:
        check_marker(key, codebook, tensors[f"{key}.{codebook}"])
    suh, svh = _factors(key, "su", tensors), _factors(key, "sv", tensors)
    try:
        return TrellisLinear(
            tensors[f"{key}.trellis"],
            suh,
            svh,
            codebook=codebook,
            bias=tensors.get(f"{key}.bias"),
            in_features=in_features,
            out_features=out_features,
        )
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
