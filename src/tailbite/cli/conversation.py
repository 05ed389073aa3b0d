"""The turns of a chat, and which of them the model still sees."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from tailbite.cli.output import note
from tailbite.cli.session import Message, Session, say_apart, say_as_written, system_messages
from tailbite.errors import TooLongError

if TYPE_CHECKING:
    from tailbite.engine.answer import Piece


class Turn(NamedTuple):
    asked: Message
    answer: Message


class Conversation:
    """A turn that no longer fits the context stays here, so that a saved chat is whole. A refusal changes nothing.

    One that is not `typed` serves a script: it drops no turn, and answers stay as the model wrote them.
    """

    def __init__(self, session: Session, system: str | None, options: dict[str, Any], *, typed: bool) -> None:
        self.session, self.options, self._typed = session, options | {"fit_cache": True}, typed
        self.begin(system, [])

    def begin(self, system: str | None, turns: list[Turn]) -> None:
        self.session.check([*system_messages(system), {"role": "user", "content": "Hello"}], self.options)
        self.system, self.turns, self._dropped = system, turns, 0

    def messages(self, turns: Iterable[Turn]) -> list[Message]:
        return [*system_messages(self.system), *(message for turn in turns for message in turn)]

    def undo(self) -> Turn:
        turn = self.turns.pop()
        if self._dropped >= len(self.turns):  # what was dropped for its sake comes back
            self._dropped = 0
        return turn

    def ask(self, asked: Message) -> None:
        """Ctrl-C ends the answer, and the turn keeps as much of it as was shown."""
        dropped = self._to_drop(asked) if self._typed else 0
        written = {"content": "", "reasoning": ""}

        def recorded(pieces: Iterable["Piece"]) -> Iterator["Piece"]:
            for piece in pieces:
                for kind, text in piece.events if self._typed else [("content", piece)]:
                    written[kind] += text
                yield piece

        with self.session.engine.stream([*self.messages(self.turns[dropped:]), asked], **self.options) as stream:
            if dropped > self._dropped:
                oldest = f"the oldest {dropped} of {len(self.turns)} turns"
                note(f"The context is full, so the model no longer sees {oldest}.")
            with suppress(KeyboardInterrupt):
                (say_apart if self._typed else say_as_written)(recorded(stream))
        reasoning = {"reasoning_content": written["reasoning"]} if written["reasoning"] else {}
        self.turns.append(Turn(asked, {"role": "assistant", "content": written["content"], **reasoning}))
        self._dropped = dropped
        with suppress(KeyboardInterrupt):  # a second press
            self.session.report(stream.answer, with_memory=not self._typed)

    def _to_drop(self, asked: Message) -> int:
        """How many of the oldest turns must go to leave room for an answer.

        All that stays is then computed again, so a quarter more goes, and the next turns find their cache.
        """
        from tailbite.engine.images.prompt import MOST_IMAGES

        engine = self.session.engine
        room = engine.context_length - min(self.options["max_new_tokens"], engine.context_length // 2)

        def length(dropped: int) -> float:
            messages = [*self.messages(self.turns[dropped:]), asked]
            with suppress(TooLongError):
                if _count_images(messages) <= MOST_IMAGES:
                    return len(engine.tokenize(messages, **self.options))
            return math.inf

        if length(self._dropped) <= room:
            return self._dropped
        return bisect_left(range(len(self.turns)), True, self._dropped, key=lambda n: length(n) <= room * 3 // 4)


def _count_images(messages: list[Message]) -> int:
    contents = (message["content"] for message in messages if not isinstance(message["content"], str))
    return sum(part["type"] == "image" for content in contents for part in content)
