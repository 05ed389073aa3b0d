"""The command `quantize`."""

import warnings
from pathlib import Path
from time import monotonic
from typing import Annotated

import typer

from tailbite.cli.options import Device, Model
from tailbite.cli.output import note, say, say_table


def quantize(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.", metavar="DIR")],
    bits: Annotated[
        float | None, typer.Option(help="Mean bits a weight, from 1 to 8, such as 3.25. Default: 4.")
    ] = None,
    most: Annotated[
        str | None, typer.Option("--size", help="In place of --bits: the folder's size, such as 12GB.", metavar="SIZE")
    ] = None,
    head_bits: Annotated[float, typer.Option(help="Bits a weight in the head; 16 leaves it unquantized.")] = 6,
    embed_bits: Annotated[int, typer.Option(help="Bits a weight in the embedding, 1 to 8; 16 leaves it.")] = 16,
    calibration: Annotated[
        str | None,
        typer.Option(
            help="A text, JSON Lines or Parquet file, or a dataset on the hub. Default: text that the model writes, "
            "or above 3 billion weights a part of allenai/c4.",
            metavar="FILE_OR_DATASET",
        ),
    ] = None,
    effort: Annotated[str | None, typer.Option(help="fast (the default on a CPU), normal (on a GPU) or best.")] = None,
    codebook: Annotated[str, typer.Option(help="mul1, mcg or 3inst.")] = "mul1",
    seed: Annotated[int, typer.Option(help="Fixes the calibration text and the random signs.")] = 0,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the EXL3 model, or another unfinished job, in the folder.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and its costs; write nothing.")] = False,
    device: Device = None,
) -> None:
    """Convert a model to EXL3 trellis weights. Repeat the command to resume it; use torchrun for several GPUs."""
    from tailbite.cli.conversion import forecast, summary
    from tailbite.cli.meter import Meter
    from tailbite.convert.job import Job

    started = monotonic()
    job = Job(
        model,
        output,
        bits=bits,
        size=most,
        head_bits=head_bits,
        embed_bits=embed_bits,
        codebook=codebook.lower(),
        calibration=calibration,
        effort=effort and effort.lower(),
        device=device,
        seed=seed,
        overwrite=overwrite,
    )
    if dry_run:
        if job.ranks.leads:
            say_table(forecast(job))
        job.check_room()
        return
    with warnings.catch_warnings(), Meter() as meter:
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        report = job.run(meter.show if job.ranks.leads else None)
    for line in summary(report, monotonic() - started) if job.ranks.leads else ():
        say(line)
