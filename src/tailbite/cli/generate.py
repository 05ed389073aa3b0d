"""The commands `generate` and `chat`."""

import contextlib
import importlib
import io
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tailbite.cli.options import CacheBits, Device, DeviceMap, Model
from tailbite.cli.output import note, say, size
from tailbite.errors import CapacityError, InputError

if TYPE_CHECKING:
    from tailbite.engine.conversation import Conversation
    from tailbite.engine.sampling import Sampler

_MOST_CHARACTERS = 1 << 23

System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
CacheTokens = Annotated[int | None, typer.Option(min=1, help="Fix the paged cache at this size. Default: it grows.")]
MaxNewTokens = Annotated[int, typer.Option(min=1, help="The longest answer.")]
Temperature = Annotated[float, typer.Option(help="0 takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(help="Sample among this many tokens.")]
TopP = Annotated[float, typer.Option(help="Sample among the likeliest tokens that hold this much probability.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]


def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What to answer or continue; - reads standard input.")],
    system: System = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, without the chat template.")
    ] = False,
    cache_bits: CacheBits = None,
    cache_tokens: CacheTokens = None,
    max_new_tokens: MaxNewTokens = 256,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Seed = None,
    device: Device = None,
    device_map: DeviceMap = None,
) -> None:
    """Answer one prompt."""
    from tailbite.engine.generate import count_steps
    from tailbite.engine.sampling import Sampler
    from tailbite.engine.text import encode_chat, encode_text

    prompt = _standard_input() if prompt == "-" else prompt
    if not prompt.strip():
        raise InputError("--prompt is empty; give the text to answer")
    if raw and system is not None:
        raise InputError("--system needs the chat template; leave out --raw")
    setup = _Setup(model, device, device_map, cache_bits, cache_tokens, Sampler(temperature, top_k, top_p, seed))
    if raw or (system is None and not setup.tokenizer.chat_template):
        tokens = encode_text(setup.tokenizer, prompt)
    else:
        tokens = encode_chat(setup.tokenizer, [*_opening(system), {"role": "user", "content": prompt}])
    count_steps(setup.checkpoint.config, cache_tokens, len(tokens), max_new_tokens)  # a refusal comes before loading
    conversation = setup.start()
    for piece in conversation.reply(tokens, max_new_tokens):
        say(piece, end="")
    _close_answer(conversation)


def chat(
    model: Model,
    system: System = None,
    cache_bits: CacheBits = None,
    cache_tokens: CacheTokens = None,
    max_new_tokens: MaxNewTokens = 1024,
    temperature: Temperature = 0.7,
    top_k: TopK = None,
    top_p: TopP = 0.9,
    seed: Seed = None,
    device: Device = None,
    device_map: DeviceMap = None,
) -> None:
    """Talk with a model, one line a message."""
    from tailbite.engine.sampling import Sampler
    from tailbite.engine.text import encode_chat

    setup = _Setup(model, device, device_map, cache_bits, cache_tokens, Sampler(temperature, top_k, top_p, seed))
    messages = _opening(system)
    encode_chat(setup.tokenizer, [*messages, {"role": "user", "content": "Hello"}])  # a refusal comes before loading
    conversation = setup.start()
    note("/reset starts again and /exit leaves. Ctrl-C ends an answer.")
    while (line := _ask()) is not None and line.lower() not in ("/exit", "/quit"):
        if line.lower() == "/reset":
            messages = _opening(system)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            tokens = encode_chat(setup.tokenizer, asked)
            room = max_new_tokens if cache_tokens is None else max(cache_tokens - len(tokens) + 1, 1)
            try:
                _say_until_ctrl_c(conversation.reply(tokens, min(max_new_tokens, room)))
            except KeyboardInterrupt:
                pass
            except CapacityError as error:
                if not sys.stdin.isatty():
                    raise
                note(f"tailbite: {error}, or /reset")
                continue
            messages = [*asked, {"role": "assistant", "content": conversation.answer.text}]
            with contextlib.suppress(KeyboardInterrupt):  # a second press that came just too late
                _close_answer(conversation)


class _Setup:
    """All that can be checked without reading a weight; `start` then loads."""

    def __init__(
        self, model: str, device: str | None, device_map: str | None, bits: str | None, tokens: int | None,
        sampler: "Sampler",
    ) -> None:  # fmt: skip
        from tailbite.cache.formats import parse_bits
        from tailbite.checkpoint.folder import Checkpoint
        from tailbite.checkpoint.placement import requested

        self.bits = None if bits is None and tokens is None else parse_bits(16 if bits is None else bits)
        self.tokens, self.sampler = tokens, sampler
        self.device, self.device_map = device, device_map
        requested(device, device_map)
        self.checkpoint = Checkpoint(model)
        self.checkpoint.config  # noqa: B018  an unsupported architecture is named before its tokenizer fails
        self.tokenizer: Any = self.checkpoint.tokenizer()

    def start(self) -> "Conversation":
        from tailbite.checkpoint.loading import load
        from tailbite.engine.conversation import Conversation
        from tailbite.hosted.kv_cache import KVCache

        model = load(self.checkpoint, device=self.device, device_map=self.device_map)
        cache = None if self.bits is None else KVCache(model, bits=self.bits, max_tokens=self.tokens)
        return Conversation(model, self.tokenizer, cache, self.sampler)


def _say_until_ctrl_c(pieces: Iterator[str]) -> None:
    """The first Ctrl-C waits for the token in hand, which keeps the cache. A second one interrupts at once."""
    pressed = False

    def notice(*_: Any) -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True

    usual = signal.signal(signal.SIGINT, notice)
    try:
        for piece in pieces:
            say(piece, end="")
            if pressed:
                break
    finally:
        signal.signal(signal.SIGINT, usual)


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


def _close_answer(conversation: "Conversation") -> None:
    import psutil
    import torch

    answer, model = conversation.answer, conversation.model
    say()
    parts = [f"{answer.prompt_tokens} prompt tokens in {answer.seconds[0]:.2f} s"] if answer.seconds else []
    speed = f" at {answer.tokens_per_second:.1f} tokens/s" if answer.tokens_per_second else ""
    parts.append(f"{len(answer.tokens)} new{speed}{'' if answer.complete else ' (cut short)'}")
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if model.device.type == "cuda":
        total = f"peak on the GPU {size(torch.cuda.max_memory_allocated(model.device))}"
    else:
        total = f"process {size(psutil.Process().memory_info().rss)}"
    note("; ".join([*parts, f"memory: weights {size(weights)}, cache {size(conversation.cache_bytes)}, {total}"]))
