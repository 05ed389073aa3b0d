"""What the output says about itself: a model card, a table of its layers, and a plot of their bits and errors."""

import csv
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple, fields
from pathlib import Path
from statistics import fmean
from xml.sax.saxutils import escape

from tailbite import __version__
from tailbite.convert.output.report import LayerReport, Report, by_kind, mean_bits

CARD, TABLE, PLOT = "README.md", "quantization_report.csv", "quantization_report.svg"
_SIGNATURE = "An EXL3 conversion by tailbite"
_COLOURS = ("#0072b2", "#56b4e9", "#009e73", "#000000", "#e69f00", "#d55e00", "#cc79a7", "#999999")  # Okabe and Ito's
_LEFT, _WIDTH, _HEIGHT = 70, 620, 200  # of a panel
Series = dict[str, list[tuple[int, float]]]


def describe(report: Report, *, source: str, on_hub: bool, calibration: str, codebook: str) -> dict[str, str]:
    """The files' contents by name. They hold no time and no path, so that equal conversions give equal bytes."""
    front = [f"base_model: {json.dumps(source.partition('@')[0])}", "base_model_relation: quantized"] if on_hub else []
    rows = [
        f"| {_code(kind)} | {len(alike)} | {mean_bits(alike):.2f} | {fmean(layer.error for layer in alike):.5f} |"
        for kind, alike in by_kind(report.layers).items()
    ]
    origin = f"of {_code(calibration)}" if calibration else "written by the model"
    card = [
        "---", *front, "tags:", "- exl3", "- tailbite", "---", "",
        f"# {_code(source)} at {report.bits:.2f} bits a weight", "",
        f"{_SIGNATURE} {__version__}. The original model's licence and terms apply.", "",
        "```sh", "tailbite chat MODEL  # this folder, or its id on the hub", "```", "",
        "transformers reads it once tailbite is imported:", "",
        "```python", "import tailbite", "from transformers import AutoModelForCausalLM", "",
        'model = AutoModelForCausalLM.from_pretrained("MODEL")', "```", "",
        "| | |", "| --- | --- |",
        f"| Tensors | {report.size / 1e9:.3g} GB, from {report.source_size / 1e9:.3g} |",
        f"| Codebook | {codebook} |",
        f"| Effort | {report.effort} |",
        f"| Calibration | {report.calibration_tokens} tokens {origin} |",
        "", "## Layers", "",
        "Error is the share of a layer's output energy on the calibration text. `tailbite eval` measures the whole",
        f"model. [{TABLE}]({TABLE}) lists every layer.", "",
        "| Layer | Count | Bits | Mean error |", "| --- | --- | --- | --- |", *rows, "",
        f"![Bits and error of each kind of layer, by block]({PLOT})", "",
    ]  # fmt: skip
    return {CARD: "\n".join(card), TABLE: _table(report.layers), PLOT: _plot(report.layers)}


def is_card(file: Path) -> bool:
    """Whether a README is one that `describe` wrote, and not the user's own or one with notes at its end."""
    text = file.read_bytes() if file.is_file() else b""
    return _SIGNATURE.encode() in text and text.rstrip().endswith(f"]({PLOT})".encode())


def _code(text: str) -> str:
    return "`" + re.sub(r"[^\w .,:/@+-]", "_", text) + "`"


def _table(layers: Sequence[LayerReport]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in fields(LayerReport))
    writer.writerows([f"{v:.4g}" if isinstance(v, float) else v for v in astuple(layer)] for layer in layers)
    return text.getvalue()


def _series(layers: Sequence[LayerReport], value: Callable[[list[LayerReport]], float]) -> Series:
    groups: dict[str, dict[int, list[LayerReport]]] = defaultdict(lambda: defaultdict(list))
    for layer in layers:
        if layer.block is not None:
            groups[layer.kind][layer.block].append(layer)
    return {kind: [(block, value(alike)) for block, alike in blocks.items()] for kind, blocks in groups.items()}


def _plot(layers: Sequence[LayerReport]) -> str:
    bits = _series(layers, mean_bits)
    errors = _series(layers, lambda alike: math.log10(max(fmean(layer.error for layer in alike), 1e-8)))
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 560" font-family="sans-serif" font-size="12">',
        '<rect width="860" height="560" fill="white"/>',
        *_panel("Bits a weight", bits, 30, str),
        *_panel("Error, as a share of the output's energy", errors, 310, "1e{}".format),
        f'<text x="{_LEFT + _WIDTH / 2}" y="550" text-anchor="middle">Block</text>',
    ]
    for number, kind in enumerate(bits):
        parts.append(f'<path d="M710 {36 + 18 * number}h20" {_stroke(number)}/>')
        parts.append(f'<text x="736" y="{40 + 18 * number}">{escape(kind)}</text>')
    return "\n".join([*parts, "</svg>", ""])


def _panel(title: str, series: Series, top: int, label: Callable[[int], str]) -> list[str]:
    blocks, values = zip(*(point for points in series.values() for point in points), strict=True)
    low, high, count = math.ceil(min(values)) - 1, math.floor(max(values)) + 1, max(blocks) + 1

    def x(block: int) -> str:
        return f"{_LEFT + _WIDTH * (block + 0.5) / count:.1f}"

    def y(value: float) -> str:
        return f"{top + _HEIGHT * (high - value) / (high - low):.1f}"

    parts = [f'<text x="{_LEFT}" y="{top - 10}" font-weight="bold">{title}</text>']
    for tick in range(low, high + 1):
        parts.append(f'<path d="M{_LEFT} {y(tick)}h{_WIDTH}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(tick)}" dy="4" text-anchor="end">{label(tick)}</text>')
    for block in range(0, count, -(-count // 16)):
        parts.append(f'<text x="{x(block)}" y="{top + _HEIGHT + 18}" text-anchor="middle">{block}</text>')
    for number, points in enumerate(series.values()):
        path = "L".join(f"{x(block)} {y(value)}" for block, value in points)
        parts.append(f'<path d="M{path}h0" fill="none" stroke-linecap="round" {_stroke(number)}/>')
    return parts


def _stroke(number: int) -> str:
    dashes = ' stroke-dasharray="4 4"' if number // len(_COLOURS) % 2 else ""
    return f'stroke="{_COLOURS[number % len(_COLOURS)]}" stroke-width="2"{dashes}'
