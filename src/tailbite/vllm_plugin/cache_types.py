"""The values of `--kv-cache-dtype`."""

from typing import Any

import torch
from vllm.v1.kv_cache_interface import KVQuantMode

# Of a cache type, only its torch dtype reaches the backend's `customize_spec`. So that must tell the width.
CODE_TYPES: dict[int, torch.dtype] = {bits: getattr(torch, f"uint{bits}") for bits in range(2, 9)}


def handler(type_name: str, bits: int) -> type:
    class Handler:
        name = type_name

        def torch_dtype(self) -> torch.dtype:
            return CODE_TYPES[bits]

        def quant_mode(self) -> Any:
            return KVQuantMode.CUSTOM

    return Handler
