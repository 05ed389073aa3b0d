"""The suite `server`: streamed chats over HTTP from another process, beside the same load on the engine itself."""

import json
import string
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from tailbite.bench import clients
from tailbite.bench.engine import random_tokenizer
from tailbite.bench.generate import Subject
from tailbite.bench.results import Result, Rival
from tailbite.engine.api import Engine
from tailbite.engine.sizing import fitting_size
from tailbite.errors import TailbiteError
from tailbite.memory.page_table import PAGE_SIZE
from tailbite.server.access import Access
from tailbite.server.app import App
from tailbite.server.exchange import Served
from tailbite.server.listening import in_background


class Case(NamedTuple):
    clients: int
    requests: int
    prompt: int
    answer: int


# The shape, the server's `max_batch` if it fits, and the cases. In the last, all places of the batch are taken.
LOADS = {
    "cuda": ("llama-3.1-8b", 512, [Case(1, 1, 128, 1000), Case(64, 64, 128, 1000), Case(512, 512, 1000, 1000)]),
    "cpu": ("smollm2-135m", 4, [Case(1, 1, 16, 48), Case(4, 4, 16, 48), Case(6, 8, 48, 48)]),
}
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"  # a letter is then a token


def _over_http(port: int, case: Case, chats: list[list[dict[str, str]]]) -> float:
    options = {"max_tokens": case.answer, "temperature": 0, "ignore_eos": True}
    requests = [
        {"messages": each, "stream": True, "stream_options": {"include_usage": True}, **options} for each in chats
    ]
    job = json.dumps({"port": port, "clients": case.clients, "requests": requests})
    ran = subprocess.run([sys.executable, "-I", clients.__file__], input=job, capture_output=True, text=True)
    if ran.returncode or json.loads(ran.stdout)["tokens"] != case.requests * case.answer:
        raise TailbiteError(f"the server's answers are not whole ({ran.stderr[-300:]}): please report it")
    return json.loads(ran.stdout)["seconds"]


def _engine_alone(engine: Engine, case: Case, chats: list[list[dict[str, str]]]) -> Rival:
    start = time.perf_counter()
    list(map(str, engine.generate(chats, max_new_tokens=case.answer, temperature=0, stop_tokens=())))
    return Rival("the engine alone", 1e6 * (time.perf_counter() - start))


def measure(subject: Subject, batch: int, cases: list[Case]) -> Iterator[Result]:
    """Each time includes the prompts. No two of them begin alike, so nothing comes from the cache."""
    model, generator = subject.model, np.random.default_rng(0)
    tokenizer = random_tokenizer(model.config.vocab_size)
    tokenizer.chat_template, model.generation_config.eos_token_id = _TEMPLATE, tokenizer.eos_token_id
    batch = min(batch, fitting_size(model, 4).max_batch)
    wanted = batch * (max(case.prompt + case.answer for case in cases) + 2 * PAGE_SIZE)
    tokens = min(max(wanted, 4096), fitting_size(model, 4, batch=batch).cache_tokens or wanted)
    clock = [0.0]  # the CPU time of the server's thread at the end of each request

    def chats(case: Case) -> list[list[dict[str, str]]]:
        texts = generator.choice(list(string.ascii_letters), (case.requests, case.prompt))
        return [[{"role": "user", "content": "".join(text)}] for text in texts]

    with Engine(model, tokenizer, cache_bits=4, cache_tokens=tokens, max_batch=batch) as engine:
        engine.warm_up()
        app = App(Served(engine, subject.name), access=Access(), log=lambda _: clock.append(time.thread_time()))
        with in_background(app) as port:
            for case in cases:
                _over_http(port, brief := case._replace(requests=min(case.clients, batch), answer=8), chats(brief))
                before, written = clock[-1], case.requests * case.answer
                seconds = _over_http(port, case, chats(case))
                rivals = [_engine_alone(engine, case, chats(case))] if case.clients < batch else []
                note = f"{written / seconds:.0f} tokens/s, {1e6 * (clock[-1] - before) / written:.0f} us of CPU a token"
                name = f"{case.clients} x {case.prompt} in and {case.answer} out, batch {batch}"
                yield Result(name, 1e6 * seconds, subject.error, rivals=tuple(rivals), note=note)


def server(device: torch.device) -> Iterator[Result]:
    shape, batch, cases = LOADS[device.type]
    return measure(Subject.of(shape, device), batch, cases)
