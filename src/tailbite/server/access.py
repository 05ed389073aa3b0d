"""Who may ask: the checks of Host, Origin and the key."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tailbite.errors import InputError
from tailbite.server.refusal import Refusal

_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?", re.ASCII)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", re.ASCII)
_KEY = re.compile("[!-~]+")


@dataclass(frozen=True)
class Access:
    """`hosts` are the names by which clients may call the server, beside localhost and its addresses.

    `origins` are those of the web pages that may call it. In either, * stands for all.
    """

    key: str | None = None
    hosts: Collection[str] = ()
    origins: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.key is not None and not _KEY.fullmatch(self.key):
            raise InputError("the API key must be one or more ASCII characters, with no space")
        object.__setattr__(self, "hosts", {"localhost", *map(_checked_host, self.hosts)})
        object.__setattr__(self, "origins", set(map(_checked_origin, self.origins)))

    def guarding(self, app: ASGIApp) -> ASGIApp:
        """A browser's preflight never has the key, so that is checked last."""

        async def with_key(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["path"] != "/health":
                self._check_key(Headers(scope=scope))
            await app(scope, receive, send)

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            self._check_caller(Headers(scope=scope))
            await for_pages(scope, receive, send)

        for_pages: ASGIApp = answering_refusals(with_key)
        if self.origins:
            for_pages = CORSMiddleware(for_pages, list(self.origins), ["*"], ["*"], allow_private_network=True)
        return answering_refusals(guarded)

    def _check_caller(self, headers: Headers) -> None:
        """A page whose own name has been made to resolve to this machine still sends that name, never an address."""
        host, origin = _name_in(headers.get("host", "localhost")), headers.get("origin")
        if not ("*" in self.hosts or host in self.hosts or _is_address(host)):
            message = "the server does not answer to this Host; start it with --allow-host NAME"
            raise Refusal(message, status=403, code="unknown_host")
        if not (origin is None or "*" in self.origins or origin in self.origins):
            message = "web pages of this Origin may not call the server; start it with --allow-origin ORIGIN"
            raise Refusal(message, status=403, code="unknown_origin")

    def _check_key(self, headers: Headers) -> None:
        if self.key is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""
        if not any(hmac.compare_digest(each.encode(), self.key.encode()) for each in offered):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key"
            raise Refusal(message, status=401, code="invalid_api_key")


def answering_refusals(app: ASGIApp) -> ASGIApp:
    async def answering(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Refusal as refusal:
            scope["visit"].refusal = refusal
            await refusal.response(scope["path"])(scope, receive, send)

    return answering


def _name_in(host: str) -> str:
    found = _HOST.fullmatch(host.lower())
    return found["v6"] or found["name"] if found else ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _checked_host(host: str) -> str:
    if not (name := host if host == "*" or _is_address(host) else _name_in(host)):
        raise InputError(f"{host!r:.80} is not the name of a host; give one such as gpu.lan")
    return name


def _checked_origin(origin: str) -> str:
    origin = origin.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise InputError(f"{origin!r:.80} is not an origin; give one such as http://localhost:3000")
    return origin
