"""The pace of the linear operator on one core, and what further rows cost: the table of docs/reference/cpu.md."""

import time

import torch

from tailbite.trellis.linear.module import TrellisLinear

INPUTS, OUTPUTS, ROWS = 2048, 8192, (1, 2, 4, 8, 16, 256)


def pace(layer: torch.nn.Module, rows: int) -> float:
    """Products of an input and a weight, in 10^9 a second."""
    x, times = torch.randn(rows, INPUTS), []
    for _ in range(5 if rows > 16 else 30):
        start = time.process_time()
        layer(x)
        times.append(time.process_time() - start)
    return rows * INPUTS * OUTPUTS / min(times) / 1e9


def packed(bits: float, codebook: str) -> TrellisLinear:
    trellis = torch.randint(-(2**15), 2**15, (INPUTS // 16, OUTPUTS // 16, int(16 * bits)), dtype=torch.int16)
    return TrellisLinear(trellis, torch.randn(INPUTS).half(), torch.randn(OUTPUTS).half(), codebook=codebook)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    formats = (4, "mul1"), (3, "mul1"), (2.5, "mul1"), (6, "mul1"), (4, "mcg")
    layers = {f"{codebook}, {bits} bits": packed(bits, codebook) for bits, codebook in formats}
    print("| Rows |", " | ".join(map(str, ROWS)), "|")
    for name, layer in (layers | {"torch in fp32": torch.nn.Linear(INPUTS, OUTPUTS, bias=False)}).items():
        print(f"| {name} |", " | ".join(f"{pace(layer, rows):.1f}" for rows in ROWS), "|")
