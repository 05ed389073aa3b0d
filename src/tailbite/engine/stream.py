"""A request as its caller sees it, from any thread or from asyncio."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Self

from tailbite.engine.answer import Answer, Event, Piece
from tailbite.engine.chat.reader import Reader
from tailbite.engine.request import Request
from tailbite.engine.sampling import Logprobs
from tailbite.engine.stop_strings import StopStrings
from tailbite.engine.text import Detokenizer

_LOOK_AGAIN = 0.25  # seconds; Windows takes no Ctrl-C during an endless wait


class Writer:
    """The listener of a request. On the engine's thread, it turns tokens into an answer and wakes whoever waits."""

    def __init__(
        self, prompt_tokens: int, detokenizer: Detokenizer | None, stop: StopStrings, reader: Reader | None
    ) -> None:
        self.answer = Answer(prompt_tokens)
        self.on_piece: list[Callable[[], object]] = []
        self.on_end: list[Callable[[], object]] = []
        self._detokenizer, self._stop, self._start = detokenizer, stop, time.perf_counter()
        self._reader, self._stopped = reader, False
        self._endings = *stop.strings, *(reader.endings if reader else ())
        self._recent = ""  # the end of the text, if there are endings

    def take(self, request: Request, token: int, logprobs: Logprobs | None) -> bool:
        answer, text = self.answer, ""
        if not answer.tokens:
            answer.cached_tokens, answer.prompt_logprobs = request.cached_tokens or 0, request.scores
        answer.tokens.append(token)
        answer.seconds.append(time.perf_counter() - self._start)
        if logprobs:
            answer.logprobs.append(logprobs)
        if self._detokenizer and token not in request.stop_tokens:
            armed = request.written >= request.min_new_tokens
            text, self._stopped = self._stop.push(new := self._detokenizer.push(token), armed=armed)
            if self._endings:
                self._recent = (self._recent + new)[-max(map(len, self._endings)) :]
        answer.pieces.append(Piece(text, token, logprobs, self._events(text)))
        return self._stopped or (self._reader is not None and self._reader.is_done)

    def before_end(self, drafts: list[int]) -> list[int]:
        if self._endings and self._detokenizer:
            text = self._recent
            for count, piece in enumerate(map(self._detokenizer.after(self.answer.tokens).push, drafts)):
                seen, text = len(text), text + piece
                if any(text.find(each, max(seen - len(each) + 1, 0)) >= 0 for each in self._endings):
                    return drafts[:count]
        return drafts

    def _events(self, text: str, reason: str | None = None) -> tuple[Event, ...]:
        if self._reader is not None:
            return self._reader.push(text, is_last=bool(reason), is_cut=self._stopped or reason != "stop")
        return (Event("content", text),) if text else ()

    def announce(self) -> None:
        _wake(self.on_piece)

    def end(self, request: Request, reason: str, error: Exception | None) -> None:
        answer, text = self.answer, ""
        try:
            if self._detokenizer and not self._stopped and error is None:
                text, self._stopped = self._stop.push(self._detokenizer.flush())
                reason, text = "stop" if self._stopped else reason, text + self._stop.flush()
            if (events := self._events(text, reason)) or text:
                answer.pieces.append(Piece(text, events=events))
        finally:
            answer.cached_tokens, answer.prompt_logprobs = request.cached_tokens or 0, request.scores
            answer.drafted, answer.accepted = request.drafted, request.accepted
            answer.stop_string, answer.error, answer.finish_reason = self._stop.found, error, reason
            _wake(self.on_end)


def _wake(callers: list[Callable[[], object]]) -> None:
    for wake in callers[:]:
        with suppress(RuntimeError):  # its event loop has been closed
            wake()


class Stream:
    """Gives the pieces of an answer to `for` or `async for`. Leaving either loop early cancels the request."""

    def __init__(self, writer: Writer, cancel: Callable[[], None]) -> None:
        self.answer = writer.answer
        self._writer, self._cancel = writer, cancel
        self._given = 0

    def cancel(self) -> None:
        """The request ends after the step in hand, and gives back its pages."""
        if self.answer.finish_reason is None:
            self._cancel()

    def notify(self, wake: Callable[[], object]) -> None:
        """Has `wake` called on the engine's thread after new pieces and at the end. It must be quick, and not raise."""
        self._writer.on_piece.append(wake)
        self._writer.on_end.append(wake)

    def result(self) -> Answer:
        """Waits for the end. Ctrl-C cancels the request."""
        with self:
            event = threading.Event()
            self._writer.on_end.append(event.set)
            while self.answer.finish_reason is None:
                event.wait(_LOOK_AGAIN)
        return self.answer

    async def aresult(self) -> Answer:
        """`result` for asyncio. Cancelling the task cancels the request."""
        with self:
            event = self._async_event(self._writer.on_end)
            while self.answer.finish_reason is None:
                await event.wait()
        return self.answer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Piece]:
        with self:
            event = threading.Event()
            self.notify(event.set)
            while not self._is_spent():
                event.clear()
                if self._must_wait():
                    event.wait(_LOOK_AGAIN)
                yield from self._ready()

    async def __aiter__(self) -> AsyncIterator[Piece]:
        with self:
            event = self._async_event(self._writer.on_piece, self._writer.on_end)
            while not self._is_spent():
                event.clear()
                if self._must_wait():
                    await event.wait()
                for piece in self._ready():
                    yield piece

    @staticmethod
    def _async_event(*signals: list[Callable[[], object]]) -> asyncio.Event:
        event, loop = asyncio.Event(), asyncio.get_running_loop()
        for callers in signals:
            callers.append(lambda: loop.call_soon_threadsafe(event.set))
        return event

    def _must_wait(self) -> bool:
        return self.answer.finish_reason is None and self._given == len(self.answer.pieces)

    def _ready(self) -> Iterator[Piece]:
        while self._given < len(self.answer.pieces):
            self._given += 1
            yield self.answer.pieces[self._given - 1]

    def _is_spent(self) -> bool:
        """Raises the request's error after its last piece."""
        spent = self.answer.finish_reason is not None and self._given == len(self.answer.pieces)
        if spent and self.answer.error is not None:
            raise self.answer.error
        return spent
