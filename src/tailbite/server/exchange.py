"""What a protocol must do with one request: read it, and write its answers whole or as they grow."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tailbite.engine.answer import Answer, Piece
from tailbite.engine.api import Engine
from tailbite.engine.stream import Stream
from tailbite.errors import TailbiteError
from tailbite.server import limits
from tailbite.server.fields import Fields, parse
from tailbite.server.logprobs import Spelling
from tailbite.server.options import Options
from tailbite.server.refusal import Refusal

_CACHED_STEP = 16  # tokens


@dataclass
class Served:
    """`defaults` are options of the engine. They go before the model's own, and a request's go before them."""

    engine: Engine
    name: str
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.engine.tokenizer)

    def rehearse(self) -> None:
        """Raises if the defaults do not suit the model, and builds what the first schema would wait for."""
        self.engine.generate([[0]], **{**self.defaults, "template_options": None}, max_new_tokens=1)
        with suppress(TailbiteError):  # each request with a schema will be told
            self.engine.generate([[0]], json_schema=True, max_new_tokens=1)

    def decode(self, tokens: list[int]) -> str:
        """`decode_batch` lets other threads run."""
        return self.engine.tokenizer.backend_tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]


class Exchange(ABC):
    """Making one reads the body into `prompts`, `options` and `n`. The methods for a stream give its events as text."""

    prompt_field: str

    def __init__(self, body: Fields, served: Served) -> None:
        self.served, self.created = served, int(time.time())
        self.is_streamed = bool(body.get("stream", bool))
        self.options = Options({**served.engine.sampling_defaults, **served.defaults}, served.engine.stop_tokens)
        self.options.fields = dict.fromkeys(("prompt", "messages"), self.prompt_field)
        self.options.read_sampling(body)
        self.prompts: list[Any] = []
        self.n = 1
        self.answers: list[Answer] = []

    @property
    def scores_prompts(self) -> bool:
        return self.options.values.get("prompt_logprobs") is not None

    def start(self) -> list[Stream]:
        try:
            streams = self.served.engine.streams(self.prompts, n=self.n, **self.options.values)
        except TailbiteError as error:
            raise self.refusal_for(error) from None
        tokens = sum(stream.answer.prompt_tokens for stream in streams)
        top = self.options.values.get("prompt_logprobs")
        most = limits.MOST_TOKENS if top is None else limits.MOST_SCORES // (top + 1)
        if tokens > most:
            for stream in streams:
                stream.cancel()
            message = f"{self.prompt_field} has {tokens} tokens for all answers together, and the limit is {most}"
            raise Refusal(f"{message}; send several requests", param=self.prompt_field)
        self.answers = [stream.answer for stream in streams]
        return streams

    def tokenize(self) -> list[int]:
        try:
            return self.served.engine.tokenize(self.prompts[0], **self.options.values)
        except TailbiteError as error:
            raise self.refusal_for(error) from None

    def refusal_for(self, error: BaseException) -> Refusal:
        return Refusal.of(error, self.options.fields)

    def usage(self) -> tuple[int, int, int]:
        """The tokens of the prompts, each counted once; those of them that were cached; and those of the answers.

        The exact count of cached tokens would let a client find out another's prompt, by guessing a token at a time.
        """
        firsts, written = self.answers[:: self.n], sum(len(answer.tokens) for answer in self.answers)
        cached = sum(each.cached_tokens // _CACHED_STEP * _CACHED_STEP for each in firsts)
        return sum(each.prompt_tokens for each in firsts), cached, written

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def progress(self, index: int, pieces: Sequence[Piece]) -> str:
        """For all pieces that an answer has gained since the last call."""

    @abstractmethod
    def ending(self, index: int) -> str: ...

    @abstractmethod
    def closing(self) -> str:
        """After all answers have ended."""

    @abstractmethod
    def failure(self, refusal: Refusal) -> str: ...


def merged(pieces: Iterable[Piece]) -> list[tuple[str, str]]:
    """Their events, with each run of one kind as one. A call's text is its name, so calls stay apart."""
    runs: list[tuple[str, list[str]]] = []
    for piece in pieces:
        for kind, text in piece.events:
            if runs and kind == runs[-1][0] != "call":
                runs[-1][1].append(text)
            else:
                runs.append((kind, [text]))
    return [(kind, "".join(texts)) for kind, texts in runs]


@dataclass
class Block:
    kind: str  # "reasoning", "content" or "call"
    name: str  # of a call
    texts: list[str] = field(default_factory=list)  # of a call, its arguments

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def arguments(self) -> dict[str, Any] | None:
        """None for a call that was cut off, or whose arguments are no JSON object."""
        try:
            return parse(self.text.encode()).content
        except Refusal:
            return None


class InBlocks(Exchange):
    """For a protocol whose one answer is a list of blocks, each of which opens, grows and closes."""

    def __init__(self, body: Fields, served: Served) -> None:
        super().__init__(body, served)
        self.blocks: list[Block] = []

    def progress(self, index: int, pieces: Sequence[Piece]) -> str:
        written = []
        for kind, text in merged(pieces):
            if kind == "call" or (kind != "arguments" and (not self.blocks or kind != self.blocks[-1].kind)):
                written += [self.closed(self.blocks[-1], is_whole=True)] if self.blocks else []
                self.blocks.append(Block(kind, text if kind == "call" else ""))
                written.append(self.opened(self.blocks[-1]))
            if kind != "call":
                self.blocks[-1].texts.append(text)
                written.append(self.grown(self.blocks[-1], text))
        return "".join(written)

    def ending(self, index: int) -> str:
        """Clients read the first block without asking whether there is one."""
        opened = ""
        if not self.blocks:
            self.blocks.append(Block("content", ""))
            opened = self.opened(self.blocks[0])
        return opened + self.closed(self.blocks[-1], is_whole=self.answers[0].finish_reason == "stop")

    def whole(self) -> dict[str, Any]:
        self.progress(0, self.answers[0].pieces)
        self.ending(0)
        return self.result()

    @abstractmethod
    def opened(self, block: Block) -> str: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def closed(self, block: Block, *, is_whole: bool) -> str: ...

    @abstractmethod
    def result(self) -> dict[str, Any]:
        """Once all blocks are closed."""
