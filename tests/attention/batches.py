"""Random batches in which everything that attention must not read is NaN, and their comparison with the reference."""

from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from unittest import mock

import torch

from tailbite.attention import ExactTokens, Mask, PagedKV, attend
from tailbite.attention.reference import attend_reference
from tailbite.cache import Centring, Pages, Store, codes


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def starts(counts, device):
    return ints([0, *accumulate(counts)], device)


def poison(pages):
    for tensor in pages.tensors:
        tensor.view(torch.uint8).fill_(0xFF)  # NaN in every floating type
    return pages


def stored(x, width):
    """A Store that holds x [pages, page_size, heads, size], made without the writer."""
    if isinstance(width, torch.dtype):
        return Store(x.to(width))
    if width in (16, "fp8"):
        return Store(x.clone() if width == 16 else x.to(torch.float8_e4m3fn))
    return Store(*codes.encode(x, width), size=x.shape[3])


def paged_batch(
    device, queries, lengths, *, bits=(16, 16), dtype=torch.float16, heads=2, group=4, size=128, value_size=None,
    page_size=16, flat_table=False, exact=None, centred=False, window=None, latent=False,
):  # fmt: skip
    """(q, kv, options) on shuffled pages. `exact` is (first, latest)."""
    sizes = (size, value_size or size)
    counts = [-(-length // page_size) for length in lengths]
    order = torch.randperm(sum(counts) + 1)[1:].split(counts)
    data = [torch.randn(sum(counts) + 1, page_size, heads, n).to(device, dtype) for n in sizes]
    pages = Pages(*(stored(x, width) for x, width in zip(data, bits, strict=True)))
    unused = torch.ones(pages.count, page_size, dtype=torch.bool)
    for table, count, length in zip(order, queries, lengths, strict=True):
        seen = torch.arange(0 if window is None else min(max(length - count - window + 1, 0), length), length)
        unused[table[seen // page_size], seen % page_size] = False
    for tensor in pages.tensors:
        tensor.view(torch.uint8)[unused.to(device)] = 0xFF

    extras = {}
    if flat_table:
        table, extras["table_starts"] = torch.cat(order).to(device, torch.int32), starts(counts, device)
    else:
        table = ints([[*row.tolist(), *[-7] * (max(counts) + 1 - len(row))] for row in order], device)
    if centred:
        means = [torch.randn(len(lengths), heads, n).to(device) for n in sizes]
        extras["centring"] = Centring(means[0], 0.5 + torch.rand(means[0].shape).to(device), means[1])
    if exact:
        extras["exact"] = exact_tokens(device, queries, lengths, *exact, heads, sizes, dtype)
    q = torch.randn(sum(queries), heads * group, size).to(device, dtype)
    options = {} if len(set(queries)) == 1 else {"query_starts": starts(queries, device)}
    if latent:  # head by head, as a batched product leaves them
        options["value_queries"] = torch.randn(heads * group, len(q), sizes[1]).to(q).transpose(0, 1)
    return q, PagedKV(pages, table, ints(lengths, device), **extras), options | {"window": window}


def exact_tokens(device, queries, lengths, first, latest, heads, sizes, dtype):
    """Copies that differ from the paged tokens, so that reading the wrong one shows."""
    rows = first + latest + max(*queries, 1) - 1
    ring = Pages.allocate(len(lengths), rows, heads, sizes[0], value_size=sizes[1], dtype=dtype, device=device)
    exact = ExactTokens(poison(ring), first=first, latest=latest)
    for r, (count, length) in enumerate(zip(queries, lengths, strict=True)):
        kept = torch.tensor([j for j in range(length) if j < first or j > length - count - latest], dtype=torch.int64)
        for tensor in ring.tensors:
            tensor[r, exact.slots(0, kept)] = torch.randn(len(kept), *tensor.shape[2:]).to(device, dtype)
    return exact


def seated(kv, seats, dtype=torch.int32):
    """The same batch in these seats of larger pools, whose other seats hold NaN. Keys and values share one ring."""
    seats = torch.tensor(seats, device=kv.pages.device)
    busy, pools = kv.lengths > 0, {}

    def pool(rows):
        wide = rows.new_full((int(seats.max()) + 2, *rows.shape[1:]), torch.nan)
        wide[seats[busy]] = rows[busy]
        return wide

    if kv.exact:
        halves = pool(torch.cat(kv.exact.pages.tensors, 3)).split([kv.pages.keys.size, kv.pages.values.size], 3)
        pools["exact"] = replace(kv.exact, pages=Pages(*halves))
    if kv.centring:
        pools["centring"] = Centring(*map(pool, kv.centring.tensors), kv.centring.gains)
    return replace(kv, seats=seats.to(dtype), **pools)


def padded(q, kv, options):
    """A ragged batch in larger buffers: rows of q that no request owns, and -1 after the end of its flat table."""
    table = torch.cat([kv.table, kv.table.new_full((3,), -1)])
    return torch.cat([q, torch.full_like(q, torch.nan).repeat(4, 1, 1)]), replace(kv, table=table), options


def check_seats(q, kv, seats, dtype=torch.int32, **options):
    """Seats change no bit of the result, and rows that no request owns are left alone."""
    view, owned = seated(kv, seats, dtype), int(options.get("query_starts", [len(q)])[-1])
    out, unseated = (attend(q, each, out=torch.full_like(q, 7), **options) for each in (view, kv))
    expected = attend_reference(q, kv, **options)[0]
    assert torch.equal(attend_reference(q, view, **options)[0], expected)
    assert torch.equal(out, unseated) and (out[owned:] == 7).all()
    assert (out - expected)[:owned].norm() <= 3 * 2**-11 * expected.norm()
    return out


def random_mask(queries, lengths, device, *, packed):
    parts = [torch.rand(count * length) < 0.6 for count, length in zip(queries, lengths, strict=True)]
    if packed:
        padded = [torch.nn.functional.pad(part, (0, -len(part) % 8)).view(-1, 8) for part in parts]
        parts = [(part.long() << torch.arange(8)).sum(1).to(torch.uint8) for part in padded]
    return Mask(torch.cat(parts).to(device), starts(map(len, parts), device))


@contextmanager
def poisoned_memory():
    """Outputs and scratch memory start as NaN."""
    allocate = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    with mock.patch.object(torch.Tensor, "new_empty", poisoned):
        yield


def check(q, kv, **options):
    """Bounds the worst and the RMS error by what rounding the weights and the output to 16 bits explains."""
    with poisoned_memory():
        out, lse = attend(q, kv, return_lse=True, **options)
    expected, expected_lse = attend_reference(q, kv, **options)
    unit = 2**-8 if q.dtype == torch.bfloat16 else 2**-11
    error = out.double() - expected
    assert out.dtype == q.dtype
    if out.numel():
        assert error.abs().max() <= 6 * unit * expected.abs().max()
        assert error.norm() <= 3 * unit * expected.norm()
    torch.testing.assert_close(lse.double(), expected_lse, atol=8 * unit, rtol=1e-5)
    return out, lse
