"""The socket, and uvicorn on it."""

import asyncio
import errno
import gc
import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import FrameType

import uvicorn

from tailbite.errors import InputError
from tailbite.server.app import App

GRACE_SECONDS = 5  # for running requests to end after a signal
_LAST_WORDS = 1  # seconds for the others to be told why they end
_BACKLOG = 2048
_OPEN_FILES = 10240  # the most that macOS grants
_SWITCH_SECONDS = 0.0002
_FULL_COLLECTION_AFTER = 1000  # partial ones; Python's own figure is 10
_IDLE_SECONDS = 120  # longer than clients keep a connection, or one would send its request into a closing socket


def listen(host: str, port: int, *, may_be_public: bool) -> socket.socket:
    """Holds the port from now on. Clients that connect before the server runs wait for it."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"--host {host!r:.80} is not an address or a known name; try 127.0.0.1") from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not may_be_public and not ipaddress.ip_address(address[0]).is_loopback:
        raise InputError(f"other machines could reach {host}; give --api-key, or --no-api-key to let all of them in")
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"port {port} of {host} is in use; choose another with --port") from None
        raise InputError(f"cannot listen on port {port} of {host}: {os.strerror(error.errno or 0)}") from None
    # Connections inherit this. asyncio sets it only on sockets of its own, and without it a token can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _allow_many_connections()
    return listener


def _allow_many_connections() -> None:
    """A process may at first have 1024 open files on Linux, and 256 on macOS, which is less than a full queue."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard))


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """After a signal it takes no new request, and ends the others after the grace period or at a second signal."""

    def __init__(self, app: App, ready: Callable[[], None] = lambda: None) -> None:
        config = uvicorn.Config(
            app, interface="asgi3", ws="none", lifespan="off", log_config=None, log_level="error", access_log=False,
            proxy_headers=False, server_header=False, backlog=_BACKLOG, timeout_keep_alive=_IDLE_SECONDS, workers=1,
        )  # fmt: skip
        super().__init__(config)
        self._cut_off, self._ready, self._hurried = app.cut_off, ready, False

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """These settings keep the engine's thread from standing still.

        It gives up the GIL at each call of torch, and would wait 5 ms for it while another thread renders a template.
        And a full garbage collection would walk through the pieces of all running answers.
        """
        usual, thresholds = sys.getswitchinterval(), gc.get_threshold()
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.set_threshold(*thresholds[:2], _FULL_COLLECTION_AFTER)
        try:
            super().run(sockets)
        finally:
            gc.set_threshold(*thresholds)
            sys.setswitchinterval(usual)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._hurried, self.should_exit = self.should_exit, True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_requests())
        await super().shutdown(sockets)
        ending.cancel()

    async def _end_requests(self) -> None:
        for _ in range(10 * GRACE_SECONDS):
            if not self._hurried:
                await asyncio.sleep(0.1)
        self._cut_off()
        await asyncio.sleep(_LAST_WORDS)
        for connection in list(self.server_state.connections):  # their clients neither send nor read
            connection.transport.abort()


@contextmanager
def in_background(app: App) -> Iterator[int]:
    """Serves from a thread, on a free port of the loopback address, which it gives."""
    server = Server(app)
    with listen("127.0.0.1", 0, may_be_public=False) as listener, ThreadPoolExecutor(1) as thread:
        port, running = listener.getsockname()[1], thread.submit(server.run, [listener])
        try:
            yield port
        finally:
            server.handle_exit(0, None)
            running.result()
