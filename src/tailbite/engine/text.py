"""Between text and tokens: chat templates, raw prompts, and an answer's text as it is written."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tokenizers.decoders import DecodeStream

from tailbite.checkpoint.files import first_line
from tailbite.errors import InputError, UnsupportedError

Message = Mapping[str, Any]

_REPLACEMENT = "\ufffd"  # what a decoder gives for bytes that are no character, or not yet one
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_CONTEXT = 16  # tokens before an answer, on which its first space or character may depend


def encode(tokenizer: Any, text: str, *, special: bool = False) -> list[int]:
    return encode_all(tokenizer, [text], special=special)[0]


def encode_all(tokenizer: Any, texts: list[str], *, special: bool = False) -> list[list[int]]:
    try:
        for text in texts:
            text.encode()
    except UnicodeEncodeError as error:
        raise InputError("the prompt is not valid text; set the terminal's encoding to UTF-8") from error
    try:
        return tokenizer(texts, add_special_tokens=special, return_attention_mask=False, verbose=False)["input_ids"]
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"the model's tokenizer fails on this text ({first_line(error)}); check its files") from error


def opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every text: its BOS, if it adds one."""
    bare, wrapped = encode(tokenizer, "a"), encode(tokenizer, "a", special=True)
    return wrapped[: next((at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare), 0)]


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """A text to be continued: it starts as the model expects, once, and no end token follows it."""
    opening, tokens = opening_tokens(tokenizer), encode(tokenizer, text)
    return tokens if tokens[: len(opening)] == opening else opening + tokens


def render(
    tokenizer: Any, messages: Sequence[Message], *, prompting: bool = True, tools: Sequence[Any] | None = None,
    variables: Mapping[str, Any] | None = None,
) -> str:  # fmt: skip
    if not tokenizer.chat_template:
        mend = "continue plain text with `tailbite generate --raw`, or on a server with /v1/completions"
        raise InputError(f"the model has no chat template; {mend}")
    try:
        return tokenizer.apply_chat_template(
            list(messages), tools=tools, add_generation_prompt=prompting, tokenize=False, **(variables or {})
        )
    except Exception as error:  # templates raise whatever their authors chose
        raise InputError(f"the model's chat template refuses these messages: {first_line(error)}") from error


def _mark(number: int) -> str:
    return f"tailbite{number}mark"


def _left_out(tokenizer: Any, messages: Sequence[Message], **options: Any) -> int | None:
    """The number of a message whose text or call the template would leave out. It is shown marks in their places."""
    owners: list[int] = []

    def mark(number: int) -> str:
        owners.append(number)
        return _mark(len(owners) - 1)

    def outlined(number: int, message: Message) -> Message:
        outline, content = dict(message), message.get("content")
        if content and isinstance(content, str):
            outline["content"] = mark(number)
        elif content:
            outline["content"] = [{**p, "text": mark(number)} if p.get("type") == "text" else p for p in content]
        if calls := message.get("tool_calls"):
            empty = "{}" if isinstance(calls[0]["function"]["arguments"], str) else {}
            outline["tool_calls"] = [{**c, "function": {"name": mark(number), "arguments": empty}} for c in calls]
        return outline

    options["tools"] = options.get("tools") and options["tools"][:1]
    text = render(tokenizer, [outlined(*each) for each in enumerate(messages)], **options)
    shown = set(re.findall(r"tailbite\d+mark", text.lower()))
    return next((number for place, number in enumerate(owners) if _mark(place) not in shown), None)


def render_chat(tokenizer: Any, messages: Sequence[Message], *, prompting: bool = True, **options: Any) -> str:
    """Refuses messages that the template would leave out. Some templates take a text only as a list of parts."""
    if (number := _left_out(tokenizer, messages, **options)) is not None:
        in_parts = [
            {**m, "content": [{"type": "text", "text": m["content"]}]} if isinstance(m.get("content"), str) else m
            for m in messages
        ]
        with suppress(InputError):
            if _left_out(tokenizer, in_parts, **options) is None:
                return render(tokenizer, in_parts, prompting=prompting, **options)
        role = messages[number].get("role")
        mend = "restore its template file" if role == "user" else "put its text into a user's message"
        raise InputError(f"the model's chat template leaves out message {number + 1}, the {role} message; {mend}")
    return render(tokenizer, messages, prompting=prompting, **options)


def end_tokens(tokenizer: Any, named: set[int]) -> set[int]:
    """Those that the model has `named`, the tokenizer's, and the added token with which the template closes an answer.

    Beside a true end token, one that is ordinary text is left over from another tokenizer.
    """
    added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    own = tokenizer.eos_token_id, added.get(str(tokenizer.init_kwargs.get("eot_token")))
    found = {token for token in own if token is not None}
    with suppress(InputError):
        turn = [{"role": "user", "content": _mark(0)}, {"role": "assistant", "content": _mark(1)}]
        after = render_chat(tokenizer, turn, prompting=False).partition(_mark(1))[2].lstrip()
        found |= {number for text, number in added.items() if after.startswith(text)}
    return found | (named & set(added.values()) or named)


class Detokenizer:
    """Turns an answer's tokens into text as they come, holding back the bytes of an unfinished character.

    Special tokens stay: they mark a model's thinking and its calls of tools.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UnsupportedError(f"{type(tokenizer).__name__} cannot stream text; use a model with a tokenizer.json")
        self._tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        recent = list(prompt[-_CONTEXT:])  # it may begin inside a character, and then all its bytes seem unfinished
        starts = (recent[skipped:] for skipped in range(min(_LONGEST_CHARACTER, len(recent))))
        self._restart(next((each for each in starts if not self._decode(each).endswith(_REPLACEMENT)), list(prompt)))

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

    def after(self, tokens: Sequence[int]) -> "Detokenizer":
        """Another, for what may follow these."""
        return Detokenizer(self._tokenizer, tokens[-2 * _CONTEXT :])

    def flush(self) -> str:
        """The text of the tokens that are held back."""
        held = self._held
        self._restart(held)
        return self._decode(held)
