"""`tailbite.generate` and the checks of its arguments."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from tailbite.engine.checks import check_model, count_steps, model_stop_tokens, suppressing, token_ids
from tailbite.engine.drafts.choice import Draft, drafts_for
from tailbite.engine.lockstep import Lockstep
from tailbite.engine.sampling import Sampling
from tailbite.errors import InputError, UnsupportedError
from tailbite.families.choice import decoder_of
from tailbite.families.lengths import cache_keyword, has_grid_positions
from tailbite.hosted import cached_text
from tailbite.hosted.kv_cache import KVCache
from tailbite.layers.decoder import Decoder


def generate(
    model: PreTrainedModel,
    input_ids: Tensor,
    *,
    cache: Cache | None = None,
    attention_mask: Tensor | None = None,
    max_new_tokens: int = 256,
    temperature: float = 0.7,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop_tokens: Iterable[int] | None = None,
    draft: Draft = None,
) -> Iterator[Tensor]:
    """Yield the next token of every sequence, int64 [batch] on the device of `input_ids`, step by step.

    `input_ids` [batch, length] is the whole text so far, padded on the left as `attention_mask` says. The part that
    `cache` already holds is skipped, and whatever else it holds is dropped. With no cache, one that loses nothing is
    made. A temperature of 0 is greedy. A sequence ends with one of `stop_tokens` (by default the model's), and gives
    padding from then on. The loop ends when all have ended, after `max_new_tokens`, or when the context is full.
    `draft` is as for `Engine`.
    """
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    check_model(model)
    _check_prompt(model, input_ids)
    cache_keyword(model)
    decoder = decoder_of(model) if cache is None or isinstance(cache, KVCache) else None
    is_callers, cache = cache is not None, _default_cache(model, decoder) if cache is None else cache
    _check_cache(model, decoder, cache, input_ids)
    mask = _padding_mask(attention_mask, input_ids)
    longest = input_ids.shape[1] if mask is None else int(mask.sum(1).max())
    steps = count_steps(model.config, getattr(cache, "max_tokens", None), longest, max_new_tokens)
    stop = model_stop_tokens(model) if stop_tokens is None else token_ids("stop_tokens", stop_tokens)
    decoder = decoder if isinstance(cache, KVCache) else None
    drafts = drafts_for(model, decoder, draft)
    sampling = suppressing(model, sampling)
    loop = Lockstep(model, decoder, cache, input_ids, mask, sampling, stop, drafts=drafts, keeps_cache=is_callers)
    return loop.run(longest, steps)


def _default_cache(model: PreTrainedModel, decoder: Decoder | None) -> Cache:
    """A paged cache of the model's own precision if its step is fused, and else transformers' own."""
    try:
        return KVCache(model, bits=16) if decoder else DynamicCache(config=model.config)
    except UnsupportedError:
        return DynamicCache(config=model.config)


def _check_prompt(model: PreTrainedModel, input_ids: Tensor) -> None:
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int64, torch.int32):
        raise InputError(
            "input_ids must be a tensor of integers, such as tokenizer(text, return_tensors='pt').input_ids"
        )
    if input_ids.dim() != 2 or not input_ids.numel():
        raise InputError(f"input_ids must be [batch, length] and not empty; its shape is {tuple(input_ids.shape)}")
    vocabulary = model.config.get_text_config().vocab_size
    if int(input_ids.min()) < 0 or int(input_ids.max()) >= vocabulary:
        raise InputError(f"input_ids has tokens outside the model's 0..{vocabulary - 1}; use the model's own tokenizer")


def _check_cache(model: PreTrainedModel, decoder: Decoder | None, cache: Cache, input_ids: Tensor) -> None:
    if not hasattr(cache, "get_seq_length"):
        raise InputError(f"cache must be a tailbite.KVCache or a cache of transformers, not {cache!r:.80}")
    (batch, length), cached = input_ids.shape, int(cache.get_seq_length())
    if isinstance(cache, KVCache):
        cache.batch.check_size(batch)
        if decoder and not cache.batch.memory.pools.serves(decoder.needs(trials=0)):
            raise InputError("the KVCache was made for another model, device or type; make a new one")
    images = [token for name in ("image", "video") if (token := getattr(model.config, f"{name}_token_id", None))]
    if has_grid_positions(model.config) and any((input_ids[:, :cached] == token).any() for token in images):
        raise UnsupportedError("the cache holds an image, after which this model counts otherwise; use model.generate")
    if cached >= length and cached_text.has_embeddings(model, cache, batch):
        raise InputError(
            f"the cache already holds {cached} tokens and input_ids has {length}; "
            "pass the whole text so far, or reset the cache"
        )


def _padding_mask(mask: Tensor | None, input_ids: Tensor) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor):
        raise InputError("attention_mask must be a tensor, as a tokenizer gives with return_tensors='pt'")
    if mask.shape != input_ids.shape:
        raise InputError(f"attention_mask has shape {tuple(mask.shape)}, but input_ids {tuple(input_ids.shape)}")
    mask = mask.bool().cpu()
    if not mask[:, -1].all():
        raise InputError("attention_mask must end in a real token in every row; pad on the left")
    return None if mask.all() else mask
