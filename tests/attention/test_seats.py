"""Seats and idle requests on a CPU and in the portable kernel. The CUDA kernels' own tests cover theirs."""

from dataclasses import replace

import pytest
import torch
from attention.batches import check_seats, ints, padded, paged_batch, seated

from tailbite.attention import attend
from tailbite.attention.portable import unpacking
from tailbite.attention.views import ring_slots
from tailbite.cache import Pages
from tailbite.errors import InputError
from tailbite.runtime.recording import record

KEPT = {"bits": (4, 4), "exact": (4, 8), "centred": True, "size": 32, "group": 2}


@pytest.mark.parametrize(("dtype", "idle_page"), [(torch.int32, 0), (torch.int64, -1)])
def test_a_decode_reads_its_seats(backend, dtype, idle_page):
    q, kv, options = paged_batch(backend, [1] * 4, [40, 0, 9, 0], **KEPT)
    kv.table[1::2] = idle_page
    assert (check_seats(q, kv, [5, 0, 2, 0], dtype, **options)[1::2] == 0).all()


@pytest.mark.parametrize("missing", ["exact", "centred"])
def test_seats_serve_exact_tokens_or_centring_alone(backend, missing):
    q, kv, options = paged_batch(backend, [1, 1], [40, 9], **KEPT | {missing: None})
    check_seats(q, kv, [3, 0], **options)


@pytest.mark.parametrize("unpacked", [False, True])
def test_a_padded_ragged_batch_reads_its_seats(backend, monkeypatch, unpacked):
    if unpacked:
        monkeypatch.setattr(unpacking, "LEAST_ROWS", 1)
        monkeypatch.setattr(unpacking, "SCRATCH_BYTES", 20 << 10)  # one head at a time
    q, kv, options = padded(*paged_batch(backend, [1, 0, 9, 0], [30, 0, 40, 0], flat_table=True, **KEPT))
    check_seats(q, kv, [4, 0, 1, 0], **options)


def test_later_tokens_go_round_the_ring_of_their_seat():
    positions, expected = torch.arange(9, dtype=torch.int32), [10, 11, 12, 13, 14, 12, 13, 14, 12]
    for given in (positions, positions.numpy()):
        slots = ring_slots(2, given, first=2, rows=5)
        assert slots.tolist() == expected and slots.dtype == given.dtype


def test_a_replayed_call_follows_new_seats():
    q, kv, _ = paged_batch("cpu", [1, 1], [40, 30], **KEPT)
    view, out = replace(seated(kv, [2, 1]), seats=ints([0, 0], "cpu"), lengths=ints([0, 0], "cpu")), q.clone()
    _, replay = record(lambda: attend(q, view, out=out))
    view.seats.copy_(ints([2, 1], "cpu"))
    view.lengths.copy_(kv.lengths)
    replay()
    assert torch.equal(out, attend(q, kv))


def test_a_compiled_call_keeps_its_seats(device):
    q, kv, _ = paged_batch(device, [1, 1], [40, 30], **KEPT)
    view = seated(kv, [2, 1])
    assert torch.equal(torch.compile(lambda q: attend(q, view), fullgraph=True, backend="aot_eager")(q), attend(q, kv))


def test_bad_seats_and_a_ring_too_short_for_the_longest_request_are_named(device, monkeypatch):
    monkeypatch.setenv("TAILBITE_CHECK_INDICES", "1")
    q, kv, _ = paged_batch(device, [2, 2], [20, 9], **KEPT)
    view = seated(kv, [2, 1])
    no_pages = replace(kv.exact, pages=Pages(*(tensor[:0] for tensor in kv.exact.pages.tensors)))
    for call, cause in [
        (lambda: replace(kv, seats=[0, 1]), "seats must be a torch tensor"),
        (lambda: replace(kv, seats=ints([0], device)), "seats must be int32 or int64"),
        (lambda: replace(view, exact=no_pages), "seats needs at least one page"),
        (lambda: attend(q, replace(view, seats=ints([2, 4], device))), r"seats\[1\] is 4"),
        (lambda: attend(q, replace(view, seats=ints([-1, 1], device))), r"seats\[0\] is -1"),
        (lambda: attend(q, replace(view, centring=kv.centring)), r"seats\[0\] is 2"),
        (lambda: attend(q, view, query_starts=ints([0, 3, 4], device)), "3 queries need 14"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
