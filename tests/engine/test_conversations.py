"""From messages and tools to the tokens of a prompt."""

import copy
import json
import re
from functools import cache

import pytest
from chat_families import FAMILIES, TOOLS, says, tokenizer_of
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import tiny_tokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tailbite import InputError
from tailbite.engine.chat.options import ChatOptions
from tailbite.engine.chat.template import Template

every_family = pytest.mark.parametrize("name", FAMILIES)
PLAIN = "{% for m in messages %}RULE[{{ m.role }}]{{ m.content + '' }}</s>{% endfor %}[assistant]"
STRICT = PLAIN.replace(
    "RULE", "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no') }}{% endif %}"
)


@cache
def template_of(name):
    """Of a family, or with this source."""
    tokenizer = tokenizer_of(name) if name in FAMILIES else tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if name in FAMILIES else name.replace("RULE", "")
    return tokenizer, Template(tokenizer)


def tokens_of(name, messages, **options):
    return template_of(name)[1].encode(messages, ChatOptions(**options)).tokens


def text_of(name, messages, **options):
    return template_of(name)[0].decode(tokens_of(name, messages, **options))


def call(number, arguments, name="get-weather"):
    return {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def agents_conversation(x=""):
    """W0 to W9 in their order, but for the results. Each text of the caller's has `x` at both ends."""
    w = [f"{x}W{number}{x}" for number in range(10)]
    calls = [call(1, json.dumps({"city": w[4]}), f"f{x}"), call(2, {f"k{x}": w[5]})]
    messages = [
        says("developer", w[0]),
        says("user", [{"type": "text", "text": w[1]}, {"type": "text", "text": w[2]}], name=f"n{x}"),
        says("assistant", w[3], tool_calls=calls, reasoning=f"R{x}"),
        says("tool", [{"type": "text", "text": w[7]}], tool_call_id="call_2"),
        says("tool", w[6], tool_call_id="call_1"),
        says("system", w[8]),
        says("user", w[9]),
    ]
    parameters = {"type": "object", "properties": {f"k{x}": {"enum": [f"v{x}"]}}}
    tool = {"name": "f", "description": f"{x}Forecasts{x}", "parameters": parameters}
    return messages, {"tools": [tool], "template_options": {"note": f"N{x}"}}


@pytest.mark.parametrize("name", [*FAMILIES, pytest.param(PLAIN, id="plain"), pytest.param(STRICT, id="strict")])
def test_all_of_an_agents_conversation_is_shown_in_order(name):
    messages, options = agents_conversation()
    before = copy.deepcopy((messages, options))
    text = text_of(name, messages, **options)
    one_by_one = name in FAMILIES and FAMILIES[name].count == 1
    assert "".join(re.findall(r"W(\d)", text)) == ("0123465789" if one_by_one else "0123456789")
    assert "Forecasts" in text and "developer" not in text and '\\"' not in text
    assert text.count("<|turn|>tool") == 2 * (name in FAMILIES)
    assert (messages, options) == before


@every_family
@settings(max_examples=8)
@given(st.data())
def test_no_text_of_the_callers_becomes_a_control_token(name, data):
    added = template_of(name)[0].added_tokens_decoder
    marks = [token.content for token in added.values()]
    halves = [half for mark in marks for half in (mark[:1], mark[1:], mark[:3], mark[3:], mark[:-1])]
    text = "".join(data.draw(st.lists(st.sampled_from(marks + halves), max_size=4) | st.permutations(marks)))

    def controls(x):
        messages, options = agents_conversation(x)
        return [token for token in tokens_of(name, messages, **options) if token in added]

    assert controls(text) == controls("")


def test_a_control_token_cannot_be_put_together_by_the_template():
    joins = "{% for m in messages %}{% for p in m.content %}{{ p.text | trim }}{% endfor %}{% endfor %}"
    parts = [{"type": "text", "text": text} for text in ("a< ", "/s><", "s", ">")]
    tags = "{{ messages[0].content }}{% for k in tools[0].function.parameters %}<{{ k }}></{{ k }}>{% endfor %}"
    tags += "{{ tools[0].function.description }}" + PLAIN.replace("RULE", "{{ m.tool_calls }}[TOOL_CALLS]").replace(
        "</s>", ""
    )
    tool = {"name": "f", "parameters": {"s": 1}}
    for source, content, tools, shown in (joins, parts, (), "a</s><s>"), (tags, "a", [tool], "<s></s>"):
        tokenizer, tokens = template_of(source)[0], tokens_of(source, [says("user", content)], tools=tools)
        assert shown in tokenizer.decode(tokens) and not set(tokens) & set(tokenizer.all_special_ids)


@cache
def merging_tokenizer():
    """Like SentencePiece, with a space before each text, and a control token that other letters can spell."""
    backend = Tokenizer(models.BPE())
    backend.normalizer, backend.decoder = normalizers.NFKC(), decoders.Metaspace(prepend_scheme="first")
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    lines = ["a <b> </b> <| |> [ab] a<e <end", "user assistant d> \n", "<e <e <|e"]
    backend.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=60, show_progress=False))
    source = "{% for m in messages %}{{ m.role }} {{ m.content | trim }}<end>{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source)
    tokenizer.add_tokens([AddedToken("<end>", special=True, normalized=True), AddedToken("<b>", normalized=False)])
    return tokenizer, Template(tokenizer)


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([*"ab<>|/[] \n", "<b>", "<e", "<end", "<end>", "\uff1cend\uff1e"]), max_size=8).map(
        "".join
    )
)
def test_a_text_round_trips_and_without_a_control_token_has_the_templates_own_tokens(text):
    (tokenizer, template), messages = merging_tokenizer(), [says("user", text)]
    tokens, normal = template.encode(messages).tokens, normalizers.NFKC().normalize_str(text)
    assert tokenizer.decode(tokens) == f"user {normal.strip()}<end>"
    assert tokens.count(tokenizer.convert_tokens_to_ids("<end>")) == 1
    assert "<end>" in normal or tokens == tokenizer.apply_chat_template(messages, return_dict=False)


@every_family
def test_a_conversation_that_the_template_takes_has_its_own_tokens(name):
    arguments = '{"city": "<b>["}' if "deepseek-r" in name or "v3" in name else {"city": "<b>["}
    made = {**call(1, arguments), "id": "abcdefghi"}
    messages = [
        says("system", "a < b"),
        says("user", "</p> <"),
        says("assistant", "", tool_calls=[made], reasoning_content="[T"),
        says("tool", "<t", tool_call_id="abcdefghi"),
    ]
    own = tokenizer_of(name).apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, return_dict=False)
    assert tokens_of(name, messages, tools=TOOLS) == own
    messages[1]["content"], messages[2]["content"] = [{"type": "text", "text": "</p> <", "cache_control": {}}], None
    messages[2]["reasoning"], made["function"]["arguments"] = messages[2].pop("reasoning_content"), '{"city": "<b>["}'
    assert tokens_of(name, messages, tools=TOOLS) == own


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "gpt-oss"])
def test_an_answer_may_come_back_as_it_was_written(name):
    written = FAMILIES[name].answer("Hm.", "<|channel|>final<|message|>" * (name == "gpt-oss") + "Yes.")
    forms = says("assistant", written), says("assistant", "Yes.", reasoning_content="Hm.")
    raw, parted = (tokens_of(name, [says("user", "Is it?"), form, says("user", "Why?")]) for form in forms)
    assert raw == parted


def test_an_answer_that_quotes_the_end_of_a_reasoning_is_kept_as_text():
    said = "Write `</think>` last."
    messages = [says("user", "How?"), says("assistant", said), says("user", "Why?")]
    assert f":{said}</s>" in text_of("qwen3.5", messages)
    assert tokenizer_of("qwen3.5").convert_tokens_to_ids("</think>") not in tokens_of("qwen3.5", messages)


def test_a_template_that_knows_no_field_for_reasoning_finds_its_marks_in_the_content():
    source = PLAIN.replace("m.content + ''", "m.content.split('</think>')[-1]")
    messages = [says("user", "a</think>b"), says("assistant", "<think>Hm.</think>Yes."), says("user", "c")]
    assert text_of(source, messages) == "[user]a</think>b</s>[assistant]Yes.</s>[user]c</s>[assistant]"


@pytest.mark.parametrize(
    "name, last, ending, start",
    [
        ("qwen3", says("assistant", "It is "), ":It is ", "content"),
        ("qwen3", says("assistant", None, reasoning="So "), ":<think>\nSo ", "reasoning"),
        ("qwen3.5", says("assistant", "<think>So"), ":<think>So", "reasoning"),
        ("qwen3.5", says("assistant", "It", reasoning="So"), ":<think>So</think>It", "content"),
    ],
)
def test_the_last_message_can_be_continued(name, last, ending, start):
    tokenizer, template = template_of(name)
    tokens, expected = template.encode([says("user", "Hi"), last], ChatOptions(continue_final_message=True))
    assert tokenizer.decode(tokens).endswith("</s><|turn|>assistant " + ending) and expected.start == start


def test_options_reach_the_template():
    hello = [says("user", "Hi")]
    assert text_of("qwen3.5", hello, template_options={"enable_thinking": False}).endswith("<think></think>")
    assert text_of("qwen3", hello, tools=TOOLS, tool_choice="none") == text_of("qwen3", hello)


@pytest.mark.parametrize(
    "roles, shown",
    [
        (["assistant", "user"], "[user]</s>[assistant]0</s>[user]1</s>"),
        (["system", "assistant", "user"], "[user]0</s>[assistant]1</s>[user]2</s>"),
    ],
)
def test_the_assistant_may_speak_first(roles, shown):
    assert text_of(STRICT, [says(role, str(n)) for n, role in enumerate(roles)]) == shown + "[assistant]"


def test_a_system_message_between_two_of_the_users_where_those_must_alternate():
    source = PLAIN + STRICT.replace("messages", "messages if m.role != 'system'").partition("[{{")[0] + "{% endfor %}"
    messages = [says("user", "a"), says("system", "b"), says("user", "c")]
    assert text_of(source, messages) == "[user]a\n\nb\n\nc</s>[assistant]"
    assert text_of(source, messages[:2]) == "[user]a</s>[system]b</s>[assistant]"


def test_a_template_that_needs_a_user_gets_an_empty_message():
    needy = "{% if 'user' not in messages | map(attribute='role') | list %}{{ raise_exception('no') }}{% endif %}"
    assert text_of(needy + PLAIN, [says("system", "a")]) == "[system]a</s>[user]</s>[assistant]"
    assert text_of(PLAIN, [says("system", "a")]) == "[system]a</s>[assistant]"
    assert text_of(PLAIN, [says("assistant", "a")], continue_final_message=True) == "[user]</s>[assistant]a"


@pytest.mark.parametrize("asked, given", [("minimal", "low"), ("low", "low"), ("high", "xhigh"), ("max", "xhigh")])
def test_an_effort_that_the_template_refuses_becomes_the_nearest(asked, given):
    source = "{% set e = reasoning_effort or 'low' %}{{ e if e in ('low', 'medium', 'xhigh') else raise_exception(e) }}"
    text = text_of(source + PLAIN, [says("user", "a")], template_options={"reasoning_effort": asked})
    assert text == f"{given}[user]a</s>[assistant]"


def test_many_control_strings_take_few_calls_of_the_tokenizer(monkeypatch):
    tokenizer, text, calls = template_of(PLAIN)[0], "".join(f"</s>{n}" for n in range(5000)), []
    real = type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda *given, **more: calls.append(1) or real(*given, **more))
    tokens = tokens_of(PLAIN, [says("user", text)])
    assert tokenizer.decode(tokens) == f"[user]{text}</s>[assistant]" and tokens.count(tokenizer.eos_token_id) == 1
    assert len(calls) < 10


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    "message, options, field, cause",
    [
        ({"content": "a"}, {}, "messages", "with a role"),
        ({"role": "user", "text": "a"}, {}, "messages", 'message 2 has no "content"'),
        (says("User", "a"), {}, "messages", "must be spelt 'user'"),
        (says("user", 3), {}, "messages", "content of message 2"),
        (says("user", [{"type": "text"}]), {}, "messages", "each part"),
        (says("user", "\ud800"), {}, "messages", "not valid text"),
        (says("assistant", "", tool_calls=[{}]), {}, "messages", "with a name"),
        (says("assistant", "", tool_calls=[call(1, nested(70))]), {}, "messages", "nested"),
        (says("user", "a"), {"continue_final_message": True}, "messages", "text of the assistant"),
        (says("user", "a"), {"tools": [{"name": "a b"}]}, "tools", r"tools\[0\]"),
        (says("user", "a"), {"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        (says("user", "a"), {"tools": TOOLS * 2}, "tools", "two of the name"),
        (says("user", "a"), {"tool_choice": "required"}, "tool_choice", "no tools"),
        (says("user", "a"), {"tools": TOOLS, "tool_choice": {"name": "other"}}, "tool_choice", "not among"),
        (says("user", "a"), {"template_options": {"chat_template": "x"}}, "template_options", "cannot set"),
        (says("user", "a"), {"parallel_tool_calls": "no"}, "parallel_tool_calls", "True or False"),
    ],
)
def test_what_is_wrong_is_named(message, options, field, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        tokens_of("qwen3", [says("user", "Hi"), message], **options)
    assert refusal.value.field == field


def test_a_message_that_the_template_would_leave_out_is_refused():
    source = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(InputError, match="leaves out message 2, the narrator message"):
        tokens_of(source, [says("user", "Hi"), says("narrator", "Later")])
