"""`generate --batch`: from JSON Lines to JSON Lines."""

import asyncio
import json
import os
import stat
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from time import monotonic
from typing import IO, Any, NamedTuple

from tailbite.cli.inputs import MOST_CHARACTERS, checked_text, opened, parse_json, shown
from tailbite.cli.meter import Meter
from tailbite.cli.options import Samplers, thinking_options
from tailbite.cli.output import note
from tailbite.cli.question import Question
from tailbite.cli.session import Session
from tailbite.engine.api import MOST_BATCH
from tailbite.engine.sampling import whole_number
from tailbite.errors import InputError, TailbiteError

_MOST_HELD = 4096  # results that wait for an earlier line's
_MOST_NAMED = 10  # bad lines

# The keys of a line that the engine does not check, with their types.
_KINDS: dict[str, tuple[type, str]] = {
    "prompt": (str, "a string"),
    "messages": (list, "a list of messages"),
    "system": (str, "a string"),
    "images": (list, "a list of files' names"),
    "raw": (bool, "true or false"),
    "thinking": (bool, "true or false"),
    "logit_bias": (dict, 'an object such as {"13": -2.5}'),
}
_KEYS = {"id", *_KINDS, "json_schema", "stop", "max_new_tokens", "min_new_tokens", *(f.name for f in fields(Samplers))}


class _Line(NamedTuple):
    number: int  # in the file, from 1
    place: int  # among the lines that are not blank, from 0
    text: str


def answer_batch(session: Session, source: str, usual: Question, max_batch: int) -> None:
    """`usual` has the command's options, which each line may change for itself."""
    whole_number("--max-batch", max_batch, 1, MOST_BATCH)
    prompt, options = usual.for_engine(session.tokenizer)
    session.check(prompt, options | {"max_new_tokens": None})  # no line is blamed for the command's own fault
    meter = Meter(bar=_results_go_to_a_file())
    # The lines are read twice and never held, and a pipe can be read only once.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape") as copy, meter:
        total = _copy(source, copy)
        _check(session, source, _lines(copy), usual, lambda done: meter.show("Checking", done, total))
        with session.start(min(max_batch, total)):
            run = _Run(session, usual, 2 * max_batch)  # so that the engine always has a next line at hand
            start = monotonic()
            asyncio.run(run.answer_all(_lines(copy), lambda done: meter.show("Answering", done, total)))
            speed = f"{run.new_tokens} new tokens at {run.new_tokens / max(monotonic() - start, 1e-3):.1f} tokens/s"
            cut = f" ({run.endings['length']} cut short)" if run.endings["length"] else ""
            note(f"{total} prompts{cut}; {speed}; {session.memory()}")
    if failed := run.endings["error"]:
        raise TailbiteError(f'{failed} of {total} prompts failed; the "error" of each result says why')


def _results_go_to_a_file() -> bool:
    """Otherwise they may reach the terminal, even through a pipe, and a bar would run into them."""
    with suppress(OSError):
        return stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    return False


def _copy(source: str, copy: IO[str]) -> int:
    """Gives the number of prompts."""
    total = 0
    with opened(source) as stream:
        for number, text in enumerate(iter(partial(stream.readline, MOST_CHARACTERS + 1), ""), 1):
            if len(text) > MOST_CHARACTERS:
                raise InputError(f"line {number} of {shown(source)} has more than {MOST_CHARACTERS} characters")
            copy.write(text)
            total += not text.isspace()
    if not total:
        raise InputError(f'{shown(source)} is empty; write a line such as {{"prompt": "Hi"}} for each prompt')
    return total


def _lines(copy: IO[str]) -> Iterator[_Line]:
    copy.seek(0)
    filled = ((number, text.rstrip()) for number, text in enumerate(copy, 1) if not text.isspace())
    return (_Line(number, place, text) for place, (number, text) in enumerate(filled))


def _check(
    session: Session, source: str, lines: Iterator[_Line], usual: Question, progress: Callable[[int], None]
) -> None:
    bad: dict[int, TailbiteError] = {}
    for line in lines:
        progress(line.place)
        try:
            session.check(*_question(_keys(line), line.place, usual).for_engine(session.tokenizer))
        except TailbiteError as error:
            bad[line.number] = error
        if len(bad) > _MOST_NAMED:
            break
    if bad:
        first, *others = bad
        listed = ", ".join(map(str, others)) + (" and perhaps more" if len(bad) > _MOST_NAMED else "")
        also = f". Other bad lines: {listed}" if others else ""
        raise InputError(f"line {first} of {shown(source)}: {bad[first]}{also}")
    progress(line.place + 1)


def _keys(line: _Line) -> dict[str, Any]:
    """Those that are null are left out."""
    text = checked_text(line.text, "it")
    try:
        given = parse_json(text, "it")
    except InputError as error:
        raise InputError(f"{error}; write one whole object on each line") from None
    if not isinstance(given, dict):
        raise InputError('it must be an object such as {"prompt": "Hi"}')
    if unknown := given.keys() - _KEYS:
        raise InputError(f"there is no key {min(unknown)!r:.80}; the keys are {', '.join(sorted(_KEYS))}")
    given = {key: value for key, value in given.items() if value is not None}
    for key, (kind, wanted) in _KINDS.items():
        if key in given and not isinstance(given[key], kind):
            raise InputError(f"{key} must be {wanted}, not {given[key]!r:.80}")
    if type(given.get("id", "")) not in (str, int):
        raise InputError(f"id must be a string or a whole number, not {given['id']!r:.80}")
    if ("prompt" in given) == ("messages" in given):
        raise InputError('it must have either "prompt" or "messages"')
    for key, kind in ("messages", dict), ("images", str):
        if not all(isinstance(each, kind) for each in given.get(key, ())):
            raise InputError(f"{key} must be {_KINDS[key][1]}, not {given[key]!r:.80}")
    return given


def _question(given: dict[str, Any], place: int, usual: Question) -> Question:
    own = {field.name: given[field.name] for field in fields(Question) if field.name in given}
    options = {key: value for key, value in given.items() if key not in {*own, "id", "thinking"}}
    options |= thinking_options(given.get("thinking"))
    if "logit_bias" in options:  # JSON's keys are strings
        pairs = options["logit_bias"].items()
        options["logit_bias"] = {int(key) if key.isdecimal() and len(key) < 20 else key: bias for key, bias in pairs}
    if "seed" in usual.options:  # with one seed for all, lines would share their luck, and equal prompts their answer
        options.setdefault("seed", (usual.options["seed"] + place) % 2**63)
    return replace(usual, **own, options=usual.options | options)


class _Run:
    def __init__(self, session: Session, usual: Question, at_once: int) -> None:
        self._session, self._usual, self._at_once = session, usual, at_once
        self.endings: Counter[str] = Counter()
        self.new_tokens = 0

    async def answer_all(self, lines: Iterator[_Line], progress: Callable[[int], None]) -> None:
        """Later lines go on while an early one is slow."""
        unwritten: deque[asyncio.Task[dict[str, Any]]] = deque()
        running: set[asyncio.Task[dict[str, Any]]] = set()
        progress(0)
        while True:
            while len(running) < self._at_once and len(unwritten) < _MOST_HELD and (line := next(lines, None)):
                unwritten.append(asyncio.create_task(self._result(line)))
                running.add(unwritten[-1])
            if not running:
                return
            _, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            while unwritten and unwritten[0].done():
                print(json.dumps(unwritten.popleft().result()), flush=True)  # escapes all but printable ASCII
            progress(self.endings.total())

    async def _result(self, line: _Line) -> dict[str, Any]:
        given = _keys(line)
        result: dict[str, Any] = {"line": line.number} | ({"id": given["id"]} if "id" in given else {})
        try:
            prompt, options = _question(given, line.place, self._usual).for_engine(self._session.tokenizer)
            answer = await self._session.engine.stream(prompt, **options).aresult()
            if answer.error is not None:
                raise answer.error
        except TailbiteError as error:
            result |= {"finish_reason": "error", "error": str(error)}
        else:
            result |= {"text": answer.content} | ({"reasoning": answer.reasoning} if answer.reasoning else {})
            result |= {"finish_reason": answer.finish_reason, "prompt_tokens": answer.prompt_tokens}
            result["new_tokens"] = len(answer.tokens)
            self.new_tokens += len(answer.tokens)
        self.endings[result["finish_reason"]] += 1
        return result
