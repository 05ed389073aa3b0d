"""A request from its start in the engine to its last byte.

The event loop shares the GIL with the engine's thread, and a write costs as much for one token as for ten. So a job
sends all that has gathered in one write, and among many streams it then pauses. The engine wakes it only at an answer's
end, or when it has had nothing to send.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tailbite.engine.answer import Answer
from tailbite.engine.stream import Stream
from tailbite.server.exchange import Exchange
from tailbite.server.refusal import Refusal
from tailbite.server.wire import KEEP_ALIVE, dumps

QUIET_SECONDS = 15  # after which a stream shows that it is alive
_WRITES_A_SECOND = 1000  # of all streams together
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25  # seconds
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class Job:
    """`crowd` gives the number of jobs. However the job ends, its streams are cancelled."""

    def __init__(self, exchange: Exchange, crowd: Callable[[], int]) -> None:
        self._exchange, self._crowd = exchange, crowd
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()
        self._streams: Sequence[Stream] = ()
        self._given: dict[int, int] = {}  # the pieces that have been sent of each answer whose end has not
        self._wants_pieces = False
        self._interruption: Exception | None = None

    def interrupt(self, reason: Exception) -> None:
        self._interruption = self._interruption or reason
        self._cancel()
        self._woken.set()

    async def run(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises a Refusal only while no header has been sent."""
        watching = asyncio.create_task(self._watch(receive))
        try:
            self._streams = await asyncio.to_thread(self._exchange.start)
            self._given = dict.fromkeys(range(len(self._streams)), 0)
            for stream in self._streams:
                stream.notify(partial(self._notice, stream.answer))
            if self._exchange.is_streamed:
                await asyncio.create_task(self._stream(scope, send))  # which resumes without the frames of the routes
            else:
                await Response(await self._whole(), media_type="application/json")(scope, receive, send)
        finally:
            watching.cancel()
            self._cancel()
            self._streams, self._interruption = (), None

    def _cancel(self) -> None:
        for stream in self._streams:
            stream.cancel()

    def _notice(self, answer: Answer) -> None:
        """On the engine's thread."""
        if self._wants_pieces or answer.finish_reason:
            self._wants_pieces = False
            self._loop.call_soon_threadsafe(self._woken.set)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.interrupt(ClientDisconnect())

    async def _wait(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._woken.set)
        await self._woken.wait()
        timer.cancel()

    def _has_ended(self, answer: Answer) -> bool:
        """Raises unless it runs or has come to its proper end."""
        reason = answer.finish_reason
        if self._interruption is not None:
            raise self._interruption
        if reason in ("error", "cancelled"):
            raise self._exchange.refusal_for(answer.error or Refusal.busy("the engine has been closed"))
        return reason is not None

    async def _whole(self) -> str:
        running = self._exchange.answers
        while running := [answer for answer in running if not self._has_ended(answer)]:
            await self._woken.wait()
            self._woken.clear()
        return await asyncio.to_thread(lambda: dumps(self._exchange.whole()))

    async def _stream(self, scope: Scope, send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        exchange, loop = self._exchange, self._loop
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            await write(exchange.opening())
            written = loop.time()
            while True:
                self._woken.clear()
                self._wants_pieces = True  # before looking, or a piece could slip between the look and the wait
                text = await asyncio.to_thread(self._gather) if exchange.scores_prompts else self._gather()
                if not self._given:
                    break
                pause = min(self._crowd() / _WRITES_A_SECOND, _LONGEST_PAUSE) if text else 0
                if pauses := pause >= _SHORTEST_PAUSE:
                    self._wants_pieces = False
                if text or loop.time() - written >= QUIET_SECONDS:
                    await write(text or KEEP_ALIVE)
                    written = loop.time()
                await self._wait(pause if pauses else written + QUIET_SECONDS - loop.time())
            text += exchange.closing()
        except ClientDisconnect:
            raise
        except Exception as error:
            scope["visit"].refusal = refusal = exchange.refusal_for(error)
            text = exchange.failure(refusal)
        await write(text, more=False)

    def _gather(self) -> str:
        exchange, texts = self._exchange, []
        for index, given in list(self._given.items()):
            answer = exchange.answers[index]
            has_ended = self._has_ended(answer)  # first, since pieces may be added at any moment until it has
            if pieces := answer.pieces[given:]:
                self._given[index] += len(pieces)
                texts.append(exchange.progress(index, pieces))
            if has_ended:
                del self._given[index]
                texts.append(exchange.ending(index))
        return "".join(texts)
