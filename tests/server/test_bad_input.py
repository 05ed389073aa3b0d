"""Each refusal is a 400 in its protocol's shape that names the field, and the engine lives on."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from server.running import CHAT, HELLO, MESSAGES, RESPONSES, SCHEMA, TEXT, TOOLS, body_for, events, until

from tailbite.server import limits


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def image(url):
    return user({"type": "image_url", "image_url": {"url": url}})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": HELLO * 9000}, "messages"),
        (CHAT, {"messages": [*HELLO, {"role": "king", "content": ""}]}, "messages[1].role"),
        (CHAT, {"messages": user({"type": "text", "text": 1})}, "messages[0].content[0].text"),
        (CHAT, {"messages": image("file:cat.png")}, "messages[0].content[0].image_url.url"),
        (CHAT, {"messages": image("data:image/png;base64,?")}, "messages[0].content[0].image_url.url"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"repeat_penalty": 0}, "repeat_penalty"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"min_tokens": 5}, "min_tokens"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"top_logprobs": 1000}, "top_logprobs"),
        (CHAT, {"logit_bias": {"259": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"-1": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"one": 1}}, "logit_bias"),
        (CHAT, {"stop": ["a"] * 300}, "stop"),
        (CHAT, {"stop_token_ids": [259]}, "stop_token_ids"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": TOOLS[CHAT] * 2}, "tools"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        (CHAT, {"response_format": {"type": "json_schema", "schema": {"type": "cat"}}}, "response_format.schema"),
        (CHAT, {"regex": "("}, "regex"),
        (CHAT, {"guided_regex": "("}, "guided_regex"),
        (CHAT, {"guided_choice": ["a"]}, "guided_choice"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"messages": [{"role": "assistant", "function_call": {"name": "a"}}]}, "messages[0].function_call"),
        (CHAT, {"dry_multiplier": 1, "dry_sequence_breakers": "[1]"}, "dry_sequence_breakers"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": [[3], [259]]}, "prompt"),
        (TEXT, {"prompt": [-1]}, "prompt"),
        (TEXT, {"prompt": [True]}, "prompt"),
        (TEXT, {"prompt": ["a"] * 1025}, "prompt"),
        (TEXT, {"suffix": "b"}, "suffix"),
        (MESSAGES, {"max_tokens": -1}, "max_tokens"),
        (MESSAGES, {"stop_sequences": [1]}, "stop_sequences[0]"),
        (MESSAGES, {"tools": [{"name": "a"}]}, "tools[0].input_schema"),
        (MESSAGES, {"messages": user({"type": "image", "source": {"type": "url"}})}, "messages[0].content[0].source"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].type"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "tools[0].type"),
    ],
)
def test_the_field_at_fault_is_named(server, path, fields, param, stream):
    status, answer = server.ask(path, body_for(path, stream=stream) | fields)
    error = answer["error"]
    assert (status, error["type"]) == (400, "invalid_request_error") and error["message"].startswith(param)
    assert answer["type"] == "error" if path == MESSAGES else error["param"] == param
    assert server.is_idle()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (b'{"prompt": ', "not JSON"),
        (b'{"n": ' + b"1" * 5000 + b"}", "not JSON"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b"[]", "must be a JSON object"),
        (b'{"temperature": NaN}', "not finite"),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        (b'{"a":' * 101 + b"1" + b"}" * 101, "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_body_that_cannot_be_read(server, body, cause):
    status, answer = server.ask(TEXT, body)
    assert status == 400 and cause in answer["error"]["message"]


def test_a_large_body_is_refused_by_its_header_or_as_it_comes(server, monkeypatch):
    assert server.ask(TEXT, b"", {"Content-Length": limits.LARGEST_BODY + 1})[0] == 413
    monkeypatch.setattr(limits, "LARGEST_BODY", 1000)
    assert server.ask(MESSAGES, iter([b" " * 600] * 2))[1]["error"]["type"] == "request_too_large"


def test_a_body_that_never_comes_is_given_up(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    assert server.ask(TEXT, b"{", {"Content-Length": 2})[0] == 408


def test_too_many_tokens_in_one_request(server, monkeypatch):
    monkeypatch.setattr(limits, "MOST_TOKENS", 1000)
    status, answer = server.ask(TEXT, body_for(TEXT, text=["a" * 100] * 2, n=6))
    assert status == 400 and "1200 tokens" in answer["error"]["message"]
    until(server.is_idle)


@pytest.mark.parametrize("strict", [False, True])
def test_a_strict_tool_must_be_enforced_whole(server, strict):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tool = {"name": "f", "strict": strict}
    for path, shaped, choice in [
        (CHAT, {"function": {**tool, "parameters": schema}}, "required"),
        (MESSAGES, {**tool, "input_schema": schema}, {"type": "any"}),
        (RESPONSES, {**tool, "type": "function", "parameters": schema}, "required"),
    ]:
        status, answer = server.ask(path, body_for(path, 1, tools=[shaped], tool_choice=choice))
        assert (status, "uniqueItems" in str(answer.get("error"))) == ((400, True) if strict else (200, False))


def test_a_wrong_path_or_method(server):
    status, answer = server.ask("/chat/completions", {})
    assert status == 404 and CHAT in answer["error"]["message"]
    status, answer = server.ask(CHAT)
    assert status == 405 and "POST" in answer["error"]["message"]


SAMPLING = {
    "stream": False, "temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "repetition_penalty": 1.1,
    "repetition_range": 8, "presence_penalty": 1, "logit_bias": {"5": 1}, "dry_multiplier": 1, "dry_base": 2,
    "dry_sequence_breakers": ["a"], "min_tokens": 0, "ignore_eos": False,
}  # fmt: skip
FORM = {"type": "json_schema", "schema": SCHEMA}
PART = {"type": "text", "text": "a"}
CALL = {"name": "weather", "arguments": "{}"}
CHAT_TURNS = [
    *user(PART),
    {"role": "assistant", "reasoning": "a", "content": None, "tool_calls": [{"id": "1", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "name": "weather", "content": "a"},
]
USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
MESSAGE_TURNS = [
    *user(PART),
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, USE]},
    *user({"type": "tool_result", "tool_use_id": "1", "content": [PART], "is_error": True}),
]
ITEMS = [
    *user(PART),
    {"type": "reasoning", "summary": [PART]},
    {"type": "function_call", "call_id": "1", **CALL},
    {"type": "function_call_output", "call_id": "1", "output": "a"},
    {"type": "additional_tools", "tools": [{"type": "custom", "name": "b", "format": {"definition": "a"}}]},
]
GOOD = [
    (CHAT, {"messages": CHAT_TURNS, "tools": TOOLS[CHAT], "tool_choice": TOOLS[CHAT][0], "parallel_tool_calls": True}),
    (CHAT, {"messages": HELLO, "n": 2, "top_logprobs": 1, "stop": ["a"], "chat_template_kwargs": {"a": 1}, **SAMPLING}),
    (CHAT, {"messages": HELLO, "response_format": FORM, "reasoning_effort": "low", "continue_final_message": False}),
    (TEXT, {"prompt": [[3, 4], "a"], "n": 2, "echo": True, "logprobs": 1, "best_of": 1, **SAMPLING}),
    (TEXT, {"prompt": "a", "regex": "a+", "grammar": "", "json_schema": None, "structured_outputs": {"json": None}}),
    (MESSAGES, {"system": [PART], "messages": MESSAGE_TURNS, "tools": TOOLS[MESSAGES], "tool_choice": {"type": "any"}}),
    (MESSAGES, {"messages": HELLO, "thinking": {"type": "enabled"}, "output_config": {"format": FORM}}),
    (RESPONSES, {"input": ITEMS, "tools": TOOLS[RESPONSES], "tool_choice": "auto", "text": {"format": FORM}}),
    (f"{MESSAGES}/count_tokens", {"messages": MESSAGE_TURNS, "tools": TOOLS[MESSAGES]}),
    ("/tokenize", {"prompt": "a", "add_special_tokens": False, "messages": None}),
    ("/detokenize", {"tokens": [3, 4]}),
]
WORDS = st.sampled_from(
    ["", "<s>", "text", "image", "tool", "assistant", "system", "function", "type", "$ref", "#", "5"]
)
NUMBERS = st.sampled_from([0, 1, -1, 3, 259, 2**31, 2**63, -(2**64), 10**400, 1e-320, 0.5, 1e308])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def brief(body, stream):
    return {**body, "max_tokens": 2, "max_output_tokens": 2, "stream": body.get("stream") or stream}


@pytest.mark.parametrize(("path", "body"), GOOD)
def test_the_bodies_that_are_spoilt_below_are_good(server, path, body):
    assert server.ask(path, brief(body, False))[0] == 200


@settings(max_examples=200)
@given(st.sampled_from(GOOD), st.lists(st.tuples(st.integers(0, 999), VALUES), min_size=1, max_size=2), st.booleans())
def test_no_body_fails_the_server(server, good, edits, stream):
    path, body = good[0], json.loads(json.dumps(good[1]))
    for number, value in edits:
        holder, key = (found := list(places(body)))[number % len(found)]
        holder[key] = copy.deepcopy(value)
    status, answer = server.ask(path, brief(body, stream))
    assert status in (200, 400), answer
    assert not isinstance(answer, str) or "has failed" not in json.dumps(events(answer))
    until(server.is_idle)
