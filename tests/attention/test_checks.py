from dataclasses import replace

import pytest
import torch
from attention.batches import ints, paged_batch, poisoned_memory

from tailbite.attention import ExactTokens, Mask, RaggedKV, Rope, attend, merge_states
from tailbite.cache import Centring, Pages
from tailbite.errors import InputError, UnsupportedError


def test_bad_arguments_are_named():
    q, kv, _ = paged_batch("cpu", [2, 2], [20, 9], size=32, exact=(1, 4))
    k = torch.randn(9, 2, 32).half()
    for call, cause in [
        (lambda: attend(q[0], kv), "q must be"),
        (lambda: attend(q.numpy(), kv), "q must be a torch tensor"),
        (lambda: attend(q, kv, query_starts=[0, 2, 4]), "query_starts must be a torch tensor"),
        (lambda: RaggedKV(k, k, [0, 9]), "starts must be a torch tensor"),
        (lambda: replace(kv, lengths=[20, 9]), "lengths must be a torch tensor"),
        (lambda: replace(kv, pages=(k, k)), "pages must be a Pages"),
        (lambda: kv.pages.read([0]), "slots must be a torch tensor"),
        (lambda: Pages.allocate(-1, 16, 2, 32), "count must be"),
        (lambda: attend(q, kv, out=q[:1].clone().expand_as(q)), "out is an expanded"),
        (lambda: attend(q, kv, lse=torch.empty(1).expand(q.shape[:2])), "lse is an expanded"),
        (lambda: attend(q[..., :16], kv), "q must be"),
        (lambda: attend(q.to("meta"), kv), "q must be"),
        (lambda: attend(q.double(), kv), "q must be fp16"),
        (lambda: attend(q.bfloat16(), kv), "one dtype"),
        (lambda: attend(q[:, :3], kv), "3 heads"),
        (lambda: attend(q[:3], kv), "query_starts"),
        (lambda: attend(q.repeat(2, 1, 1), kv), "exact has 6 rows"),
        (lambda: attend(q.mT.contiguous().mT, kv), "last axis of q"),
        (lambda: attend(q, k), "kv must be"),
        (lambda: attend(q, (k, k[0])), "keys and values must be"),
        (lambda: attend(q, (k, k[1:])), "must agree"),
        (lambda: attend(q, kv, window=0), "window"),
        (lambda: attend(q, kv, soft_cap=0), "soft_cap"),
        (lambda: attend(q, kv, sinks=torch.zeros(3)), "sinks"),
        (lambda: attend(q, kv, k_scale=torch.ones(2)), "k_scale"),
        (lambda: attend(q, kv, out=q[:1]), "out must be"),
        (lambda: attend(q, kv, lse=q[..., 0]), "lse must be"),
        (lambda: attend(q, kv, mask=Mask(torch.ones(58, dtype=torch.bool))), "starts"),
        (lambda: attend(q, (k, k), mask=torch.ones(4, 8, dtype=torch.bool)), "mask must be"),
        (lambda: attend(q, (k, k), mask=Mask(torch.ones(4, dtype=torch.uint8))), "mask must have 5"),
        (lambda: attend(q, kv, query_starts=torch.zeros(3)), "query_starts must be"),
        (lambda: replace(kv, table=kv.table[:1]), "table must be"),
        (lambda: ExactTokens(kv.exact.pages, first=4, latest=32), "exact tokens need"),
        (lambda: Rope(theta=0), "theta"),
        (lambda: merge_states(q, q[..., 0]), "outs must be"),
        (lambda: merge_states(q[None], q[None, ..., 0]), "lses must be"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
    with pytest.raises(UnsupportedError, match="causal"):
        attend(q, kv, causal=False)


def test_autocast_changes_nothing():
    q, k = torch.randn(9, 2, 32), torch.randn(9, 1, 32)
    pages = Pages.allocate(1, 16, 1, 32, bits=8)
    pages.write(k, k, torch.arange(9))

    def results():
        return attend(q, (k, k)), pages.read(torch.arange(9))[0]

    with torch.autocast("cpu"):
        found = results()
    assert all(map(torch.equal, found, results()))


def test_bad_indices_are_named(device, monkeypatch):
    monkeypatch.setenv("TAILBITE_CHECK_INDICES", "1")
    q, kv, _ = paged_batch(device, [2, 2], [20, 9])
    k, rows = q[:, :2], ints([0, 1, 2, 3], device)
    centring = Centring(*torch.ones(3, 2, *k.shape[1:], device=device))
    for call, cause in [
        (lambda: attend(q, replace(kv, table=kv.table + 3)), "table lists page"),
        (lambda: attend(q, replace(kv, lengths=ints([20, 17], device))), "table lists page -7"),
        (lambda: attend(q, replace(kv, lengths=ints([20, 49], device))), r"lengths\[1\] is 49"),
        (lambda: attend(q, replace(kv, lengths=ints([-1, 9], device))), r"lengths\[0\] is -1"),
        (lambda: attend(q, kv, query_starts=ints([0, 3, 2], device)), "query_starts must rise"),
        (lambda: attend(q, RaggedKV(k, k, ints([0, 2, 5], device))), "starts must rise"),
        (lambda: kv.pages.write(k, k, ints([0, 1, 2, 64], device)), "64 slots"),
        (lambda: kv.pages.write(k, k, rows, centring=centring, requests=rows), "requests holds 2"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def test_unchecked_indices_never_lead_to_a_write_outside_the_output(backend, monkeypatch):
    if backend.type == "cpu":
        from tailbite.attention import ops
        from tailbite.attention.cpu import blocks as cpu

        if cpu.run.__module__ == cpu.__name__:
            pytest.skip("a CPU always checks")
        monkeypatch.setattr(ops, "checks_indices", lambda _: False)
    q, kv, _ = paged_batch(backend, [2, 1, 1], [20, 9, 9])
    buffer = torch.full((12, *q.shape[1:]), 7.0, dtype=q.dtype, device=backend)
    with poisoned_memory():
        attend(q, kv, query_starts=ints([-2, 3, 1, 7], backend), out=buffer[4:8])
    assert (buffer[:4] == 7).all() and (buffer[8:] == 7).all()
