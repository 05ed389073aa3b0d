"""Text in, streamed text out: chat templates, turns that reuse the cache, and timing."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from tailbite.engine.generate import WARM_UP, default_cache, generate, model_stop_tokens
from tailbite.engine.sampling import Sampler
from tailbite.engine.text import Detokenizer, end_tokens
from tailbite.hosted.kv_cache import KVCache


@dataclass
class Answer:
    """One answer, filled in as it is written."""

    prompt_tokens: int = 0  # those that were not in the cache
    tokens: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # when each token came
    text: str = ""
    complete: bool = False  # ended by the model, not by a limit or the user

    @property
    def tokens_per_second(self) -> float | None:
        """Without the tokens that wait for the prompt, for kernels to compile and for a capture, if there are more."""
        times = self.seconds[WARM_UP - 1 :] if len(self.seconds) > WARM_UP else self.seconds
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None


class Conversation:
    """One sequence and its cache. Each prompt is the whole text; what it shares with the last is not computed again."""

    def __init__(self, model: Any, tokenizer: Any, cache: KVCache | None, sampler: Sampler) -> None:
        self.model, self.tokenizer, self.sampler = model, tokenizer, sampler
        self.cache: Any = default_cache(model) if cache is None else cache
        self.answer = Answer()
        self._known: list[int] = []  # the text so far, of which the cache holds a beginning
        self._stop = {*model_stop_tokens(model), *end_tokens(tokenizer)}

    @property
    def cache_bytes(self) -> int:
        if isinstance(self.cache, KVCache):
            return self.cache.nbytes
        held = (getattr(layer, name, None) for layer in self.cache.layers for name in ("keys", "values"))
        return sum(tensor.nbytes for tensor in held if tensor is not None)

    def reply(self, prompt: list[int], max_new_tokens: int) -> Iterator[str]:
        """Yield the answer piece by piece. It may be abandoned at any point; `self.answer` has what was written."""
        answer = self.answer = Answer(prompt_tokens=len(prompt) - self._rewind(prompt))
        steps = generate(
            self.model,
            torch.tensor([prompt], dtype=torch.int64),
            cache=self.cache,
            max_new_tokens=max_new_tokens,
            stop_tokens=self._stop,
            **vars(self.sampler),
        )
        detokenizer = Detokenizer(self.tokenizer, prompt)
        self._known, start = list(prompt), time.perf_counter()
        for step in self._guarded(steps):
            fed = step.tolist()
            self._known += fed
            answer.seconds.append(time.perf_counter() - start)
            answer.tokens += fed
            answer.complete = fed[0] in self._stop
            piece = "" if answer.complete else detokenizer.push(fed[0])
            answer.text += piece
            yield piece
        answer.text += (piece := detokenizer.flush())
        yield piece

    def _guarded(self, steps: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
        try:
            yield from steps
        except KeyboardInterrupt:  # in the middle of a pass, which may leave the cache's layers uneven
            self._known = []
            raise

    def _rewind(self, prompt: list[int]) -> int:
        """Cut the cache back to what it shares with `prompt`, leaving at least one token to compute."""
        cached = self.cache.get_seq_length()
        same = [old == new for old, new in zip(self._known[:cached], prompt[:-1], strict=False)]
        shared = [*same, False].index(False)
        if isinstance(self.cache, KVCache):
            shared = shared if self.cache.core.can_truncate(shared) else 0  # pages behind a window may be gone
            if shared:
                self.cache.crop(shared - cached)
            else:
                self.cache.reset()
        elif shared < cached or not shared:  # windowed and recurrent layers cannot go back
            self.cache, shared = DynamicCache(config=self.model.config), 0
        return shared
