"""The commands `generate` and `chat`."""

import contextlib
import importlib
import io
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tailbite.cli.loader import Loader
from tailbite.cli.options import Loading, MaxNewTokens, Model, Samplers, System
from tailbite.cli.output import note, say, size
from tailbite.errors import CapacityError, InputError

if TYPE_CHECKING:
    from tailbite.engine.answer import Answer
    from tailbite.engine.stream import Stream

_MOST_CHARACTERS = 1 << 23
_UNTIMED = 4  # tokens that wait for the prompt, for kernels to compile and for a capture
_GREEDY, _LIVELY = Samplers(temperature=0.0, top_p=1.0), Samplers(temperature=0.7, top_p=0.9)


def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What to answer or continue; - reads standard input.")],
    system: System = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, without the chat template.")
    ] = False,
    max_new_tokens: MaxNewTokens = 256,
    samplers: Samplers = _GREEDY,
    *,
    loading: Loading,
) -> None:
    """Answer one prompt."""
    from tailbite.engine.checks import count_steps
    from tailbite.engine.text import encode_chat, encode_text

    prompt = _standard_input() if prompt == "-" else prompt
    if not prompt.strip():
        raise InputError("--prompt is empty; give the text to answer")
    if raw and system is not None:
        raise InputError("--system needs the chat template; leave out --raw")
    session = _Session(model, loading, samplers.options())
    if raw or (system is None and not session.tokenizer.chat_template):
        tokens = encode_text(session.tokenizer, prompt)
    else:
        tokens = encode_chat(session.tokenizer, [*_opening(system), {"role": "user", "content": prompt}])
    count_steps(session.config, loading.cache_tokens, len(tokens), max_new_tokens)  # a refusal comes before loading
    with session:
        stream = session.ask(tokens, max_new_tokens)
        for piece in stream:
            say(piece, end="")
        session.report(stream.answer)


def chat(
    model: Model,
    system: System = None,
    max_new_tokens: MaxNewTokens = 1024,
    samplers: Samplers = _LIVELY,
    *,
    loading: Loading,
) -> None:
    """Talk with a model, one line a message."""
    from tailbite.engine.text import encode_chat

    session = _Session(model, loading, samplers.options())
    messages = _opening(system)
    encode_chat(session.tokenizer, [*messages, {"role": "user", "content": "Hello"}])  # a refusal comes before loading
    with session:
        note("/reset starts again and /exit leaves. Ctrl-C ends an answer.")
        while (line := _ask()) is not None and line.lower() not in ("/exit", "/quit"):
            if line.lower() == "/reset":
                messages = _opening(system)
            elif line:
                messages = _turn(session, messages, line, max_new_tokens)


def _turn(session: "_Session", messages: list[dict[str, str]], line: str, most: int) -> list[dict[str, str]]:
    """The messages with this one and as much of its answer as was shown."""
    from tailbite.engine.text import encode_chat

    asked, shown = [*messages, {"role": "user", "content": line}], []
    tokens = encode_chat(session.tokenizer, asked)
    room = most if session.cache_tokens is None else max(session.cache_tokens - len(tokens) + 1, 1)
    try:
        with session.ask(tokens, min(most, room)) as stream, contextlib.suppress(KeyboardInterrupt):
            for piece in stream:
                shown.append(piece)
                say(piece, end="")
    except CapacityError as error:
        if not sys.stdin.isatty():
            raise
        note(f"tailbite: {error}, or /reset")
        return messages
    with contextlib.suppress(KeyboardInterrupt):  # a second press
        session.report(stream.answer)
    return [*asked, {"role": "assistant", "content": "".join(shown)}]


class _Session(Loader):
    """Entering it loads the model."""

    def __init__(self, model: str, loading: Loading, sampling: dict[str, Any]) -> None:
        super().__init__(model, loading)
        self._sampling = sampling

    def __enter__(self) -> None:
        from tailbite.engine.api import Engine

        model = self.load()
        self._weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        self._engine = Engine(
            model, self.tokenizer, cache_bits=self.cache_bits, cache_tokens=self.cache_tokens, max_batch=1
        )

    def __exit__(self, *_: object) -> None:
        self._engine.close()

    def ask(self, tokens: list[int], max_new_tokens: int) -> "Stream":
        return self._engine.stream(tokens, max_new_tokens=max_new_tokens, **self._sampling)

    def report(self, answer: "Answer") -> None:
        import psutil
        import torch

        say()
        device, cache, seconds = self._engine.device, self._engine.statistics().cache_bytes, answer.seconds
        parts = (
            [f"{answer.prompt_tokens - answer.cached_tokens} prompt tokens in {seconds[0]:.2f} s"] if seconds else []
        )
        timed = seconds[_UNTIMED - 1 :] if len(seconds) > _UNTIMED else seconds
        speed = f" at {(len(timed) - 1) / (timed[-1] - timed[0]):.1f} tokens/s" if len(timed) > 1 else ""
        parts.append(f"{len(answer.tokens)} new{speed}{'' if answer.finish_reason == 'stop' else ' (cut short)'}")
        if device.type == "cuda":
            total = f"peak on the GPU {size(torch.cuda.max_memory_allocated(device))}"
        else:
            total = f"process {size(psutil.Process().memory_info().rss)}"
        note("; ".join([*parts, f"memory: weights {size(self._weight_bytes)}, cache {size(cache)}, {total}"]))


def _standard_input() -> str:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        text = sys.stdin.read(_MOST_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise InputError("standard input is not valid text; send UTF-8") from error
    if len(text) > _MOST_CHARACTERS:
        raise InputError(
            f"standard input has more than {_MOST_CHARACTERS} characters, which no model's context holds; shorten it"
        )
    return text


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _ask() -> str | None:
    """The next line, or None at the end of input."""
    typed = sys.stdin.isatty()
    if edited := typed and sys.stdout.isatty():
        with contextlib.suppress(ImportError):  # with it arrow keys edit, and a pasted line is not cut at 4095 bytes
            importlib.import_module("readline")
    try:
        if typed and not edited:
            note("> ", end="")
        return input("> " if edited else "").removeprefix("\ufeff").strip()
    except EOFError:
        return None
    except KeyboardInterrupt:
        if not typed:
            raise
        note("\n/exit leaves.")
        return ""
    except UnicodeDecodeError as error:
        raise InputError("standard input is not valid text; send UTF-8") from error
