"""Running a model through its own code, and what its configuration says about lengths."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from tailbite.errors import UnsupportedError

# Tokens of all sequences in one pass of a prefill. Packed weights are decoded once a pass: at these sizes that is about
# a tenth of the time. An 8B model's activations then take 0.4 GB on a GPU.
CHUNK_ROWS = {"cuda": 4096, "cpu": 1024}


def chunks(batch: int, length: int, device: torch.device) -> list[range]:
    """Cuts a prompt's columns into runs of about equal length."""
    rows = CHUNK_ROWS[device.type]
    # Each chunk costs a CPU some time for every sequence, so with ever narrower ones a batch would cost its square.
    count = -(-length // max(rows // batch, rows // 16 if device.type == "cpu" else 1))
    return [range(length * i // count, length * (i + 1) // count) for i in range(count)]


def context_length(config: Any) -> int | None:
    """The most tokens that a model is made for. Rotary scaling can stretch this past `max_position_embeddings`."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if limit and rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
        return max(limit, int(rope["factor"] * (rope.get("original_max_position_embeddings") or limit)))
    return limit


def rotary_follows_length(config: Any) -> bool:
    """Whether the rotary frequencies depend on the last position in a pass."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = (each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict))
    return any(kind in ("dynamic", "longrope") for kind in kinds)


def rotary_switch(config: Any) -> int | None:
    """The length past which a model turns all its tokens by other frequencies, so that cached keys no longer serve."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def cache_keyword(model: Any) -> str:
    parameters = inspect.signature(model.forward).parameters
    keyword = next((name for name in ("cache", "past_key_values") if name in parameters), None)
    if keyword is None:
        raise UnsupportedError(f"{type(model).__name__} keeps no cache of keys and values; use model.generate")
    return keyword


class Forward:
    """A model bound to a cache: new tokens in, logits out. The one place that knows transformers' calling habits."""

    def __init__(self, model: Any, cache: Any = None) -> None:
        keyword = cache_keyword(model)
        self.model = model
        self.cache = DynamicCache(config=model.config) if cache is None else cache
        self._fixed = {keyword: self.cache, "use_cache": True, "return_dict": True}
        parameters = inspect.signature(model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._takes_positions = "position_ids" in parameters

    def all_logits(self, tokens: Tensor) -> Tensor:
        """tokens [batch, new] -> [batch, new, vocabulary]"""
        return self.model(input_ids=tokens, **self._positions(tokens, None), **self._fixed).logits

    def last_logits(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """tokens [batch, new], mask [batch, cached + new] -> [batch, vocabulary]"""
        where = self._positions(tokens, mask)
        return self.model(input_ids=tokens, **where, **self._fixed, **self._last_only).logits[:, -1]

    def _positions(self, tokens: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """Left to themselves, some models (Bamba) start every pass at position 0."""
        if mask is not None:
            return {"attention_mask": mask, "position_ids": (mask.cumsum(1)[:, -tokens.shape[1] :] - 1).clamp_(min=0)}
        if not self._takes_positions:
            return {}
        positions = torch.arange(tokens.shape[1], device=tokens.device) + self.cache.get_seq_length()
        return {"position_ids": positions.expand_as(tokens)}


class PlainDecoder:
    """The calls of `fused.decoder.FusedDecoder`, for any model and cache."""

    runs_ahead = False  # a step is in the cache as soon as it has run

    def __init__(self, model: Any, cache: Any) -> None:
        self._forward = Forward(model, cache)
        self._mask: Tensor | None = None
        self.device = model.get_input_embeddings().weight.device

    def prefill(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        model, (batch, new) = self._forward.model, tokens.shape
        self._mask = mask = None if mask is None else mask.to(self.device)
        # Some recurrent layers start afresh at each pass of several tokens.
        whole = rotary_follows_length(model.config) or getattr(model, "_is_stateful", False)
        for chunk in [range(new)] if whole else chunks(batch, new, self.device):
            seen = None if mask is None else mask[:, : mask.shape[1] - new + chunk.stop]
            logits = self._forward.last_logits(tokens[:, chunk.start : chunk.stop], seen)
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        if self._mask is not None:
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=True)
        return self._forward.last_logits(tokens[:, None], self._mask)

    def commit(self) -> None:
        pass
