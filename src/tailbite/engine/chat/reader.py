"""Parts an answer into reasoning, content and calls of tools, as it is written."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tailbite.engine.answer import Event, Kind
from tailbite.engine.chat import arguments
from tailbite.engine.chat.cursor import Cursor, Reading, Sink
from tailbite.engine.chat.formats import CHANNELS, HERMES, LLAMA, NAME, Format, Tags, Thinking, words
from tailbite.engine.chat.schemas import Schema

_NAME_PART = re.compile(r"[\w.:/-]*")
_RECIPIENT = re.compile(rf"to=functions\.({NAME.pattern})")
_USUAL_HEADER = re.compile(r"<\|(?:start|channel|constrain)\|>|assistant|analysis|commentary|final|json|\s")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_ARGUMENTS = ("arguments", "parameters")


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What an answer may hold. By default that is content alone."""

    thinking: Thinking | None = None
    start: Literal["turn", "reasoning", "content"] = "turn"  # what the prompt has opened
    format: Format = HERMES
    tools: Mapping[str, Schema] = field(default_factory=dict)  # the parameters of those that may be called
    one_call: bool = False
    is_bound: bool = False  # the content follows a grammar, so what looks like a call within it is none


class Reader:
    """However an answer is cut into pieces, their events have the same sum. No text makes it raise.

    What turns out not to be a call is content. White space around reasoning and calls is left out.
    """

    def __init__(self, expected: Expected) -> None:
        self.is_done = False  # the one call that is allowed has been made
        self._expected, self._format, self._cursor = expected, expected.format, Cursor()
        self._is_cut, self._triggers = False, expected.format.triggers if expected.tools else ()
        self._closers = words(self._format.closing)
        self._events: list[Event] = []
        self._blanks: dict[Kind, list[str]] = {"reasoning": [], "content": []}  # held until more text follows
        self._begun: set[Kind] = set() if expected.start != "content" else {"content"}
        self._reading = self._read()

    @property
    def endings(self) -> tuple[str, ...]:
        """A well-formed answer can be done only with one of these."""
        if not (self._expected.one_call and self._expected.tools):
            return ()
        return _MESSAGE_ENDS if self._expected.thinking is CHANNELS else self._closers[-1:] or ("}",)

    def push(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> tuple[Event, ...]:
        """The last text `is_cut` if it was not the model that ended the answer."""
        self._cursor.feed(text)
        self._cursor.is_closed, self._is_cut = is_last, is_cut
        next(self._reading, None)
        events, self._events = tuple(self._events), []
        return events

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._begun.add(kind)
            self._events.append(Event(kind, text))

    def _trimmed(self, kind: Kind, text: str) -> None:
        if kind not in self._begun and (kind == "reasoning" or self._begun - {"content"}):
            self._blanks[kind].clear()
            text = text.lstrip()
        if shown := text.rstrip():
            self._emit(kind, "".join(self._blanks[kind]) + shown)
            self._blanks[kind].clear()
        if len(shown) < len(text):
            self._blanks[kind].append(text[len(shown) :])

    def _reasoning(self, text: str) -> None:
        self._trimmed("reasoning", text)

    def _content(self, text: str) -> None:
        if self._expected.tools or self._blanks["content"] or "content" not in self._begun:
            self._trimmed("content", text)
        else:
            self._emit("content", text)

    def _arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def _call(self, name: str) -> None:
        self._cursor.skipped()
        self._emit("call", name)

    def _read(self) -> Reading[None]:
        thinking = self._expected.thinking
        if thinking is CHANNELS:
            yield from self._messages()
        else:
            if thinking and self._expected.start != "content":
                yield from self._thoughts(thinking)
            yield from self._contents()
        if "call" not in self._begun:
            self._emit("content", "".join(self._blanks["content"]))

    def _thoughts(self, thinking: Thinking) -> Reading[None]:
        """A call within them is a draft, unless the model ends its answer without having closed them."""
        cursor = self._cursor
        if not (yield from cursor.accept(thinking.opening)) and self._expected.start != "reasoning":
            return
        cursor.skipped()
        yield from cursor.until(self._reasoning, thinking.closing, *self._triggers)
        rest, closing = yield from cursor.gather(thinking.closing)
        if closing or self._is_cut:
            self._reasoning(rest)
            cursor.take(len(closing or ""))
        else:
            cursor.put_back(rest)
        self._begun.add("reasoning")

    def _contents(self) -> Reading[None]:
        cursor, expected, triggers = self._cursor, self._expected, self._triggers
        if triggers and (yield from cursor.ahead(*triggers, *("{" if self._format is LLAMA else ""))):
            yield from self._calls()
        while not self.is_done:
            self._content(cursor.skipped())
            if not (trigger := (yield from cursor.until(self._content, *(() if expected.is_bound else triggers)))):
                return
            taken = cursor.taken
            yield from self._calls()
            if cursor.taken == taken:
                cursor.skip(trigger)

    def _calls(self) -> Reading[None]:
        """From a trigger. What it has skipped in vain stays with the cursor."""
        cursor, form = self._cursor, self._format
        self._content(cursor.skipped())
        yield from cursor.accept_all(form.triggers[0] if form is LLAMA else form.opening)
        while (yield from cursor.accept_all(form.before)) or not form.before:
            if not (yield from (self._envelope() if form.envelope else self._named())):
                return
            self._content(cursor.skipped().strip())
            for word in self._closers:
                if (yield from cursor.accept(word)):
                    cursor.skipped()
            self.is_done = self._expected.one_call
            if self.is_done:
                return
            if (yield from cursor.accept_all(form.ending)):
                cursor.skipped()
                return
            yield from cursor.accept_all(";" if form is LLAMA else form.between or "")

    def _named(self) -> Reading[bool]:
        cursor, form = self._cursor, self._format
        yield from cursor.ahead()
        name = yield from cursor.run(_NAME_PART)
        if (yield from cursor.accept("[CALL_ID]")):
            yield from cursor.run(_NAME_PART)
        is_marked, tags = (yield from cursor.accept_all(form.after)), form.arguments
        opening = words(tags.opening)[0] if isinstance(tags, Tags) else "{"
        found = yield from cursor.ahead(opening, *(self._closers if is_marked or not words(form.after) else ()))
        if not NAME.fullmatch(name) or not (found or is_marked):
            return False
        self._call(name)
        if isinstance(tags, Tags):
            yield from arguments.tagged(
                cursor, self._arguments, tags, self._closers, self._expected.tools.get(name, {})
            )
        elif found == "{":
            yield from (arguments.gemma if tags == "gemma" else arguments.json_value)(
                cursor, self._arguments, self._closers
            )
        elif found:
            self._arguments("{}")
        return True

    def _envelope(self) -> Reading[bool]:
        """A JSON object with a name and arguments, in any order. They are given as they come if the name is first."""
        cursor, tools, is_bare = self._cursor, self._expected.tools, self._format is LLAMA
        name, held, is_called, is_streamed = None, None, False, False
        marker = yield from cursor.accept("{")
        while marker in ("{", ",") and (yield from cursor.ahead('"')):
            key = _unquoted((yield from self._value()))
            if (is_bare and key not in ("name", "type", *_ARGUMENTS)) or not (yield from cursor.accept(":")):
                marker = None
                break
            if key in _ARGUMENTS and name and not is_called and (yield from cursor.ahead("{")):
                self._call(name)
                yield from arguments.json_value(cursor, self._arguments, self._closers)
                is_called = is_streamed = True
            else:
                value = _unquoted((yield from self._value()))
                if key == "name" and not is_called:
                    name = value if (value in tools if is_bare else NAME.fullmatch(value)) else None
                    if not name:
                        return False
                held = value if key in _ARGUMENTS else held
            marker = yield from cursor.accept(",", "}")
        if marker == "}" and name and not is_streamed and (held is not None or not is_bare):
            self._call(name)
            self._arguments("{}" if held in (None, "", "null") else held or "")
            return True
        if marker == "}" and is_called:
            cursor.skipped()
        return is_called

    def _value(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._cursor.ahead()
        yield from arguments.json_value(self._cursor, parts.append, self._closers)
        self._cursor.note(value := "".join(parts))
        return value.strip()

    def _messages(self) -> Reading[None]:
        """Harmony: each message but one that the prompt has opened begins with a header."""
        cursor, has_header = self._cursor, self._expected.start != "content"
        while not self.is_done and (yield from cursor.has_more()):
            sink: Sink = self._content
            if has_header and (yield from cursor.ahead("<|start|>", "<|channel|>", "to=functions.")):
                sink = yield from self._header()
            sink(cursor.skipped())
            cursor.take(len((yield from cursor.until(sink, *_MESSAGE_ENDS)) or ""))
            has_header, self.is_done = True, self._expected.one_call and "call" in self._begun

    def _header(self) -> Reading[Sink]:
        """Where the message goes, by its channel and its recipient."""
        cursor = self._cursor
        header, marker = yield from cursor.gather("<|message|>", *_MESSAGE_ENDS)
        cursor.skipped()
        if marker == "<|message|>":
            cursor.take(len(marker))
            if self._expected.tools and (recipient := _RECIPIENT.search(header)):
                self._call(recipient[1])
                return self._arguments
        kind: Kind = "reasoning" if "<|channel|>analysis" in header else "content"
        sink = self._reasoning if kind == "reasoning" else self._content
        if kind in self._begun and not self._blanks[kind]:
            self._blanks[kind].append("\n")
        if _USUAL_HEADER.sub("", header):
            sink(header + " " * bool(marker))
        return sink


def _unquoted(value: str) -> str:
    try:
        return json.loads(value).encode(errors="replace").decode() if value.startswith('"') else value
    except ValueError:
        return value
