"""Compiles every kernel for the card named on the command line. Triton must not be set to interpret."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from attention.batches import paged_batch, random_mask, seated

from tailbite.attention import Rope, alibi_slopes
from tailbite.attention.checks import describe
from tailbite.attention.portable import launch as attention_gpu
from tailbite.attention.portable.unpacking import plan_slots
from tailbite.cache import gpu as cache_gpu
from tailbite.cache.transfer import PageSlots, Rotary, Transfer
from tailbite.runtime.device import Card

card = {
    "8.0": Card("small", (8, 0), 82, 101376),
    "9.0": Card("H100", (9, 0), 132, 232448),
    "10.0": Card("B200", (10, 0), 148, 232448),
    "12.0": Card("RTX 5090", (12, 0), 170, 101376),
}[sys.argv[1]]


def compiled(launch):
    kernel = launch.compile(card)
    assert kernel.metadata.shared <= card.shared_bytes
    return kernel


def launches(q, kv, **options):
    return attention_gpu.plan(describe(q, kv, **options), q, None, card)


# Each card takes one side of every branch, since a variant takes seconds to compile.
if card.capability == (9, 0):
    q, kv, _ = paged_batch("cpu", [1], [9], bits=(4, 3), exact=(4, 32), centred=True)
    attention, merge = launches(q, seated(kv, [1]))
    # Unpacked tiles that pass through shared memory would double it, and the time too.
    assert compiled(attention).metadata.shared < 12 << 10
    rows, slots = q[:, :2], kv.lengths
    place, copy = (PageSlots(pages.keys, pages.values, slots) for pages in (kv.pages, kv.exact.pages))
    rotary = Rotary(q, q[:, 0], q[:, 0], key_norm=q[0, 0])
    compiled(cache_gpu.plan(True, Transfer(place, rows, rows, kv.centring, slots, copy, rotary), card))
elif card.capability >= (10, 0):
    # A prefill on the one, whose products go through tensor memory, and a decode step on the other.
    q, kv, _ = paged_batch("cpu", [50 if card.capability == (10, 0) else 1], [50], bits=(4, 4), size=64)
    attention, merge = launches(q, kv)
    assert (getattr(compiled(attention).metadata, "tmem_size", 0) or 0) <= 512
    place = PageSlots(kv.pages.keys, kv.pages.values, kv.lengths)
    compiled(cache_gpu.plan(True, Transfer(place, q[:1, :2], q[:1, :2]), card))
else:
    q, kv, _ = paged_batch("cpu", [50], [50], dtype=torch.bfloat16)
    compiled(launches(q, kv)[0])
    q, kv, options = paged_batch(
        "cpu", [1, 2], [9, 9], bits=("fp8", 5), size=32, page_size=5, window=4, flat_table=True
    )
    options |= {
        "rope": Rope(),
        "alibi": alibi_slopes(8),
        "alibi_from_row": True,
        "sinks": torch.ones(8),
        "soft_cap": 1.0,
        "k_scale": q[0, 0, 0],
    }
    attention, merge = launches(q, kv, mask=random_mask([1, 2], [9, 9], "cpu", packed=True), **options)
    compiled(attention)
    place = PageSlots(kv.pages.keys, kv.pages.values, kv.lengths)
    compiled(cache_gpu.plan(False, Transfer(place, q[:2, :2], q[:2, :2]), card))
compiled(merge)
compiled(plan_slots(describe(q[:0], kv), kv.table.long(), kv.table))
lses = q[None, ..., 0].float()
compiled(attention_gpu.plan_merge(q[None], lses, q, lses))
