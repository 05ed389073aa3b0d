"""The command `eval`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tailbite.cli.options import AsJson, CacheBits, Device, Model
from tailbite.cli.output import say_json, say_table, size


def evaluate(
    model: Model,
    reference: Annotated[str, typer.Option(metavar="MODEL", help="The original model.")],
    text: Annotated[Path, typer.Option(metavar="FILE", help="UTF-8 text; its first rows x length tokens are used.")],
    rows: Annotated[int, typer.Option(min=1, help="Separate contexts.")] = 8,
    length: Annotated[int, typer.Option(min=2, help="Tokens in each.")] = 1024,
    last: Annotated[int | None, typer.Option(help="Count only the last so many of each. Default: all.")] = None,
    cache_bits: CacheBits = None,
    as_json: AsJson = False,
    device: Device = None,
) -> None:
    """Measure how far a model is from its original."""
    from rich.console import Console
    from rich.progress import Progress

    from tailbite.cache.formats import parse_bits
    from tailbite.evaluate.job import Evaluation
    from tailbite.runtime.device import resolve_device

    bits = None if cache_bits is None else parse_bits(cache_bits)
    job = Evaluation(model, reference, text, rows=rows, length=length, last=last, device=resolve_device(device))
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Evaluating", total=rows * length)
        result = job.run(bits, lambda tokens: progress.advance(task, tokens))
    if as_json:
        say_json({**asdict(result), "rows": rows, "length": length, "cache_bits": bits})
        return
    say_table(
        [
            ("KL(reference || model)", f"{result.kl:.4g} nats"),
            ("Top-1 agreement", f"{result.top1_agreement:.2%}"),
            ("Perplexity", f"{result.perplexity:.3f}"),
            ("Reference perplexity", f"{result.reference_perplexity:.3f}"),
            ("Tokens", f"{rows} x {length}" + (f", the last {last} of each" if last else "")),
            *([] if result.cache_bytes is None else [("Cache of one row", size(result.cache_bytes))]),
        ]
    )
