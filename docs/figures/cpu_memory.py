"""Prints the resident memory that a model of Llama-3.2-1B's shape at 4 bits adds to a process, over its files' size."""

import tempfile
from pathlib import Path

import psutil
import torch

import tailbite
from tailbite.bench.loading import stored_tensors, write_checkpoint
from tailbite.bench.shapes import shape_config


def answered(folder, **changes):
    config = shape_config("llama-3.2-1b")
    config.update(changes)
    write_checkpoint(folder, config, stored_tensors(config))
    model = tailbite.load(folder, device="cpu")
    for name, scales in model.named_buffers():
        if name.endswith(".svh"):
            scales.mul_(1e-3)  # or the noise would overflow
    cache = tailbite.KVCache(model)
    for _ in tailbite.generate(model, torch.arange(128)[None], cache=cache, max_new_tokens=16, stop_tokens=[]):
        pass
    return model, cache


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        answered(Path(small), hidden_size=128, intermediate_size=128, num_hidden_layers=1, vocab_size=128)  # imports
        before = psutil.Process().memory_info().rss
        model, cache = answered(Path(large))
        added = psutil.Process().memory_info().rss - before - cache.nbytes
        stored = sum(file.stat().st_size for file in Path(large).iterdir())
        print(f"{added / 1e6:.0f} MB for {stored / 1e6:.0f} MB of files: {added / stored:.2f} times")
