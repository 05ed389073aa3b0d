"""Drafts on trained models: drafts.py MODEL [DRAFTER]

Without a drafter, MODEL rewrites a file with a small edit, with and without lookup. With one, it answers questions,
and the drafts are as long as on a GPU, so on a CPU only their acceptance says anything.
"""

import sys

from transformers import AutoTokenizer

import tailbite
from tailbite.engine.drafts.costs import Costs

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


def measure(engine, prompts, **options):
    answers = engine.generate(prompts, **options)
    pace = sum(len(each.tokens) - 1 for each in answers) / sum(each.seconds[-1] - each.seconds[0] for each in answers)
    tokens = sum(len(each.tokens) for each in answers)
    accepted, drafted = sum(each.accepted for each in answers), sum(each.drafted for each in answers)
    print(f"{tokens} tokens, {pace:.1f} a second, {tokens / (tokens - accepted):.2f} a step", end="; ")
    print(f"{accepted} of {drafted} drafts accepted", flush=True)
    return answers


def rewrite(model, tokenizer):
    options, answers = {"temperature": 0, "continue_final_message": True, "stop": "```"}, []
    for draft in None, "lookup":
        with tailbite.Engine(model, tokenizer, cache_tokens=2048, max_batch=1, draft=draft) as engine:
            engine.warm_up()
            (first,) = engine.generate([REWRITE], max_new_tokens=300, logprobs=2, **options)
            engine.generate([REWRITE], max_new_tokens=48, **options)
            print(f"Drafts {draft}", end=": ")
            answers += first, *measure(engine, [REWRITE], max_new_tokens=300, **options)
    plain, *others = answers
    for other in others:
        pairs = zip(plain.tokens, other.tokens, plain.logprobs, strict=False)
        if parted := next((each.top for ours, theirs, each in pairs if ours != theirs), None):
            print(
                f"An answer parts from the first where the best two logits differ by {parted[0][1] - parted[1][1]:.3f}"
            )


def questions(model, tokenizer, drafter):
    Costs.of = lambda _: Costs(0.04, 0.15)
    with tailbite.Engine(model, tokenizer, max_batch=1, draft=tailbite.load(drafter)) as engine:
        for temperature in 0, 0.7:
            print(f"Temperature {temperature}", end=": ")
            chats = [[{"role": "user", "content": each}] for each in QUESTIONS]
            measure(engine, chats, temperature=temperature, seed=0, max_new_tokens=80)


def main(name, drafter=None):
    model, tokenizer = tailbite.load(name), AutoTokenizer.from_pretrained(name)
    return questions(model, tokenizer, drafter) if drafter else rewrite(model, tokenizer)


if __name__ == "__main__":
    main(*sys.argv[1:])
