"""A pass through a model's own code."""

import inspect

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from tailbite.families.lengths import cache_keyword


class Forward:
    """A model bound to a cache: new tokens in, logits out. The one place that knows transformers' calling habits."""

    def __init__(self, model: PreTrainedModel, cache: Cache | None = None) -> None:
        keyword, parameters = cache_keyword(model), inspect.signature(model.forward).parameters
        self.model = model
        self.cache = DynamicCache(config=model.config) if cache is None else cache
        self._fixed = {keyword: self.cache, "use_cache": True, "return_dict": True}
        self._trims, self._takes_positions = "logits_to_keep" in parameters, "position_ids" in parameters

    def logits(self, tokens: Tensor, mask: Tensor | None = None, *, last: int = 0) -> Tensor:
        """tokens [batch, new], mask [batch, cached + new] -> [batch, the `last` columns or all, vocabulary]"""
        trimming = {"logits_to_keep": last} if self._trims else {}
        output = self.model(input_ids=tokens, **self._positions(tokens, mask), **self._fixed, **trimming)
        return output.logits[:, -last:]

    def _positions(self, tokens: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """Left to themselves, some models (Bamba) start every pass at position 0."""
        if mask is not None:
            return {"attention_mask": mask, "position_ids": (mask.cumsum(1)[:, -tokens.shape[1] :] - 1).clamp_(min=0)}
        if not self._takes_positions:
            return {}
        positions = torch.arange(tokens.shape[1], device=tokens.device) + int(self.cache.get_seq_length())
        return {"position_ids": positions.expand_as(tokens)}
