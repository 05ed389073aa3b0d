"""`vllm serve` on the loopback address, and what its log-probabilities should be."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
from oracle import differences

NEW_TOKENS = 24


@contextlib.contextmanager
def serving(folder, scratch, options, *flags, command=("-m", "vllm.entrypoints.cli.main")):
    """A client. `options` are those of an engine."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, *command, "serve", folder, "--served-model-name=model", *flags]
    for name, value in (options | {"host": "127.0.0.1", "port": port}).items():
        text = "" if value is True else f"={json.dumps(value) if isinstance(value, dict) else value}"
        command.append(f"--{name.replace('_', '-')}{text}")
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_ENABLE_V1_MULTIPROCESSING"}
    with (scratch / "log").open("w") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 900
        while not _answers(client):
            assert server.poll() is None and time.monotonic() < deadline, (scratch / "log").read_text()
            time.sleep(1)
        yield client
    finally:
        server.terminate()
        server.wait(120)


def _answers(client):
    try:
        return bool(client.models.list().data)
    except openai.APIConnectionError:
        return False


def log_probabilities(client, model, prompts):
    """Asks for all at once. Gives the largest difference from the model's, and each prompt's cached tokens."""

    def ask(prompt):
        options = {"return_tokens_as_token_ids": True, "ignore_eos": True}
        return client.completions.create(
            model="model", prompt=prompt, max_tokens=NEW_TOKENS, temperature=0, logprobs=0, extra_body=options
        )

    with ThreadPoolExecutor(len(prompts)) as pool:
        replies, worst = list(pool.map(ask, prompts)), 0.0
    for prompt, reply in zip(prompts, replies, strict=True):
        given = reply.choices[0].logprobs
        tokens = [int(token.removeprefix("token_id:")) for token in given.tokens]
        worst = max(worst, float(differences(model, prompt, tokens, given.token_logprobs).max()))
    return worst, [getattr(reply.usage.prompt_tokens_details, "cached_tokens", 0) for reply in replies]
