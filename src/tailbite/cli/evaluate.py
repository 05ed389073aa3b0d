"""The command `eval`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tailbite.cli.options import AsJson, CacheBits, Device
from tailbite.cli.output import say, say_json, say_table, size


def evaluate(
    models: Annotated[list[str], typer.Argument(help="One or more folders or hub ids.", metavar="MODEL...")],
    reference: Annotated[str, typer.Option(metavar="MODEL", help="The original model.")],
    text: Annotated[Path, typer.Option(metavar="FILE", help="UTF-8 text; its first rows x length tokens are used.")],
    rows: Annotated[int, typer.Option(min=1, help="Separate contexts.")] = 8,
    length: Annotated[int, typer.Option(min=2, help="Tokens in each.")] = 1024,
    last: Annotated[int | None, typer.Option(help="Count only the last so many of each. Default: all.")] = None,
    cache_bits: CacheBits = None,
    as_json: AsJson = False,
    device: Device = None,
) -> None:
    """Measure how far models are from their original."""
    from tailbite.cache.formats import parse_bits
    from tailbite.cli.meter import Meter
    from tailbite.evaluate.job import Evaluation
    from tailbite.runtime.device import resolve_device

    bits = None if cache_bits is None else parse_bits(cache_bits)
    job = Evaluation(models, reference, text, rows=rows, length=length, last=last, device=resolve_device(device))
    done = 0.0

    def advance(tokens: float) -> None:
        nonlocal done
        done += tokens
        meter.show("Evaluating", round(done), job.tokens)

    with Meter() as meter:
        advance(0)
        results = job.run(bits, advance)
    sizes = [sum(meta.nbytes for meta in model.tensors.meta.values()) for model in job.models]
    measured = list(zip(models, sizes, results, strict=True))
    if as_json:
        common = {"rows": rows, "length": length, "cache_bits": bits}
        records = [{"model": name, "bytes": count, **asdict(result), **common} for name, count, result in measured]
        say_json(records if records[1:] else records[0])
        return
    lines = [["Model", "Size", "KL(reference || model)", "Top-1 agreement", "Perplexity"]]
    lines[0] += [] if bits is None else ["Cache of one row"]
    for name, count, each in measured:
        lines.append([name, size(count), f"{each.kl:.4g}", f"{each.top1_agreement:.2%}", f"{each.perplexity:.3f}"])
        lines[-1] += [] if bits is None else [size(each.cache_bytes or 0)]
    say_table(lines, numbers=True)
    tokens = f"{rows} x {length} tokens" + (f", the last {last} of each" if last else "")
    say(f"\nKL is in nats. The reference's perplexity is {results[0].reference_perplexity:.3f}, on {tokens}.")
