"""What the output says about itself: a model card, a table of its layers, and a plot of their errors."""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from statistics import fmean

from tailbite import __version__
from tailbite.convert.output.licence import Licence
from tailbite.convert.output.plot import plot
from tailbite.convert.output.report import LayerReport, Report, by_kind, mean_bits

CARD, TABLE, PLOT = "README.md", "quantization_report.csv", "quantization_report.svg"
_SIGNATURE = "An EXL3 conversion by tailbite"


@dataclass(frozen=True)
class Origin:
    source: str
    on_hub: bool
    calibration: str  # empty if the model wrote its own text
    codebook: str
    licence: Licence
    exllamav3: str  # a sentence on whether that library can run the model
    in_bf16: bool  # whether the quality was measured so, and not in fp32


def describe(report: Report, origin: Origin) -> dict[str, str]:
    """The files' contents by name. They hold no time and no path, so that equal conversions give equal bytes."""
    base = {"base_model": origin.source.partition("@")[0], "base_model_relation": "quantized"} if origin.on_hub else {}
    front = [f"{key}: {json.dumps(value)}" for key, value in (origin.licence.fields | base).items()]
    rows = [
        f"| {_code(kind)} | {len(alike)} | {mean_bits(alike):.2f} | {fmean(layer.error for layer in alike):.5f} |"
        for kind, alike in by_kind(report.layers).items()
    ]
    text = f"of {_code(origin.calibration)}" if origin.calibration else "written by the original model"
    card = [
        "---", *front, "tags:", "- exl3", "- tailbite", "---", "",
        f"# {_code(origin.source)} at {report.bits:.2f} bits a weight", "",
        f"{_SIGNATURE} {__version__}. {_licence(origin.licence)}", "",
        "| | |", "| --- | --- |",
        f"| Tensors | {report.size / 1e9:.3g} GB, from {report.source_size / 1e9:.3g} |",
        f"| Codebook | {origin.codebook} |",
        f"| Effort | {report.effort} |",
        f"| Calibration | {report.calibration_tokens} tokens {text} |", "",
        "## Running it", "",
        "`MODEL` is this folder, or its id on the hub.", "",
        "```sh", "tailbite inspect MODEL --memory 24GB  # what fits, before any weight is downloaded",
        "tailbite chat MODEL", "tailbite serve MODEL  # for the clients of OpenAI and Anthropic", "```", "",
        "transformers reads it once tailbite is imported:", "",
        "```python", "import tailbite", "from transformers import AutoModelForCausalLM", "",
        'model = AutoModelForCausalLM.from_pretrained("MODEL")', "```", "",
        origin.exllamav3, "",
        "## Quality", "", *_quality(report, origin), "",
        "## Layers", "",
        f"Error is the share of a layer's output energy on the calibration text. [{TABLE}]({TABLE}) lists every layer.",
        "", "| Layer | Count | Bits | Mean error |", "| --- | --- | --- | --- |", *rows, "",
        f"![Errors and bits, by block]({PLOT})", "",
    ]  # fmt: skip
    return {CARD: "\n".join(card), TABLE: _table(report.layers), PLOT: plot(report)}


def is_card(file: Path) -> bool:
    """Whether a README is one that `describe` wrote, and not the user's own or one with notes at its end."""
    text = file.read_bytes() if file.is_file() else b""
    return _SIGNATURE.encode() in text and text.rstrip().endswith(f"]({PLOT})".encode())


def _licence(licence: Licence) -> str:
    stated = licence.fields.get("license_name") or licence.fields.get("license")
    names = " and ".join(map(_code, [stated] if isinstance(stated, str) else stated or []))
    files = ", ".join(map(_code, licence.files))
    terms = f"The original model's licence{f', {names},' if names else ''} and terms apply"
    return terms + (f"; see {files}." if files else "." if names else ", but its files do not state them.")


def _quality(report: Report, origin: Origin) -> list[str]:
    advice = "`tailbite eval MODEL --reference ORIGINAL --text FILE` measures it on a text of your own."
    if (held := report.held_out) is None:
        return [f"It was not measured, for lack of text that the calibration had not used. {advice}"]
    text = "of the same text" if origin.calibration else "that the original model wrote"
    precision = "Both ran in bf16, whose rounding adds a little to the KL. " if origin.in_bf16 else ""
    return [
        f"Measured on {held.tokens} tokens {text}, which were held out of the calibration.", "",
        "| | This model | The original |", "| --- | --- | --- |",
        f"| KL divergence from the original, in nats | {held.kl:.3g} | 0 |",
        f"| The same top token | {held.top1_agreement:.1%} | 100% |",
        f"| Perplexity | {held.perplexity:.2f} | {held.reference_perplexity:.2f} |", "",
        f"{precision}Other text gives other figures, so do not compare these with another card's. {advice}",
    ]  # fmt: skip


def _code(text: str) -> str:
    return "`" + re.sub(r"[^\w .,:/@+-]", "_", text) + "`"


def _table(layers: Sequence[LayerReport]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in fields(LayerReport))
    writer.writerows([f"{v:.4g}" if isinstance(v, float) else v for v in astuple(layer)] for layer in layers)
    return text.getvalue()
