"""A model that thinks, speaks and calls two tools, as each protocol tells it; and what their histories become."""

import base64
import json

import pytest
from scripted_models import ID, scripted_model
from server.running import CHAT, HELLO, MESSAGES, RESPONSES, TOOLS, running
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tailbite import Engine, InputError

# Control characters give up their tokens for these.
SCRIPT = [
    "<think>", "Rain", " or sun?", "</think>", "I will", " look.",
    '<tool_call>\n{"name": "weather", "arguments": ', '{"city": "Os', 'lo"}}\n</tool_call>',
    '\n<tool_call>\n{"name": "files__patch", "arguments": ', '{"input": "+a"}}\n</tool_call>',
]  # fmt: skip
SYMBOLS = [f"<0x{0x10 + place:02X}>" for place in range(len(SCRIPT))]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}<s>{{ m.role }}{{ m.name }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>"
    "{{ '<think></think>:' if enable_thinking is false else '!' }}{% endif %}"
)
CALLS = [("weather", {"city": "Oslo"}), ("files__patch", {"input": "+a"})]
ASK = {"model": "any", "messages": HELLO, "max_tokens": 50}
CHAT_TOOLS = [*TOOLS[CHAT], {"type": "function", "function": {"name": "files__patch", "parameters": {}}}]
MESSAGE_TOOLS = [*TOOLS[MESSAGES], {"name": "files__patch", "input_schema": {}}]
PATCH = {"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}
RESPONSE_TOOLS = [*TOOLS[RESPONSES], PATCH, {"type": "web_search"}]
HISTORY = (
    "<s>user:Hello</s><s>assistant:<think>Rain or sun?</think>I will look."
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    '<tool_call>\n{"name": "files__patch", "arguments": {"input": "+a"}}\n</tool_call></s>'
    "<s>tool:rain</s><s>tool:done</s><s>!"
)


@pytest.fixture(scope="module")
def engine():
    names = dict(zip(SYMBOLS, SCRIPT, strict=True))
    backend = Tokenizer(models.BPE({names.get(symbol, symbol): n for symbol, n in ID.items()}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    with Engine(scripted_model("!", *SYMBOLS, "</s>"), tokenizer, cache_tokens=2048) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with running(engine, defaults={"temperature": 0}) as server:
        yield server


@pytest.fixture
def prompts(engine, monkeypatch):
    """The texts that the model has been given."""
    seen, streams = [], engine.streams

    def spy(prompts, n, **options):
        seen.append(engine.tokenizer.decode(engine.tokenize(prompts[0], **options)))
        return streams(prompts, n, **options)

    monkeypatch.setattr(engine, "streams", spy)
    return seen


@pytest.fixture(params=["whole", "streamed", "a token at a time"])
def is_streamed(request):
    if request.param == "a token at a time":
        request.getfixturevalue("slow")
    return request.param != "whole"


def final(resource, is_streamed, getter, **request):
    if not is_streamed:
        return resource.create(**request)
    with resource.stream(**request) as stream:
        return getattr(stream, getter)()


def test_a_chat_with_its_next_turn(server, prompts, is_streamed):
    chat = server.openai.chat.completions
    (choice,) = final(chat, is_streamed, "get_final_completion", **ASK, tools=CHAT_TOOLS).choices
    message, calls = choice.message, choice.message.tool_calls
    assert message.reasoning_content == message.reasoning == "Rain or sun?"
    assert (message.content, choice.finish_reason) == ("I will look.", "tool_calls")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLS
    results = [{"role": "tool", "tool_call_id": calls[n].id, "content": text} for n, text in ((1, "done"), (0, "rain"))]
    chat.create(model="any", messages=[*HELLO, message.to_dict(), *results], tools=CHAT_TOOLS, max_tokens=1)
    assert prompts[1].endswith(HISTORY) and '"Rome"' in prompts[1]


def test_a_message_with_its_next_turn(server, prompts, is_streamed):
    message = final(server.anthropic.messages, is_streamed, "get_final_message", **ASK, tools=MESSAGE_TOOLS)
    thought, said, *calls = message.content
    assert (thought.thinking, said.text, message.stop_reason) == ("Rain or sun?", "I will look.", "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS
    contents = "rain", [{"type": "text", "text": "done"}]
    results = [{"type": "tool_result", "tool_use_id": calls[n].id, "content": contents[n]} for n in range(2)]
    turns = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    server.anthropic.messages.create(model="any", messages=turns, tools=MESSAGE_TOOLS, max_tokens=1)
    assert prompts[1].endswith(HISTORY) and '"Rome"' in prompts[1]


def test_a_response_with_its_next_turn(server, prompts, is_streamed):
    request = {"model": "any", "tools": RESPONSE_TOOLS}
    response = final(server.openai.responses, is_streamed, "get_final_response", **request, input="Hello")
    thought, _, call, custom = response.output
    assert (thought.content[0].text, response.output_text) == ("Rain or sun?", "I will look.")
    assert (call.name, json.loads(call.arguments)) == CALLS[0] and response.status == "completed"
    assert (custom.type, custom.namespace, custom.name, custom.input) == ("custom_tool_call", "files", "patch", "+a")
    assert response.usage.output_tokens_details.reasoning_tokens == 2
    results = [
        {"type": f"{item.type}_output", "call_id": item.call_id, "output": text}
        for item, text in ((call, "rain"), (custom, "done"))
    ]
    server.openai.responses.create(**request, input=[*HELLO, *response.output, *results], max_output_tokens=1)
    assert prompts[1].endswith(HISTORY) and '"Rome"' in prompts[1]


def test_a_call_that_is_cut_off_is_marked(server):
    cut = {**ASK, "max_tokens": 8}
    (choice,) = server.openai.chat.completions.create(**cut, tools=CHAT_TOOLS).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"city": "Os')
    message = server.anthropic.messages.create(**cut, tools=MESSAGE_TOOLS)
    assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {})
    response = server.openai.responses.create(model="any", input="Hello", tools=RESPONSE_TOOLS, max_output_tokens=8)
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]


def test_arguments_that_are_no_json_do_not_become_a_call_without_any(server):
    message = server.anthropic.messages.create(**ASK, tools=MESSAGE_TOOLS, stop_sequences=['lo"}'])
    assert message.content[-1].input == {"arguments": '{"city": "Os'}


def test_nothing_of_an_agents_history_is_dropped(server, prompts):
    thoughts = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]} for text in "ab"]
    server.ask(RESPONSES, {"input": [*HELLO, *thoughts, *HELLO], "max_output_tokens": 1})
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "Read"}]}
    server.ask(MESSAGES, {"messages": [*HELLO, {"role": "user", "content": [found]}], "max_tokens": 1})
    server.ask(CHAT, {"messages": [{**HELLO[0], "name": "Ann"}], "max_tokens": 1})
    assert "<think>a\nb</think>" in prompts[0] and "<s>tool:Read" in prompts[1] and "<s>userAnn:Hello" in prompts[2]


def test_one_call_at_a_time(server):
    (choice,) = server.openai.chat.completions.create(**ASK, tools=CHAT_TOOLS, parallel_tool_calls=False).choices
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")


def test_a_stop_string_across_tokens_is_left_out(server, is_streamed):
    (choice,) = final(server.openai.chat.completions, is_streamed, "get_final_completion", **ASK, stop="ll lo").choices
    assert (choice.message.content, choice.finish_reason) == ("I wi", "stop")
    message = final(server.anthropic.messages, is_streamed, "get_final_message", **ASK, stop_sequences=["x", "ll lo"])
    assert (message.content[1].text, message.stop_reason, message.stop_sequence) == ("I wi", "stop_sequence", "ll lo")


@pytest.mark.parametrize(("token", "content"), [(SYMBOLS[5], "I will"), ("!", "I will look.")])
def test_stop_tokens_are_added_to_the_models_own(server, token, content):
    (choice,) = server.ask(CHAT, {**ASK, "tools": CHAT_TOOLS, "stop_token_ids": [ID[token]]})[1]["choices"]
    assert choice["message"]["content"] == content and choice["finish_reason"] != "length"


def test_each_protocol_can_switch_thinking_off(server, prompts):
    server.openai.chat.completions.create(**ASK, reasoning_effort="none")
    server.openai.chat.completions.create(**ASK, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    server.anthropic.messages.create(**ASK, thinking={"type": "disabled"})
    server.openai.responses.create(model="any", input="Hello", max_output_tokens=1, reasoning={"effort": "none"})
    assert prompts == ["<s>user:Hello</s><s><think></think>:"] * 4


def test_instructions_and_parts_give_one_prompt_in_each_protocol(server, prompts):
    def user(kind):
        return [{"role": "user", "content": [{"type": kind, "text": text} for text in "ab"]}]

    rule = {"role": "developer", "content": "Be brief."}
    server.ask(CHAT, {"messages": [rule, *user("text")], "max_tokens": 1})
    server.ask(MESSAGES, {"system": "Be brief.", "messages": user("text"), "max_tokens": 1})
    server.ask(RESPONSES, {"instructions": "Be brief.", "input": user("input_text"), "max_output_tokens": 1})
    assert prompts == ["<s>system:Be brief.</s><s>user:a\nb</s><s>!"] * 3


def test_a_last_message_of_the_assistant_is_continued(server, prompts):
    server.ask(MESSAGES, {"messages": [*HELLO, {"role": "assistant", "content": "So"}], "max_tokens": 1})
    assert prompts == ["<s>user:Hello</s><s>assistant:So"]


def test_images_reach_the_engine_as_bytes(server, engine, monkeypatch):
    seen, data = [], base64.b64encode(b"picture").decode()

    def refuse(prompts, **_):
        seen.append(prompts[0][-1])
        raise InputError("no tower")

    monkeypatch.setattr(engine, "streams", refuse)
    url = f"data:image/png;base64,{data}"
    block = {"type": "image", "source": {"type": "base64", "data": data}}
    for path, key, part in [
        (CHAT, "messages", {"type": "image_url", "image_url": {"url": url}}),
        (RESPONSES, "input", {"type": "input_image", "image_url": url}),
        (MESSAGES, "messages", block),
        (MESSAGES, "messages", {"type": "tool_result", "tool_use_id": "a", "content": [block]}),
    ]:
        assert server.ask(path, {key: [{"role": "user", "content": [part]}]})[0] == 400
    assert seen == [{"role": "user", "content": [{"type": "image", "image": b"picture"}]}] * 4
