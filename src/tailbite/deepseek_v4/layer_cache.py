"""All that one attention layer remembers of a batch of sequences."""

from itertools import accumulate
from typing import NamedTuple
from uuid import UUID

import torch
from torch import Tensor

from tailbite.deepseek_v4.caches.api import IndexerCache, KeyCache
from tailbite.deepseek_v4.compressor.api import Compressor
from tailbite.deepseek_v4.compressor.compression import MAX_LENGTH
from tailbite.errors import CapacityError, InputError, UnsupportedError
from tailbite.runtime.checks import check_count
from tailbite.runtime.device import free_bytes

MAX_SEQUENCES = 65536
_WINDOW_BLOCK, _PAGE_TOKENS = 64, 256  # as in vLLM: a block of compressed entries stands for 256 tokens


class Step(NamedTuple):
    """Where a call's tokens lie. The tensors are int32."""

    sequences: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    window_slots: Tensor  # [tokens, window], ending with the token's own; -1 before the sequence's start
    starts: Tensor | None  # [sequences + 1]; None when all have equally many tokens
    lengths: Tensor  # [sequences], with the new tokens
    table: Tensor  # [sequences, blocks], for the entries and the indexer's keys alike
    longest: int  # no length is greater
    overflowed: Tensor | None  # bool [tokens], in a CUDA graph, where nothing can raise


class LayerCache:
    """Made by `AttentionLayer.new_cache`. `window`, `entries` and `indexer_keys` are its pools.

    The window's keys go round a ring that holds one chunk and the window before it.
    """

    def __init__(
        self, owner: UUID, compressors: list[Compressor], window: int, sequences: int, max_tokens: int,
        chunk_tokens: int, device: torch.device,
    ) -> None:  # fmt: skip
        check_count("sequences", sequences, 1, MAX_SEQUENCES)
        check_count("max_tokens", max_tokens, 1, MAX_LENGTH)
        check_count("chunk_tokens", chunk_tokens, 1, MAX_LENGTH)
        self.sequences, self.max_tokens, self.chunk_tokens, self.device = sequences, max_tokens, chunk_tokens, device
        self.owner = owner
        ring_blocks = -(-min(max_tokens, chunk_tokens + window - 1) // _WINDOW_BLOCK)
        pages = -(-max_tokens // _PAGE_TOKENS)
        kinds = [(compressor, compressor.cache_type) for compressor in compressors]
        needed = ring_blocks * KeyCache.padded_bytes(_WINDOW_BLOCK)
        needed += sum(pages * kind.padded_bytes(_PAGE_TOKENS // compressor.ratio) for compressor, kind in kinds)
        if sequences * needed > free_bytes(device):
            raise CapacityError(
                f"the cache needs {sequences * needed / 2**30:.1f} GiB, and {device} has "
                f"{free_bytes(device) / 2**30:.1f} free: lower max_tokens or the number of sequences"
            )
        self._ring = ring_blocks * _WINDOW_BLOCK
        with torch.inference_mode(False):  # so that the cache can be used both inside and outside it
            self.window = KeyCache.allocate(sequences * ring_blocks, _WINDOW_BLOCK, device=device)
            self.streams: list[tuple[KeyCache | IndexerCache, Tensor]] = [
                (kind.allocate(sequences * pages, _PAGE_TOKENS // c.ratio, device=device), c.new_state(sequences))
                for c, kind in kinds
            ]
            self._lengths = torch.zeros(sequences, dtype=torch.int32, device=device)
        self.entries = next((pool for pool, _ in self.streams if isinstance(pool, KeyCache)), None)
        self.indexer_keys = next((pool for pool, _ in self.streams if isinstance(pool, IndexerCache)), None)
        self.numbers = self._range(0, max_tokens // compressors[0].ratio if compressors else 0)
        self._table = self._range(0, sequences * pages).view(sequences, pages)
        self._behind = self._range(1 - window, 1)
        self._known: list[int] | None = [0] * sequences  # the lengths, until a graph may advance them unseen
        self._interrupted: set[int] = set()

    @property
    def lengths(self) -> list[int]:
        """The tokens that each sequence holds."""
        return self._lengths.tolist() if self._known is None else list(self._known)

    @property
    def nbytes(self) -> int:
        tensors = [self.window.storage, *(t for pool, state in self.streams for t in (pool.storage, state))]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    def reset(self, sequence: int | None = None) -> None:
        """Empties one sequence, or all, for new text."""
        if sequence is not None:
            check_count("sequence", sequence, 0, self.sequences - 1)
        chosen = range(self.sequences) if sequence is None else range(sequence, sequence + 1)
        self._lengths[chosen.start : chosen.stop].zero_()
        self._interrupted.difference_update(chosen)
        if self._known is not None:
            self._known[chosen.start : chosen.stop] = [0] * len(chosen)

    def check_room(self, counts: list[int]) -> None:
        if broken := [sequence for sequence in self._interrupted if counts[sequence]]:
            raise InputError(f"a call failed while it wrote sequence {broken[0]}: reset it and run its tokens again")
        if self._capturing():
            if min(counts) != max(counts):
                raise UnsupportedError("in a CUDA graph all sequences must bring equally many tokens")
            return
        for sequence, (length, count) in enumerate(zip(self.lengths, counts, strict=True)):
            if count and length + count > self.max_tokens:
                raise CapacityError(
                    f"sequence {sequence} would have {length + count} tokens, but max_tokens is {self.max_tokens}: "
                    "make a larger cache"
                )

    def commit(self, counts: list[int]) -> None:
        """Ends a call that brought these tokens, in however many steps."""
        self._interrupted.difference_update(sequence for sequence, count in enumerate(counts) if count)

    def advance(self, counts: list[int]) -> Step:
        """Adds counts[s] tokens to sequence s, which then counts as interrupted until `commit` or `reset`."""
        self._interrupted.update(sequence for sequence, count in enumerate(counts) if count)
        capturing, rows = self._capturing(), self._range(0, sum(counts))
        if capturing:
            self._known = None
        elif self._known is not None:
            self._known = [length + count for length, count in zip(self._known, counts, strict=True)]
        if min(counts) == max(counts):
            starts, sequences = None, rows // counts[0]
            positions = (self._lengths[:, None] + rows[: counts[0]]).flatten()
            self._lengths += counts[0]
        else:
            starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32).to(self.device, non_blocking=True)
            sequences = torch.searchsorted(starts[1:], rows, right=True, out_int32=True)
            positions = rows + (self._lengths - starts[:-1])[sequences]
            self._lengths += starts.diff()
        seen = positions[:, None] + self._behind
        slots = (seen % self._ring).add_(sequences[:, None], alpha=self._ring).masked_fill_(seen < 0, -1)
        longest = self.max_tokens if capturing else min(max(self.lengths), self.max_tokens)
        table = self._table[:, : -(-longest // _PAGE_TOKENS)]
        overflowed = positions >= self.max_tokens if capturing else None
        return Step(sequences, positions, slots, starts, self._lengths, table, longest, overflowed)

    def _capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _range(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, dtype=torch.int32, device=self.device)
