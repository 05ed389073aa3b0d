"""How a batch is divided among programs. Each program works this out on the device, so no grid depends on a length.

A tile is `block_rows` rows of (query, head of one group) of one request. Each tile's keys are cut into pieces, as many
as its share of the batch's work earns out of `budget`, and one program takes one piece for one key head.
"""

import triton
import triton.language as tl

FEW_PIECES = tl.constexpr(32)  # so few cost nothing to merge, and may be as short as one block


@triton.jit
def request_span(a: tl.tuple, request: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A request's first row of q, its number of queries, and its number of keys; zeros past the last request."""
    real = request < a.requests
    if a.query_starts is None:
        first_row, queries = request * a.queries, tl.where(real, a.queries, 0)
    else:
        # Clamped, so that bad contents cannot send a write past the output.
        first_row = tl.minimum(tl.maximum(tl.load(a.query_starts + request, real, 0), 0), a.queries).to(tl.int32)
        last_row = tl.minimum(tl.load(a.query_starts + request + 1, real, 0), a.queries).to(tl.int32)
        queries = tl.maximum(last_row - first_row, 0)
    if a.lengths is not None:
        length = tl.load(a.lengths + request, real, 0)
    elif a.starts is not None:
        length = tl.load(a.starts + request + 1, real, 0) - tl.load(a.starts + request, real, 0)
    else:
        length = tl.where(real, a.length, 0)
    return first_row, queries, tl.maximum(length.to(tl.int32), 0)


@triton.jit
def _tiles_and_keys(a: tl.tuple, request: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    _, queries, length = request_span(a, request)
    if a.window is not None:
        length = tl.minimum(length, a.window + queries)
    length += tl.minimum(a.latest, 1) * 2 * C.block_keys  # what the short blocks of exact tokens add
    if a.query_starts is not None:
        queries = tl.where((queries >= a.least_queries) & (queries <= a.most_queries), queries, 0)
    return tl.cdiv(queries * C.group, C.block_rows), length


@triton.jit
def _count_pieces(a: tl.tuple, keys: tl.tensor, work: tl.tensor, C: tl.constexpr) -> tl.tensor:
    earned = keys * (a.budget * 1.00001 / tl.maximum(work, 1).to(tl.float32))
    most = tl.maximum(keys // C.least_keys, tl.minimum(keys // C.block_keys, FEW_PIECES))
    return tl.maximum(tl.minimum(earned.to(tl.int32), most), 1)


@triton.jit
def find_work(a: tl.tuple, number: tl.tensor, MERGING: tl.constexpr, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The number-th piece of the batch or, when MERGING, the first piece of the number-th tile that has several.

    Returns its request, tile and piece, the tile's number of pieces (0 if there is no such work), and the slot in
    scratch memory of the tile's first piece. Tiles with several pieces take at most `budget` slots in all.
    """
    if a.requests == 1:  # spares the sums below, whose latency shows in a call of a few microseconds
        request, within, slot = tl.zeros_like(number), number, tl.zeros_like(number)
        tiles, keys = _tiles_and_keys(a, request, C)
        pieces = _count_pieces(a, keys, tiles.to(tl.int64) * keys, C)
        pieces = tl.where(number < _count_items(tiles, pieces, MERGING), pieces, 0)
    else:
        request, within, pieces, slot = _search(a, number, MERGING, C)
    tile = within if MERGING else within // tl.maximum(pieces, 1)
    return request, tile, within - tile * pieces, pieces, slot + tile * pieces


@triton.jit
def _count_items(tiles: tl.tensor, pieces: tl.tensor, MERGING: tl.constexpr) -> tl.tensor:
    return tl.where(pieces > 1, tiles, 0) if MERGING else tiles * pieces


@triton.jit
def _search(a: tl.tuple, number: tl.tensor, MERGING: tl.constexpr, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The request that holds the item, the item's number within it, its tiles' pieces, and its first slot."""
    CHUNK: tl.constexpr = 128 if C.narrow else 32  # several warps each sum 32 alone, with no barrier
    lane = tl.arange(0, CHUNK)
    shares = tl.zeros((CHUNK,), tl.int64)  # whole numbers, so that the merge finds the same sum in any order
    for first in range(0, a.requests, CHUNK):
        tiles, keys = _tiles_and_keys(a, first + lane, C)
        shares += tiles.to(tl.int64) * keys
    work = tl.sum(shares)

    request, within, pieces, slot = 0, number, 0, 0
    while (pieces == 0) & (request < a.requests):
        tiles, keys = _tiles_and_keys(a, request + lane, C)
        cuts = _count_pieces(a, keys, work, C)
        items = _count_items(tiles, cuts, MERGING)
        before = tl.cumsum(items, 0) <= within
        passed = tl.sum(before.to(tl.int32))
        request += passed
        within -= tl.sum(tl.where(before, items, 0))
        pieces = tl.sum(tl.where(lane == passed, cuts, 0))
        slot += tl.sum(tl.where(before & (cuts > 1), tiles * cuts, 0))
    return request, within, pieces, slot


@triton.jit
def tile_rows(queries: tl.tensor, tile: tl.tensor, rows: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The query of the request and the head of the group in each row. The last queries, which see most, come first."""
    rows += (tl.cdiv(queries * C.group, C.block_rows) - 1 - tile) * C.block_rows
    return rows // C.group, rows % C.group
