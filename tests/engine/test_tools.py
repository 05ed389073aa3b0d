"""Conversations through an engine: forced tools, constraints after reasoning, choices and limits."""

import json
from functools import cache

import pytest
from chat_families import CALLS, FAMILIES, TOOLS, says, template_of, tokenizer_of
from scripted_models import ID, scripted_model
from tiny_models import tiny_model, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tailbite import Engine, InputError, TooLongError

HELLO = [says("user", "Hi")]
PLACE = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"], "additionalProperties": False}
PARAMETERS = {
    "$defs": {"Place": PLACE},
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 3},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "size": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "at": {"type": "array", "items": {"$ref": "#/$defs/Place"}, "maxItems": 2},
        "unit": {"enum": ["1", "b"]},
    },
    "required": ["name", "code", "size"],
}
FORCED = [{"name": "mark", "parameters": PARAMETERS}, {"name": "now"}]


@cache
def model():
    return tiny_model(vocab_size=320, num_hidden_layers=1, max_position_embeddings=4096)


def eager_to_end(tokenizer, family):
    """The model has random weights, and so would reason and call for long."""
    closing = tokenizer.encode(family.thinking[1])[0]
    return {"logit_bias": {closing: 5, tokenizer.eos_token_id: 1}, "temperature": 1, "seed": 0, "max_new_tokens": 2000}


def check_call(name, arguments):
    values = json.loads(arguments)
    if name == "now":
        assert values == {}
        return
    assert name == "mark" and {"name", "code", "size"} <= values.keys() <= PARAMETERS["properties"].keys()
    assert 1 <= len(values["name"]) <= 3 and len(values["code"]) == 2 and values["code"].isdigit()
    assert values["size"] in (None, *range(1, 10)) and values.get("unit", "b") in ("1", "b")
    assert len(values.get("at", [])) <= 2 and all(each in ({"x": True}, {"x": False}) for each in values.get("at", []))


@pytest.mark.parametrize("name", [*FAMILIES, "a template without tools"])
def test_forced_calls_meet_their_schemas_and_a_constraint_begins_after_the_reasoning(name):
    tokenizer = tokenizer_of(name) if name in FAMILIES else tiny_tokenizer()
    options = eager_to_end(tokenizer, FAMILIES.get(name, FAMILIES["qwen3"]))
    with Engine(model(), tokenizer) as engine:
        named = engine.streams(HELLO, 3, tools=FORCED, tool_choice={"name": "mark"}, **options)
        required = engine.streams(HELLO, 2, tools=FORCED[1:], tool_choice="required", **options)
        bound = engine.streams(HELLO, 4, json_schema=PLACE, reason_first=True, **options)
        named, required, bound = ([stream.result() for stream in each] for each in (named, required, bound))
    for answer in named + required:
        assert (answer.finish_reason, answer.content) == ("stop", "") and answer.tool_calls, answer.text
        for call in answer.tool_calls:
            check_call(*call)
    assert all([call.name for call in answer.tool_calls] == ["mark"] for answer in named)
    assert all(json.loads(answer.content) in ({"x": True}, {"x": False}) for answer in bound)
    assert any(answer.reasoning for answer in named + required + bound) == (name in FAMILIES)


def test_without_reason_first_the_whole_text_follows_the_constraint():
    with Engine(model(), tokenizer_of("qwen3.5")) as engine:
        (answer,) = engine.generate(HELLO, regex="yes|no")
    assert answer.text == answer.content in ("yes", "no")


@pytest.mark.parametrize("first, content, calls", [("y", "yes", []), ("\n", "", [("now", "{}")])])
def test_with_tools_and_a_constraint_an_answer_is_a_call_or_a_value(first, content, calls):
    tokenizer = tokenizer_of("qwen3")
    options = {"template_options": {"enable_thinking": False}, "parallel_tool_calls": False, "temperature": 0}
    bias = {tokenizer.encode("y")[0]: 20, tokenizer.encode(first)[0]: 40}
    with Engine(model(), tokenizer) as engine:
        (answer,) = engine.generate(HELLO, tools=FORCED[1:], regex="yes", logit_bias=bias, **options)
    assert (answer.content, answer.tool_calls) == (content, calls)


def scripted_engine(name, *chunks):
    """Its model writes these, a token each, and then ends."""
    letters = "ABCDEFGH"[: len(chunks)]
    vocabulary = {dict(zip(letters, chunks, strict=True)).get(symbol, symbol): n for symbol, n in ID.items()}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = template_of(FAMILIES[name])
    return Engine(scripted_model(":", *letters, "</s>", max_position_embeddings=2048), tokenizer)


def test_a_stream_gives_events_and_its_answer_is_the_next_message():
    calls = FAMILIES["qwen3"].calls
    middle = calls.index("</tool_call>") + len("</tool_call>")
    chunks = "<thi", "nk>Hm.</th", "ink>\n\nWait.\n" + calls[:5], calls[5:50], calls[50:middle], calls[middle:]
    with scripted_engine("qwen3", *chunks) as engine:
        stream = engine.stream(HELLO, tools=TOOLS, temperature=0)
        kinds, answer = [event.kind for piece in stream for event in piece.events], stream.answer
        assert list(dict.fromkeys(kinds)) == ["reasoning", "content", "call", "arguments"]
        assert (answer.text, answer.reasoning, answer.content) == ("".join(chunks), "Hm.", "Wait.")
        assert [(name, json.loads(arguments)) for name, arguments in answer.tool_calls] == CALLS
        again = engine.tokenizer.decode(engine.tokenize([*HELLO, answer.message, says("tool", "Rain")], tools=TOOLS))
        assert "<think>Hm.</think>Wait." + calls.replace(">\n<tool_call>", "><tool_call>") in again

        (single,) = engine.generate(HELLO, tools=TOOLS, temperature=0, parallel_tool_calls=False)
        assert (single.finish_reason, single.tool_calls, len(single.tokens)) == ("stop", answer.tool_calls[:1], 5)
        (stopped,) = engine.generate(HELLO, tools=TOOLS, temperature=0, stop=["ait", "zz"])
        assert (stopped.content, stopped.stop_string) == ("W", "ait")


def test_a_call_in_unfinished_reasoning_is_not_made_if_the_answer_is_cut_off():
    with scripted_engine("qwen3", "<think>So ", FAMILIES["qwen3"].calls, " or?") as engine:
        cut, stopped, ended = (
            engine.generate(HELLO, tools=TOOLS, temperature=0, **more)[0]
            for more in ({"max_new_tokens": 2}, {"stop": "?"}, {})
        )
    assert not cut.tool_calls and not stopped.tool_calls and len(ended.tool_calls) == 2


def test_choices_have_the_seeds_that_follow_and_the_models_defaults_are_told():
    own = tiny_model(num_hidden_layers=1)
    own.generation_config.update(do_sample=True, temperature=0.6, top_k=0, top_p=0.9)
    with Engine(own, tiny_tokenizer()) as engine:
        assert engine.sampling_defaults == {"temperature": 0.6, "top_p": 0.9}
        choices = [stream.result().tokens for stream in engine.streams(["a", "b"], 2, seed=5, max_new_tokens=6)]
        alone = [engine.generate(p, seed=seed, max_new_tokens=6)[0].tokens for p in "ab" for seed in (5, 6)]
    assert choices == alone and choices[0] != choices[1]


def test_a_prompt_that_is_too_long_is_refused_with_its_counts():
    with Engine(model(), tiny_tokenizer(), cache_tokens=256) as engine:
        messages = [says("user", "a" * 300)]
        with pytest.raises(TooLongError) as refusal:
            engine.generate([HELLO, messages], fit_cache=True)
        error = refusal.value
        assert (error.prompt_tokens, error.limit, error.field) == (len(engine.tokenize(messages)), 256, "messages")
        (fitted,) = engine.generate([[5] * 250], max_new_tokens=1000, fit_cache=True, stop_tokens=[])
        assert (len(fitted.tokens), fitted.finish_reason) == (7, "length")


@pytest.mark.parametrize("context", [512, 1 << 15])
def test_a_hopeless_prompt_is_refused_before_it_is_all_tokenized(context):
    text = "a" * (1 << 21) + "\ud800"  # which would be refused otherwise
    with Engine(tiny_model(num_hidden_layers=1, max_position_embeddings=context), tiny_tokenizer()) as engine:
        for prompt in text, [says("user", [{"type": "text", "text": text}] * 2)]:
            with pytest.raises(TooLongError, match="characters") as refusal:
                engine.stream(prompt)
            assert refusal.value.prompt_tokens > refusal.value.limit == context


@pytest.mark.parametrize(
    "prompt, options, field",
    [
        ("a text", {"tools": TOOLS}, "tools"),
        ([says("user", [{"type": "input_audio"}])], {}, "messages"),
        (HELLO, {"tools": TOOLS, "tool_choice": "required", "stop": "x"}, "stop"),
        (HELLO, {"tools": [{"name": "f", "parameters": {"type": "string"}}], "tool_choice": "required"}, "tools"),
        (HELLO, {"tools": TOOLS, "json_schema": {"type": "thing"}}, "json_schema"),
        (HELLO, {"top_p": 2}, "top_p"),
    ],
)
def test_a_refusal_names_its_field(prompt, options, field):
    with Engine(model(), tokenizer_of("qwen3")) as engine, pytest.raises(InputError) as refusal:
        engine.stream(prompt, **options)
    assert refusal.value.field == field
