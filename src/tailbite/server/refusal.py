"""An error as a client is told it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from traceback import extract_tb
from typing import Any, Self

from starlette.responses import Response

from tailbite.errors import TailbiteError, TooLongError
from tailbite.server.wire import dumps

ANTHROPIC_PATH = "/v1/messages"
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_OPENAI_TYPES = {**_TYPES, 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {**_TYPES, 413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Refusal(Exception):
    """`param` is the field at fault. Unlike the message, it and `code` never quote the request, and so are logged."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.status, self.param, self.code = message, status, param, code

    @classmethod
    def of(cls, error: BaseException, names: Mapping[str, str] = {}) -> "Refusal":
        """`names` has the field of the request from which each of the engine's options came."""
        if isinstance(error, Refusal):
            return error
        if not isinstance(error, TailbiteError):
            places = ", ".join(f"{Path(each.filename).name}:{each.lineno}" for each in extract_tb(error.__traceback__))
            logging.getLogger("tailbite").error("a request has failed with %r at %s; please report it", error, places)
            return cls("the server has failed on this request; its log says why", status=500)
        message, option = str(error), error.field
        param = None if option is None else names.get(option, option)
        if isinstance(error, TooLongError):
            return _TooLong(error.prompt_tokens, error.limit, param)
        if option and param:
            message = param + message.removeprefix(option) if message.startswith(option) else f"{param}: {message}"
        return cls(message, param=param)

    @classmethod
    def busy(cls, message: str) -> Self:
        return cls(f"{message}; try again later", status=503, code="overloaded")

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> Response:
        content = self.for_anthropic() if path.startswith(ANTHROPIC_PATH) else self.for_openai()
        return Response(dumps(content), self.status, _HEADERS.get(self.status), "application/json")


class _TooLong(Refusal):
    """Agents shorten their history only if they find these very words."""

    def __init__(self, tokens: int, longest: int, param: str | None) -> None:
        message = (
            f"This model's maximum context length is {longest} tokens. However, your request has {tokens} input "
            "tokens. Please reduce the length of the input."
        )
        super().__init__(message, param=param, code="context_length_exceeded")
        self._brief = f"prompt is too long: {tokens} tokens > {longest} maximum"

    def for_anthropic(self) -> dict[str, Any]:
        return Refusal(self._brief).for_anthropic()
