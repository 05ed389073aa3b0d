"""The compressor: pools groups of tokens into entries and writes them to a cache, in one kernel."""

import torch
from torch import Tensor

from tailbite.deepseek_v4.caches import codes
from tailbite.deepseek_v4.caches import ops as cache_ops
from tailbite.deepseek_v4.caches.api import IndexerCache, KeyCache, wrap
from tailbite.deepseek_v4.caches.pool import MAX_SLOTS, Pool
from tailbite.deepseek_v4.compressor.compression import MAX_LENGTH, Compression
from tailbite.deepseek_v4.rotary import rope_frequencies
from tailbite.errors import InputError
from tailbite.recurrent.log import Log
from tailbite.runtime.checks import FLOATS, INDICES, check_count, check_tensor, checks_indices

SERIES = {4: 2, 128: 1}  # ratio: the groups of tokens that an entry pools


class Compressor:
    """Gated pooling, RMSNorm, RoPE, quantization and insertion, with copies of one layer's small weights.

    `norm_weight` is [512] for a KeyCache or [128] for an IndexerCache. `position_bias` is [4, 2 * size] or
    [128, size], which sets the ratio. `frequencies` [32] are by default those of DeepSeek-V4's compressing layers.
    """

    def __init__(
        self, position_bias: Tensor, norm_weight: Tensor, *, frequencies: Tensor | None = None, eps: float = 1e-6
    ) -> None:
        self.device = getattr(norm_weight, "device", torch.device("cpu"))
        check_tensor("norm_weight", norm_weight, FLOATS, ["size"], self.device)
        check_tensor("position_bias", position_bias, FLOATS, ["ratio", "width"], self.device)
        self.ratio, self.size = len(position_bias), len(norm_weight)
        if self.size not in (KeyCache.SIZE, IndexerCache.SIZE):
            raise InputError(f"norm_weight must have 512 values, or 128 for the indexer, not {self.size}")
        self.cache_type = KeyCache if self.size == KeyCache.SIZE else IndexerCache
        if self.ratio not in SERIES:
            raise InputError(f"position_bias must have a row for each of 4 or 128 tokens, not {self.ratio} rows")
        self._series = SERIES[self.ratio]
        check_tensor("position_bias", position_bias, FLOATS, [self.ratio, self._series * self.size], self.device)
        frequencies = rope_frequencies(160000.0, factor=16.0).to(self.device) if frequencies is None else frequencies
        check_tensor("frequencies", frequencies, [torch.float32], [codes.ROPE_SIZE // 2], self.device)
        if not isinstance(eps, int | float) or not 0 <= eps < float("inf"):
            raise InputError(f"eps must be a finite number that is not negative, not {eps!r}")
        self._eps = float(eps)
        self._bias, self._weight, self._frequencies = (
            tensor.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            for tensor in (position_bias, norm_weight, frequencies)
        )

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self._series, 3, self.size

    @property
    def record_width(self) -> int:
        """What a log keeps of a token."""
        return 2 * self._series * self.size

    def new_state(self, requests: int) -> Tensor:
        """What unfinished entries keep between calls, a row for each request. One that starts anew ignores its row."""
        check_count("requests", requests, 0, MAX_SLOTS)
        return torch.zeros(requests, *self.state_shape, dtype=torch.float32, device=self.device)

    def __call__(
        self,
        values: Tensor,
        gates: Tensor,
        state: Tensor,
        cache: KeyCache | IndexerCache,
        block_table: Tensor,
        lengths: Tensor,
        *,
        query_starts: Tensor | None = None,
        state_rows: Tensor | None = None,
        log: Log | None = None,
    ) -> None:
        """Takes in each request's next tokens, once and in order, and writes the entries that they complete.

        values and gates are the two projections, [tokens, position_bias.shape[1]]. Request r has the rows from
        query_starts[r] to query_starts[r + 1] (by default an equal share), lengths[r] tokens with those, and the row
        state_rows[r] (by default r) of the state; a negative one skips it. The engine passes a `log`.
        """
        device, kind = self.device, self.cache_type
        if not isinstance(cache, kind) or cache.device != device:
            raise InputError(f"this compressor's cache must be of type {kind.__name__} on {device}, not {_name(cache)}")
        check_tensor("values", values, FLOATS, ["tokens", self._bias.shape[1]], device)
        check_tensor("gates", gates, [values.dtype], values.shape, device)
        check_tensor("state", state, [torch.float32], ["rows", *self.state_shape], device)
        check_tensor("lengths", lengths, INDICES, ["requests"], device)
        tokens, requests = len(values), len(lengths)
        check_tensor("block_table", block_table, INDICES, [requests, "blocks"], device)
        if query_starts is not None:
            check_tensor("query_starts", query_starts, INDICES, [requests + 1], device)
        elif tokens % requests if requests else tokens:
            raise InputError(f"values has {tokens} rows for {requests} requests; pass query_starts to divide them")
        if state_rows is not None:
            check_tensor("state_rows", state_rows, INDICES, [requests], device)
        elif len(state) < requests:
            raise InputError(f"state is too small: it has {len(state)} rows for {requests} requests")
        check_count("the number of tokens", tokens, 0, MAX_SLOTS)
        if not tokens or not requests:
            return
        tensors = values, gates, self._bias, self._weight, self._frequencies, block_table, lengths
        if torch.compiler.is_compiling() and log is None:
            _operator(cache.storage, cache.block_size, list(tensors), query_starts, state_rows, state, self._eps)
        else:
            _compress(cache, Compression(*tensors, query_starts, state_rows, state, self._eps, log))


def _name(cache: object) -> str:
    return repr(cache) if isinstance(cache, Pool) else type(cache).__name__


def _check_contents(cache: Pool, job: Compression) -> None:
    taken = set()
    for request, (row, stop, length, state_row) in enumerate(job.spans()):
        if not 0 <= row <= stop <= len(job.values):
            raise InputError(f"query_starts must rise from 0 or more to at most {len(job.values)}, and never fall")
        if row == stop or state_row < 0:
            continue
        if not stop - row <= length <= MAX_LENGTH:
            raise InputError(f"lengths[{request}] is {length}, not from its {stop - row} new tokens to {MAX_LENGTH}")
        if state_row >= len(job.state) or state_row in taken:
            raise InputError(f"state_rows[{request}] is {state_row}: give it one of the {len(job.state)} to itself")
        taken.add(state_row)
        cache_ops.check_entries(cache, job.table, request, (length - stop + row) // job.ratio, length // job.ratio)


@torch.no_grad()
def _compress(cache: Pool, job: Compression) -> None:
    if not job.state.is_contiguous() or job.state.data_ptr() % 16:
        raise InputError("state must be contiguous and start at a multiple of 16 bytes, like that of new_state")
    if checks_indices(cache.device):
        _check_contents(cache, job)
    cache_ops.implementation(cache.device).compress(cache, job)


@torch.library.custom_op("tailbite::v4_compress", mutates_args=("storage", "state"))
def _operator(
    storage: Tensor, block_size: int, inputs: list[Tensor], starts: Tensor | None, state_rows: Tensor | None,
    state: Tensor, eps: float,
) -> None:  # fmt: skip
    job = Compression._make([*inputs, starts, state_rows, state, eps, None])
    _compress(wrap(storage, block_size, state.shape[-1]), job)
