"""The command `inspect`."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tailbite.cli.options import AsJson, Model
from tailbite.cli.output import say, say_json, say_table, size
from tailbite.errors import InputError

if TYPE_CHECKING:
    from tailbite.checkpoint.summary import Summary
    from tailbite.evaluate.survey import Survey

_LEAST_MEMORY = 10**6  # bytes


def inspect(
    model: Model,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Show which rates, caches and contexts fit so much, such as 24GB."),
    ] = None,
    as_json: AsJson = False,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="cpu, to size it for a CPU. Default: a GPU, also without one.")
    ] = None,
) -> None:
    """Show a model's sizes, and what fits a memory.

    It reads only the headers of the model's files, so it downloads no weights.
    """
    from tailbite.convert.plan import parse_size
    from tailbite.evaluate.survey import survey
    from tailbite.runtime.device import resolve_device

    most = None if memory is None else parse_size(memory)
    if most is not None and most < _LEAST_MEMORY:
        raise InputError(f"--memory {memory} is {size(most)}; give a unit, as in 24GB")
    found = survey(model, most, "cuda" if device is None else resolve_device(device).type)
    if as_json:
        fields = asdict(found)
        say_json(fields.pop("summary") | fields | {"fused": found.not_fused is None, "memory": most})
        return
    say_table(([("Model", found.model)] if found.model != model else []) + _facts(found))
    if found.summary.layers:
        say()
        say_table(_layers(found.summary))
    if found.branches:
        say()
        say_table([("Branch", "Size"), *((branch, size(count)) for branch, count in found.branches.items())])
    if most is not None:
        _say_fits(found, most)


def _facts(found: "Survey") -> list[tuple[str, str]]:
    summary = found.summary
    facts = [
        ("Architecture", f"{summary.architecture}, {summary.blocks} blocks, {summary.parameters:,} parameters"),
        ("Format", ", ".join([summary.format, *summary.codebooks])),
        ("Size", size(summary.bytes)),
    ]
    if summary.bits is not None:
        facts.append(
            ("Bits a weight", f"{summary.bits:.2f} in the blocks, {summary.stored_bits:.2f} with padding and scales")
        )
        facts.append(("Head", "tied to the embedding" if summary.head_bits is None else f"{summary.head_bits:g} bits"))
    facts.append(("Fused", "yes" if found.not_fused is None else f"no, since {found.not_fused}"))
    if summary.unread:
        facts.append(("Not read", f"{len(summary.unread)} tensors, such as {summary.unread[0]}; --json lists them"))
    return facts


def _layers(summary: "Summary") -> list[tuple[str, str, str, str]]:
    rows = [("Layer", "In x out", "Bits (layers)", "Size")]
    for name, layers in summary.groups().items():
        shapes = dict.fromkeys(f"{layer.in_features} x {layer.out_features}" for layer in layers)
        rates = (f"{bits:g} ({count})" for bits, count in sorted(Counter(layer.bits for layer in layers).items()))
        rows.append((name, ", ".join(shapes), ", ".join(rates), size(sum(layer.bytes for layer in layers))))
    return rows


def _say_fits(found: "Survey", memory: int) -> None:
    from tailbite.evaluate.fit import SPARE_BYTES

    rows = [["Weights", "Size", *dict.fromkeys(f"{fit.cache_bits}-bit cache" for fit in found.fits)]]
    for name, count in found.weights.items():
        rows.append([name, size(count), *(str(fit.context or "-") for fit in found.fits if fit.weights == name)])
    host_fits = [fit for fit in found.host_fits if any(fit.contexts.values())]
    room = f"{size(memory)}, if {size(SPARE_BYTES)} go to the libraries and the work of a step"
    if host_fits or any(fit.context for fit in found.fits):
        say(f"\nThe longest context that fits {room}. The model's own limit is {found.context} tokens.\n")
    else:
        even = ", not even with their experts on the host" if found.host_fits else ""
        say(f"\nNone of these fits {room}{even}. Choose a smaller model, or a device with more memory.\n")
    say_table(rows, numbers=True)
    if host_fits:
        rows = [["Weights", "On the host", "Also on the GPU", *rows[0][2:]]]
        for fit in host_fits:
            contexts = (str(context or "-") for context in fit.contexts.values())
            rows.append([fit.weights, size(fit.host_bytes), f"{fit.slot_bytes / fit.host_bytes:.0%}", *contexts])
        say("\nThese run with their experts on the host. For a longer context, give --cache-tokens.\n")
        say_table(rows, numbers=True)
    for line in found.notes:
        say(f"\n{line}.")
