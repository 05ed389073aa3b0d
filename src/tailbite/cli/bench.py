"""The command `bench`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tailbite.cli.options import AsJson, Device
from tailbite.cli.output import note, say, say_json
from tailbite.errors import InputError

if TYPE_CHECKING:
    from tailbite.bench.results import Result

Suites = Annotated[list[str] | None, typer.Argument(metavar="[SUITE]...", help="Default: all of them.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="A model's shape for the suites generate, loading and offload, such as llama-3.1-8b. Repeatable.",
    ),
]


def _line(result: "Result", share: float | None) -> str:
    rivals = [
        f"{rival.microseconds / result.microseconds:.2f}x {rival.name}{' (recorded)' if rival.recorded else ''}"
        for rival in result.rivals
    ]
    remarks = "; ".join(filter(None, [result.note, *rivals]))
    eager = "-" if result.eager is None else f"{result.eager.total:.1f}"
    ceiling = "-" if share is None else f"{share:.0%}"
    return f"{result.case:<46}{result.microseconds:>11.1f}{eager:>9}{ceiling:>9}{result.error:>10.2e}  {remarks}"


def bench(suites: Suites = None, shape: Shapes = None, as_json: AsJson = False, device: Device = None) -> None:
    """Check and time the kernels and whole jobs.

    Each case is shown beside this device's ceiling, torch and the peers.
    """
    import torch

    from tailbite.bench import SUITES
    from tailbite.bench.generate import generate
    from tailbite.bench.loading import loading
    from tailbite.bench.offload import offload
    from tailbite.bench.shapes import shape_config
    from tailbite.bench.timing import ceilings
    from tailbite.runtime.device import card, resolve_device

    names = list(dict.fromkeys(name.lower() for name in suites or (["generate"] if shape else SUITES)))
    if unknown := [name for name in names if name not in SUITES]:
        raise InputError(f"there is no suite {unknown[0]!r}: choose from {', '.join(SUITES)}")
    shapes = [name.lower() for name in shape or ()]
    for name in shapes:
        shape_config(name)  # an unknown one is named before any work
    shaped = {"generate": generate, "loading": loading, "offload": offload}
    if shapes and not shaped.keys() & names:
        raise InputError("--shape is for the suite generate, loading or offload; name one of them too")
    where = resolve_device(device)
    hardware = card(where).name if where.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    limits, show, results = ceilings(where), note if as_json else say, []
    speeds = f"{limits.bytes_per_second / 1e9:.0f} GB/s copied, {limits.flops_per_second / 1e12:.3g} TFLOP/s"
    show(f"{hardware}, torch {torch.__version__}. Ceilings: {speeds}.")
    for name in names:
        show(f"\n{name:<46}{'us':>11}{'eager':>9}{'ceiling':>9}{'error':>10}  speed against others")
        torch.manual_seed(0)
        with torch.inference_mode():
            for result in shaped[name](where, shapes) if name in shaped else SUITES[name](where):
                show(_line(result, result.share(limits)))
                results.append({"suite": name, **asdict(result), "share_of_ceiling": result.share(limits)})
    if as_json:
        say_json({"device": hardware, "torch": torch.__version__, "ceilings": asdict(limits), "results": results})
