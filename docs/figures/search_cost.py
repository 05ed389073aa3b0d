"""Prints the error and the CPU time of the tile search at each rate, full and pruned."""

import time

import torch

from tailbite.convert.rounding.scales import GAINS
from tailbite.trellis.search import search_tiles

if __name__ == "__main__":
    torch.manual_seed(0)
    search_tiles(torch.zeros(1, 256), 4, "mul1")  # compiles
    for bits, gain in GAINS.items():
        tiles = torch.randn(256, 256) * gain
        for prune in (False, True):
            start = time.process_time()
            values, _ = search_tiles(tiles, bits, "mul1", prune=prune)
            microseconds = (time.process_time() - start) / tiles.numel() * 1e6
            print(bits, prune, ((values - tiles) / gain).square().mean().item(), microseconds)
