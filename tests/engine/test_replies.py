"""From the text of an answer to its reasoning, content and calls."""

import json
from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
from chat_families import CALLS, FAMILIES, TOOLS, says, tokenizer_of
from hypothesis import given, settings
from hypothesis import strategies as st

from tailbite.engine.answer import Answer, Piece
from tailbite.engine.chat.formats import words
from tailbite.engine.chat.options import ChatOptions
from tailbite.engine.chat.reader import Reader
from tailbite.engine.chat.template import Template

every_family = pytest.mark.parametrize("name", FAMILIES)


@cache
def expected_of(name):
    return Template(tokenizer_of(name)).encode([says("user", "Hi")], ChatOptions(tools=TOOLS)).expected


def read(name, pieces, *, is_cut=False, **changes):
    reader = Reader(replace(expected_of(name), **changes))
    events = [*map(reader.push, pieces), reader.push("", is_last=True, is_cut=is_cut)]
    answer = Answer(0, pieces=[Piece("", events=each) for each in events])
    return answer.reasoning, answer.content, answer.tool_calls


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def content_of(name, text):
    return "<|channel|>final<|message|>" * (name == "gpt-oss") + text


@every_family
def test_an_answer_is_parted_whole_and_by_characters(name):
    family = FAMILIES[name]
    text = family.answer("\nLet me\n\nsee.\n", "\n\n" + family.calls)
    reasoning, content, calls = read(name, [text])
    assert (reasoning, content, parsed(calls)) == ("Let me\n\nsee.", "", CALLS[: family.count])
    assert read(name, text) == (reasoning, content, calls)
    assert read(name, family.answer("Hm.", content_of(name, "A <b> {c}\n"))) == ("Hm.", "A <b> {c}\n", [])


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"llama3", "gpt-oss"}))
def test_text_before_and_after_calls_is_kept(name):
    family = FAMILIES[name]
    _, content, calls = read(name, family.answer("", f"One moment.\n{family.calls}\nDone."))
    assert content.split() == ["One", "moment.", "Done."] and parsed(calls) == CALLS


@every_family
def test_an_answer_that_is_cut_off_gives_no_call_that_seems_whole_and_is_not(name):
    family = FAMILIES[name]
    text = family.answer("Hm.", family.calls)
    *_, whole = read(name, [text])
    for end in range(len(text)):
        *_, calls = read(name, [text[:end]], is_cut=True)
        assert calls[:-1] == whole[: len(calls[:-1])]
        for call, full in zip(calls, whole, strict=False):
            assert call.name == full.name, text[:end]
            if call != full:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(call.arguments)


@every_family
def test_arguments_are_given_as_they_are_written(name):
    family, reader = FAMILIES[name], Reader(expected_of(name))
    events = reader.push(family.answer("Hm.", family.calls.partition("007")[0] + "00"))
    assert "".join(text for kind, text in events if kind == "arguments") == '{"city": "00'


@every_family
@settings(max_examples=60)
@given(st.data())
def test_any_split_of_any_text_gives_the_same_parts(name, data):
    family = FAMILIES[name]
    whole = family.answer("Hm.", family.calls)
    scraps = st.sampled_from([*words(whole), *'{}[]",:\\ \n<a1', '"name"', "<|python_tag|>", "<|end|>"])
    text = whole
    for _ in range(data.draw(st.integers(0, 4))):
        start, length = data.draw(st.integers(0, len(text))), data.draw(st.sampled_from([0, 1, 5, 30, 999]))
        text = text[:start] + "".join(data.draw(st.lists(scraps, max_size=3))) + text[start + length :]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=30)))
    options = {"is_cut": data.draw(st.booleans()), "one_call": data.draw(st.booleans())}
    pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    assert read(name, pieces, **options) == read(name, [text], **options) == read(name, text, **options)


@every_family
@given(st.text('ab<>[]{}|"/\\ \n語', max_size=20))
def test_content_and_string_arguments_come_through_unchanged(name, text):
    family = FAMILIES[name]
    assert read(name, family.answer("Hm.", content_of(name, "x" + text)))[1] == "x" + text
    spelled = json.dumps(text)[1:-1] if '"007"' in family.calls else text
    *_, calls = read(name, family.answer("Hm.", family.calls.replace("007", spelled)))
    assert parsed(calls)[0][1] == CALLS[0][1] | {"city": text}


@pytest.mark.parametrize(
    "name, text",
    [
        ("qwen3", "Write <tool_call> and </tool_call> around it."),
        ("qwen3", '<tool_call>\n{"arguments": {"a": 1}}\n</tool_call>'),
        ("qwen3", "<tool_call>\n[1, 2]\n</tool_call>"),
        ("qwen3", "  Say <think> or </think>. "),
        ("glm4.5", "The tag <tool_call> opens a call."),
        ("gemma4", "<|tool_call>nothing"),
        ("mistral", "[TOOL_CALLS] is a token"),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", '{"answer": 42}'),
    ],
)
def test_what_is_no_call_stays_content(name, text):
    assert read(name, text) == ("", text, [])


@pytest.mark.parametrize(
    "name, text, arguments",
    [
        ("qwen3", '<tool_call>{"arguments": {"city": "A"}, "name": "get-weather"}</tool_call>', {"city": "A"}),
        ("qwen3", '<tool_call>{"name": "get-weather", "arguments": "{\\"days\\": 1}"}', {"days": 1}),
        ("qwen3", '<tool_call>{"name": "get-weather", "arguments": {"a": "</tool_call>"}}', {"a": "</tool_call>"}),
        ("qwen3.5", "</think><function=get-weather><parameter=on>\nTrue\n</parameter></function>", {"on": True}),
        ("qwen3.5", "</think><function=get-weather><parameter=days>two</parameter></function>", {"days": "two"}),
        ("qwen3.5", "</think><function=get-weather><parameter=city>\n  a</parameter>b\n</parameter>\n</function>",
         {"city": "  a</parameter>b"}),
        ("gemma4", '<|tool_call>call:get-weather{a:{b-c:[1.5,true],<|"|>d<|"|>:x}}<tool_call|>',
         {"a": {"b-c": [1.5, True], "d": "x"}}),
        ("gpt-oss", ' to=functions.get-weather<|channel|>commentary json<|message|>{"days": 1}', {"days": 1}),
        ("mistral", '[TOOL_CALLS]get-weather[CALL_ID]a1b2c3d4e[ARGS]{"days": 1}', {"days": 1}),
        ("llama3", '<|python_tag|>{"type": "function", "name": "get-weather", "parameters": {"days": 1}}', {"days": 1}),
    ],
)  # fmt: skip
def test_calls_that_stray_from_their_format_are_read(name, text, arguments):
    _, content, calls = read(name, text)
    assert (content, parsed(calls)) == ("", [("get-weather", arguments)])


def test_a_call_within_reasoning_counts_only_if_the_model_ends_its_answer_there():
    calls = FAMILIES["qwen3.5"].calls
    assert read("qwen3.5", f"Maybe {calls}</think>No.") == (f"Maybe {calls}", "No.", [])
    assert read("qwen3.5", f"Maybe {calls}", is_cut=True) == (f"Maybe {calls}", "", [])
    reasoning, content, made = read("qwen3.5", f"Yes. {calls}")
    assert (reasoning, content, parsed(made)) == ("Yes.", "", CALLS)


def test_without_tools_a_call_is_content_and_with_one_allowed_the_second_is_not_read():
    calls = FAMILIES["qwen3"].calls
    assert read("qwen3", calls, tools={}) == ("", calls, [])
    assert parsed(read("qwen3", calls, one_call=True)[2]) == CALLS[:1]


@every_family
def test_the_one_call_that_is_allowed_is_done_with_one_of_its_endings(name):
    text, reader = FAMILIES[name].answer("Hm.", FAMILIES[name].calls), Reader(replace(expected_of(name), one_call=True))
    end = next((end for end, letter in enumerate(text, 1) if (reader.push(letter), reader.is_done)[1]), None)
    assert name == "gpt-oss" if end is None else text[:end].endswith(reader.endings)
    assert not Reader(expected_of(name)).endings
