"""The model card's plot, in SVG: how the error builds up through the blocks, and each kind of layer's part in it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from xml.sax.saxutils import escape

from tailbite.convert.output.report import LayerReport, Report, by_kind, mean_bits

_COLOURS = ("#0072b2", "#56b4e9", "#009e73", "#000000", "#e69f00", "#d55e00", "#cc79a7", "#999999")  # Okabe and Ito's
_LEFT, _WIDTH, _HEIGHT, _PITCH = 70, 590, 200, 270  # of a panel
_LEAST_ERROR = 1e-8
Line = list[tuple[int, float]]  # by block
Ticks = dict[float, str]


def plot(report: Report) -> str:
    layers = [layer for layer in report.layers if layer.block is not None]
    errors = {kind: _line(alike, _log_error) for kind, alike in by_kind(layers).items()}
    panels = [("Each layer's own error, as a share of its output's energy", list(errors.values()), _percent_ticks)]
    if report.drift:
        line = list(enumerate(map(_logarithm, report.drift)))
        panels.insert(0, ("Error of the hidden state after each block, on held-out text", [line], _percent_ticks))
    legend = 30 + _PITCH * (len(panels) - 1)
    if len({layer.bits for layer in layers}) > 1:
        panels.append(("Bits a weight", [_line(layers, mean_bits)], _bit_ticks))
    height = max(_PITCH * len(panels) + 10, legend + 18 * len(errors) + 10)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 {height}" font-family="sans-serif" font-size="12">',
        f'<rect width="860" height="{height}" fill="white"/>',
    ]
    for number, panel in enumerate(panels):
        parts += _panel(*panel, 30 + _PITCH * number)
    for number, kind in enumerate(errors):
        parts.append(f'<path d="M675 {legend + 6 + 18 * number}h20" {_stroke(number)}/>')
        parts.append(f'<text x="701" y="{legend + 10 + 18 * number}">{escape(kind)}</text>')
    return "\n".join([*parts, "</svg>", ""])


def _line(layers: Sequence[LayerReport], value: Callable[[list[LayerReport]], float]) -> Line:
    blocks: dict[int, list[LayerReport]] = defaultdict(list)
    for layer in layers:
        blocks[layer.block or 0].append(layer)
    return [(block, value(own)) for block, own in blocks.items()]


def _log_error(layers: list[LayerReport]) -> float:
    return _logarithm(fmean(layer.error for layer in layers))


def _logarithm(share: float) -> float:
    return math.log10(max(share, _LEAST_ERROR))


def _percent_ticks(low: float, high: float) -> Ticks:
    steps = (1, 2, 5) if high - low < 3 else (1,)
    shares = [step * 10.0**power for power in range(math.floor(low) - 1, math.ceil(high) + 2) for step in steps]
    return {math.log10(share): f"{100 * share:.1g}%" if share < 0.1 else f"{share:.0%}" for share in shares}


def _bit_ticks(low: float, high: float) -> Ticks:
    step = 0.5 if high - low <= 3 else 1
    return {n * step: f"{n * step:g}" for n in range(math.floor(low / step) - 1, math.ceil(high / step) + 2)}


def _panel(title: str, lines: list[Line], scale: Callable[[float, float], Ticks], top: int) -> list[str]:
    blocks, values = zip(*(point for line in lines for point in line), strict=True)
    least, most, count = min(values), max(values), max(blocks) + 1
    ticks = scale(least, most)
    low, high = max(tick for tick in ticks if tick < least), min(tick for tick in ticks if tick > most)

    def x(block: int) -> str:
        return f"{_LEFT + _WIDTH * (block + 0.5) / count:.1f}"

    def y(value: float) -> str:
        return f"{top + _HEIGHT * (high - value) / (high - low):.1f}"

    parts = [f'<text x="{_LEFT}" y="{top - 10}" font-weight="bold">{title}</text>']
    for tick in (tick for tick in ticks if low <= tick <= high):
        parts.append(f'<path d="M{_LEFT} {y(tick)}h{_WIDTH}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(tick)}" dy="4" text-anchor="end">{ticks[tick]}</text>')
    for block in range(0, count, -(-count // 16)):
        parts.append(f'<text x="{x(block)}" y="{top + _HEIGHT + 16}" text-anchor="middle">{block}</text>')
    parts.append(f'<text x="{_LEFT + _WIDTH / 2}" y="{top + _HEIGHT + 34}" text-anchor="middle">Block</text>')
    for number, line in enumerate(lines):
        path = "L".join(f"{x(block)} {y(value)}" for block, value in line)
        stroke = _stroke(number) if lines[1:] else 'stroke="#444" stroke-width="3"'
        parts.append(f'<path d="M{path}h0" fill="none" stroke-linecap="round" {stroke}/>')
    return parts


def _stroke(number: int) -> str:
    dashes = ' stroke-dasharray="4 4"' if number // len(_COLOURS) % 2 else ""
    return f'stroke="{_COLOURS[number % len(_COLOURS)]}" stroke-width="2"{dashes}'
