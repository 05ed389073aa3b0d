"""What is noted of each request: a line in the log, and Prometheus's metrics. Neither holds any of its text."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailbite.engine.api import Statistics
from tailbite.server.exchange import Exchange
from tailbite.server.refusal import Refusal

LEFT = 499  # nginx's status for a client that has left
_POLLED = ("/health", "/metrics")
_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that were found in the cache.",
    "generated_tokens": "Tokens of answers.",
}
_HISTOGRAMS = {
    "first_token_seconds": "From an answer's start, waiting included, to its first token.",
    "token_seconds": "An answer's mean time between two tokens.",
    "answer_seconds": "From an answer's start to its last token.",
}
_GAUGES = {
    "running": "Answers in the batch.",
    "waiting": "Answers that wait for a place in it.",
    "set_backs": "Times that an answer has given up its pages for older ones.",
    "pages_in_use": "Pages of the cache that running answers hold.",
    "drafted": "Tokens that have been guessed ahead.",
    "accepted": "Those of them that were right.",
    "cache_bytes": "The size of the cache.",
}


@dataclass
class Visit:
    """It is in each request's scope, for the routes to fill in."""

    start: float = field(default_factory=time.perf_counter)
    status: int = LEFT
    refusal: Refusal | None = None
    exchange: Exchange | None = None


class Records:
    def __init__(self, log: Callable[[str], None]) -> None:
        self._log, self._registry = log, CollectorRegistry()
        ProcessCollector(registry=self._registry)
        ours: dict[str, Any] = {"namespace": "tailbite", "registry": self._registry}
        self._requests = Counter("requests", "Requests that have ended.", ["route", "status"], **ours)
        self._counters = [Counter(*each, **ours) for each in _COUNTERS.items()]
        self._histograms = [Histogram(*each, buckets=_SECONDS, **ours) for each in _HISTOGRAMS.items()]
        self._gauges = {name: Gauge(name, meaning, **ours) for name, meaning in _GAUGES.items()}

    def exposition(self, statistics: Statistics) -> bytes:
        for name, gauge in self._gauges.items():
            gauge.set(getattr(statistics, name))
        return generate_latest(self._registry)

    def noting(self, app: ASGIApp, paths: Collection[str]) -> ASGIApp:
        """Only `paths` are named, since any other is a client's text."""

        async def noted(scope: Scope, receive: Receive, send: Send) -> None:
            async def sending(message: Message) -> None:
                visit.status = message.get("status", visit.status)
                await send(message)

            scope["visit"] = visit = Visit()
            try:
                await app(scope, receive, sending)
            except ClientDisconnect:
                visit.status = LEFT
            finally:
                self._note(scope["path"] if scope["path"] in paths else "other", scope.pop("visit"))

        return noted

    def _note(self, route: str, visit: Visit) -> None:
        refusal, exchange = visit.refusal, visit.exchange
        status = visit.status if refusal is None else refusal.status
        self._requests.labels(route, status).inc()
        if route in _POLLED and status == 200:
            return
        remarks = [f"{time.strftime('%H:%M:%S')} {route} {status} in {time.perf_counter() - visit.start:.2f} s"]
        if exchange is not None and exchange.answers:
            remarks += self._count(exchange)
        if refusal is not None:
            remarks += filter(None, (refusal.code, refusal.param))
        self._log(", ".join([*remarks, *(["the client left"] if status == LEFT else [])]))

    def _count(self, exchange: Exchange) -> list[str]:
        read, cached, written = usage = exchange.usage()
        for counter, count in zip(self._counters, usage, strict=True):
            counter.inc(count)
        first, between, whole = self._histograms
        times = [answer.seconds[:] for answer in exchange.answers if answer.seconds]
        for seconds in times:
            first.observe(seconds[0])
            whole.observe(seconds[-1])
            if len(seconds) > 1:
                between.observe((seconds[-1] - seconds[0]) / (len(seconds) - 1))
        remarks = [f"{read} tokens in ({cached} cached)", f"{written} out"]
        remarks += [f"the first after {min(seconds[0] for seconds in times):.2f} s"] if times else []
        return remarks + sorted({answer.finish_reason or "" for answer in exchange.answers} & {"stop", "length"})
