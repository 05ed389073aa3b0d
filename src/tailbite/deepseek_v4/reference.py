"""Insertion, gathering, compression and RoPE in plain torch: the CPU's path, and the oracle of the kernels."""

import torch
from torch import Tensor

from tailbite.deepseek_v4.caches import codes
from tailbite.deepseek_v4.caches.pool import Pool
from tailbite.deepseek_v4.compressor.compression import Compression

CHUNK = 2048  # entries at a time, so that the float32 temporaries stay in a CPU's cache


def insert(cache: Pool, rows: Tensor, slots: Tensor, scale_format: str) -> None:
    for kept in ((slots >= 0) & (slots < cache.slots)).nonzero()[:, 0].split(CHUNK):
        part, where = rows.detach()[kept], slots[kept].long()
        keys = cache.SIZE == codes.KEY_SIZE
        values, scales = codes.encode_keys(part) if keys else codes.encode_indexer_keys(part, scale_format)
        place = where // cache.block_size, where % cache.block_size
        cache.values[place], cache.scales[place] = values, scales


def records(cache: Pool, slots: Tensor) -> tuple[Tensor, Tensor]:
    """slots [n] -> uint8 [n, VALUE_BYTES] and [n, SCALE_BYTES]; zeros for a slot outside the pool."""
    inside = (slots >= 0) & (slots < cache.slots)
    place = slots[inside].long() // cache.block_size, slots[inside].long() % cache.block_size
    values, scales = (cache.storage.new_zeros(len(slots), size) for size in (cache.VALUE_BYTES, cache.SCALE_BYTES))
    values[inside], scales[inside] = cache.values[place], cache.scales[place]
    return values, scales


def table_slots(cache: Pool, table: Tensor, requests: Tensor | int, entries: Tensor) -> Tensor:
    """The slots of the requests' entries; -1 where the table or the pool has no such block."""
    columns = entries.long() // cache.block_size
    if not table.shape[1]:
        return torch.full_like(columns, -1)
    blocks = table[requests, columns.clamp(0, table.shape[1] - 1)].long()
    found = (columns >= 0) & (columns < table.shape[1]) & (blocks >= 0) & (blocks < cache.blocks)
    return torch.where(found, blocks * cache.block_size + entries % cache.block_size, -1)


def gather_keys(cache: Pool, out: Tensor, table: Tensor, lengths: Tensor, counts: Tensor) -> None:
    for request, (length, count) in enumerate(zip(lengths.tolist(), counts.tolist(), strict=True)):
        for rows in torch.arange(count, device=out.device).split(CHUNK):
            slots = table_slots(cache, table, request, rows + length - count)
            out[request, rows] = codes.decode_keys(*records(cache, slots))


def gather_codes(cache: Pool, out: Tensor, scales: Tensor, table: Tensor, starts: Tensor) -> None:
    out, starts = out.view(torch.uint8), starts.long().contiguous()
    for rows in torch.arange(int(starts[0]), int(starts[-1]), device=out.device).split(CHUNK):
        requests = torch.searchsorted(starts, rows, right=True) - 1
        values, stored = records(cache, table_slots(cache, table, requests, rows - starts[requests]))
        out[rows], scales[rows] = values, stored.view(scales.dtype)


def rotate(
    out: Tensor, rows: Tensor, positions: Tensor, frequencies: Tensor, weight: Tensor | None, eps: float | None
) -> None:
    """rows [tokens, heads, size] -> out, in bf16: an RMSNorm if there is an eps, then RoPE on the last 64 channels."""
    rows = rows.float()
    if eps is not None:
        rows = rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt()
    if weight is not None:
        rows = rows * weight
    angles = positions.float()[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    x, y = rows[..., -codes.ROPE_SIZE :: 2], rows[..., 1 - codes.ROPE_SIZE :: 2]
    turned = torch.stack([x * cos - y * sin, y * cos + x * sin], -1).flatten(2)
    out[..., : -codes.ROPE_SIZE], out[..., -codes.ROPE_SIZE :] = rows[..., : -codes.ROPE_SIZE], turned


def compress(cache: Pool, job: Compression) -> None:
    for request, (row, stop, length, state_row) in enumerate(job.spans()):
        for first in range(row, stop if state_row >= 0 else row, CHUNK):
            rows, begin = slice(first, min(first + CHUNK, stop)), length - (stop - first)
            if job.log is None:
                pooled = _pool(job, job.values[rows], job.gates[rows], begin, job.state[state_row])
            else:
                pooled = _pool_logged(job, torch.cat([job.values[rows], job.gates[rows]], 1), begin, state_row)
            if len(pooled):
                entries = torch.arange(len(pooled), device=cache.device) + begin // job.ratio
                rounded = torch.empty_like(pooled, dtype=torch.bfloat16)
                rotate(rounded[:, None], pooled[:, None], entries * job.ratio, job.frequencies, job.weight, job.eps)
                insert(cache, rounded, table_slots(cache, job.table, request, entries), "ue8m0")


def _pool_logged(job: Compression, tokens: Tensor, begin: int, seat: int) -> Tensor:
    """As `_pool`, for a state that lags behind. `tokens` has the values and then the gates."""
    assert job.log is not None
    undo, end, state = job.log.undo, begin + len(tokens), job.state[seat]
    records, before = job.log.records[seat, 0, :, : tokens.shape[1]], int(job.log.settled[seat, 0])
    places, settled = torch.arange(before, end, device=tokens.device) % undo, max(before, end - undo)
    old, kept = torch.cat([records[places[: begin - before]], tokens]).split([settled - before, end - settled])
    width = job.values.shape[1]
    earlier = _pool(job, old[:, :width], old[:, width:], before, state)
    later = _pool(job, kept[:, :width], kept[:, width:], settled, state.clone())
    records[places[len(old) :]], job.log.settled[seat, 0] = kept, settled
    return torch.cat([earlier, later])[begin // job.ratio - before // job.ratio :]


def _pool(job: Compression, values: Tensor, gates: Tensor, begin: int, state: Tensor) -> Tensor:
    """The entries that one request's tokens from position `begin` on complete: float32 [entries, size].

    Every entry takes its members one by one into a running softmax, so it does not matter which call brings which.
    """
    ratio, series, size, end = job.ratio, job.series, state.shape[-1], begin + len(values)
    first, complete = begin // ratio, end // ratio - begin // ratio
    running = state.new_zeros(complete + series, 3, size)
    running[:, 0] = torch.finfo(torch.float32).min  # finite, so that a gate of -inf weighs nothing
    for i in range(series):
        if max(first + i + 1 - series, 0) * ratio < begin:
            running[i] = state[(first + i) % series]
    for part in range(series):
        columns = slice(part * size, (part + 1) * size)
        for row in sorted(range(min(ratio, len(values))), key=lambda row: (begin + row) % ratio):
            group, member = divmod(begin + row, ratio)
            gate = gates[row::ratio, columns] + job.bias[member, columns]
            peak, total, weighted = running[group - first + series - 1 - part :][: len(gate)].unbind(1)
            new_peak = torch.maximum(peak, gate)
            kept, weight = (peak - new_peak).exp(), (gate - new_peak).exp()
            total.mul_(kept).add_(weight)
            weighted.mul_(kept).add_(weight * values[row::ratio, columns])
            peak.copy_(new_peak)
    state.copy_(running[complete:].roll(end // ratio % series, 0))
    return running[:complete, 2] / running[:complete, 1]
