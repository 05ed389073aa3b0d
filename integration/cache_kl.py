"""The KL that a packed cache adds in vLLM's model: cache_kl.py MODEL TEXT BITS..., in the official wheel's environment.

It takes the rows of `tailbite eval`, 8 of 1024 tokens, and prefills them in chunks. The reference is transformers.
It needs `tests` in PYTHONPATH.
"""

import stand_in  # noqa: F401  # isort: skip

import sys
from pathlib import Path

import torch
from test_official import loaded, logits_of
from transformers import AutoTokenizer

import tailbite
from tailbite.evaluate.text import read_rows

ROWS, LENGTH, CHUNK = 8, 1024, 256


@torch.inference_mode()
def main(name, text, *widths):
    rows = read_rows(Path(text), AutoTokenizer.from_pretrained(name), ROWS, LENGTH)
    reference = tailbite.load(name, device="cpu")
    states = [reference.model(row[None], use_cache=False).last_hidden_state[0] for row in rows]
    for bits in widths:
        total, agreeing = 0.0, 0
        with loaded(name, "--kv-cache-dtype", f"tailbite_{bits}bit", "--max-model-len", str(LENGTH)) as (model, config):
            for row, state in zip(rows, states, strict=True):
                ours = logits_of(model, config, row.tolist(), list(range(CHUNK, LENGTH, CHUNK))).log_softmax(-1)
                true = reference.lm_head(state).log_softmax(-1)
                total += float((true.exp() * (true - ours)).sum())
                agreeing += int((true.argmax(-1) == ours.argmax(-1)).sum())
        print(f"{bits} bits: KL {total / rows.numel():.3g}, same top token {agreeing / rows.numel():.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
