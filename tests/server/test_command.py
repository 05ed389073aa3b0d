"""`tailbite serve`: its start, the size of its cache, a short soak, and its end."""

import runpy
import signal
import socket
import sys
from pathlib import Path

import pytest
from server.running import TEXT, body_for, events, until
from tiny_models import tiny_model, tiny_tokenizer, write_tiny_model

import tailbite
from tailbite.engine import sizing
from tailbite.server.listening import Server

SOAK = runpy.run_path(str(Path(__file__).parents[2] / "fuzz/soak.py"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("served"), num_hidden_layers=1)


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("TAILBITE_API_KEY", raising=False)


@pytest.mark.skipif(sys.platform == "win32", reason="a process cannot be sent these signals")
def test_the_server_outlasts_a_soak_and_ends_at_a_signal(folder, device):
    with SOAK["serving"](folder, "--device", str(device)) as (process, client, log):
        assert "The cache holds 384 tokens" in log()
        outcomes = SOAK["soak"](client, range(100))
        assert outcomes["refused"] == outcomes["dropped"] == 10 and outcomes["answered"] > 20
        repeating = body_for(TEXT, 60, "a" * 60, logit_bias={tiny_tokenizer().convert_tokens_to_ids("a"): 100})
        assert client.ask(TEXT, repeating)[1]["choices"][0]["text"] == "a" * 60
        assert 0 < (metrics := client.metrics())["accepted"] <= metrics["drafted"]
        request = client.send(TEXT, body_for(TEXT, 380, n=16, ignore_eos=True, stream=True))
        with request.getresponse() as answer:
            until(lambda: client.metrics()["set_backs"])
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGINT)
            assert "shutting down" in events(answer.read().decode())[-1]["error"]["message"]
        assert process.wait(60) == 0 and "Traceback" not in log()


def test_a_port_in_use_is_named_before_a_model_is_read(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = command("serve", "nothing", "--port", port := taken.getsockname()[1])
    assert (status, errors) == (1, f"tailbite: port {port} of 127.0.0.1 is in use; choose another with --port\n")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--host", "0.0.0.0"], "give --api-key"),  # refused before a socket is made
        (["--api-key", ""], "the API key must be"),
        (["--api-key", "a", "--no-api-key"], "leave one out"),
        (["--allow-origin", "page"], "is not an origin"),
        (["--top-p", "2"], "top_p must be"),
        (["--logit-bias", "999=1"], "logit_bias has the token 999"),
        (["--cache-tokens", "1000000000"], "cache"),
    ],
)
def test_settings_that_cannot_work_get_one_line(command, folder, options, words):
    status, _, errors = command("serve", folder, "--port", 0, "--device", "cpu", *options)
    assert status == 1 and words in errors.splitlines()[-1] and errors.count("tailbite: ") == 1


def test_the_options_reach_the_server(command, folder, monkeypatch):
    seen = []
    monkeypatch.setattr(Server, "run", lambda self, sockets: seen.append(sockets[0].getsockname()[0]))
    monkeypatch.setattr("tailbite.server.app.App.__init__", lambda _, served, **more: seen.append((served, more)))
    monkeypatch.setenv("TAILBITE_API_KEY", "secret")
    options = ["--name", "mine", "--top-k", 5, "--no-thinking", "--max-queue", 7, "--max-batch", 2]
    status, _, errors = command("serve", folder, "--port", 0, "--device", "cpu", *options)
    (served, more), address = seen
    assert (status, address, served.name, more["access"].key, more["max_queue"]) == (
        0,
        "127.0.0.1",
        "mine",
        "secret",
        7,
    )
    assert served.defaults == {"top_k": 5, "template_options": {"enable_thinking": False}}
    assert "8192 tokens" in errors and "2 answers at once" in errors and "secret" not in errors


@pytest.mark.parametrize(("architecture", "bits"), [("llama", 16), ("llama", 4), ("qwen3_5_text", 16)])
def test_the_cache_fills_the_room_and_no_more(monkeypatch, architecture, bits):
    monkeypatch.setattr(sizing, "free_bytes", lambda device: 20 << 20)
    monkeypatch.setattr(sizing, "unread_bytes", lambda model: 4 << 20)
    tokens, batch = sizing.fitting_size(model := tiny_model(architecture), bits)
    with tailbite.Engine(model, cache_bits=bits, cache_tokens=tokens, max_batch=batch) as engine:
        assert 0.9 < engine.statistics().cache_bytes / (4 << 20) <= 1


def test_a_batch_is_larger_than_usual_as_far_as_the_cache_serves_it(monkeypatch):
    monkeypatch.setattr(sizing, "free_bytes", lambda device: 1 << 40)
    monkeypatch.setitem(sizing._LARGEST_BATCH, "cpu", 100)
    sizes = [sizing.fitting_size(tiny_model(), 4, tokens) for tokens in (1000, 40 * 2048, 1 << 20, None)]
    assert [size.max_batch for size in sizes] == [16, 40, 100, 100]


def test_the_logits_of_a_batch_larger_than_usual_are_counted(monkeypatch):
    monkeypatch.setattr(sizing, "free_bytes", lambda device: 64 << 20)
    model = tiny_model(vocab_size=16384)
    tokens, batch = sizing.fitting_size(model, 16, batch=66)
    with tailbite.Engine(model, cache_tokens=tokens, max_batch=batch) as engine:
        assert 0.9 < (engine.statistics().cache_bytes + 50 * 16384 * 10) / (16 << 20) <= 1


def test_a_drafters_cache_is_counted(monkeypatch):
    monkeypatch.setattr(sizing, "free_bytes", lambda device: 64 << 20)
    alone, beside = (sizing.fitting_size(tiny_model(), 16, draft=draft) for draft in (None, tiny_model()))
    assert 0.45 < beside.cache_tokens / alone.cache_tokens <= 0.5


def test_no_room_for_a_cache(command, folder, monkeypatch):
    monkeypatch.setattr(sizing, "free_bytes", lambda device: 1000)
    status, _, errors = command("serve", folder, "--port", 0, "--device", "cpu")
    assert status == 1 and errors.count("\n") == 1 and "leaves no room on cpu" in errors
