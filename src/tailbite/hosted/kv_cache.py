"""The paged cache as transformers sees it."""

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin

from tailbite.cache import Bits
from tailbite.errors import InputError, UnsupportedError
from tailbite.families.attention_hook import NewTokens, PagedOffset, install
from tailbite.families.needs import needs_of, replaced_in
from tailbite.hosted import cached_text
from tailbite.hosted.batch import Batch
from tailbite.hosted.replacing import route
from tailbite.hosted.watching import watch
from tailbite.layers.block import Mixer
from tailbite.memory.reach import trials_for

_DRAFT_TOKENS = 64  # an assistant starts with 20, and may go on to draft more
_MOST_UNDONE = 4096


class _Layer(CacheLayerMixin):
    """Answers transformers' questions about lengths."""

    is_sliding = False
    supports_early_init = False

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch = batch

    @property
    def is_croppable(self) -> bool:
        return not self.batch.memory.recurrent or self.batch.memory.logged > 0

    def lazy_initialization(self, *args: Any) -> None:
        pass

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError("a layer of a KVCache is written through the cache; call the cache's update")

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.batch.columns + query_length, 0

    def get_seq_length(self) -> int:
        return self.batch.columns

    def get_max_length(self) -> int:
        return self.batch.max_tokens or -1


class KVCache(Cache):
    """A paged cache of keys and values for `model`, for `past_key_values=` and `tailbite.generate`.

    bits: 2 to 8, "fp8", 16 (the model's own type), or a pair of those for keys and values. By default 4, and
        FP8 for DeepSeek-V4, which has no other format.
    max_tokens: the room for each sequence, allocated at the first pass. With none, the cache grows as needed.
    exact_tokens: how many of a sequence's first and latest tokens are read unrounded, from 0 to the default of 36.

    Padding is not stored. A text gives the same result whole, in pieces or token by token.
    """

    def __init__(
        self, model: PreTrainedModel, *, bits: Bits | None = None, max_tokens: int | None = None,
        exact_tokens: int | None = None,
    ) -> None:  # fmt: skip
        replaced = replaced_in(model)
        needs = needs_of(model, replaced, trials=1 if bits is None else trials_for(bits))
        if bits is None:
            bits = "fp8" if any(each.records for each in needs) else 4
        self.batch = Batch(needs, bits=bits, max_tokens=max_tokens, exact_tokens=exact_tokens)
        self.bits = self.batch.memory.bits
        super().__init__(layers=[_Layer(self.batch) for _ in needs])
        self.padding_mask: torch.Tensor | None = None  # of the pass that is about to begin, if it has replaced modules
        busy = [number for number, each in enumerate(needs) if each.pages]
        busy += [place.layer for place in replaced.places.values()] if replaced else []
        self._first, self._last = min(busy), max(busy)  # the layers that begin and commit a pass
        install(model)
        if replaced:
            route(model, replaced)
        watch(model)

    def __repr__(self) -> str:
        return f"KVCache(bits={self.bits}, lengths={self.batch.padding.lengths.tolist()}, nbytes={self.nbytes})"

    @property
    def max_tokens(self) -> int | None:
        return self.batch.max_tokens

    @property
    def nbytes(self) -> int:
        """The memory of the pages with their scales and unused room, the exact tokens and the statistics."""
        return self.batch.memory.pools.nbytes

    @property
    def batch_size(self) -> int:
        return len(self.batch.padding.lengths) if self.batch.columns else -1

    def reset(self) -> None:
        """Forget all tokens and keep the pages. The next batch may have another size."""
        self.batch.reset()
        cached_text.keep(self, columns=0)

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` forgets the last n columns."""
        if (count := int(tokens_to_remove)) > 0:
            raise InputError(f"crop takes the columns to forget as a negative number, such as -{count}")
        if count:
            self.batch.truncate(max(self.batch.columns + count, 0))
            cached_text.keep(self, columns=self.batch.columns)

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None, **_: Any) -> None:
        """Lets `crop` take back so many of the tokens that follow with no loss. transformers calls it for drafts."""
        tokens = _DRAFT_TOKENS if recurrent_states_to_keep is None else recurrent_states_to_keep
        if type(tokens) is not int or not 0 <= tokens <= _MOST_UNDONE:
            raise InputError(f"a cache can record from 0 to {_MOST_UNDONE} tokens to take back, not {tokens!r}")
        if self.batch.memory.recurrent:  # each token costs memory and time
            self.batch.allow_undo(tokens)
        elif tokens > 1:
            self.batch.allow_undo(max(tokens, _DRAFT_TOKENS))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.batch.columns:
            indices = torch.as_tensor(indices)
            rows = (indices.nonzero()[:, 0] if indices.dtype == torch.bool else indices).tolist()
            self.batch.select(rows)
            cached_text.keep(self, rows=rows)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.batch.padding.lengths)).repeat_interleave(repeats))

    @torch.compiler.disable
    def get_query_offset(self, layer_idx: int = 0) -> int:
        return PagedOffset(self.batch.columns)

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return self.batch.columns > 0

    @torch.compiler.disable
    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        """Nothing is written yet: only the attention function learns which tokens are padding."""
        depth = len(self.layers) if layer_idx == self._first else None
        new = NewTokens(partial(self._attend, layer_idx), key_states, value_states, depth)
        return new, new

    def _attend(
        self, index: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, **options: Any
    ) -> torch.Tensor:
        """Store k and v, and attend. All are [batch, heads, new, size]; the result is [batch, new, heads, size]."""
        batch, _, new, _ = q.shape
        if index == self._first:
            self.batch.begin(batch, new, mask)
        out = self.batch.attend(index, _rows(q), _rows(k), _rows(v), **options)
        if index == self._last:
            self.batch.commit()
        return out.view(batch, new, *out.shape[1:])

    @torch.compiler.disable
    @torch.no_grad()
    def mix(self, index: int, mixer: Mixer, x: torch.Tensor) -> torch.Tensor:
        """What the mixer of a layer gives for x [batch, new, hidden], which it adds to what that layer keeps here."""
        if index == self._first:
            self.batch.begin(len(x), x.shape[1], self.padding_mask)
        out = self.batch.mix(index, mixer, x.flatten(0, 1))
        if index == self._last:
            self.batch.commit()
        return out.view(x.shape)


def _rows(x: torch.Tensor) -> torch.Tensor:
    """[batch, heads, new, size] -> [batch * new, heads, size]; a view, as models lay their projections out."""
    x = x.detach() if x.requires_grad else x
    return x.transpose(1, 2).flatten(0, 1)
