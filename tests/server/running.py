"""A real server on the loopback address, and the ways to ask it."""

import json
import time
from contextlib import contextmanager
from http.client import HTTPConnection

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from tailbite.server.access import Access
from tailbite.server.app import App
from tailbite.server.exchange import Served
from tailbite.server.listening import in_background

CHAT, TEXT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
SCHEMA |= {"additionalProperties": False}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
    MESSAGES: [{"name": "weather", "input_schema": SCHEMA}],
    RESPONSES: [{"type": "function", "name": "weather", "parameters": SCHEMA}],
}


def body_for(path, tokens=4, text="Hello", **more):
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": tokens, **more}
    prompt = {"prompt": text} if path == TEXT else {"messages": [{"role": "user", "content": text}]}
    return {**prompt, "max_tokens": tokens, **more}


def events(text):
    lines = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Client:
    def __init__(self, port):
        self.port = port

    def send(self, path, body=None, headers=(), method=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, content, dict(headers))
        return connection

    def ask(self, *request, **options):
        """The status and the JSON, or the text of any other answer."""
        connection = self.send(*request, **options)
        with connection.getresponse() as response:
            text, self.headers = response.read().decode(), response.headers
        connection.close()
        return response.status, json.loads(text) if response.headers["content-type"] == "application/json" else text

    def metrics(self):
        """By their names, followed by their labels."""
        samples = [
            each for family in text_string_to_metric_families(self.ask("/metrics")[1]) for each in family.samples
        ]
        return {" ".join([each.name.removeprefix("tailbite_"), *each.labels.values()]): each.value for each in samples}


class Running(Client):
    def __init__(self, engine, port, log):
        self.engine, self.port, self.log, self.url = engine, port, log, f"http://127.0.0.1:{port}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="secret", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="secret", max_retries=0)

    def last_lines(self, count=1):
        """A request is noted just after its last byte."""
        self.ask("/health")
        return self.log[-count:]

    def load(self):
        found = self.engine.statistics()
        return found.running, found.waiting

    def is_idle(self):
        return self.load() == (0, 0) and not self.engine.statistics().pages_in_use


@contextmanager
def running(engine, access=None, defaults=(), **options):
    log = []
    app = App(Served(engine, "tiny", dict(defaults)), access=access or Access(), log=log.append, **options)
    with in_background(app) as port:
        yield Running(engine, port, log)
