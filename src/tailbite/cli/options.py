"""The arguments that several commands share.

A dataclass here is a group: a command that has a parameter of that type gets each of its fields as an option.
"""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import wraps
from typing import Annotated, Any

import typer

from tailbite.errors import InputError

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a hub id: owner/name[@revision].")]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. Default: a GPU if there is one.")
]
DeviceMap = Annotated[
    str | None,
    typer.Option(metavar="NAMES", help="Spread the blocks: auto for all GPUs, or devices such as cuda:0,cuda:1,cpu."),
]
CacheBits = Annotated[
    str | None,
    typer.Option(metavar="BITS", help="Bits of the paged cache: 2 to 8, fp8, 16, or keys,values. Default: 16."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
MaxNewTokens = Annotated[int, typer.Option(min=1, help="The longest answer.")]
Thinking = Annotated[
    bool | None, typer.Option(help="Whether a model that can think does so. Default: as its chat template has it.")
]


@dataclass(frozen=True, kw_only=True)
class Loading:
    """Where a model runs, its adapter, its drafts and its cache."""

    device: Device = None
    device_map: DeviceMap = None
    lora: Annotated[
        str | None, typer.Option(metavar="ADAPTER", help="A LoRA adapter as peft saves it: a folder or a hub id.")
    ] = None
    draft: Annotated[
        str, typer.Option(metavar="KIND", help="Guess tokens ahead: auto, none, lookup, mtp, or a smaller model.")
    ] = "auto"
    cache_bits: CacheBits = None
    cache_tokens: Annotated[int | None, typer.Option(min=1, help="Fix the paged cache at this many tokens.")] = None


@dataclass(frozen=True, kw_only=True)
class Samplers:
    """How tokens are chosen. The fields have the names of the engine's options, and None leaves the choice to it."""

    temperature: Annotated[float | None, typer.Option(help="0 takes the likeliest token.")] = None
    top_k: Annotated[int | None, typer.Option(help="Sample among this many tokens.")] = None
    top_p: Annotated[float | None, typer.Option(help="Sample among the tokens that hold this much probability.")] = None
    min_p: Annotated[float | None, typer.Option(help="Drop tokens below this share of the best one's chance.")] = None
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, used tokens become less likely.")] = None
    repetition_range: Annotated[int | None, typer.Option(help="How many tokens that penalty looks back.")] = None
    presence_penalty: Annotated[float | None, typer.Option(help="Taken off each token that the answer has.")] = None
    frequency_penalty: Annotated[float | None, typer.Option(help="The same, once for each use.")] = None
    dry_multiplier: Annotated[float | None, typer.Option(help="Penalize repeated passages (DRY); try 0.8.")] = None
    dry_base: Annotated[float | None, typer.Option(help="How fast that penalty grows with a repeat's length.")] = None
    dry_allowed_length: Annotated[int | None, typer.Option(help="Shorter repeats are free.")] = None
    dry_sequence_breakers: Annotated[
        list[str] | None, typer.Option("--dry-sequence-breaker", metavar="TEXT", help="Ends a repeat. Repeatable.")
    ] = None
    logit_bias: Annotated[
        list[str] | None, typer.Option(metavar="ID=NUMBER", help="Added to a token's score; -100 bans it. Repeatable.")
    ] = None
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None

    def options(self) -> dict[str, Any]:
        """Those that are set, checked as far as they can be without a model, as `Engine.stream` takes them."""
        from tailbite.engine.sampling import Sampling

        given = {name: value for name, value in asdict(self).items() if value is not None}
        if self.logit_bias is not None:
            given["logit_bias"] = dict(map(_bias, self.logit_bias))
        Sampling(**{name: value for name, value in given.items() if name != "dry_sequence_breakers"})
        return given


def _bias(pair: str) -> tuple[int, float]:
    token, _, number = pair.partition("=")
    try:
        return int(token), float(number)
    except ValueError:
        raise InputError(f"--logit-bias takes a token's id and a number, as in 13=-2.5, not {pair!r:.80}") from None


def thinking_options(thinking: bool | None) -> dict[str, Any]:
    """The engine's options for a conversation."""
    return {} if thinking is None else {"template_options": {"enable_thinking": thinking}}


def ungrouped(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer is to see it. A group's default, if it has one, gives the defaults of its options."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        parameter = parameter.replace(kind=parameter.KEYWORD_ONLY)
        if not is_dataclass(group := parameter.annotation):
            parameters.append(parameter)
            continue
        groups[name], defaults = group, group if parameter.default is parameter.empty else parameter.default
        parameters += [
            parameter.replace(name=field.name, annotation=field.type, default=getattr(defaults, field.name))
            for field in fields(group)
        ]

    @wraps(command)
    def run(**options: Any) -> None:
        for name, group in groups.items():
            options[name] = group(**{field.name: options.pop(field.name) for field in fields(group)})
        command(**options)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
