"""The command `chat`, and the commands that can be typed in it."""

import re
import shlex
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from tailbite.cli.conversation import Conversation, Turn
from tailbite.cli.inputs import checked_text, path_of, read_image_file
from tailbite.cli.options import Loading, MaxNewTokens, Model, Samplers, System, Thinking, thinking_options
from tailbite.cli.output import note, note_error, table
from tailbite.cli.saved_chats import load_chat, save_chat
from tailbite.cli.session import Message, Session, user_message
from tailbite.errors import InputError, TailbiteError

_LIVELY = Samplers(temperature=0.7, top_p=0.9)
_LEAVING = ("/exit", "/quit")
_KEYS = "Enter sends, Alt-Enter starts a new line, and Up recalls a message. Ctrl-C ends an answer, and Ctrl-D leaves."


def chat(
    model: Model,
    *,
    system: System = None,
    thinking: Thinking = None,
    history: Annotated[bool, typer.Option(help="Keep what you type, for the Up key in later chats.")] = True,
    max_new_tokens: MaxNewTokens = 1024,
    samplers: Samplers = _LIVELY,
    loading: Loading,
) -> None:
    """Talk with a model."""
    from tailbite.cli.terminal import keys_held

    typed = sys.stdin is not None and sys.stdin.isatty()
    options = samplers.options() | thinking_options(thinking) | {"max_new_tokens": max_new_tokens}
    with keys_held() if typed else nullcontext():
        session = Session(model, loading)
        conversation = Conversation(session, system, options, typed=typed)
        with session.start():
            if typed:
                _Dialogue(conversation).run(history)
            else:
                _answer_piped(conversation)


def _answer_piped(conversation: Conversation) -> None:
    """A piped text may be anyone's, so no line of it reads or writes a file. A script is never spared a refusal."""
    from tailbite.cli.terminal import piped_lines

    for line in piped_lines():
        if line.lower() in _LEAVING:
            return
        if line.lower() == "/reset":
            conversation.begin(conversation.system, [])
        elif line:
            if command := _command_in(line):
                note(f"{command[0]} is a command only in a terminal; here it is a message.")
            conversation.ask(user_message(line))


class _Dialogue:
    """A chat in a terminal. Neither a refusal nor Ctrl-C ends it."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._images: list[bytes] = []  # for the next message
        self._versions: list[list[Message]] = []  # of this chat, as it was saved or loaded

    def run(self, keep_history: bool) -> None:
        from tailbite.cli.terminal import typed_messages

        note("/help lists the commands, and /exit leaves. Ctrl-C ends an answer.")
        for text in filter(None, typed_messages([*_COMMANDS, _LEAVING[0]], keep_history=keep_history)):
            if text.lower() in _LEAVING:
                return
            try:
                if command := _command_in(text):
                    _COMMANDS[command[0]].act(self, command[1])
                elif re.fullmatch("/[A-Za-z]{1,20}", text):
                    raise InputError(f"there is no command {text}; /help lists them")
                else:
                    self._conversation.ask(user_message(checked_text(text, "the message"), self._images))
                    self._images = []
            except (TailbiteError, OSError) as error:
                if isinstance(error, BrokenPipeError):
                    raise
                note_error(error)
            except KeyboardInterrupt:
                note()

    def help(self, _: str) -> None:
        rows = [(f"{name} {command.argument}", command.help) for name, command in _COMMANDS.items()]
        note("\n".join([*table([*rows, (_LEAVING[0], "Leave")]), _KEYS]))

    def retry(self, _: str) -> None:
        conversation, turn = self._conversation, self._take_back()
        count = len(conversation.turns)
        if "seed" in conversation.options:  # or it would be the same answer
            conversation.options["seed"] = (conversation.options["seed"] + 1) % 2**63
        try:
            conversation.ask(turn.asked)
        finally:
            if len(conversation.turns) == count:
                conversation.turns.append(turn)

    def undo(self, _: str) -> None:
        if self._images:
            self._images.pop()
            note("The last image is taken back.")
        else:
            self._take_back()
            note("The last message and its answer are taken back.")

    def _take_back(self) -> Turn:
        if not self._conversation.turns:
            raise InputError("nothing has been asked yet")
        return self._conversation.undo()

    def reset(self, _: str) -> None:
        self._conversation.begin(self._conversation.system, [])
        self._images, self._versions = [], []
        note("The chat starts again.")

    def system(self, text: str) -> None:
        conversation = self._conversation
        if text:
            conversation.begin(None if text.lower() == "off" else text, conversation.turns)
        note("There is no system message." if conversation.system is None else f"System message: {conversation.system}")

    def image(self, name: str) -> None:
        images = [*self._images, read_image_file(str(_file(name)))]
        self._conversation.session.check([user_message("Hello", images)], self._conversation.options)
        self._images = images
        note(f"Images for your next message: {len(images)}.")

    def save(self, name: str) -> None:
        file, messages = _file(name), self._conversation.messages(self._conversation.turns)
        save_chat(file, messages, replacing=self._versions)
        self._versions.append(messages)
        note(f"Saved in {file}.")

    def load(self, name: str) -> None:
        messages = load_chat(_file(name))
        system = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else None
        turns = list(map(Turn, messages[::2], messages[1::2]))
        for turn in turns:
            if not isinstance(turn.asked["content"], str):  # this model may take no images
                self._conversation.session.check([turn.asked], self._conversation.options)
        self._conversation.begin(system, turns)
        self._images, self._versions = [], [self._conversation.messages(turns)]
        note(f"Turns loaded: {len(turns)}." + (f" The last answer:\n{turns[-1].answer['content']}" if turns else ""))


class _Command(NamedTuple):
    act: Callable[[_Dialogue, str], None]
    argument: str
    help: str


_COMMANDS = {
    "/help": _Command(_Dialogue.help, "", "Show this list"),
    "/retry": _Command(_Dialogue.retry, "", "Answer the last message again"),
    "/undo": _Command(_Dialogue.undo, "", "Take back the last message and its answer, or a waiting image"),
    "/reset": _Command(_Dialogue.reset, "", "Start again, with the same system message"),
    "/system": _Command(_Dialogue.system, "[TEXT|off]", "Show, set or remove the system message"),
    "/image": _Command(_Dialogue.image, "FILE", "Send an image with the next message"),
    "/save": _Command(_Dialogue.save, "FILE", "Write the chat to a file"),
    "/load": _Command(_Dialogue.load, "FILE", "Go on with a saved chat, in place of this one"),
}


def _command_in(text: str) -> tuple[str, str] | None:
    """Its name and argument. Anything else is a message, also if it starts with a slash, as a path or a comment may."""
    word, *rest = text.split(maxsplit=1)
    name, argument = word.lower(), "".join(rest)
    if name not in _COMMANDS or (argument and not _COMMANDS[name].argument):
        return None
    return None if "\n" in argument and name != "/system" else (name, argument)


def _file(name: str) -> Path:
    """A terminal puts quotes or backslashes into the name of a file that is dropped on it."""
    if not name:
        raise InputError("give a file's name after the command")
    with suppress(ValueError):
        if len(words := shlex.split(name)) == 1:
            name = name.strip("\"'") if sys.platform == "win32" else words[0]
    return path_of(name)
