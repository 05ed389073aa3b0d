"""KL of a packed cache after a prefix hit, and with none: prefix_kl.py MODEL TEXT BITS

Each row's prompt parts from a known text one token before its end, which is the worst case: the known text has gone on,
so its exact tokens are lost. The KL is that of the answer's first 32 positions, which are the row's own tokens.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

import tailbite
from tailbite.engine.runner import FusedRunner
from tailbite.evaluate.text import read_rows
from tailbite.families.choice import fused
from tailbite.memory.reach import trials_for
from tailbite.memory.sequence import Chunk
from tailbite.memory.shared import SharedMemory

ROWS, PROMPT, ANSWER = 48, 256, 32


def run(runner, prompt, answer):
    """The log-probabilities after the prompt and after each token of the answer, and the tokens that were reused."""
    memory, text = runner.memory, np.concatenate([prompt, answer])
    sequence = memory.admit(prompt, 0).sequence
    reused = sequence.length
    while left := len(text) - sequence.length:
        count = min(left, memory.most_at_once(sequence) or left)
        memory.extend([sequence], [sequence.length + count])
        chunk = Chunk(sequence, sequence.length, text[sequence.length :][:count], min(count, len(answer) + 1))
        logits = runner.forward([chunk], None)
        memory.commit([sequence], [count])
    memory.remember(sequence, text, 0)
    memory.release(sequence)
    return logits.log_softmax(-1), reused


@torch.inference_mode()
def main(name, file, bits):
    model = tailbite.load(name, device="cpu")
    decoder, rows = fused(model), read_rows(Path(file), AutoTokenizer.from_pretrained(name), ROWS, PROMPT + ANSWER - 1)
    totals = np.zeros(3)
    for row, other in zip(rows.numpy(), rows.roll(1, 0).numpy(), strict=True):
        expected = model(torch.from_numpy(row)[None], logits_to_keep=ANSWER).logits[0].log_softmax(-1)
        for hits in (0, 1):
            memory = SharedMemory(decoder.needs(trials=trials_for(bits)), bits=bits, tokens=1024, batch=1, chunk=1024)
            runner = FusedRunner(decoder, memory, batch=1, longest=1024)
            if hits:
                run(runner, row[: PROMPT - 1], other[:ANSWER])
            found, reused = run(runner, row[:PROMPT], row[PROMPT:])
            totals[hits] += float((expected.exp() * (expected - found)).sum(-1).mean())
            totals[2] += reused
    fresh, hit, reused = totals / ROWS
    print(f"KL {fresh:.5f} with no hit, and {hit:.5f} ({hit / fresh:.2f} times) with {reused:.0f} of {PROMPT} reused")


if __name__ == "__main__":
    main(*sys.argv[1:])
