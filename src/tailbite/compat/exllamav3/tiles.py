"""Tiles to states and back."""

from collections.abc import Mapping
from typing import Any

import torch

from tailbite.errors import InputError
from tailbite.trellis.format.codebooks import decode_states
from tailbite.trellis.search import search_tiles


def codebook_from_flags(mcg: object, mul1: object) -> str:
    if mcg and mul1:
        raise InputError("mcg and mul1 are both set; set one of them, or neither for the 3INST codebook")
    return "mcg" if mcg else "mul1" if mul1 else "3inst"


def read_format(quant_args: Mapping[str, Any]) -> tuple[float, str]:
    """The rate and the codebook."""
    if "K" not in quant_args:
        raise InputError("quant_args must give the bits a weight as 'K'")
    return quant_args["K"], codebook_from_flags(quant_args.get("mcg"), quant_args.get("mul1"))


def decode(indices: torch.Tensor, out: torch.Tensor, mcg: object, mul1: object) -> None:
    """Fill `out` (fp16 or fp32) with the values of the int16 states `indices`, which have the same shape."""
    if indices.dtype != torch.int16 or out.dtype not in (torch.float16, torch.float32) or out.shape != indices.shape:
        raise InputError(
            "decode takes int16 indices and a float16 or float32 output of the same shape, "
            f"not {indices.dtype} {list(indices.shape)} and {out.dtype} {list(out.shape)}"
        )
    out.copy_(decode_states(indices, codebook_from_flags(mcg, mul1)))


def quantize_tiles(tiles: torch.Tensor, quant_args: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """fp32 [N, 256] in ring order -> their fp32 values and int16 states, by the full search."""
    return search_tiles(tiles, *read_format(quant_args))
