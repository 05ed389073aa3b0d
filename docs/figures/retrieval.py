"""How many planted facts a model reads back from a long context: retrieval.py MODEL TEXT BITS...

Facts are spread evenly over passages of the text. Each is asked for alone, and counts if the greedy answer is its code.
"""

import random
import sys
from pathlib import Path

from transformers import AutoTokenizer

import tailbite

CONTEXTS, LENGTH, DIGITS = 12, 8000, 5
COLOURS = "red", "green", "blue", "white", "black", "yellow"
THINGS = "otter", "lantern", "violin", "glacier", "tractor", "pepper", "compass", "falcon"
OTHERS = "anchor", "biscuit", "cactus", "dragon", "helmet", "kettle", "meadow", "walnut"
SUBJECTS = {"distinct": THINGS + OTHERS, "alike": [f"{colour} {thing}" for colour in COLOURS for thing in THINGS]}
MARK = "@@"


def questions(tokenizer, text, subjects, rng):
    """The prompts for one context, and their right answers."""

    def encode(words):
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


def main(name, file, *widths):
    model, tokenizer = tailbite.load(name), AutoTokenizer.from_pretrained(name)
    text = tokenizer.encode(Path(file).read_text(encoding="utf-8"), add_special_tokens=False, verbose=False)
    for bits in map(int, widths):
        with tailbite.Engine(model, cache_bits=bits, cache_tokens=LENGTH + 4096, max_batch=16) as engine:
            for kind, subjects in SUBJECTS.items():
                found = []
                for seed in range(CONTEXTS):
                    prompts, codes = questions(tokenizer, text, subjects, random.Random(seed))
                    options = {"temperature": 0, "max_new_tokens": len(codes[0])}
                    answers = engine.generate(prompts[:1], **options) + engine.generate(prompts[1:], **options)
                    found.append(sum(list(each.tokens) == code for each, code in zip(answers, codes, strict=True)))
                print(
                    f"{bits} bits, {kind}: {sum(found)} of {CONTEXTS * len(subjects)}, by context {found}", flush=True
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
