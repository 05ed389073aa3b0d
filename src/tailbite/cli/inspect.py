"""The command `inspect`."""

from collections import Counter
from dataclasses import asdict

from tailbite.cli.options import AsJson, Device, Model
from tailbite.cli.output import say, say_json, say_table, size


def inspect(model: Model, as_json: AsJson = False, device: Device = None) -> None:
    """Show a checkpoint's sizes and bit rates, without loading it."""
    from tailbite.checkpoint.folder import Checkpoint
    from tailbite.checkpoint.summary import summarize
    from tailbite.runtime.device import resolve_device

    if device is not None:
        resolve_device(device)
    summary = summarize(Checkpoint(model))
    if as_json:
        say_json(asdict(summary))
        return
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
    if summary.unread:
        facts.append(("Not read", f"{len(summary.unread)} tensors, such as {summary.unread[0]}; --json lists them"))
    say_table(facts)
    if summary.layers:
        table = [("Layer", "In x out", "Bits (layers)", "Size")]
        for name, layers in summary.groups().items():
            shapes = dict.fromkeys(f"{layer.in_features} x {layer.out_features}" for layer in layers)
            rates = (f"{bits:g} ({count})" for bits, count in sorted(Counter(layer.bits for layer in layers).items()))
            table.append((name, ", ".join(shapes), ", ".join(rates), size(sum(layer.bytes for layer in layers))))
        say()
        say_table(table)
