"""The keys that sparse attention reads from one cache."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from tailbite.deepseek_v4 import reference
from tailbite.deepseek_v4.caches.api import KeyCache
from tailbite.errors import InputError
from tailbite.runtime.checks import check_tensor

MAX_KEYS = 1 << 24  # of one token in one cache


@dataclass(frozen=True)
class Keys:
    """Each token's keys in a cache. An index that is negative, or that leads outside the table or the cache, is none.

    indices: int32 [tokens, keys]: slots, or with a block table the entries of the token's request.
    lengths: int32 [tokens]: how many of a token's indices count. In the last set of keys the rest cost no time.
    block_table: int32 [requests, blocks].
    requests: int32 [tokens]: each token's row of the table. By default the tokens divide evenly among the rows.
    """

    cache: KeyCache
    indices: Tensor
    _: KW_ONLY
    lengths: Tensor | None = None
    block_table: Tensor | None = None
    requests: Tensor | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.cache, KeyCache):
            raise InputError(f"cache must be a KeyCache, with 584 bytes a token, not {type(self.cache).__name__}")
        device, table = self.cache.device, self.block_table
        check_tensor("indices", self.indices, [torch.int32], ("tokens", "keys"), device)
        tokens, width = self.indices.shape
        if width > MAX_KEYS:
            raise InputError(f"indices has {width} keys a token: pass {MAX_KEYS} at most")
        if self.lengths is not None:
            check_tensor("lengths", self.lengths, [torch.int32], (tokens,), device)
        if table is not None:
            check_tensor("block_table", table, [torch.int32], ("requests", "blocks"), device)
        if self.requests is not None:
            if table is None:
                raise InputError("requests names rows of a block table: pass block_table too")
            check_tensor("requests", self.requests, [torch.int32], (tokens,), device)
        elif table is not None and tokens and (not table.shape[0] or tokens % table.shape[0]):
            raise InputError(f"{tokens} tokens do not divide evenly among {table.shape[0]} requests: pass requests")


def key_slots(keys: Keys, rows: slice) -> Tensor:
    """int64 [rows, at most keys]: the slots of some tokens' keys, and -1 for none."""
    indices, table = keys.indices[rows].long(), keys.block_table
    if keys.lengths is not None:
        indices = indices[:, : max(0, int(keys.lengths[rows].max()))]
        used = torch.arange(indices.shape[1], device=indices.device) < keys.lengths[rows, None]
        indices = torch.where(used, indices, -1)
    if table is None:
        return torch.where((indices >= 0) & (indices < keys.cache.slots), indices, -1)
    if not len(table):
        return torch.full_like(indices, -1)
    if keys.requests is None:
        tokens = len(keys.indices)
        requests = torch.arange(*rows.indices(tokens), device=table.device)[:, None] // (tokens // len(table))
    else:
        requests = keys.requests[rows, None].long()
    known = requests.clamp(0, len(table) - 1)
    return reference.table_slots(keys.cache, table, known, torch.where(requests == known, indices, -1))
