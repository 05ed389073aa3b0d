"""The paged cache as transformers sees it."""

from functools import partial
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from tailbite.cache import Bits
from tailbite.cache.formats import parse_bits
from tailbite.errors import UnsupportedError
from tailbite.families.attention_hook import NewTokens, PagedOffset, install
from tailbite.families.cache_facts import layer_facts
from tailbite.hosted import cached_text
from tailbite.hosted.batch import CacheCore

_DRAFT_TOKENS = 64  # an assistant starts with 20, and may go on to draft more


class _Layer(CacheLayerMixin):
    """Answers transformers' questions about lengths."""

    is_croppable = True
    is_sliding = False
    supports_early_init = False

    def __init__(self, core: CacheCore) -> None:
        super().__init__()
        self.core = core

    def lazy_initialization(self, *args: Any) -> None:
        pass

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError("a layer of a KVCache is written through the cache; call the cache's update")

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.core.columns + query_length, 0

    def get_seq_length(self) -> int:
        return self.core.columns

    def get_max_length(self) -> int:
        return self.core.max_tokens or -1


class KVCache(Cache):
    """A paged cache of keys and values for `model`, for `past_key_values=` and `tailbite.generate`.

    bits: 2 to 8, "fp8", 16 (the model's own type), or a pair of those for keys and values.
    max_tokens: the room for each sequence, allocated at the first pass. With none, the cache grows as needed.
    exact_tokens: how many of a sequence's first and latest tokens are read unrounded, from 0 to the default of 36.

    Padding is not stored. A text gives the same result whole, in pieces or token by token.
    """

    def __init__(
        self, model: Any, *, bits: Bits = 4, max_tokens: int | None = None, exact_tokens: int | None = None
    ) -> None:
        facts = layer_facts(model, measured=parse_bits(bits) != (16, 16))
        self.core = CacheCore(facts, bits=bits, max_tokens=max_tokens, exact_tokens=exact_tokens)
        self.bits = self.core.bits
        super().__init__(layers=[_Layer(self.core) for _ in self.core.layers])
        install(model)
        cached_text.watch(model)

    def __repr__(self) -> str:
        return f"KVCache(bits={self.bits}, lengths={self.core.lengths.tolist()}, nbytes={self.nbytes})"

    @property
    def max_tokens(self) -> int | None:
        return self.core.max_tokens

    @property
    def nbytes(self) -> int:
        """The memory of the pages with their scales and unused room, the exact tokens and the statistics."""
        return self.core.nbytes

    @property
    def batch_size(self) -> int:
        return len(self.core.lengths) if self.core.columns else -1

    def reset(self) -> None:
        """Forget all tokens and keep the pages. The next batch may have another size."""
        self.core.reset()

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` forgets the last n columns. A positive n, as in older transformers, keeps the first n."""
        columns, count = self.core.columns, int(tokens_to_remove)
        if count:
            self.core.truncate(min(count, columns) if count > 0 else max(columns + count, 0))

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None, **_: Any) -> None:
        """transformers calls this before it crops, and newer releases say by how much."""
        if recurrent_states_to_keep is None or recurrent_states_to_keep > 1:
            self.core.expect_drafts(max(recurrent_states_to_keep or 0, _DRAFT_TOKENS))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.core.columns:
            indices = torch.as_tensor(indices)
            rows = (indices.nonzero()[:, 0] if indices.dtype == torch.bool else indices).tolist()
            self.core.select(rows)
            cached_text.select(self, rows)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.core.lengths)).repeat_interleave(repeats))

    @torch.compiler.disable
    def get_query_offset(self, layer_idx: int = 0) -> int:
        return PagedOffset(self.core.columns)

    @torch.compiler.disable
    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        """Nothing is written yet: only the attention function learns which tokens are padding."""
        depth = None if layer_idx else len(self.layers)
        new = NewTokens(partial(self._attend, layer_idx), key_states, value_states, depth)
        return new, new

    def _attend(
        self, index: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, **options: Any
    ) -> torch.Tensor:
        """Store k and v, and attend. All are [batch, heads, new, size]; the result is [batch, new, heads, size]."""
        batch, _, new, _ = q.shape
        if index == 0:
            self.core.begin(batch, new, mask)
        out = self.core.attend(index, _rows(q), _rows(k), _rows(v), **options)
        if index == len(self.layers) - 1:
            self.core.commit()
        return out.view(batch, new, *out.shape[1:])


def _rows(x: torch.Tensor) -> torch.Tensor:
    """[batch, heads, new, size] -> [batch * new, heads, size]; a view, as models lay their projections out."""
    x = x.detach() if x.requires_grad else x
    return x.transpose(1, 2).flatten(0, 1)
