import time

import pytest
from server.running import running
from tiny_models import tiny_model, tiny_tokenizer

from tailbite import Engine
from tailbite.engine.runner import FusedRunner


@pytest.fixture(scope="session")
def model():
    return tiny_model(num_hidden_layers=1)


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model, tiny_tokenizer(), cache_tokens=2048, max_batch=2) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with running(engine) as server:
        yield server


@pytest.fixture
def slow(monkeypatch):
    """A long answer now outlasts the test."""
    forward = FusedRunner.forward
    monkeypatch.setattr(FusedRunner, "forward", lambda *given: time.sleep(0.05) or forward(*given))
