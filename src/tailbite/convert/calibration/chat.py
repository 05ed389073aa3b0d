"""A conversation as calibration text."""

import datetime
from contextlib import suppress
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from tailbite.engine.text import render_chat
from tailbite.errors import InputError

_DAY = datetime.datetime(2025, 1, 1)
_FIELDS = {f"%{letter}": _DAY.strftime(f"%{letter}") for letter in "aAbBcdDeFHIjmMpRSTuwxXyYzZ"}
_FIELDS |= {f"%-{letter}": str(int(_FIELDS[f"%{letter}"])) for letter in "deHIjmMS"}
# In the template's own language, since transformers hands a template no function but its own.
_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace({field!r}, {text!r})" for field, text in _FIELDS.items())
    + " }}{% endmacro %}\n"
)
_INSTRUCTING = ("system", "developer")


class _OnOneDay:
    """A tokenizer. Some templates print the day's date, which would change the output from one day to the next."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def apply_chat_template(self, messages: Any, **options: Any) -> Any:
        template = _CLOCK + self._tokenizer.get_chat_template()
        return self._tokenizer.apply_chat_template(messages, chat_template=template, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


def chat_text(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, str]], *, answered: bool) -> str:
    """A conversation in the model's template, or else in plain lines. Unless `answered`, it invites a reply."""
    if not tokenizer.chat_template:
        lines = [f"{message['role'].title()}: {message['content']}" for message in messages]
        return "\n".join(lines if answered else [*lines, "Assistant:"])
    render = partial(render_chat, _OnOneDay(tokenizer), prompting=not answered)
    with suppress(InputError):
        return render(messages)
    try:
        return render(_folded(messages))
    except InputError as error:
        raise InputError(f"{error}; or give --calibration plain text") from error


def _folded(messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """For a template that has no place for instructions: each opens the user's message that follows it."""
    folded: list[dict[str, str]] = []
    for message in reversed(messages):
        if message["role"] not in _INSTRUCTING:
            folded.append(message)
            continue
        request = [folded.pop()["content"]] if folded and folded[-1]["role"] == "user" else []
        folded.append({"role": "user", "content": "\n\n".join([message["content"], *request])})
    return folded[::-1]
