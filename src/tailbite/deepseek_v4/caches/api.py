"""DeepSeek-V4's two caches: quantizing rows into them, and gathering a batch's entries out of them."""

from itertools import pairwise

import torch
from torch import Tensor

from tailbite.deepseek_v4 import reference
from tailbite.deepseek_v4.alignment import alignment
from tailbite.deepseek_v4.caches import codes
from tailbite.deepseek_v4.caches import ops as cache_ops
from tailbite.deepseek_v4.caches.pool import Pool
from tailbite.errors import InputError
from tailbite.runtime.checks import INDICES, check_count, check_not_expanded, check_tensor, checks_indices


class KeyCache(Pool):
    """584 bytes a token: 448 FP8 codes, 64 bf16 values, and an exponent for each 64 codes."""

    SIZE, VALUE_BYTES, SCALE_BYTES = codes.KEY_SIZE, 576, 8

    def insert(self, rows: Tensor, slots: Tensor) -> None:
        """Quantizes row i of bf16 [tokens, 512] into slots[i]. A negative slot skips its row, as does having none."""
        _check_and_insert(self, rows, (torch.bfloat16,), slots, "ue8m0")

    def read(self, slots: Tensor) -> Tensor:
        """bf16 [*slots.shape, 512], in plain torch; zeros for a slot outside the pool."""
        return codes.decode_keys(*_records(self, slots)).view(*slots.shape, self.SIZE)

    @torch.compiler.disable
    def gather(
        self, out: Tensor, block_table: Tensor, lengths: Tensor, *, counts: Tensor | None = None, offset: int = 0
    ) -> None:
        """Decodes the last counts[r] (by default all) of request r's lengths[r] entries to out[r, offset:].

        out is bf16 [requests or more, rows, 512], and its other rows keep their values.
        """
        check_tensor("lengths", lengths, INDICES, ["requests"], self.device)
        counts = lengths if counts is None else counts
        check_tensor("counts", counts, INDICES, lengths.shape, self.device)
        check_tensor("block_table", block_table, INDICES, ["requests", "blocks"], self.device)
        check_tensor("out", out, [torch.bfloat16], ["requests", "rows", self.SIZE], self.device)
        requests = lengths.shape[0]
        for name, tensor in ("out", out), ("block_table", block_table):
            if tensor.shape[0] < requests:
                raise InputError(f"{name} is too small: it has room for {len(tensor)} of {requests} requests")
        check_count("offset, within the rows of out,", offset, 0, out.shape[1])
        _check_output("out", out)
        room, most = out.shape[1] - offset, block_table.shape[1] * self.block_size
        target = out.narrow(1, offset, min(room, most))

        def run() -> None:
            if requests and target.numel():
                cache_ops.implementation(self.device).gather_keys(self, target, block_table, lengths, counts)

        def check(totals: list[int], taken: list[int] | None = None) -> None:
            for request, (length, count) in enumerate(zip(totals, taken or totals, strict=True)):
                if not 0 <= count <= length:
                    raise InputError(f"cannot gather {count} entries of request {request}, which has {length}")
                if count > room:
                    raise InputError(
                        f"out is too small: request {request} needs {offset + count} rows, and it has {out.shape[1]}"
                    )
                cache_ops.check_entries(self, block_table, request, length - count, length)

        cache_ops.run_and_check(run, check, [lengths] if counts is lengths else [lengths, counts], fits=room >= most)


class IndexerCache(Pool):
    """132 bytes a token: 128 FP8 codes and a float32 scale."""

    SIZE, VALUE_BYTES, SCALE_BYTES = codes.INDEXER_SIZE, 128, 4

    def insert(self, rows: Tensor, slots: Tensor, *, scale_format: str = "ue8m0") -> None:
        """Quantizes row i of bf16 or fp16 [tokens, 128] into slots[i]; a negative slot skips its row.

        The scale is a power of two ("ue8m0") or the row's peak over 448 ("float32"). "mxfp8" stores the power's
        exponent in each of the four bytes, which only `gather` can hand on.
        """
        if scale_format not in codes.SCALE_FORMATS:
            raise InputError(f"unknown scale format {scale_format!r}: use {', '.join(codes.SCALE_FORMATS)}")
        _check_and_insert(self, rows, (torch.bfloat16, torch.float16), slots, scale_format)

    def read(self, slots: Tensor) -> Tensor:
        """float32 [*slots.shape, 128], in plain torch; zeros for a slot outside the pool."""
        return codes.decode_indexer_keys(*_records(self, slots)).view(*slots.shape, self.SIZE)

    @torch.compiler.disable
    def gather(self, out: Tensor, scales: Tensor, block_table: Tensor, starts: Tensor) -> None:
        """Copies request r's first entries, as they are stored, to the rows from starts[r] to starts[r + 1].

        out is uint8 or FP8 [rows, 128], and scales uint8 [rows, 4] or float32 [rows, 1]. Other rows keep their values.
        """
        check_tensor("block_table", block_table, INDICES, ["requests", "blocks"], self.device)
        requests, width = block_table.shape
        check_tensor("starts", starts, INDICES, [requests + 1], self.device)
        check_tensor("out", out, [torch.uint8, torch.float8_e4m3fn], ["rows", self.SIZE], self.device)
        columns = 1 if getattr(scales, "dtype", None) == torch.float32 else self.SCALE_BYTES
        check_tensor("scales", scales, [torch.uint8, torch.float32], ["rows", columns], self.device)
        _check_output("out", out)
        _check_output("scales", scales)
        room = min(out.shape[0], scales.shape[0])

        def run() -> None:
            if room and requests:
                cache_ops.implementation(self.device).gather_codes(self, out, scales, block_table, starts)

        def check(bounds: list[int]) -> None:
            if any(a > b for a, b in pairwise([0, *bounds])):
                raise InputError("starts must begin at 0 or more, and never fall")
            if bounds[-1] > room:
                name = "out" if len(out) == room else "scales"
                raise InputError(f"{name} is too small: the requests need {bounds[-1]} rows, and it has {room}")
            for request, (start, stop) in enumerate(pairwise(bounds)):
                cache_ops.check_entries(self, block_table, request, 0, stop - start)

        cache_ops.run_and_check(run, check, [starts], fits=room >= requests * width * self.block_size)


def wrap(storage: Tensor, block_size: int, size: int) -> Pool:
    """The cache whose entries have `size` dimensions, from the plain arguments of a torch.library operator."""
    return (KeyCache if size == KeyCache.SIZE else IndexerCache)(storage, block_size=block_size)


def _records(cache: Pool, slots: Tensor) -> tuple[Tensor, Tensor]:
    check_tensor("slots", slots, INDICES, getattr(slots, "shape", ()), cache.device)
    return reference.records(cache, slots.flatten())


def _check_output(name: str, tensor: Tensor) -> None:
    if tensor.numel() and alignment(tensor) < 4:
        raise InputError(f"each row of {name} must be dense and start at a multiple of 4 bytes: pass a new tensor")
    check_not_expanded(name, tensor)


def _check_and_insert(cache: Pool, rows: Tensor, dtypes: tuple[torch.dtype, ...], slots: Tensor, form: str) -> None:
    check_tensor("rows", rows, dtypes, ["tokens", cache.SIZE], cache.device)
    check_tensor("slots", slots, INDICES, ["tokens"], cache.device)
    if rows.shape[0] < slots.shape[0]:
        raise InputError(f"there are fewer rows ({len(rows)}) than slots ({len(slots)}): give each slot a row")
    if torch.compiler.is_compiling():
        _insert_operator(cache.storage, cache.block_size, rows, slots, form)
    else:
        _insert(cache, rows, slots, form)  # the dispatcher would double the host's time


def _insert(cache: Pool, rows: Tensor, slots: Tensor, scale_format: str) -> None:
    if not slots.numel():
        return
    if checks_indices(cache.device) and (last := int(slots.max())) >= cache.slots:
        raise InputError(f"slots holds {last}, but the cache has {cache.slots} slots")
    cache_ops.implementation(cache.device).insert(cache, rows, slots, scale_format)


@torch.library.custom_op("tailbite::v4_insert", mutates_args=("storage",))
def _insert_operator(storage: Tensor, block_size: int, rows: Tensor, slots: Tensor, scale_format: str) -> None:
    _insert(wrap(storage, block_size, rows.shape[1]), rows, slots, scale_format)
