"""Taking a cache of any kind back to what it shares with a new text."""

from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from tailbite.hosted import cached_text
from tailbite.hosted.kv_cache import KVCache

# New tokens that follow a recurrent state one by one. With more, one pass over the whole text is quicker.
_FED_SINGLY = 16


def restarts(model: PreTrainedModel, cache: Cache) -> bool:
    """Whether it has transformers' recurrent states. Some (Mamba's) start afresh at each pass of several tokens."""
    stateful = getattr(model, "_is_stateful", False) or any(hasattr(layer, "conv_states") for layer in cache.layers)
    return stateful and not isinstance(cache, KVCache)


def rewind(model: PreTrainedModel, cache: Cache, text: Tensor, mask: Tensor | None, longest: int) -> int:
    """Cuts a cache back to the columns that it shares with `text`, less one, and notes that the rest comes next."""
    record, cached = cached_text.marked(model, text, mask, longest), int(cache.get_seq_length())
    shared = min(cached_text.shared_columns(model, cache, record), text.shape[1] - 1)
    if restarts(model, cache) and text.shape[1] - shared > _FED_SINGLY:
        shared = shared if cached_text.has_embeddings(model, cache, len(text)) else 0
    if isinstance(cache, KVCache) and shared and cache.batch.can_truncate(shared):
        cache.crop(shared - cached)
    elif shared < cached or not shared:  # windowed and recurrent layers cannot go back
        empty(model, cache)
    cached_text.note(model, cache, cached := int(cache.get_seq_length()), record[:, cached:])
    return cached


def empty(model: PreTrainedModel, cache: Cache) -> None:
    if type(cache) is DynamicCache:  # the reset of an older transformers only zeroes what its layers hold
        cache.layers = DynamicCache(config=model.config).layers
    else:
        cache.reset()
