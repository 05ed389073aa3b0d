"""`chat` in a terminal, whose keys come through prompt_toolkit's pipe input."""

import io
import json
import os
import re
import signal
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from prompt_toolkit.input import create_pipe_input
from scripted_models import bytes_of, write_scripted

from tailbite.cli import session, terminal

CTRL_C, CTRL_D, ALT_ENTER = "\x03", "\x04", "\x1b\r"
SHORT = "--max-new-tokens", 8
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's files")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """It answers A."""
    return write_scripted(tmp_path_factory.mktemp("plain"), "!", "A", "</s>")


@pytest.fixture
def chat(command, plain, tmp_path, monkeypatch):
    """Types each text and Enter, and then Ctrl-D."""

    def run(*texts, model=plain, options=()):
        with create_pipe_input() as keys, create_app_session(input=keys):
            keys.send_text("".join(text + "\r" for text in texts) + CTRL_D)
            status, out, err = command("chat", model, "--temperature", 0, *options)
        assert status == 0
        return out, err

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr("sys.stdin", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    return run


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


def talk(*asked, system=None):
    """The prompt of a chat in which each answer was A."""
    opening = "" if system is None else f"system:{system}</s>"
    return "<s>" + opening + "assistant:A</s>".join(f"user:{text}</s>" for text in asked) + "!"


def test_a_pasted_block_is_one_message(chat, prompts):
    out, _ = chat(pasted("  if a:\r\n    b\r\n/exit\r\n"), f"c{ALT_ENTER}d")
    assert (out, prompts[-1]) == ("A\nA\n", talk("  if a:\n    b\n/exit", "c\nd"))


@posix_only
def test_keys_wait_unseen_between_prompts_and_never_reach_the_shell(monkeypatch):
    import termios

    keyboard, device = os.openpty()
    with os.fdopen(keyboard, "r+b", buffering=0) as outside, os.fdopen(device, "w") as screen:
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr("sys.stdout", screen)
        monkeypatch.setattr(terminal, "_STDIN", device)
        usual = termios.tcgetattr(device)
        with terminal.keys_held():
            outside.write(b"a\rleft over\n")
            assert os.read(device, 2) == b"a\r"
        outside.write(b"next\n")
        assert termios.tcgetattr(device) == usual and os.read(device, 99) == b"next\n"
        shown = b""
        while b"next" not in shown:
            shown += outside.read(99)
        assert shown.startswith(b"\x1b[?2004h\x1b[?2004lnext")  # pastes were marked, and nothing was echoed


def test_what_only_looks_like_a_command_is_a_message(chat, prompts):
    messages = "/etc/hosts", "/no_think", "/reset my router", "/save it\nfor later"
    _, err = chat("/hlep", *map(pasted, messages))
    assert prompts[-1] == talk(*messages) and "no command /hlep" in err


def test_ctrl_c_at_the_prompt_keeps_the_conversation(chat, prompts):
    chat("one", f"dropped{CTRL_C}two", "/Exit", "three")
    assert prompts == [talk("one"), talk("one", "two")]


def test_ctrl_c_ends_an_answer_and_keeps_what_was_shown(chat, prompts, tmp_path, monkeypatch):
    shown, real = [], session.say

    def say(text="", **options):
        real(text, **options)
        shown.append(text)
        if len(shown) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(session, "say", say)
    out, _ = chat("one", "two", model=write_scripted(tmp_path), options=["--max-new-tokens", 50])
    assert out == f"zzz\n{'z' * 50}\n" and prompts[1] == talk("one", "two").replace(":A", ":zzz")


def test_undo_retry_system_and_reset(chat, prompts):
    _, err = chat(
        "/undo", "/retry", "one", "two", "/undo", "three", "/retry", "/system Be brief", "four", "/reset", "five",
        "/system", "/system off", "six", "/help",
    )  # fmt: skip
    before = [talk("one"), talk("one", "two"), talk("one", "three"), talk("one", "three")]
    after = [talk("one", "three", "four", system="Be brief"), talk("five", system="Be brief"), talk("five", "six")]
    assert prompts == before + after
    assert err.count("nothing has been asked") == err.count("System message: Be brief") == 2 and "/load FILE" in err


def test_a_retry_differs_in_spite_of_a_seed(chat, original, tmp_path):
    options = ["--temperature", 1, "--seed", 1, "--max-new-tokens", 6]
    chat("one", "/save first", "/retry", "/save second", model=original, options=options)
    first, second = (json.loads((tmp_path / name).read_text())["messages"] for name in ("first", "second"))
    assert first[0] == second[0] and first[1:] != second[1:] and len(second) == 2


def test_a_refused_retry_keeps_the_old_answer(chat, prompts):
    long = "x" * 60  # it fits once, and not twice
    _, err = chat(long, f"/system {long}", "/retry", "/system off", "two", options=["--cache-tokens", 128, *SHORT])
    assert "System message: x" in err and "tailbite: " in err and prompts[-1] == talk(long, "two")


def test_thinking_is_set_apart_and_stays_text(chat, tmp_path):
    write_scripted(tmp_path, "!", "[THINK]", *bytes_of("\x1b["), "t", "[/THINK]", "A", *bytes_of("\x07"), "</s>")
    out, err = chat("one", "/save chat", "/load chat", model=tmp_path)
    assert out == "A\n" and "Thinking:\n[t\n" in err and not {"\x1b", "\x07"} & set(err)
    answer = json.loads((tmp_path / "chat").read_text())["messages"][1]
    assert answer == {"role": "assistant", "content": "A\x07", "reasoning_content": "\x1b[t"}


def test_a_full_context_drops_the_oldest_turns_and_says_so(chat, prompts, tmp_path):
    asked = [letter * 10 for letter in "abcdefghijkl"]
    options = ["--cache-tokens", 256, *SHORT, "--system", "Be brief"]
    out, err = chat(*asked[:-1], "x" * 300, asked[-1], "/save chat", options=options)
    assert out == "A\n" * len(asked) and err.count("tailbite: ") == 1  # a message that cannot fit costs no turn
    dropped = [int(count) for count in re.findall(r"no longer sees the oldest (\d+)", err)]
    assert 0 < len(dropped) < 3 and prompts[-1] == talk(*asked[dropped[-1] :], system="Be brief")
    assert len(json.loads((tmp_path / "chat").read_text())["messages"]) == 1 + 2 * len(asked)


def test_images_go_with_the_next_message_and_are_saved(chat, seeing, asked):
    red, blue = (f"/image '{seeing / name}'" for name in ("red.png", "blue.png"))
    chat(red, blue, "/undo", "one", "two", "/save chat", "/reset", "/load chat", "three", model=seeing, options=SHORT)
    image = (seeing / "red.png").read_bytes()
    assert asked == [[[image]], [[image], []], [[image], [], []]]
    assert chat(red, "/load chat", "four")[1].count("no tower for images") == 2 and asked[-1] == [[]]


def test_too_many_images_drop_the_oldest_turns(chat, seeing, asked, monkeypatch):
    monkeypatch.setattr("tailbite.engine.images.prompt.MOST_IMAGES", 2)
    _, err = chat(*[f"/image '{seeing / 'red.png'}'", "this"] * 3, model=seeing, options=SHORT)
    assert list(map(len, asked)) == [1, 2, 2] and "oldest 1 of 2" in err


def test_a_loaded_chat_far_past_the_context_goes_on(chat, prompts, tmp_path):
    answer = {"role": "assistant", "content": "A"}
    messages = [message for text in ("x" * 2**20, "one") for message in ({"role": "user", "content": text}, answer)]
    (tmp_path / "long").write_text(json.dumps({"format": "tailbite chat 1", "messages": messages}))
    chat("/load long", "two")
    assert prompts == [talk("one", "two")]


def test_a_saved_chat_goes_on(chat, prompts, tmp_path):
    _, err = chat("one", "/save my chat", "twé", "/save 'my chat'", options=["--system", "Be brief"])
    assert err.count("Saved in") == 2
    file = tmp_path / "my chat"
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    chat("other", "/load my chat", "three")
    assert prompts[-1] == talk("one", "twé", "three", system="Be brief")


def test_save_replaces_a_chat_only_with_its_own_sequel(chat, tmp_path):
    def asked(name):
        return [message["content"] for message in json.loads((tmp_path / name).read_text())["messages"][::2]]

    chat("one", "/save chat")
    _, err = chat("other", "/save chat", "/load chat", "/reset", "another", "/save chat")
    assert err.count("holds another chat") == 2 and asked("chat") == ["one"]
    chat("/load chat", "two", "/save chat", "/undo", "three", "/save chat")
    assert asked("chat") == ["one", "three"]


@posix_only
def test_save_destroys_no_other_file(chat, tmp_path):
    others = {"notes": b"mine", "empty": b"", "binary": b"\xff\0", "request": b'{"messages": []}', "-": b"dash"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "link").symlink_to("notes")
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    names = [*others, "link", "folder", "pipe"]
    _, err = chat("one", *(f"/save {name}" for name in names), "/save absent/chat", "/save", "/save chat")
    assert err.count("is not a saved chat") == len(names) and "cannot be written" in err and "give a file" in err
    assert {name: (tmp_path / name).read_bytes() for name in others} == others
    assert {file.name for file in tmp_path.iterdir()} == {*names, "chat", "state"}
    assert (tmp_path / "chat").stat().st_mode & 0o077 == 0


def test_a_save_that_fails_leaves_the_old_chat(chat, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    chat("one", "/save chat")
    before = (tmp_path / "chat").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in chat("/load chat", "two", "/save chat")[1]
    assert (tmp_path / "chat").read_bytes() == before and not list(tmp_path.glob(".*"))


def test_a_bad_saved_chat_changes_nothing(chat, prompts, tmp_path):
    user, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    bad = [None, [user], [answer, user], [user, "b"], [user, answer | {"content": 5}], [user, answer | {"more": "c"}]]
    bad += [[user | {"content": [part]}, answer] for part in ("a", {"type": "text"}, {"type": "image", "image": "?"})]
    for number, messages in enumerate(bad):
        (tmp_path / str(number)).write_text(json.dumps({"format": "tailbite chat 1", "messages": messages}))
    _, err = chat("one", *(f"/load {number}" for number in range(len(bad) + 1)), "two")
    assert err.count("tailbite: ") == len(bad) + 1 and prompts[-1] == talk("one", "two")


@posix_only
def test_the_history_is_private_and_can_be_left_off(chat, prompts, tmp_path):
    file = tmp_path / "state/tailbite/chat-history"
    chat("secret", options=["--no-history"])
    assert not file.parent.exists()
    assert str(file) in chat(pasted("one\ntwo"))[1]
    assert file.stat().st_mode & 0o077 == file.parent.stat().st_mode & 0o077 == 0
    assert list(terminal._history().load_history_strings()) == ["one\ntwo"]


def test_a_long_history_loses_its_older_half(chat, monkeypatch):
    entries = [f"entry\n\n{number}" for number in range(100)]
    history = terminal._history()
    for entry in entries:
        history.store_string(entry)
    monkeypatch.setattr(terminal, "_MOST_HISTORY", 1000)
    kept = list(terminal._history().load_history_strings())[::-1]
    assert 0 < len(kept) < 20 and kept == entries[-len(kept) :]


def test_a_history_that_cannot_be_written_does_not_end_the_chat(chat, tmp_path):
    (tmp_path / "state").write_text("a file")
    out, err = chat("one")
    assert out == "A\n" and "is not kept" in err


def test_tab_completes_commands_and_files(tmp_path):
    (tmp_path / "cat.png").touch()
    completer = terminal._Completer(["/image", "/save", "/system"])
    found = [
        completer.get_completions(Document(text), CompleteEvent()) for text in ("/s", f"/image {tmp_path}/c", "a ")
    ]
    assert [[each.text for each in some] for some in found] == [["/save", "/system"], ["at.png"], []]


def test_piped_lines_touch_no_file_and_lose_no_turn(command, plain, prompts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n/save chat\n" + "x" * 60))
    status, out, err = command("chat", plain, "--cache-tokens", 100)
    assert (status, out, prompts[1]) == (1, "A\nA\n", talk("one", "/save chat"))
    assert "only in a terminal" in err and not list(tmp_path.iterdir())
