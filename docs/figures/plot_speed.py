"""Draws the README's chart from a run of the benchmark on an H100.

tailbite bench --json > bench.json && python docs/figures/plot_speed.py bench.json > docs/figures/speed.svg
"""

import json
import sys
from pathlib import Path

# Label; the suite, the start of a case's name and the start of its rival's.
BARS = [
    ("Generating, 8B, short context", "generate", "llama-3.1-8b, 1 x 256, 16", "ExLlamaV3"),
    ("Generating, 8B, 65536 tokens of context", "generate", "llama-3.1-8b, 1 x 65536, 4", "ExLlamaV3"),
    ("Generating, 8B, batch of 16", "generate", "llama-3.1-8b, 16 x 1024, 16", "ExLlamaV3"),
    ("Converting a block, 8B", "convert", "Llama-3.1-8B", "ExLlamaV3"),
    ("Decode attention, 4-bit cache", "decode", "32 x 8192, 4 bits", "FlashInfer fp16"),
    ("Decode attention, fp16 cache", "decode", "32 x 8192, not packed", "FlashInfer fp16"),
    ("Paged prefill, 4096 tokens", "prefill", "1 x 4096, not packed", "FlashInfer fa3"),
    ("DeepSeek-V4 sparse decode, batch of 32", "v4-sparse", "decode, batch 32", "FlashMLA"),
]
LEFT, UNIT, LINE = 270, 90, 26


def draw(run: dict) -> str:
    bottom = LINE * (len(BARS) + 1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{bottom + 30}" font-family="sans-serif" '
        'font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{LEFT}" y="16" font-weight="bold">Speed of tailbite over its peer, {run["device"]}</text>',
    ]
    for line, (label, suite, case, peer) in enumerate(BARS, 1):
        result = next(each for each in run["results"] if each["suite"] == suite and each["case"].startswith(case))
        rival = next(each for each in result["rivals"] if each["name"].startswith(peer))
        ratio, y = rival["microseconds"] / result["microseconds"], LINE * line
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 15}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{ratio * UNIT:.0f}" height="20" fill="#1565c0"/>',
            f'<text x="{LEFT + ratio * UNIT + 6:.0f}" y="{y + 15}">{ratio:.2f}x {peer}</text>',
        ]
    parts.append(f'<path d="M{LEFT + UNIT} {LINE - 3}V{bottom}" stroke="#b3541e" stroke-width="2"/>')
    parts.append(f'<text x="{LEFT + UNIT}" y="{bottom + 16}" text-anchor="middle" fill="#b3541e">the peer</text>')
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_bytes())))
