"""What a request gives."""

from dataclasses import dataclass, field
from typing import Self

from tailbite.engine.sampling import Logprobs


class Piece(str):
    """The text that a token adds to an answer, which is empty while a character or a stop string may be unfinished.

    A last piece with no token brings what was held back in vain.
    """

    token: int | None
    logprobs: Logprobs | None

    def __new__(cls, text: str, token: int | None = None, logprobs: Logprobs | None = None) -> Self:
        piece = super().__new__(cls, text)
        piece.token, piece.logprobs = token, logprobs
        return piece


@dataclass
class Answer:
    """It is filled in as it is written."""

    prompt_tokens: int
    cached_tokens: int = 0  # of those, the ones that were not computed again
    tokens: list[int] = field(default_factory=list)  # with the one that ended it
    seconds: list[float] = field(default_factory=list, repr=False, compare=False)  # from its arrival to each token
    logprobs: list[Logprobs] = field(default_factory=list)  # of each token, if they were asked for
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # the same, from the prompt's second token on
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    error: Exception | None = None
    pieces: list[Piece] = field(default_factory=list, repr=False)

    @property
    def text(self) -> str:
        """Without the stop token or string. If the request failed, this raises its error."""
        if self.error is not None:
            raise self.error
        return "".join(self.pieces)

    def __str__(self) -> str:
        return self.text
