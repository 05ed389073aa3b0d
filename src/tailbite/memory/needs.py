"""What a layer asks of the memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from tailbite.deepseek_v4.caches.pool import Pool
from tailbite.deepseek_v4.rows import PAGE_TOKENS
from tailbite.memory.centring import Drift
from tailbite.memory.magnitudes import Magnitudes
from tailbite.memory.page_table import PAGE_SIZE


@dataclass(frozen=True)
class PageNeeds:
    """Keys and values for each token. A latent layer has one head, and sizes that differ."""

    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    window: int | None = None
    drift: Drift | None = None  # None without RoPE
    magnitudes: Magnitudes = field(default_factory=Magnitudes)
    reach: float = 0.0  # see `reach_of`

    @property
    def paging(self) -> tuple[int | None, int]:
        """The window and the page size of its table."""
        return self.window, PAGE_SIZE


@dataclass(frozen=True)
class RecordNeeds:
    """One of DeepSeek-V4's FP8 records for each `ratio` tokens. Their format is the model's, whatever the bits."""

    kind: type[Pool]
    ratio: int = 1
    window: int | None = None

    @property
    def paging(self) -> tuple[int | None, int]:
        return self.window, PAGE_SIZE if self.ratio == 1 else PAGE_TOKENS


@dataclass(frozen=True)
class Needs:
    """`recurrent` gives the shape and type of each tensor that a sequence carries from token to token.

    Those start as zeros. Such a sequence can go back only by the tokens in a `recurrent.log.Log`, whose heads and width
    `logged` must give.

    `hints` are such tensors of a draft layer. A stale one spoils only drafts, so they never hold a sequence back.
    """

    device: torch.device
    pages: PageNeeds | None = None
    recurrent: Mapping[str, tuple[tuple[int, ...], torch.dtype]] = field(default_factory=dict)
    logged: tuple[int, int] | None = None
    records: tuple[RecordNeeds, ...] = ()
    hints: Mapping[str, tuple[tuple[int, ...], torch.dtype]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        assert self.logged or not self.recurrent, "a recurrent state needs a log"
