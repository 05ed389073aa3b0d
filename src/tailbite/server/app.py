"""The routes, and the room that their requests share."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from tailbite.server import limits, tokens
from tailbite.server.access import Access
from tailbite.server.chat import Chat
from tailbite.server.completions import Completion
from tailbite.server.exchange import Exchange, Served
from tailbite.server.fields import Fields, parse
from tailbite.server.job import Job
from tailbite.server.messages import Messages
from tailbite.server.records import Records
from tailbite.server.refusal import ANTHROPIC_PATH, Refusal
from tailbite.server.responses import Responses
from tailbite.server.wire import dumps

_EXCHANGES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    ANTHROPIC_PATH: Messages,
}
_QUESTIONS = {
    f"{ANTHROPIC_PATH}/count_tokens": tokens.count,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}
_SHUTTING_DOWN = "the server is shutting down"


class _Room:
    def __init__(self, size: int, what: str) -> None:
        self.size, self._used, self._what = size, 0, what

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes some of the room. All that it took is given back at the end."""
        taken = 0

        def take(count: int) -> None:
            nonlocal taken
            if self._used + count > self.size:
                raise Refusal.busy(f"the server holds at most {self.size} {self._what}, and is full")
            self._used, taken = self._used + count, taken + count

        try:
            yield take
        finally:
            self._used -= taken


def _json(content: Any) -> Response:
    return Response(dumps(content), media_type="application/json")


class App:
    """An ASGI application. `max_queue` is the most answers that run or wait, and `log` is given a line a request."""

    def __init__(
        self, served: Served, *, access: Access, log: Callable[[str], None], max_queue: int = limits.USUAL_QUEUE
    ) -> None:
        self._served, self._records, self._created = served, Records(log), int(time.time())
        self._queue, self._bodies = _Room(max_queue, "answers"), _Room(limits.MOST_BODY_BYTES, "bytes of requests")
        self._jobs: set[Job] = set()
        self._is_cut_off = False
        routes = [
            *(Route(path, partial(self._exchange, kind), methods=["POST"]) for path, kind in _EXCHANGES.items()),
            *(Route(path, partial(self._question, reply), methods=["POST"]) for path, reply in _QUESTIONS.items()),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        self._router = Router(routes, redirect_slashes=False)
        self._paths = [route.path for route in routes if "{" not in route.path]
        self._app = self._records.noting(access.guarding(self._route), self._paths)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def cut_off(self) -> None:
        """Ends all answers with an error, and starts no more."""
        self._is_cut_off = True
        for job in self._jobs:
            job.interrupt(Refusal.busy(_SHUTTING_DOWN))

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # with this, Starlette raises for a wrong path or method and does not answer by itself
        try:
            await self._router(scope, receive, send)
        except HTTPException as error:
            mend = f"use {error.headers['Allow']}" if error.headers else f"the paths are {', '.join(self._paths)}"
            raise Refusal(f"{error.detail.lower()}; {mend}", status=error.status_code) from None
        except ClientDisconnect:
            raise
        except Exception as error:
            raise Refusal.of(error) from None

    async def _exchange(self, kind: type[Exchange], request: Request) -> ASGIApp:
        return partial(self._run, kind, request)

    async def _run(self, kind: type[Exchange], request: Request, scope: Scope, receive: Receive, send: Send) -> None:
        with self._bodies.share() as take_bytes, self._queue.share() as take_places:
            exchange = scope["visit"].exchange = await self._read(request, kind, take_bytes)
            if (count := len(exchange.prompts) * exchange.n) > self._queue.size:
                message = f"the prompts and n ask for {count} answers, but the queue holds {self._queue.size}"
                raise Refusal(message, param="n")
            take_places(count)
            if self._is_cut_off:
                raise Refusal.busy(_SHUTTING_DOWN)
            self._jobs.add(job := Job(exchange, self._jobs.__len__))
            try:
                await job.run(scope, receive, send)
            finally:
                self._jobs.remove(job)

    async def _question(self, reply: Callable[[Fields, Served], Any], request: Request) -> Response:
        with self._bodies.share() as take_bytes:
            return await self._read(request, lambda body, served: _json(reply(body, served)), take_bytes)

    async def _read(
        self, request: Request, reader: Callable[[Fields, Served], Any], take: Callable[[int], None]
    ) -> Any:
        body, too_large = bytearray(), f"the body has more than {limits.LARGEST_BODY >> 20} MiB; send less"
        if int(request.headers.get("content-length", 0)) > limits.LARGEST_BODY:
            raise Refusal(too_large, status=413)
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for chunk in request.stream():
                    if len(body) + len(chunk) > limits.LARGEST_BODY:
                        raise Refusal(too_large, status=413)
                    take(len(chunk))
                    body += chunk
        except TimeoutError:
            raise Refusal(f"the body has not arrived within {limits.BODY_SECONDS} seconds", status=408) from None
        return await asyncio.to_thread(lambda: reader(parse(body), self._served))

    async def _models(self, request: Request) -> Response:
        """With the fields of OpenAI's list, of Anthropic's and of vLLM's."""
        name, longest = self._served.name, self._served.engine.context_length
        model = {
            "id": name, "object": "model", "created": self._created, "owned_by": "tailbite", "max_model_len": longest,
            "type": "model", "display_name": name, "lifecycle": "active", "max_input_tokens": longest,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created)),
        }  # fmt: skip
        listed = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
        return _json(model if request.path_params else listed)

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    def _metrics(self, request: Request) -> Response:
        """It waits for the end of a step, so Starlette gives it a thread."""
        return Response(self._records.exposition(self._served.engine.statistics()), media_type=CONTENT_TYPE_LATEST)
