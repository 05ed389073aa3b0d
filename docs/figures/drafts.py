"""Drafts on trained models: drafts.py MODEL [DRAFTER]

Without a drafter, MODEL rewrites a file with a small edit, with and without lookup. With one, it answers questions.
"""

import sys

from transformers import AutoTokenizer

import tailbite

FILE = """def read_scores(path):
    scores = {}
    with open(path) as file:
        for line in file:
            name, value = line.strip().split(",")
            scores.setdefault(name, []).append(float(value))
    return scores


def average(values):
    if not values:
        raise ValueError("there are no values to average")
    return sum(values) / len(values)


def report(path, limit=10):
    scores = read_scores(path)
    ranked = sorted(scores, key=lambda name: average(scores[name]), reverse=True)
    for place, name in enumerate(ranked[:limit], start=1):
        print(f"{place}. {name}: {average(scores[name]):.2f} from {len(scores[name])} games")
"""
START = "```python\ndef load_scores(path):"
REWRITE = [
    {"role": "user", "content": f"Rewrite this file with read_scores renamed to load_scores.\n```python\n{FILE}```"},
    {"role": "assistant", "content": START},
]
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    "Give me a recipe for pancakes.",
]


def measure(model, tokenizer, draft, prompts, **options):
    with tailbite.Engine(model, tokenizer, cache_tokens=2048, max_batch=1, draft=draft) as engine:
        engine.warm_up()
        engine.generate(prompts[:1], **options | {"max_new_tokens": 48})
        answers = engine.generate(prompts, **options)
    tokens, seconds = (
        sum(each) for each in zip(*((len(a.tokens) - 1, a.seconds[-1] - a.seconds[0]) for a in answers), strict=True)
    )
    accepted, drafted = sum(answer.accepted for answer in answers), sum(answer.drafted for answer in answers)
    print(f"  {tokens} tokens at {tokens / seconds:.1f} a second, {accepted} of {drafted} drafts accepted")
    return [answer.tokens for answer in answers]


if __name__ == "__main__":
    model, tokenizer = tailbite.load(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
    if sys.argv[2:]:
        drafter, prompts = tailbite.load(sys.argv[2]), [[{"role": "user", "content": each}] for each in QUESTIONS]
        runs = [{"temperature": heat, "seed": 0, "max_new_tokens": 96} for heat in (0, 0.7)]
    else:
        drafter, prompts = "lookup", [REWRITE]
        runs = [{"temperature": 0, "continue_final_message": True, "stop": "```", "max_new_tokens": 300}]
    for options in runs:
        print(f"Temperature {options['temperature']}, plain and then with drafts:")
        plain, drafted = (measure(model, tokenizer, draft, prompts, **options) for draft in (None, drafter))
        print("  the same tokens" if plain == drafted else "  other tokens")
