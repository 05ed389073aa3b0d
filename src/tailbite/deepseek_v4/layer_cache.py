"""All that one attention layer remembers of a batch of sequences."""

from itertools import accumulate
from uuid import UUID

import torch
from torch import Tensor

from tailbite.deepseek_v4.attention import Attention, Compressed
from tailbite.deepseek_v4.caches.api import IndexerCache, KeyCache
from tailbite.deepseek_v4.compressor.compression import MAX_LENGTH
from tailbite.deepseek_v4.rows import PAGE_TOKENS, Rows
from tailbite.errors import CapacityError, InputError, UnsupportedError
from tailbite.runtime.checks import check_count
from tailbite.runtime.device import free_bytes

MAX_SEQUENCES = 65536
_WINDOW_BLOCK = 64


class LayerCache:
    """Made by `AttentionLayer.new_cache`. `window`, `entries` and `indexer_keys` are its pools.

    The window's keys go round a ring that holds one chunk and the window before it.
    """

    def __init__(self, owner: UUID, attention: Attention, sequences: int, max_tokens: int, chunk_tokens: int) -> None:
        compressors, window, device = attention.compressors, attention.window, attention.device
        check_count("sequences", sequences, 1, MAX_SEQUENCES)
        check_count("max_tokens", max_tokens, 1, MAX_LENGTH)
        check_count("chunk_tokens", chunk_tokens, 1, MAX_LENGTH)
        self.sequences, self.max_tokens, self.chunk_tokens, self.device = sequences, max_tokens, chunk_tokens, device
        self.owner = owner
        ring_blocks = -(-min(max_tokens, chunk_tokens + window - 1) // _WINDOW_BLOCK)
        pages = -(-max_tokens // PAGE_TOKENS)
        kinds = [(compressor, compressor.cache_type) for compressor in compressors]
        needed = ring_blocks * KeyCache.padded_bytes(_WINDOW_BLOCK)
        needed += sum(pages * kind.padded_bytes(PAGE_TOKENS // compressor.ratio) for compressor, kind in kinds)
        if sequences * needed > free_bytes(device):
            raise CapacityError(
                f"the cache needs {sequences * needed / 2**30:.1f} GiB, and {device} has "
                f"{free_bytes(device) / 2**30:.1f} free: lower max_tokens or the number of sequences"
            )
        self._ring, self._behind = ring_blocks * _WINDOW_BLOCK, self._range(1 - window, 1)
        with torch.inference_mode(False):  # so that the cache can be used both inside and outside it
            self.window = KeyCache.allocate(sequences * ring_blocks, _WINDOW_BLOCK, device=device)
            self.compressed = [
                Compressed(
                    kind.allocate(sequences * pages, PAGE_TOKENS // c.ratio, device=device), c.new_state(sequences)
                )
                for c, kind in kinds
            ]
            self._lengths = torch.zeros(sequences, dtype=torch.int32, device=device)
        self.entries = next((pool for pool, *_ in self.compressed if isinstance(pool, KeyCache)), None)
        self.indexer_keys = next((pool for pool, *_ in self.compressed if isinstance(pool, IndexerCache)), None)
        self._table = self._range(0, sequences * pages).view(sequences, pages)
        self._known: list[int] | None = [0] * sequences  # the lengths, until a graph may advance them unseen
        self._interrupted: set[int] = set()

    @property
    def lengths(self) -> list[int]:
        """The tokens that each sequence holds."""
        return self._lengths.tolist() if self._known is None else list(self._known)

    @property
    def nbytes(self) -> int:
        tensors = [self.window.storage, *(t for pool, state, _ in self.compressed for t in (pool.storage, state))]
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
        if self.is_capturing():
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

    def advance(self, counts: list[int]) -> Rows:
        """Adds counts[s] tokens to sequence s, which then counts as interrupted until `commit` or `reset`."""
        self._interrupted.update(sequence for sequence, count in enumerate(counts) if count)
        capturing, rows = self.is_capturing(), self._range(0, sum(counts))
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
        return Rows(
            positions=positions, requests=sequences, latest=slots, starts=starts, lengths=self._lengths, seats=None,
            longest=longest, table=self._table[:, : -(-longest // PAGE_TOKENS)],
        )  # fmt: skip

    def is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _range(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, dtype=torch.int32, device=self.device)
