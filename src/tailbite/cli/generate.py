"""The command `generate`."""

from dataclasses import replace
from typing import Annotated

import typer

from tailbite.cli.inputs import STANDARD_INPUT, checked_text, parse_json, read_text, shown
from tailbite.cli.options import Loading, MaxNewTokens, Model, Samplers, System, Thinking, thinking_options
from tailbite.cli.question import Question
from tailbite.cli.session import Session, say_apart, say_as_written
from tailbite.errors import CapacityError, InputError

_GREEDY = Samplers(temperature=0.0, top_p=1.0)


def generate(
    model: Model,
    *,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What to answer or continue; - reads standard input.")
    ] = None,
    files: Annotated[
        list[str] | None, typer.Option("--file", metavar="PATH", help="Text that follows the prompt, or -. Repeatable.")
    ] = None,
    images: Annotated[
        list[str] | None, typer.Option("--image", metavar="PATH", help="An image to ask about. Repeatable.")
    ] = None,
    batch: Annotated[
        str | None, typer.Option(metavar="PATH", help='Answer JSON Lines such as {"prompt": "Hi"}, from a file or -.')
    ] = None,
    max_batch: Annotated[int, typer.Option(min=1, help="How many lines of a batch run together.")] = 64,
    system: System = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, without the chat template.")
    ] = False,
    thinking: Thinking = None,
    json_schema: Annotated[
        str | None, typer.Option(metavar="PATH", help="Answer in JSON that follows the schema in this file, or -.")
    ] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End the answer before this text. Repeatable.")
    ] = None,
    max_new_tokens: MaxNewTokens = 256,
    min_new_tokens: Annotated[int | None, typer.Option(min=0, help="The shortest answer.")] = None,
    samplers: Samplers = _GREEDY,
    loading: Loading,
) -> None:
    """Answer one prompt, or a file of them."""
    if (batch is None) == (prompt is None and not files):
        raise typer.TyperException("give either --prompt or --file for one prompt, or --batch for many")
    if [prompt, *(files or ()), json_schema, batch].count(STANDARD_INPUT) > 1:
        raise typer.TyperException("only one option can read standard input; give the others a file in place of -")
    options = samplers.options() | {"max_new_tokens": max_new_tokens, "min_new_tokens": min_new_tokens, "stop": stop}
    options |= thinking_options(thinking)
    if json_schema is not None:
        options["json_schema"] = _schema(json_schema)
    question = Question(system=system, images=images or [], raw=raw, options=options)
    if batch is None:
        question = replace(question, prompt=_joined(prompt, files or [], raw))
        _answer(Session(model, loading), question)
    else:
        from tailbite.cli.batch import answer_batch

        answer_batch(Session(model, loading), batch, question, max_batch)


def _schema(source: str) -> object:
    schema = parse_json(read_text(source), shown(source))
    if not isinstance(schema, dict | bool):
        raise InputError(f'{shown(source)} must hold a JSON schema, such as {{"type": "object"}}')
    return schema


def _joined(prompt: str | None, files: list[str], raw: bool) -> str:
    """An empty file is refused, as it is what a failed program leaves in a pipe."""
    text = read_text(prompt) if prompt == STANDARD_INPUT else prompt
    for file in files:
        if not (more := read_text(file)).strip():
            raise InputError(f"{shown(file)} is empty; give the text to answer")
        more = more if raw else more.rstrip().lstrip("\n")  # editors differ in how they end a file
        text = checked_text(text.rstrip("\n") + "\n\n" + more, "the prompt") if text else more
    return text or ""


def _answer(session: Session, question: Question) -> None:
    prompt, options = question.for_engine(session.tokenizer)
    session.check(prompt, options)
    is_json = "json_schema" in options
    with session.start() as engine:
        stream = engine.stream(prompt, **options)
        (say_apart if is_json else say_as_written)(stream)
        session.report(stream.answer)
    if is_json and stream.answer.finish_reason != "stop":
        raise CapacityError("the answer was cut short before its JSON was whole; raise --max-new-tokens")
