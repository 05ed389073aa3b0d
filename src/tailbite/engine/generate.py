"""The token loop."""

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from tailbite.engine.sampling import Sampler
from tailbite.errors import CapacityError, InputError, UnsupportedError
from tailbite.families.traced.tracer import wiring_of
from tailbite.hosted import cached_text
from tailbite.hosted.kv_cache import KVCache
from tailbite.hosted.own_code import PlainDecoder, cache_keyword, context_length, rotary_switch
from tailbite.layers.decoder import FusedDecoder

# Tokens that do not come at the usual pace: the prompt's, and those around the first step and the capture.
WARM_UP = 4


def _suits_kernels(model: Any) -> bool:
    return model.dtype != torch.float32 or model.device.type == "cpu"  # the GPU kernels take 16-bit inputs


def default_cache(model: Any) -> Any:
    """A paged cache of the model's own precision if that lets its step be fused, and else transformers' own."""
    cache_keyword(model)
    try:
        cache = KVCache(model, bits=16) if _suits_kernels(model) else None
    except UnsupportedError:
        cache = None
    return cache if cache is not None and wiring_of(model) else DynamicCache(config=model.config)


def decoder_for(model: Any, cache: Any, steps: int) -> FusedDecoder | PlainDecoder:
    """`steps` is the most that will follow the prompt."""
    if isinstance(cache, KVCache) and _suits_kernels(model) and (wiring := wiring_of(model)):
        return FusedDecoder(model, wiring, cache.core, steps)
    return PlainDecoder(model, cache)


def model_stop_tokens(model: Any) -> list[int]:
    """Checkpoints name their end tokens in any of these places."""
    named = (
        getattr(each, "eos_token_id", None)
        for each in (model.generation_config, model.config, model.config.get_text_config())
    )
    return sorted(
        {token for stop in named if stop is not None for token in ([stop] if isinstance(stop, int) else stop)}
    )


def _stop_tokens(given: Iterable[int]) -> list[int]:
    try:
        return [operator.index(token) for token in given]
    except TypeError as error:
        raise InputError(
            f"stop_tokens must be a list of token ids, not {given!r:.80}; use convert_tokens_to_ids"
        ) from error


def generate(
    model: Any,
    input_ids: torch.Tensor,
    *,
    cache: Any = None,
    attention_mask: torch.Tensor | None = None,
    max_new_tokens: int = 256,
    temperature: float = 0.7,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop_tokens: Iterable[int] | None = None,
) -> Iterator[torch.Tensor]:
    """Yield the next token of every sequence, int64 [batch] on the device of `input_ids`, step by step.

    `input_ids` [batch, length] is the whole text so far, padded on the left as `attention_mask` says; the part that
    `cache` already holds is skipped, and whatever else it holds is dropped.

    With no cache, one that loses nothing is made. A temperature of 0 is greedy. A
    sequence ends with one of `stop_tokens` (by default the model's), and gives padding from then on. The loop ends when
    all have ended, after `max_new_tokens`, or when the model's context is full.
    """
    sampler = Sampler(temperature, top_k, top_p, seed)
    cache = default_cache(model) if cache is None else cache
    _check_prompt(model, input_ids)
    mask = _padding_mask(attention_mask, input_ids)
    if (cached := cache.get_seq_length()) >= input_ids.shape[1] and (
        cached_text.held(cache, len(input_ids)) == cached_text.UNKNOWN
    ).any():
        raise InputError(
            f"the cache already holds {cached} tokens and input_ids has {input_ids.shape[1]}; "
            "pass the whole text so far, or reset the cache"
        )
    steps = count_steps(model.config, getattr(cache, "max_tokens", None), _longest(input_ids, mask), max_new_tokens)
    stop = model_stop_tokens(model) if stop_tokens is None else _stop_tokens(stop_tokens)
    return _loop(model, cache, input_ids, mask, steps, sampler, stop)


def _check_prompt(model: Any, input_ids: torch.Tensor) -> None:
    if not isinstance(input_ids, torch.Tensor) or input_ids.dtype not in (torch.int64, torch.int32):
        raise InputError("input_ids must be a tensor of integers, as a tokenizer gives with return_tensors='pt'")
    if input_ids.dim() != 2 or not input_ids.numel():
        raise InputError(f"input_ids must be [batch, length] and not empty; its shape is {tuple(input_ids.shape)}")
    vocabulary = model.config.get_text_config().vocab_size
    if int(input_ids.min()) < 0 or int(input_ids.max()) >= vocabulary:
        raise InputError(f"input_ids has tokens outside the model's 0..{vocabulary - 1}; use the model's own tokenizer")


def _rewind(model: Any, cache: Any, text: torch.Tensor, longest: int) -> None:
    """Cut the cache back to what it shares with `text`, less a token, and note that the rest of `text` comes next."""
    record, cached = cached_text.marked(text, model.config, longest), cache.get_seq_length()
    shared = min(cached_text.shared_columns(cache, record), text.shape[1] - 1)
    if isinstance(cache, KVCache) and shared and cache.core.can_truncate(shared):
        cache.crop(shared - cached)
    elif shared < cached:  # windowed and recurrent layers cannot go back
        cache.reset()
        if cache.get_seq_length():  # an older transformers only zeroes what its dynamic layers hold
            cache.layers = DynamicCache(config=model.config).layers
    cached_text.note(cache, record)


def _padding_mask(mask: torch.Tensor | None, input_ids: torch.Tensor) -> torch.Tensor | None:
    if mask is None:
        return None
    if mask.shape != input_ids.shape:
        raise InputError(f"attention_mask has shape {tuple(mask.shape)}, but input_ids {tuple(input_ids.shape)}")
    mask = mask.bool().cpu()
    if not mask[:, -1].all():
        raise InputError("attention_mask must end in a real token in every row; pad on the left")
    return None if mask.all() else mask


def _longest(input_ids: torch.Tensor, mask: torch.Tensor | None) -> int:
    return input_ids.shape[1] if mask is None else int(mask.sum(1).max())


def count_steps(config: Any, limit: int | None, longest: int, max_new_tokens: int) -> int:
    """The tokens that can follow a prompt of `longest`. Refuses what the context or a cache of `limit` cannot hold."""
    if max_new_tokens < 0:
        raise InputError(f"max_new_tokens must be 0 or more, not {max_new_tokens}")
    steps, context = max_new_tokens, context_length(config)
    if context is not None:
        if longest > context:
            raise CapacityError(f"the prompt has {longest} tokens, but the model's context is {context}; shorten it")
        steps = min(steps, context - longest + 1)
    needed = longest + steps - 1  # the last token is never fed back
    if limit is not None and needed > limit:
        raise CapacityError(
            f"the cache holds {limit} tokens, but a prompt of {longest} and {steps} new tokens need {needed}; "
            "make it larger or ask for fewer"
        )
    return steps


class _Choice:
    """A step's tokens on their way to the host. Waiting for them does not wait for work that is queued later."""

    def __init__(self, logits: torch.Tensor, sampler: Sampler, generator: torch.Generator | None) -> None:
        self.tokens, self._peaks = sampler.choose(logits, generator)

    def send(self, ended: dict[int, int]) -> None:
        peaks = self._peaks
        if ended:  # the cache must hold what the caller saw, or the next turn would not continue it
            fillers = torch.tensor([ended.get(row, -1) for row in range(len(peaks))])
            fillers = fillers.to(peaks.device, non_blocking=True)
            self.tokens, peaks = self.tokens.where(fillers < 0, fillers), peaks.where(fillers < 0, 0)
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in (self.tokens, peaks)]
        self._copied = torch.cuda.current_stream(peaks.device).record_event() if peaks.is_cuda else None

    def wait(self) -> list[int]:
        if self._copied:
            self._copied.synchronize()
        tokens, peaks = (tensor.tolist() for tensor in self._copies)
        if not all(map(math.isfinite, peaks)):
            raise InputError("the model's logits are not finite: its weights are damaged, or it needs bf16, not fp16")
        return tokens


def _loop(
    model: Any, cache: Any, input_ids: torch.Tensor, mask: torch.Tensor | None, steps: int, sampler: Sampler,
    stop: list[int],
) -> Iterator[torch.Tensor]:  # fmt: skip
    """On a GPU the next step is queued before the host has seen this one's tokens, so that the card never idles.

    That step joins the cache only when the caller comes back for its token.
    """
    generator = sampler.generator(model.get_input_embeddings().weight.device)
    vocabulary, filler = model.config.get_text_config().vocab_size, model.generation_config.pad_token_id
    longest, switch = _longest(input_ids, mask), rotary_switch(model.config)
    written: list[list[int]] = []
    ended: dict[int, int] = {}  # row -> what it gives from now on
    following = None
    for step in range(steps):
        with torch.inference_mode():  # not around the yield, where it would hold for the caller's code too
            if step and cache.get_seq_length() != input_ids.shape[1] + step - 1:
                raise InputError("the cache was changed between two tokens; call generate again with the whole text")
            if not step or longest + step - 1 == switch:
                text = torch.cat([input_ids, input_ids.new_tensor(written).view(step, len(input_ids)).T], 1)
                _rewind(model, cache, text, longest + step)
                decoder = decoder_for(model, cache, steps - step - 1)
                seen = None if mask is None else torch.nn.functional.pad(mask, (0, step), value=True)
                fresh = text[:, cache.get_seq_length() :].to(decoder.device)
                choice = _Choice(decoder.prefill(fresh, seen), sampler, generator)
            else:
                choice = following or _Choice(decoder.step(choice.tokens), sampler, generator)
                decoder.commit()
                record = cached_text.marked(torch.tensor(written[-1])[:, None], model.config, longest + step)
                cached_text.note(cache, np.concatenate([cached_text.held(cache, len(record))[:, :-1], record], 1))
            choice.send(ended)
            # The first token does not wait for the launches of a step that has not been captured yet.
            ahead = decoder.runs_ahead and 0 < step < steps - 1
            following = _Choice(decoder.step(choice.tokens), sampler, generator) if ahead else None
        written.append(tokens := choice.wait())
        for row, token in enumerate(tokens):
            if token in stop:
                ended.setdefault(row, filler if filler is not None and 0 <= filler < vocabulary else token)
        yield torch.tensor(tokens).to(input_ids.device, non_blocking=True)
        if len(ended) == len(tokens):
            return
