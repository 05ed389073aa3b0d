"""`tailbite.generate`: a batch that keeps in step, on a cache that is the caller's."""

from array import array
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from tailbite.engine.checks import check_model, count_steps, model_stop_tokens, suppressing, token_ids
from tailbite.engine.drafts.choice import Draft, Drafts, Room, drafts_for
from tailbite.engine.request import Request
from tailbite.engine.runner import FusedRunner
from tailbite.engine.sampler import History, Sampler
from tailbite.engine.sampling import Logprobs, Sampling
from tailbite.engine.scheduler import Scheduler
from tailbite.errors import InputError, UnsupportedError
from tailbite.families.choice import decoder_of
from tailbite.families.lengths import cache_keyword, has_grid_positions, rotary_switch
from tailbite.hosted import cached_text
from tailbite.hosted.kv_cache import KVCache
from tailbite.hosted.own_code import OwnCode
from tailbite.hosted.rewinding import rewind
from tailbite.layers.decoder import Decoder
from tailbite.memory.sequence import Sequence

_RESERVED_STEPS = 1024  # growing the cache moves it, and the step must then be captured again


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
    loop = _Loop(
        model, drafts.decoder if drafts else decoder, cache, input_ids, mask, suppressing(model, sampling), stop
    )
    loop.keeps_cache, loop.drafts = is_callers, drafts
    return loop.run(longest, steps)


def _default_cache(model: PreTrainedModel, decoder: Decoder | None) -> Cache:
    """A paged cache of the model's own precision if its step is fused, and else transformers' own."""
    try:
        return KVCache(model, bits=16) if decoder else DynamicCache(config=model.config)
    except UnsupportedError:
        return DynamicCache(config=model.config)


def _check_prompt(model: PreTrainedModel, input_ids: Tensor) -> None:
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int64, torch.int32):
        raise InputError("input_ids must be a tensor of integers, as a tokenizer gives with return_tensors='pt'")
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
        if decoder and not cache.batch.memory.pools.serves(decoder.needs(packed=False)):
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


class _Loop:
    """The scheduler may run a step ahead of the caller. That step joins the cache only with the token that it gives."""

    keeps_cache = False  # whether the cache outlives the loop, so that a step run ahead may have to be taken back
    drafts: Drafts | None = None  # with these, a sequence may be several tokens ahead

    def __init__(
        self, model: PreTrainedModel, decoder: Decoder | None, cache: Cache, input_ids: Tensor, mask: Tensor | None,
        sampling: Sampling, stop: Collection[int],
    ) -> None:  # fmt: skip
        self._model, self._decoder, self._cache, self._stop = model, decoder, cache, stop
        self._prompts, self._mask, self._home = input_ids.cpu(), mask, input_ids.device
        rows = self._prompts if mask is None else [row[real] for row, real in zip(self._prompts, mask, strict=True)]
        seeds = [
            None if sampling.seed is None else (sampling.seed + row * 0x9E3779B97F4A7C15) % 2**63
            for row in range(len(rows))
        ]
        self._histories = [
            History(replace(sampling, seed=seed), array("i", row.int().numpy().tobytes()))
            for row, seed in zip(rows, seeds, strict=True)
        ]
        self._fillers: dict[History, int] = {}  # what each sequence that has ended gives from now on
        self._needed = 0  # the steps until those have all ended

    @property
    def _most_drafts(self) -> int:
        return self.drafts.most if self.drafts else 0

    def take(self, request: Request, token: int, logprobs: Logprobs | None) -> bool:
        if token in self._stop and request.forced is None:  # the cache must hold what the caller sees, so it goes on
            pad, vocabulary = (
                self._model.generation_config.pad_token_id,
                self._model.config.get_text_config().vocab_size,
            )
            request.forced = self._fillers[request.history] = (
                pad if pad is not None and 0 <= pad < vocabulary else token
            )
            self._needed = max(self._needed, request.written)
        return False

    def end(self, request: Request, reason: str, error: Exception | None) -> None:
        pass

    def announce(self) -> None:
        pass

    def run(self, longest: int, steps: int) -> Iterator[Tensor]:
        """Where LongRoPE switches, the whole text is computed again."""
        switch = rotary_switch(self._model.config)
        middle = min(switch - longest + 1, steps) if switch and longest <= switch else 0
        for first, last in (0, middle), (middle, steps):
            for given, tokens in enumerate(
                self._stretch(longest, range(first, last)) if first < last else (), first + 1
            ):
                yield torch.tensor(tokens).to(self._home, non_blocking=True)
                if len(self._fillers) == len(self._histories) and given >= self._needed:
                    return

    def _stretch(self, longest: int, steps: range) -> Iterator[list[int]]:
        model, cache, histories = self._model, self._cache, self._histories
        written = [history.tokens[history.prompt_length :].tolist() for history in histories]
        text = torch.cat([self._prompts, torch.tensor(written, dtype=self._prompts.dtype)], 1)
        mask = None if self._mask is None else torch.nn.functional.pad(self._mask, (0, steps.start), value=True)
        with torch.inference_mode():  # not around the yield, where it would hold for the caller's code too
            cached = rewind(self._model, cache, text, mask, longest + steps.start)
            scheduler, requests = self._start(text, mask, cached, longest, steps)
        batch = cache.batch if self._decoder and isinstance(cache, KVCache) else None
        new, runs_ahead = text.shape[1] - cached, scheduler.runner.runs_ahead
        real, state = batch.padding.real_among(new, mask) if batch else None, None
        for step in steps:
            if state not in (None, (int(cache.get_seq_length()), cached_text.record_of(cache), batch and batch.uses)):
                raise InputError("the cache was changed between two tokens; call generate again with the whole text")
            with torch.inference_mode():
                if batch and step == steps.start + 1:  # the prompt needs no log
                    batch.memory.allow_undo(self._most_drafts + (runs_ahead and self.keeps_cache))
                if batch and step > steps.start and (step - steps.start) % _RESERVED_STEPS == 0:
                    self._reserve(requests, steps.stop - step)
                for request in requests:  # the first token does not wait for a capture
                    request.allowed = step + 1 + (step > steps.start and runs_ahead)
                self._advance(scheduler, requests, step)
            if batch:
                batch.padding.extend(new, real)
                if step > steps.start:
                    fed = torch.tensor([[history.tokens[history.prompt_length + step - 1]] for history in histories])
                    cached_text.note(
                        model, cache, batch.columns - 1, cached_text.marked(model, fed, None, longest + step)
                    )
            new, real, state = (
                1,
                None,
                (int(cache.get_seq_length()), cached_text.record_of(cache), batch and batch.uses),
            )
            yield [history.tokens[history.prompt_length + step] for history in histories]

    def _advance(self, scheduler: Scheduler, requests: list[Request], step: int) -> None:
        try:
            while any(request.written <= step for request in requests):
                scheduler.step()
        except BaseException:
            if isinstance(self._cache, KVCache) and self._cache.batch.memory.recurrent:  # some layers have gone on
                self._cache.reset()
            raise

    def _start(
        self, text: Tensor, mask: Tensor | None, cached: int, longest: int, steps: range
    ) -> tuple[Scheduler, list[Request]]:
        cache, histories = self._cache, self._histories
        requests = [
            Request(history, self, steps.stop, forced=self._fillers.get(history), lead=longest - history.prompt_length)
            for history in histories
        ]
        runner: FusedRunner | OwnCode
        drafting = None
        if self._decoder and isinstance(cache, KVCache):
            cache.batch.ready(len(requests))
            sequences = cache.batch.sequences
            memory, room = cache.batch.memory, Room(cache.bits, None, len(requests), longest + steps.stop)
            if self._decoder.draft and not memory.pools.layers[-1].drafts:
                memory.pools.add_draft_layer(self._decoder.needs(packed=memory.ring is not None)[-1])
            runner = FusedRunner(
                self._decoder, memory, batch=room.batch, longest=room.longest, drafts=self._most_drafts
            )
            drafting = self.drafts.start(runner, self._model, room) if self.drafts else None
        else:
            lengths = [cached] * len(requests) if mask is None else mask[:, :cached].sum(1).tolist()
            sequences = [Sequence(*each) for each in enumerate(lengths)]
            runner = OwnCode(self._model, cache, None if mask is None else (text, mask))
        scheduler = Scheduler(runner, Sampler(runner.device), drafting=drafting)
        for request, sequence in zip(requests, sequences, strict=True):
            request.sequence = sequence
            scheduler.add(request)
        if isinstance(runner, FusedRunner):
            self._reserve(requests, len(steps) - 1)
        return scheduler, requests

    def _reserve(self, requests: list[Request], steps: int) -> None:
        """So a job that does not fit is refused before any work."""
        batch = self._cache.batch
        batch.memory.reserve(batch.sequences, [request.length + min(steps, _RESERVED_STEPS) for request in requests])
