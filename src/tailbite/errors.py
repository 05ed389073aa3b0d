"""The errors that a user can mend. Each message is one line that names the cause and the mend."""

from collections.abc import Iterator
from contextlib import contextmanager


class TailbiteError(Exception):
    """The base of all errors that the commands print as one line, without a traceback."""

    field: str | None = None  # of a request: the option at fault, "messages" or "prompt"

    def __init__(self, *args: object, field: str | None = None) -> None:
        super().__init__(*args)
        self.field = field


class InputError(TailbiteError, ValueError):
    """An argument, a file or a tensor is not what it must be."""


class UnsupportedError(TailbiteError, NotImplementedError):
    """The request is valid, but tailbite or this machine cannot serve it."""


class CapacityError(TailbiteError, RuntimeError):
    """The job does not fit: a full cache, too little memory or too little disk."""


class TooLongError(CapacityError):
    """A prompt is longer than the model's context or the cache."""

    def __init__(self, message: str, prompt_tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.prompt_tokens, self.limit = prompt_tokens, limit


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Gives this field to the errors that have none."""
    try:
        yield
    except TailbiteError as error:
        error.field = error.field or field
        raise
