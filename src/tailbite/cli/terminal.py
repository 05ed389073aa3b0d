"""Where a chat's messages come from: a terminal, with editing and a history, or a pipe."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import Output, create_output
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.utils import is_dumb_terminal

from tailbite.cli.inputs import MOST_CHARACTERS, STANDARD_INPUT, checked_text, opened
from tailbite.cli.output import note

_STDIN = 0
_MOST_HISTORY = 1 << 22  # bytes; past this the older half goes


def piped_lines() -> Iterator[str]:
    with opened(STANDARD_INPUT) as stream:
        while line := stream.readline(MOST_CHARACTERS + 1):
            yield checked_text(line, "a line of standard input").removeprefix("\ufeff").strip()


def _screen() -> Output:
    return create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)


@contextmanager
def keys_held() -> Iterator[None]:
    """What is typed or pasted between two prompts waits for the next, unseen and with the marks of a paste."""
    screen = _screen()
    with ExitStack() as restoring:
        if sys.platform != "win32" and os.isatty(_STDIN):  # Windows' console echoes only what is read
            import termios

            usual, held = termios.tcgetattr(_STDIN), termios.tcgetattr(_STDIN)
            held[0] &= ~termios.ICRNL
            held[3] &= ~(termios.ECHO | termios.ICANON)
            # Flushing drops what is still held at the end, so that the shell runs no text that was never seen.
            restoring.callback(termios.tcsetattr, _STDIN, termios.TCSAFLUSH, usual)
            termios.tcsetattr(_STDIN, termios.TCSANOW, held)
        restoring.callback(_mark_pastes, screen, False)
        _mark_pastes(screen, True)
        yield


def _mark_pastes(screen: Output, on: bool) -> None:
    if not is_dumb_terminal():
        (screen.enable_bracketed_paste if on else screen.disable_bracketed_paste)()
        screen.flush()


def typed_messages(commands: Collection[str], *, keep_history: bool) -> Iterator[str]:
    """A terminal marks the ends of what is pasted, so that only the user's own Enter sends it."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        "> ",
        history=_history() if keep_history else InMemoryHistory(),
        key_bindings=keys,
        completer=_Completer(commands),
        complete_while_typing=False,
        complete_style=CompleteStyle.READLINE_LIKE,
        output=_screen(),
    )
    while True:
        try:
            text = session.prompt().rstrip().lstrip("\n")
        except EOFError:
            return
        except KeyboardInterrupt:
            note("/exit leaves.")
        else:
            _mark_pastes(session.output, True)  # the prompt's end has turned that off
            yield text if "\n" in text else text.lstrip()  # a block keeps the indentation of its first line


class _Completer(Completer):
    """Of a command's name, and of the file after it."""

    def __init__(self, commands: Collection[str]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if word and not space:
            yield from (Completion(name, -len(word)) for name in self._commands if name.startswith(word))
        elif word in self._commands:
            yield from PathCompleter(expanduser=True).get_completions(Document(rest), complete_event)


class _PrivateHistory(FileHistory):
    """Only its owner can read it."""

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self._file = file
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.touch(mode=0o600)
        file.chmod(0o600)
        with file.open("r+b") as stream:
            if file.stat().st_size > _MOST_HISTORY:
                stream.seek(-_MOST_HISTORY // 2, os.SEEK_END)
                newer = stream.read().partition(b"\n\n")[2]  # a blank line starts each entry
                stream.seek(0)
                stream.write(newer)
                stream.truncate()

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # neither a full disk nor a stray byte ends the chat
            self._file.touch(mode=0o600)  # the user may have deleted it meanwhile
            super().store_string(string)


def _history() -> History:
    try:
        file = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "tailbite/chat-history"
        history = _PrivateHistory(file)
    except (OSError, RuntimeError) as error:  # the latter if the user has no home
        note(f"What you type is not kept for the next chat: {error}")
        return InMemoryHistory()
    note(f"What you type is kept in {file}, unless you give --no-history.")
    return history
