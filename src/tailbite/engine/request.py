"""One prompt on its way to an answer, in tokens."""

from array import array
from collections.abc import Collection
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from tailbite.engine.grammar import Constraint
from tailbite.engine.images.placed import PlacedImage
from tailbite.engine.sampler import Draw, History
from tailbite.engine.sampling import Logprobs
from tailbite.memory.sequence import Sequence
from tailbite.rowwise.choice.rules import Mask


class Listener(Protocol):
    """Called by whoever drives the scheduler."""

    def take(self, request: "Request", token: int, logprobs: Logprobs | None) -> bool:
        """A token has been added to the request. True ends the answer with it."""

    def before_end(self, drafts: list[int]) -> list[int]:
        """Those before the first that `take` may end the answer with."""

    def end(self, request: "Request", reason: str, error: Exception | None) -> None:
        """Once: for "stop", "length", "cancelled" or "error"."""

    def announce(self) -> None:
        """Now is a good time to wake those who wait for what it has been given."""


@dataclass(eq=False)
class Request:
    history: History  # the sampling, and the tokens of the prompt and of the answer so far
    listener: Listener
    max_new_tokens: int
    min_new_tokens: int = 0
    stop_tokens: Collection[int] = ()
    constraint: Constraint | None = None
    prompt_logprobs: int | None = None  # how many alternatives each token of the prompt gets
    images: Items[PlacedImage] = ()

    # For a caller who keeps a batch in step.
    allowed: int = 1 << 62  # new tokens, for now; the scheduler makes it 0 at the last token
    forced: int | None = None  # the token that it gives whatever its logits say
    lead: int = 0  # by how much the longest text of the batch is longer

    # The scheduler's.
    sequence: Sequence | None = None
    awaited: int = -1  # the place of its next token among those that have been chosen but not yet read
    awaited_drafts: int = 0  # so many more may follow that one
    scores: list[Logprobs] = field(default_factory=list)  # of the prompt's tokens from the second on
    cached_tokens: int | None = None
    drafted: int = 0
    accepted: int = 0  # of the drafts
    ended: bool = False
    suspect: bool = False  # a step with it has failed, so it runs alone until it has its next token

    # The admissions'.
    key: object = None
    snapshots: list[int] = field(default_factory=list)  # the lengths at which its sequence is to be remembered
    remembered: list[object] = field(default_factory=list)

    @property
    def tokens(self) -> "array[int]":
        return self.history.tokens

    def text(self) -> np.ndarray:
        """Its tokens as prefixes are told apart: those of an image are alike only if the images are."""
        text = np.array(self.tokens, np.int64)
        for image in self.images:
            text[image.places] = image.mark
        return text

    @property
    def written(self) -> int:
        return len(self.history.tokens) - self.history.prompt_length

    @property
    def length(self) -> int:
        """Of its text, with the token that is awaited, and none of the drafts."""
        return len(self.history.tokens) + (self.awaited >= 0)

    @property
    def shift(self) -> int:
        """`Chunk.shift` in its answer."""
        return self.images[-1].shift if self.images else 0

    def draw(self, row: int, mask: "Mask | None", drafts: Items[int] = ()) -> Draw:
        """Of its next token, or of the one after these drafts."""
        banned = self.stop_tokens if self.written + len(drafts) < self.min_new_tokens else ()
        return Draw(row, self.history, banned, mask, self.forced, drafts)

    @property
    def is_scoring(self) -> bool:
        return self.prompt_logprobs is not None and len(self.scores) < self.history.prompt_length - 1

    @property
    def wants_more(self) -> bool:
        """A request for no tokens still runs its prompt."""
        return self.length - self.history.prompt_length < min(self.max_new_tokens or 1, self.allowed)
