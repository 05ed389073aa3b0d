import published_models
import pytest
import torch
from exl3_checkpoints import write_exl3
from PIL import Image

import tailbite


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)  # this fixture comes before the one that seeds each test
    write_exl3(folder)
    return folder


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A model that takes images, with red.png and blue.png in its folder."""
    folder = published_models.write("qwen3_vl", tmp_path_factory.mktemp("seeing"), plain=True)
    for colour in "red", "blue":
        Image.new("RGB", (32, 32), colour).save(folder / f"{colour}.png")
    return folder


@pytest.fixture
def asked(monkeypatch):
    """For every conversation that reaches the engine, the images of each of the user's messages."""
    seen, real = [], tailbite.Engine.stream

    def spy(engine, prompt, **options):
        contents = [message["content"] for message in prompt if message["role"] == "user"]
        seen.append([[] if isinstance(parts, str) else [part["image"] for part in parts[:-1]] for parts in contents])
        return real(engine, prompt, **options)

    monkeypatch.setattr(tailbite.Engine, "stream", spy)
    return seen


@pytest.fixture
def prompts(monkeypatch):
    """The text of every prompt that reaches the engine."""
    seen, real = [], tailbite.Engine.stream

    def spy(engine, prompt, **options):
        seen.append(engine.tokenizer.decode(engine.tokenize(prompt, **options)))
        return real(engine, prompt, **options)

    monkeypatch.setattr(tailbite.Engine, "stream", spy)
    return seen


@pytest.fixture
def refusal(command, original, monkeypatch):
    """The one line with which `generate` refuses these options, before it reads a weight."""

    def run(*options):
        status, out, err = command("generate", original, *options)
        assert (status, out, err.count("\n")) == (1, "", 1) and "\x1b" not in err
        return err

    monkeypatch.setattr("tailbite.checkpoint.loading.load", None)
    return run
