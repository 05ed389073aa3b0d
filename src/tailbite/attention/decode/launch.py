"""Launches decode.cu, which serves the common shapes of up to 16 queries a request, and can write their tokens too.

A block has one piece of a request's keys, for one chunk of query heads. The pieces of a request are merged within the
launch, or by a second one if there may be many.
"""

from functools import cache
from math import prod

import torch
from torch import Tensor

from tailbite.attention.checks import MAX_LENGTH
from tailbite.attention.decode.arguments import Arguments, StoreViews, rows_of, view_of
from tailbite.attention.problem import Problem
from tailbite.attention.views import count_seats
from tailbite.cache.codes import GROUP
from tailbite.cache.formats import Store
from tailbite.cache.transfer import Transfer
from tailbite.runtime.device import Card
from tailbite.runtime.launch import Kernel, wiped_if_interrupted
from tailbite.runtime.nvrtc import Program

SIZES = (64, 128, 256, 512)
MOST_QUERIES = 16
# These kernels start sooner than Triton's, which reads 5% faster: they win up to so many bytes for each processor.
PLAIN_BYTES, PACKED_BYTES = 160 << 10, 1280 << 10
WRITING_BYTES = 4 << 20  # of 16-bit pages, where they also spare the launch of the write
_TILE, _PLAIN, _WIDEST_CHUNK = 16, 16, 8
_WARPS, _FEW_WARPS, _MERGERS = 8, 4, 8  # of a block of a small batch, of a large one, and of the merge
_LETTER, _MAILBOX_BYTES = 128, 1024  # the channels that one mailbox holds, and its size
_MOST_LETTERS = 64  # that the pieces of a request collect among themselves quicker than a second launch would
_SHORT = 4096  # keys of a request, up to which its fixed cost counts for more than the pace of reading
_MOST_REQUESTS = 32768  # a grid's second axis has room for their pieces
_MOST_ROWS = 32768  # (query, head) pairs of the widest heads, since each eight of them read all the keys
_KINDS = {None: 0, torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}


def suits(problem: Problem, out: Tensor, lse: Tensor | None, card: Card, transfer: Transfer | None = None) -> bool:
    """Whether these kernels are the quickest, as measured on an H100. The table's size stands for the lengths.

    The chunks of several queries count as so many more requests.
    """
    if not serves(problem, out, lse, transfer):
        return False
    keys, values, heads = problem.pages.keys, problem.pages.values, problem.pages.heads
    members = problem.q.shape[1] // heads
    if not _has_several(problem) and _chunk(members) < min(members, 3):
        return False  # each chunk of the group reads all the keys, and these chunks are small
    if values.size == SIZES[-1]:
        # Not measured: Triton's kernel spills registers here, and shares a tile among warps.
        return not _has_several(problem) or problem.requests * problem.longest * heads * members <= _MOST_ROWS
    packed, depth = keys.bits and values.bits, _chunks(problem)[1]
    bits = (keys.bits or _PLAIN) + (values.bits or _PLAIN)
    # In a large batch they win by taking less time over each request's exact tokens.
    brief = packed and bits < _PLAIN and problem.exact is not None and values.size <= 128 and _is_short(problem)
    if _is_crowded(problem, card) and not brief:
        return False
    if packed and depth <= 2 and (transfer is not None or {5, 7} & {keys.bits, values.bits}):
        return True  # they spare the write's launch, and Triton reads rows of 5 or 7 bits in too many pieces
    most = PACKED_BYTES if packed else PLAIN_BYTES if transfer is None else WRITING_BYTES
    return depth * _room(problem) * heads * keys.size * bits // 8 <= most * card.processors


def serves(problem: Problem, out: Tensor, lse: Tensor | None, transfer: Transfer | None = None) -> bool:
    """Whether these kernels can take the call and, given a transfer, also write its tokens."""
    q, pages, table, exact = problem.q, problem.pages, problem.table, problem.exact
    if table is None or not problem.split:
        return False
    if not (0 < problem.requests <= _MOST_REQUESTS and 0 < problem.longest <= MOST_QUERIES):
        return False
    if any(x is not None for x in (problem.mask, problem.alibi, problem.rope)):
        return False
    if _has_several(problem) and (not problem.causal or problem.ahead is not None):
        return False
    key_size, size = pages.keys.size, pages.values.size
    stores = [pages.keys, pages.values, *(() if exact is None else (exact.pages.keys, exact.pages.values))]
    indices, rows = [table, problem.starts, problem.lengths, problem.seats], [q, out, lse, problem.value_queries]
    indices.append(problem.query_starts)
    if transfer is not None:
        if problem.query_starts is not None or (exact is not None and exact.latest < problem.longest):
            return False  # a query would read a new token from the pages, or a row might have no request
        indices += transfer.place.slots, transfer.copy and transfer.copy.slots
        rows += transfer.keys, transfer.values, *_rotary_tensors(transfer)
        # Without exact tokens the new ones would have to be read as they are stored.
        coded = problem.centring is not None or pages.keys.bits or pages.values.bits
        if (coded and exact is None) or not q.dtype == transfer.keys.dtype == transfer.values.dtype:
            return False
    return (
        q.itemsize == 2
        and out.dtype == q.dtype
        and {key_size, size} <= set(SIZES)
        and (key_size == size if problem.value_queries is None else key_size <= size)
        and pages.page_size % _TILE == 0
        and pages.count > 0
        and 0 < _table_end(table) < 2**31
        and all(map(_can_copy, stores))
        and all(map(_narrow, rows))
        and all(index is None or index.dtype == torch.int32 for index in indices)
        and not problem.score_scales
        and not isinstance(problem.v_scale, Tensor)
    )


def run(problem: Problem, out: Tensor, lse: Tensor | None, card: Card, transfer: Transfer | None = None) -> None:
    q, pages, table, exact, centring = problem.q, problem.pages, problem.table, problem.exact, problem.centring
    assert table is not None
    requests, queries, heads, size = problem.requests, problem.longest, q.shape[1], pages.values.size
    attend_pieces, merge_pieces = kernels(problem, card, transfer)
    (chunks, depth), warps = _chunks(problem), attend_pieces.threads // 32
    # The pages are cut into as many pieces as fill the card in one round, but none has less than a tile for each warp.
    # In a batch that takes many rounds, a request of four times the mean length is still cut.
    budget = max(card.processors * _blocks(size, warps) // (chunks * depth), requests // 2, 1)
    budget = min(budget, -(-_room(problem) // (_TILE * warps)) + requests * (exact is not None))
    pieces = budget + requests - 1  # a request has a piece even if its share of the budget earns none
    letters = -(-_members(problem) * size // _LETTER)
    apart = _merges_apart(problem, budget, letters, card)
    posters = pieces if apart else budget
    boxes = q.new_empty(depth * posters * chunks * letters * _MAILBOX_BYTES, dtype=torch.uint8)

    keys = values = slots = exact_slots = rotary = None
    if transfer is not None:
        keys, values, slots, rotary = transfer.keys, transfer.values, transfer.place.slots, transfer.rotary
        exact_slots = None if transfer.copy is None else transfer.copy.slots
    if exact is None:
        exact_keys = exact_values = view_of(None)
        exact_pages = exact_rows = first = latest = 0
    else:
        exact_keys, exact_values = view_of(exact.pages.keys.data), view_of(exact.pages.values.data)
        exact_pages, exact_rows, first, latest = exact.pages.count, exact.pages.page_size, exact.first, exact.latest
    cos, sin, query_norm, key_norm, value_norm = _rotary_tensors(transfer)
    key_mean, key_spread, value_mean = (None, None, None) if centring is None else centring.tensors
    key_gain, value_gain = (1.0, 1.0) if centring is None else centring.gains
    arguments = Arguments(
        q=rows_of(q), out=rows_of(out), lse=rows_of(lse), keys=rows_of(keys), values=rows_of(values),
        cos=rows_of(cos), sin=rows_of(sin), query_norm=query_norm, key_norm=key_norm, sinks=problem.sinks,
        key_pages=StoreViews(view_of(pages.keys.data), view_of(pages.keys.scales)),
        value_pages=StoreViews(view_of(pages.values.data), view_of(pages.values.scales)),
        exact_keys=exact_keys, exact_values=exact_values,
        table=table, table_starts=problem.starts, lengths=problem.lengths, slots=slots, exact_slots=exact_slots,
        table_stride=table.stride(0), table_end=_table_end(table), pages=pages.count,
        exact_pages=exact_pages, exact_rows=exact_rows, first=first, latest=latest,
        window=problem.window or MAX_LENGTH, requests=requests, heads=heads, budget=budget,
        key_mean=key_mean, key_spread=key_spread, value_mean=value_mean,
        key_gain=float(key_gain), value_gain=float(value_gain), eps=0.0 if rotary is None else float(rotary.eps),
        scale=problem.scale, v_factor=float(problem.v_scale), soft_cap=problem.soft_cap or 0.0,
        boxes=boxes, posters=posters, apart=int(apart),
        seats=problem.seats, last_seat=(count_seats(exact, centring) or 1) - 1, value_norm=value_norm,
        value_q=rows_of(problem.value_queries), query_starts=problem.query_starts, queries=queries, tokens=len(q),
    )  # fmt: skip
    with wiped_if_interrupted(boxes):
        attend_pieces.launch(q.device, (chunks, pieces, depth), arguments)
        if apart:
            merge_pieces.launch(q.device, (chunks * letters, requests, depth), arguments)


def kernels(problem: Problem, card: Card, transfer: Transfer | None = None) -> tuple[Kernel, Kernel]:
    q, keys, values = problem.q, problem.pages.keys, problem.pages.values
    cos, sin, query_norm, key_norm, value_norm = _rotary_tensors(transfer)
    return _kernels(
        card, _is_crowded(problem, card), KEY_GROUPS=keys.size // GROUP, VALUE_GROUPS=values.size // GROUP,
        LATENT=problem.value_queries is not None, SEVERAL=_has_several(problem),
        MEMBERS=q.shape[1] // problem.pages.heads, CHUNK=_members(problem), BF16=q.dtype == torch.bfloat16,
        PAGE_SIZE=problem.pages.page_size, FLAT_TABLE=problem.starts is not None,
        KEY_FORMAT=keys.bits or _PLAIN, KEY_STRIDE=_row_stride(keys.data), KEY_SCALE_STRIDE=_row_stride(keys.scales),
        VALUE_FORMAT=values.bits or _PLAIN, VALUE_STRIDE=_row_stride(values.data),
        VALUE_SCALE_STRIDE=_row_stride(values.scales),
        EXACT=problem.exact is not None, CENTRED=problem.centring is not None, CAPPED=problem.soft_cap is not None,
        SINK_KIND=_kind(problem.sinks), APPENDING=transfer is not None, TURNED=0 if cos is None else cos.shape[1],
        COS_KIND=_kind(cos), SIN_KIND=_kind(sin),
        QUERY_NORM_KIND=_kind(query_norm), KEY_NORM_KIND=_kind(key_norm), VALUE_NORM_KIND=_kind(value_norm),
        ADJACENT=bool(transfer and transfer.rotary and transfer.rotary.adjacent), SEATED=problem.seats is not None,
    )  # fmt: skip


@cache
def _kernels(card: Card, crowded: bool, **constants: int) -> tuple[Kernel, Kernel]:
    size, overlap = GROUP * constants["VALUE_GROUPS"], card.overlaps

    def room(warps: int) -> int:
        return (card.shared_bytes + 1024) // _blocks(size, warps) - 1024

    def enough(warps: int) -> int:
        """Shared memory is capped, so that the kernels before and after fit beside this one. More was no quicker."""
        rings = (52 if constants["KEY_FORMAT"] + constants["VALUE_FORMAT"] <= 8 else 84) * max(size // 128, 1) << 10
        fresh = 4 * size * MOST_QUERIES if constants["SEVERAL"] and constants["APPENDING"] else 0
        return max(rings * warps // _WARPS, 32 << 10) + 32 * size + fresh

    warps = _FEW_WARPS if crowded and size <= 128 and enough(_FEW_WARPS) <= room(_FEW_WARPS) else _WARPS
    shared_bytes = min(room(warps), enough(warps))
    program = Program.of(
        "attention/decode/decode.cu", WARPS=warps, BLOCKS=_blocks(size, warps), SHARED_BYTES=shared_bytes,
        PREFETCHING=overlap, **constants,
    )  # fmt: skip
    return (
        Kernel(program, "attend_pieces", 32 * warps, shared_bytes, overlap),
        Kernel(program, "merge_pieces", 32 * _MERGERS, 4 * _LETTER * _MERGERS, overlap),
    )


def _blocks(size: int, warps: int) -> int:
    """How many blocks a processor holds. The sums of a wide head need all of a thread's registers."""
    return (16 if size <= 128 else 8) // warps


def _is_crowded(problem: Problem, card: Card) -> bool:
    """Whether blocks of the usual size would run in several rounds, each with its own start-up."""
    return problem.requests * prod(_chunks(problem)) > card.processors * _blocks(problem.pages.values.size, _WARPS)


def _is_short(problem: Problem) -> bool:
    return _room(problem) <= problem.requests * (_SHORT + _TILE)


def _merges_apart(problem: Problem, budget: int, letters: int, card: Card) -> bool:
    """Whether a second launch would be quicker than a tree. It has a block for each letter of each request."""
    if letters <= 4 and not _is_short(problem):
        return False
    blocks = problem.requests * prod(_chunks(problem)) * letters
    return (budget // problem.requests - 1) * letters > _MOST_LETTERS and blocks <= 4 * card.processors


def _rotary_tensors(transfer: Transfer | None) -> tuple[Tensor | None, ...]:
    rotary = None if transfer is None else transfer.rotary
    if rotary is None:
        return (None,) * 5
    return rotary.cos, rotary.sin, rotary.query_norm, rotary.key_norm, rotary.value_norm


def _room(problem: Problem) -> int:
    """The most keys that all requests together may read."""
    assert problem.table is not None
    seen = (problem.window or MAX_LENGTH) + _TILE
    return min(problem.table.numel() * problem.pages.page_size, problem.requests * seen)


def _has_several(problem: Problem) -> bool:
    return problem.longest > 1 or problem.query_starts is not None


def _chunks(problem: Problem) -> tuple[int, int]:
    """The blocks of a part: for the heads, and for the (query, head of a group) pairs of several queries."""
    heads, members = problem.pages.heads, problem.q.shape[1] // problem.pages.heads
    if _has_several(problem):
        return heads, -(-problem.longest * members // _WIDEST_CHUNK)
    return heads * members // _chunk(members), 1


def _members(problem: Problem) -> int:
    """The (query, head) pairs of a block."""
    return _WIDEST_CHUNK if _has_several(problem) else _chunk(problem.q.shape[1] // problem.pages.heads)


@cache
def _chunk(members: int) -> int:
    """The query heads of a block. A tensor core takes up to 8."""
    return max(count for count in range(1, _WIDEST_CHUNK + 1) if members % count == 0)


def _can_copy(store: Store) -> bool:
    """Whether rows can be copied 16 bytes at a time, or whole if shorter, with 32-bit offsets in a page."""
    for tensor in store.tensors:
        page, row, head, _ = tensor.stride()
        unit = tensor.shape[3] * tensor.itemsize | 16
        misfit = (tensor.data_ptr() | (page | row | head) * tensor.itemsize) % (unit & -unit)
        if misfit or tensor.itemsize == 1 or not _narrow(tensor) or row * tensor.itemsize * tensor.shape[1] >= 2**31:
            return False
    return True


def _narrow(tensor: Tensor | None) -> bool:
    """Whether its strides in bytes have 32 bits."""
    return tensor is None or max(tensor.stride()) * tensor.itemsize < 2**32


def _table_end(table: Tensor) -> int:
    return (
        (table.shape[0] - 1) * table.stride(0) + table.shape[1] if table.ndim == 2 and table.shape[1] else table.numel()
    )


def _row_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.stride(1) * tensor.itemsize


def _kind(tensor: Tensor | None) -> int:
    return _KINDS[None if tensor is None else tensor.dtype]
