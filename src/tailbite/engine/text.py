"""Between text and tokens: chat templates, raw prompts, and an answer's text as it is written."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tokenizers.decoders import DecodeStream

from tailbite.checkpoint.files import first_line
from tailbite.errors import InputError, UnsupportedError

Message = Mapping[str, Any]

_REPLACEMENT = "\ufffd"  # what a decoder gives for bytes that are no character, or not yet one
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


def _encode(tokenizer: Any, text: str, *, special: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError("the prompt is not valid text; set the terminal's encoding to UTF-8") from error
    return tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]


def opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every text: its BOS, if it adds one."""
    bare, wrapped = _encode(tokenizer, "a"), _encode(tokenizer, "a", special=True)
    return wrapped[: next((at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare), 0)]


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """A text to be continued: it starts as the model expects, once, and no end token follows it."""
    opening, tokens = opening_tokens(tokenizer), _encode(tokenizer, text)
    return tokens if tokens[: len(opening)] == opening else opening + tokens


def _render(tokenizer: Any, messages: Sequence[Message], *, prompting: bool = True) -> str:
    if not tokenizer.chat_template:
        raise InputError("the model has no chat template; continue plain text with `tailbite generate --raw`")
    try:
        return tokenizer.apply_chat_template(list(messages), add_generation_prompt=prompting, tokenize=False)
    except Exception as error:  # templates raise whatever their authors chose
        raise InputError(f"the model's chat template refuses these messages: {first_line(error)}") from error


def _mark(number: int) -> str:
    return f"tailbite{number}mark"


def encode_chat(tokenizer: Any, messages: Sequence[Message]) -> list[int]:
    """Refuses messages that the template would leave out."""
    text = _render(tokenizer, messages)
    marks = {number: _mark(number) for number, each in enumerate(messages) if isinstance(each.get("content"), str)}
    marked = _render(tokenizer, [{**m, "content": marks[n]} if n in marks else m for n, m in enumerate(messages)])
    for number, mark in marks.items():
        if messages[number]["content"].strip() and mark not in marked:
            raise InputError(
                f"the model's chat template leaves out message {number + 1}, the {messages[number].get('role')} "
                "message; put its text into a user's message"
            )
    return _encode(tokenizer, text)


def end_tokens(tokenizer: Any) -> set[int]:
    """The tokenizer's end token, and the special token with which its template closes an answer."""
    found = {tokenizer.eos_token_id} - {None}
    with suppress(InputError):
        turn = [{"role": "user", "content": _mark(0)}, {"role": "assistant", "content": _mark(1)}]
        before, _, after = _render(tokenizer, turn, prompting=False).partition(_mark(1))
        specials = {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        found |= {number for text, number in specials.items() if before and after.lstrip().startswith(text)}
    return found


class Detokenizer:
    """Turns an answer's tokens into text as they come, holding back the bytes of an unfinished character.

    Special tokens stay: they mark a model's thinking and its calls of tools.
    """

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UnsupportedError(f"{type(tokenizer).__name__} cannot stream text; use a model with a tokenizer.json")
        self._backend = tokenizer.backend_tokenizer
        self._restart(prompt)

    def _restart(self, shown: list[int]) -> None:
        """A stream that began inside a character would repeat all before it, so it begins at the last whole one."""
        cuts = range(len(shown), max(len(shown) - _LONGEST_CHARACTER, 0) - 1, -1)
        cut = next((cut for cut in cuts if not self._decode(shown[:cut]).endswith(_REPLACEMENT)), None)
        self._stream = DecodeStream(ids=shown[: cut or 0], skip_special_tokens=False)
        self._held: list[int] = []
        self._unfinished = [] if cut is None else shown[cut:]
        for token in self._unfinished:
            self._stream.step(self._backend, token)

    def _decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)

    def push(self, token: int) -> str:
        self._held.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # a stray byte spoils the bytes before it, which are shown; the library raises no subclass
            return self.flush()
        if text is None:
            return ""
        text = text.removeprefix(self._decode(self._unfinished)) if self._unfinished else text
        self._held, self._unfinished = [], []
        return text

    def flush(self) -> str:
        """The text of the tokens that are held back."""
        held = self._held
        self._restart(held)
        return self._decode(held)
