"""The size of an engine that has its device to itself."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from tailbite.attention.checks import MAX_LENGTH
from tailbite.cache import Bits
from tailbite.engine.drafts.choice import Draft, drafts_for
from tailbite.engine.runner import shared_memory
from tailbite.errors import CapacityError
from tailbite.families.choice import decoder_of
from tailbite.families.lengths import context_length
from tailbite.families.vision import unread_bytes
from tailbite.memory.page_table import PAGE_SIZE, pages_for
from tailbite.memory.step import CHUNK_ROWS
from tailbite.runtime.device import free_bytes

_USUAL_BATCH, _LARGEST_BATCH = {"cuda": 128, "cpu": 16}, {"cuda": 512, "cpu": 16}
_TOKENS_EACH = 2048  # that the cache must have for each answer of a batch larger than the usual
_MOST_TOKENS = {"cuda": MAX_LENGTH, "cpu": 32768}  # a CPU takes many minutes to read more
_STEP_BYTES = 2 << 30  # for the activations of a chunk, its logits and the graphs
_LOGIT_BYTES = 10  # beyond the usual batch: 16 bits in a graph, in its result and outside it, and the sampler's 32
_SEAT_SHARE = 3  # the recurrent states of a batch may take the room divided by this


class Size(NamedTuple):
    cache_tokens: int | None  # None for a model that is not fused, whose cache grows
    max_batch: int


def room_for_cache(device: torch.device, promised: int) -> int:
    """In bytes, beside those `promised` to weights that come later. Main memory is shared with all other programs."""
    free = max(free_bytes(device) - promised, 0)
    return free // 4 if device.type == "cpu" else max(free - max(_STEP_BYTES, free // 10), free // 2)


def fitting_size(
    model: PreTrainedModel, bits: Bits, tokens: int | None = None, batch: int | None = None, draft: Draft = None
) -> Size:
    """Chooses those of `tokens` and `batch` that are not given. A smaller model that drafts has a cache too."""
    if (decoder := decoder_of(model)) is None:
        return Size(tokens, 1)
    kind, chunk = decoder.device.type, CHUNK_ROWS[decoder.device.type]
    drafts = drafts_for(model, decoder, draft)  # it reads a draft layer, so it comes before the free memory is counted
    decoder, undo = (drafts.decoder, drafts.most) if drafts else (decoder, 0)
    memories = [shared_memory(decoder, bits, None, 1, undo)]
    memories += [drafts.own_memory(bits, None, 1)] if drafts and drafts.own_memory else []

    def nbytes(tokens: int, batch: int) -> int:
        logits = max(batch - _USUAL_BATCH[kind], 0) * decoder.vocabulary * _LOGIT_BYTES
        return logits + sum(memory.bytes_if_fixed(tokens, batch, chunk) for memory in memories)

    pools, promised = memories[0].pools, {model.device: unread_bytes(model)}
    room = int(min(room_for_cache(each, promised.get(each, 0)) / pools.share_of(each) for each in pools.devices))

    def is_too_large(batch: int) -> bool:
        wanted = batch * _TOKENS_EACH
        has_pages = nbytes(wanted, batch) <= room if tokens is None else wanted <= tokens
        return nbytes(0, batch) > room // _SEAT_SHARE or (batch > _USUAL_BATCH[kind] and not has_pages)

    if batch is None:
        batch = 1 + bisect_left(range(2, _LARGEST_BATCH[kind] + 1), True, key=is_too_large)
    if tokens is None:
        most = min(batch * pages_for(context_length(model.config) or MAX_LENGTH) * PAGE_SIZE, _MOST_TOKENS[kind])
        sizes = range(PAGE_SIZE, most + 1, PAGE_SIZE)
        tokens = PAGE_SIZE * bisect_right(sizes, room, key=lambda n: nbytes(n, batch))
    if not tokens:
        raise CapacityError(
            f"the model leaves no room on {decoder.device} for a cache of {batch} sequences; "
            "use a smaller batch, or a model in fewer bits"
        )
    return Size(tokens, batch)
