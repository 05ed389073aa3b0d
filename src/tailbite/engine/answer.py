"""What a request gives."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from tailbite.engine.sampling import Logprobs

Kind: TypeAlias = Literal["reasoning", "content", "call", "arguments"]


class Event(NamedTuple):
    kind: Kind
    text: str  # for "call" the tool's name, and for "arguments" a piece of the latest call's JSON


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON, which is unfinished if the call was cut off


class Piece(str):
    """The text that a token adds to an answer, which is empty while a character or a stop string may be unfinished.

    A last piece with no token brings what was held back in vain.
    """

    __slots__ = "events", "logprobs", "token"
    token: int | None
    logprobs: Logprobs | None
    events: tuple[Event, ...]

    def __new__(
        cls, text: str, token: int | None = None, logprobs: Logprobs | None = None, events: tuple[Event, ...] = ()
    ) -> Self:
        piece = super().__new__(cls, text)
        piece.token, piece.logprobs, piece.events = token, logprobs, events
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
    stop_string: str | None = None  # the one that ended it
    drafted: int = field(default=0, compare=False)  # tokens that were guessed and checked
    accepted: int = field(default=0, compare=False)  # of those

    @property
    def text(self) -> str:
        """Without the stop token or string. If the request failed, this raises its error."""
        if self.error is not None:
            raise self.error
        return "".join(self.pieces)

    @property
    def reasoning(self) -> str:
        return "".join(text for kind, text in self._events() if kind == "reasoning")

    @property
    def content(self) -> str:
        """The text without the reasoning and the calls of tools."""
        return "".join(text for kind, text in self._events() if kind == "content")

    @property
    def tool_calls(self) -> list[ToolCall]:
        calls: list[list[str]] = []
        for kind, text in self._events():
            if kind == "call":
                calls.append([text])
            elif kind == "arguments":
                calls[-1].append(text)
        return [ToolCall(name, "".join(arguments)) for name, *arguments in calls]

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next message of its conversation."""
        calls = [{"type": "function", "function": call._asdict()} for call in self.tool_calls]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content, **{key: each for key, each in extras.items() if each}}

    def __str__(self) -> str:
        return self.text

    def _events(self) -> list[Event]:
        if self.error is not None:
            raise self.error
        return [event for piece in self.pieces for event in piece.events]
