"""Soaks `tailbite serve` on a tiny model whose cache is too small for its batch, and whose queue is at times full.

    python fuzz/soak.py [REQUESTS]

A tenth of the requests are malformed, and a tenth are dropped midway. It fails at any other answer than each must get,
and if in the end pages are missing, the memory has grown or the idle server uses the CPU.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from server.running import CHAT, MESSAGES, RESPONSES, SCHEMA, TEXT, Client, body_for, until
from tiny_models import write_tiny_model

CLIENTS, ROUNDS = 16, 10
SMALL = ["--cache-tokens", "384", "--max-batch", "8", "--max-queue", "17", "--cache-bits", "4"]
MOST_GROWTH = 10e6  # bytes, over the second half
ENDINGS = {CHAT: "[DONE]", TEXT: "[DONE]", MESSAGES: "message_stop", RESPONSES: '"total_tokens"'}
FAULTS = [
    {"temperature": -1}, {"logit_bias": {"9999": 1}}, {"stream": "yes"}, {"top_p": [1]}, {"repetition_penalty": 0},
    {"prompt": [], "messages": [], "input": []}, {"prompt": "a" * 999, "input": "a" * 999, "messages": [{}]},
]  # fmt: skip


@contextmanager
def serving(folder, *options):
    """Gives the command's process, a client of it, and a function that reads its standard error."""
    with tempfile.TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("w") as file:
        command = [sys.executable, "-m", "tailbite", "serve", str(folder), "--port", "0", *SMALL, *options]
        process = subprocess.Popen(command, stderr=file, env={**os.environ, "OMP_NUM_THREADS": "1"})
        try:
            while not (ready := re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield process, Client(int(ready[1])), log.read_text
        finally:
            process.kill()
            process.wait()
            sys.stderr.writelines(re.findall("^tailbite: .*\n", log.read_text(), re.MULTILINE))


def request(chance):
    path = chance.choice(list(ENDINGS))
    text = chance.choice(["", "a shared start " * 4]) + "".join(chance.choices("abc é", k=chance.randint(1, 50)))
    extras = [{}, {"temperature": 0}, {"top_p": 0.9, "repetition_penalty": 1.2}, {"stop": "a"}, {"ignore_eos": True}]
    extras += [{"json_schema": SCHEMA}, {"n": 2}] if path in (CHAT, TEXT) else []
    extras += {TEXT: [{"echo": True, "logprobs": 2}], CHAT: [{"top_logprobs": 2}]}.get(path, [])
    if path == CHAT and chance.random() < 0.1:
        text, extras = "a", [{"tools": [{"function": {"name": "a"}}], "tool_choice": "required"}]
    return path, body_for(path, chance.randint(1, 16), text, stream=chance.random() < 0.5, **chance.choice(extras))


def is_full(status, answer):
    return status == 503 and "is full" in answer["error"]["message"]


def ask(client, number):
    """What became of the request with this number."""
    path, body = request(chance := random.Random(number))
    if number % 200 == 2:  # these outgrow the cache, so that answers are set back
        path, body = TEXT, body_for(TEXT, 70, f"{number:60}", n=3, ignore_eos=True, stream=body["stream"])
    if number % 10 == 0:
        cut = json.dumps(body).encode()[: chance.randint(0, 20)]
        status, answer = client.ask(path, chance.choice([cut, b"\xff" + cut, *(body | each for each in FAULTS)]))
        assert status == 400 or is_full(status, answer), (number, answer)
        return "refused"
    if number % 10 == 1:
        with closing(client.send(path, body | {"max_tokens": 300, "max_output_tokens": 300})) as connection:
            if body["stream"] and chance.random() < 0.7:
                with connection.getresponse() as response:
                    response.read(chance.randint(1, 900))
            else:
                time.sleep(chance.random() / 10)
        return "dropped"
    status, answer = client.ask(path, body)
    if is_full(status, answer):
        time.sleep(0.05)
        return "queue full"
    assert status == 200 and (ENDINGS[path] in answer if body["stream"] else answer["usage"]), (number, answer)
    return "answered"


def soak(client, numbers):
    with ThreadPoolExecutor(CLIENTS) as clients:
        outcomes = Counter(clients.map(lambda number: ask(client, number), numbers))
    until(lambda: not any(map(client.metrics().get, ("running", "waiting", "pages_in_use"))))
    assert not [name for name in client.metrics() if name.endswith(" 500")]
    assert client.ask(TEXT, body_for(TEXT, 1, "z" * 380))[0] == 200  # it needs all pages
    return outcomes


def main(requests=10_000):
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(write_tiny_model(folder, num_hidden_layers=1), "--device", "cpu") as (process, client, log),
    ):
        server, outcomes, sizes, each = psutil.Process(process.pid), Counter(), [], requests // ROUNDS
        for start in range(0, each * ROUNDS, each):
            outcomes += soak(client, range(start, start + each))
            sizes.append(server.memory_info().rss)
            set_backs = client.metrics()["set_backs"]
            print(f"{dict(outcomes)}, {set_backs:.0f} set back, {sizes[-1] / 1e6:.1f} MB", flush=True)
        before = sum(server.cpu_times()[:2])
        time.sleep(10)
        print(f"Idle, it uses {(share := (sum(server.cpu_times()[:2]) - before) / 10):.2%} of a core.")
        assert (
            share < 0.01
            and sizes[-1] - sizes[ROUNDS // 2 - 1] < MOST_GROWTH
            and not re.search("Traceback|tailbite:", log())
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
