"""vLLM's four calls on DeepSeek-V4's caches, with its argument names and its bytes."""

import torch
from torch import Tensor

from tailbite.deepseek_v4 import IndexerCache, KeyCache
from tailbite.errors import InputError
from tailbite.runtime.checks import INDICES, check_tensor

__all__ = [
    "cp_gather_indexer_k_quant_cache",
    "dequantize_and_gather_k_cache",
    "indexer_k_quant_and_cache",
    "quantize_and_insert_k_cache",
]

# vLLM leaves the scale unrounded for any name that it does not know. These are the ones that mean so, and not a slip.
_UNROUNDED = "float32", "float", "fp32", "auto", "fp8", "fp8_e4m3"


def _refuse_fnuz(use_fnuz: bool) -> None:
    if use_fnuz:
        raise InputError("use_fnuz asks for AMD's variant of FP8, and this cache holds E4M3FN: pass use_fnuz=False")


def quantize_and_insert_k_cache(
    k: Tensor,
    k_cache: Tensor,
    slot_mapping: Tensor,
    block_size: int = 64,
    is_ue8m0: bool = True,
    use_fnuz: bool = False,
) -> None:
    """Quantizes bf16 [tokens, 512] into the 584-byte cache. Negative slots and surplus rows are skipped."""
    _refuse_fnuz(use_fnuz)
    if not is_ue8m0:
        raise InputError("the only scale format of the 584-byte cache is UE8M0: pass is_ue8m0=True")
    cache = KeyCache(k_cache, block_size=block_size)
    check_tensor("k", k, [torch.bfloat16], ["tokens", cache.SIZE], cache.device)
    check_tensor("slot_mapping", slot_mapping, INDICES, ["tokens"], cache.device)
    cache.insert(k, slot_mapping)


def dequantize_and_gather_k_cache(
    out: Tensor,
    k_cache: Tensor,
    seq_lens: Tensor,
    gather_lens: Tensor | None,
    block_table: Tensor,
    block_size: int,
    offset: int,
    use_fnuz: bool = False,
) -> None:
    """Decodes the last gather_lens[r] (or all) of request r's entries to out[r, offset:]."""
    _refuse_fnuz(use_fnuz)
    cache = KeyCache(k_cache, block_size=block_size)
    check_tensor("seq_lens", seq_lens, INDICES, ["requests"], cache.device)
    if gather_lens is not None:
        check_tensor("gather_lens", gather_lens, INDICES, seq_lens.shape, cache.device)
    cache.gather(out, block_table, seq_lens, counts=gather_lens, offset=offset)


def indexer_k_quant_and_cache(
    k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int, kv_cache_dtype: str
) -> None:
    """Quantizes bf16 or fp16 [tokens, 128] into the 132-byte cache. `kv_cache_dtype` names the scale format."""
    cache = IndexerCache(kv_cache)
    if quant_block_size != cache.SIZE:
        raise InputError(
            f"the 132-byte cache has one scale a token: quant_block_size must be 128, not {quant_block_size}"
        )
    check_tensor("k", k, [torch.bfloat16, torch.float16], ["tokens", cache.SIZE], cache.device)
    check_tensor("slot_mapping", slot_mapping, INDICES, ["tokens"], cache.device)
    cache.insert(k, slot_mapping, scale_format="float32" if kv_cache_dtype in _UNROUNDED else kv_cache_dtype)


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor
) -> None:
    """Copies request r's codes and scales to the rows from cu_seq_lens[r] to cu_seq_lens[r + 1]."""
    IndexerCache(kv_cache).gather(dst_k, dst_scale, block_table, cu_seq_lens)
