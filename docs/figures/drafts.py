"""Drafts on trained models: drafts.py MODEL [DRAFTER]

Without a drafter, MODEL rewrites a file with a small edit, with and without lookup. With one, it answers questions,
and the drafts are as long as on a GPU, so on a CPU only their acceptance says anything.

`drafts.py MODEL FILE.json` saves the rewrite's tokens. `drafts.py SHAPE FILE.json` makes a shape of the benchmarks give
them again, in the same steps, on a machine that lacks the checkpoint.
"""

import json
import sys
from pathlib import Path

from transformers import AutoTokenizer

import tailbite
from tailbite.bench.shapes import SHAPES, random_model, shape_config
from tailbite.engine.drafts.costs import Costs
from tailbite.engine.request import Request
from tailbite.runtime.device import resolve_device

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


def rewrite(model, tokenizer, prompt, **options):
    for draft in None, "lookup":
        with tailbite.Engine(model, tokenizer, cache_tokens=2048, max_batch=1, draft=draft) as engine:
            engine.warm_up()
            engine.generate([prompt], temperature=0, **options | {"max_new_tokens": 48})
            print(f"Drafts {draft}", end=": ")
            (answer,) = measure(engine, [prompt], temperature=0, **options)
            tokens = engine.tokenize(prompt, **options)
    return tokens, answer.tokens


def replay(shape, file):
    (prompt, answer), draw = json.loads(Path(file).read_text()), Request.draw

    def forced(request, row, mask, drafts=()):
        return draw(request, row, mask, drafts)._replace(forced=answer[request.written + len(drafts)])

    Request.draw = forced
    rewrite(
        random_model(shape_config(shape), resolve_device()), None, prompt, max_new_tokens=len(answer), stop_tokens=()
    )


def questions(model, tokenizer, drafter):
    Costs.of = lambda _: Costs(0.04, 0.15)
    with tailbite.Engine(model, tokenizer, max_batch=1, draft=tailbite.load(drafter)) as engine:
        for temperature in 0, 0.7:
            print(f"Temperature {temperature}", end=": ")
            chats = [[{"role": "user", "content": each}] for each in QUESTIONS]
            measure(engine, chats, temperature=temperature, seed=0, max_new_tokens=80)


def main(name, second=""):
    if name in SHAPES and second.endswith(".json"):
        return replay(name, second)
    model, tokenizer = tailbite.load(name), AutoTokenizer.from_pretrained(name)
    if second and not second.endswith(".json"):
        return questions(model, tokenizer, second)
    tokens = rewrite(model, tokenizer, REWRITE, continue_final_message=True, stop="```", max_new_tokens=300)
    return second and Path(second).write_text(json.dumps(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
