"""Requests that wait, leave or fail, and what is noted of them."""

import gc
import weakref
from contextlib import closing

import pytest
from server.running import CHAT, MESSAGES, RESPONSES, TEXT, body_for, events, running, until

from tailbite.engine.runner import FusedRunner
from tailbite.server import job
from tailbite.server.limits import USUAL_QUEUE

PATHS = [CHAT, TEXT, MESSAGES, RESPONSES]


def endless(path=TEXT, **more):
    return body_for(path, 2000, ignore_eos=True, **more)


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_take_their_work_along(server, slow, stream):
    clients = [server.send(path, endless(path, stream=stream)) for path in PATHS]
    until(lambda: server.load() == (2, 2))
    for client in clients:
        client.close()
    until(server.is_idle)
    assert all(" 499 " in line for line in server.last_lines(4))


def test_a_client_that_leaves_within_its_body(server):
    client = server.send(TEXT, b"{", {"Content-Length": 2})
    server.ask("/health")
    client.close()
    until(lambda: server.log and "499" in server.log[-1] and "tokens" not in server.log[-1])


def test_a_full_queue_refuses_until_there_is_room(engine, slow):
    with running(engine, max_queue=3) as server:
        assert server.ask(TEXT, body_for(TEXT, n=4))[1]["error"]["param"] == "n"
        client = server.send(TEXT, endless(n=3))
        until(lambda: server.load() == (2, 1))
        status, answer = server.ask(MESSAGES, body_for(MESSAGES, stream=True))
        assert (status, answer["error"]["type"], server.headers["retry-after"]) == (503, "overloaded_error", "1")
        assert server.ask("/health")[0] == 200
        client.close()
        until(server.is_idle)
        assert server.ask(TEXT, body_for(TEXT, 1, n=3))[0] == 200


def test_the_server_may_open_a_file_for_each_place_in_its_queue(engine):
    resource = pytest.importorskip("resource")
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, hard))
    with running(engine):
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(hard, USUAL_QUEUE)


def test_text_is_sent_as_it_is_made_and_a_waiting_stream_is_kept_alive(server, slow, monkeypatch):
    monkeypatch.setattr(job, "QUIET_SECONDS", 0.1)
    first = server.send(TEXT, endless(n=2, stream=True))
    answering = first.getresponse()
    assert b'"finish_reason":null' in next(line for line in answering if line.startswith(b"data: "))
    second = server.send(TEXT, endless(stream=True))
    assert second.getresponse().readline().startswith(b":") and server.load() == (2, 1)
    for each in answering, first, second:
        each.close()
    until(server.is_idle)


@pytest.mark.parametrize("path", PATHS)
def test_a_failed_step_is_told_without_its_cause(server, monkeypatch, caplog, path):
    with monkeypatch.context() as patch:
        patch.setattr(FusedRunner, "forward", lambda *_: {}["private"])
        status, whole = server.ask(path, body_for(path))
        last = events(server.ask(path, body_for(path, stream=True))[1])[-1]
    error = last.get("response", last)["error"]
    assert status == 500 and error["message"] == whole["error"]["message"] and "private" not in error["message"]
    assert "private" in caplog.text and server.ask(path, body_for(path))[0] == 200


def test_running_requests_may_end_before_the_server_does(engine, slow):
    with running(engine) as server:
        client = server.send(TEXT, body_for(TEXT, 8, ignore_eos=True, stream=True))
        until(lambda: server.load() == (1, 0))
    assert events(client.getresponse().read().decode())[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_is_freed_without_a_garbage_collection(server, slow, monkeypatch, stream):
    """The server makes full collections rare."""
    answers, streams = weakref.WeakValueDictionary(), server.engine.streams

    def spy(*prompts, **options):
        (started,) = streams(*prompts, **options)
        answers[object()] = started.answer
        return [started]

    monkeypatch.setattr(server.engine, "streams", spy)
    gc.disable()
    try:
        for path in PATHS:
            assert server.ask(path, body_for(path, 1, stream=stream))[0] == 200
        with closing(server.send(TEXT, endless(stream=stream))):
            until(lambda: server.load() == (1, 0))
            assert answers
        until(lambda: server.is_idle() and not answers)
    finally:
        gc.enable()


def test_the_log_and_the_metrics_count_and_hold_no_text(engine):
    with running(engine) as server:
        server.ask(TEXT, body_for(TEXT, 3, "private", ignore_eos=True, n=2))
        server.ask(CHAT, {"messages": [{"role": "private"}]})
        server.ask("/private?private")
        server.ask("/health")
        metrics = server.metrics()
    assert len(server.log) == 3 and "private" not in "".join([*metrics, *server.log])
    assert f"{TEXT} 200" in server.log[0] and "7 tokens in (0 cached), 6 out" in server.log[0]
    assert f"{CHAT} 400" in server.log[1] and "messages[0].role" in server.log[1]
    assert metrics[f"requests_total {TEXT} 200"] == metrics["requests_total other 404"] == 1
    assert (metrics["prompt_tokens_total"], metrics["generated_tokens_total"]) == (7, 6)
    assert (metrics["first_token_seconds_count"], metrics["pages_in_use"]) == (2, 0)
