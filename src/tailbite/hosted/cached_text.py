"""Which tokens a cache holds, so that no text is ever continued on the keys of another.

A record is kept on the cache, of any kind. It has a number for each column: the token, marked if LongRoPE turned its
key by the long frequencies, or one of the numbers below.
"""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor
from transformers import Cache, PreTrainedModel

from tailbite.families.lengths import rotary_switch

UNSEEN = -1  # written by a pass that was not watched, so it matches no text
EMBEDDED = -2  # written from embeddings, such as an image's, so it stands for whatever token is in its place
PADDING = -3
_LONG = 1 << 40
_ATTRIBUTE = "_tailbite_text"


@dataclass(frozen=True, eq=False)
class _Record:
    model: int  # its id
    columns: np.ndarray  # [batch, columns]; it may run past the cache, as long as those are the columns that come next


def marked(model: PreTrainedModel, tokens: Tensor, mask: Tensor | None, longest: int) -> np.ndarray:
    """The record of `tokens` [batch, new] in a pass whose longest text has `longest` tokens. `mask` ends with them."""
    switch = rotary_switch(model.config)
    found = tokens.cpu().numpy().astype(np.int64) + _LONG * (switch is not None and longest > switch)
    return found if mask is None else np.where(mask[:, -tokens.shape[1] :].bool().cpu().numpy(), found, PADDING)


def record_of(cache: Cache) -> object:
    """Another object after every change."""
    return getattr(cache, _ATTRIBUTE, None)


def held(model: PreTrainedModel, cache: Cache, batch: int, columns: int | None = None) -> np.ndarray:
    """[batch, columns], by default of all that are cached."""
    columns, record = int(cache.get_seq_length()) if columns is None else columns, getattr(cache, _ATTRIBUTE, None)
    # Nothing sees what fills a cache of transformers, and computing it again would lose an image.
    may_hold_images = record is None and hasattr(model.config, "vision_config")
    found = np.full((batch, columns), EMBEDDED if may_hold_images else UNSEEN, np.int64)
    if record is not None and record.model == id(model) and len(record.columns) == batch:
        found[:, : record.columns.shape[1]] = record.columns[:, :columns]
    return found


def has_embeddings(model: PreTrainedModel, cache: Cache, batch: int) -> bool:
    """Whether it holds what no text of tokens could give it again."""
    return bool((held(model, cache, batch) == EMBEDDED).any())


def note(model: PreTrainedModel, cache: Cache, start: int, columns: np.ndarray) -> None:
    """These follow the first `start` columns."""
    before = held(model, cache, len(columns), start)
    setattr(cache, _ATTRIBUTE, _Record(id(model), np.concatenate([before, columns], 1)))


def keep(cache: Cache, *, rows: list[int] | None = None, columns: int | None = None) -> None:
    """The cache has been cut down to these."""
    if (record := getattr(cache, _ATTRIBUTE, None)) is not None:
        chosen = slice(None) if rows is None else rows if max(rows) < len(record.columns) else slice(0)
        setattr(cache, _ATTRIBUTE, replace(record, columns=record.columns[chosen, :columns]))


def shared_columns(model: PreTrainedModel, cache: Cache, text: np.ndarray) -> int:
    """The cached columns before the first that differs from the `marked` text."""
    record = held(model, cache, len(text))[:, : text.shape[1]]
    differs = ((record != text[:, : record.shape[1]]) & (record != EMBEDDED)).any(0)
    return int(differs.argmax()) if differs.any() else record.shape[1]


def contradicts(model: PreTrainedModel, cache: Cache, tokens: Tensor) -> bool:
    """Whether the cache is known to hold another token than `tokens` [batch, cached] has."""
    record = held(model, cache, len(tokens))
    return bool(((record >= 0) & (record % _LONG != tokens.cpu().numpy())).any())
