"""How many planted facts a model reads back from a long context, with caches of several widths such as 16, 3 or 4,3.

python docs/figures/retrieval.py MODEL TEXT BITS...

Facts are spread evenly over passages of the text. Each is asked for alone, and counts if the greedy answer is its code.
"""

import random
import sys
from collections.abc import Sequence
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

import tailbite

CONTEXTS, LENGTH, DIGITS = 48, 8000, 5
COLOURS = "red", "green", "blue", "white", "black", "yellow"
THINGS = "otter", "lantern", "violin", "glacier", "tractor", "pepper", "compass", "falcon"
OTHERS = "anchor", "biscuit", "cactus", "dragon", "helmet", "kettle", "meadow", "walnut"
SUBJECTS = {"distinct": THINGS + OTHERS, "alike": [f"{colour} {thing}" for colour in COLOURS for thing in THINGS]}
MARK = "@@"


def questions(
    tokenizer: PreTrainedTokenizerBase, text: list[int], subjects: Sequence[str], rng: random.Random
) -> tuple[list[list[int]], list[list[int]]]:
    """The prompts for one context, and their right answers."""

    def encode(words: str) -> list[int]:
        return tokenizer.encode(words, add_special_tokens=False)

    codes = {each: f" {rng.randrange(10 ** (DIGITS - 1), 10**DIGITS)}" for each in rng.sample(subjects, len(subjects))}
    turn = [{"role": "user", "content": MARK}]
    opening, closing = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True).split(MARK)
    passage, context = text[rng.randrange(len(text) - LENGTH) :], encode(opening)
    for number, (subject, code) in enumerate(codes.items(), 1):
        context += encode(f"\nThe code of the {subject} is{code}.\n")
        context += passage[len(context) : number * LENGTH // len(codes)]
    asked = [encode(f"\n\nWhat is the code of the {each}?{closing}The code of the {each} is") for each in codes]
    return [context + each for each in asked], [encode(code) for code in codes.values()]


def count_found(engine: tailbite.Engine, prompts: list[list[int]], codes: list[list[int]]) -> int:
    """The first question reads the context, and the others reuse it."""
    options = {"temperature": 0, "max_new_tokens": len(codes[0])}
    answers = engine.generate(prompts[:1], **options) + engine.generate(prompts[1:], **options)
    return sum(answer.tokens == code for answer, code in zip(answers, codes, strict=True))


if __name__ == "__main__":
    name, file, *widths = sys.argv[1:]
    model, tokenizer = tailbite.load(name), AutoTokenizer.from_pretrained(name)
    text = tokenizer.encode(Path(file).read_text(encoding="utf-8"), add_special_tokens=False, verbose=False)
    for width in widths:
        bits = tuple(map(int, width.split(","))) if "," in width else int(width)
        with tailbite.Engine(model, cache_bits=bits, cache_tokens=LENGTH + 4096, max_batch=16) as engine:
            for kind, subjects in SUBJECTS.items():
                contexts = (questions(tokenizer, text, subjects, random.Random(seed)) for seed in range(CONTEXTS))
                found = [count_found(engine, *each) for each in contexts]
                print(f"{width} bits, {kind}: {sum(found)} of {CONTEXTS * len(subjects)}, {found}", flush=True)
