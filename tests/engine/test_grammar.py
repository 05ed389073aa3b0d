import json
import re
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scripted_models import fallback_tokenizer
from tiny_models import tiny_tokenizer

from tailbite.engine.grammar import LONGEST_CHAIN, Grammars, masks_of
from tailbite.engine.sampler import Draw, History, Sampler
from tailbite.engine.sampling import Sampling
from tailbite.errors import InputError

ENDS, VOCABULARY = {0, 2}, 333  # more than either tokenizer has
PET = {
    "$defs": {"kind": {"enum": ["cat", "dög"]}},
    "type": "object",
    "properties": {
        "kind": {"$ref": "#/$defs/kind"},
        "ages": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 30}, "maxItems": 3},
    },
    "required": ["kind", "ages"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=[tiny_tokenizer, fallback_tokenizer])
def tokenizer(request):
    return request.param()


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, VOCABULARY, ENDS)


def allowed(mask):
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())


def after(constraint, tokenizer, text):
    for token in tokenizer.encode(text, add_special_tokens=False):
        constraint.accept(token)
    return constraint


def answers(grammars, tokenizer, device, **form):
    """Of a model that likes all tokens alike."""
    sampler, logits = Sampler(device), torch.zeros(1, VOCABULARY, device=device)
    histories = [History(Sampling(seed=seed, top_k=100), array("i")) for seed in range(8)]
    running = {history: grammars.compile(**form) for history in histories}
    for _ in range(100):
        draws = [Draw(0, h, mask=mask) for h, mask in zip(running, masks_of(list(running.values())), strict=True)]
        for draw, chosen in zip(draws, sampler.choose(logits, draws).wait(), strict=True):
            running[draw.history].accept(chosen.token)
            if chosen.token in ENDS:
                del running[draw.history]
            else:
                assert chosen.token < len(tokenizer) and chosen.token not in tokenizer.added_tokens_decoder
                draw.history.tokens.append(chosen.token)
    assert not running
    return [tokenizer.decode(history.tokens.tolist()) for history in histories]


@pytest.mark.parametrize("schema", [PET, json.dumps(PET)], ids=["dict", "text"])
def test_answers_follow_a_schema(grammars, tokenizer, device, schema):
    pets = [json.loads(text) for text in answers(grammars, tokenizer, device, json_schema=schema)]
    assert {pet["kind"] for pet in pets} == {"cat", "dög"}
    assert all(len(pet) == 2 and len(pet["ages"]) <= 3 and set(pet["ages"]) <= set(range(31)) for pet in pets)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[a-c]{2,5}-[0-9]"}, r"[a-c]{2,5}-[0-9]"),
        ({"regex": r"\d[\d.]/\\d" + "\n"}, r"[0-9][0-9.]/\\d\n"),
        ({"regex": ""}, ""),
        ({"regex": "a<s>b</s>"}, "a<s>b</s>"),
        ({"regex": "(?s).{3}"}, "(?s).{3}"),
        ({"grammar": 'start: "x" DIGIT DIGIT?\nDIGIT: /[0-9]/'}, r"x\d\d?"),
        ({"grammar": 'start: "n=" %json {"enum": [1, 22]}'}, "n=(1|22)"),
        ({"grammar": 'root ::= ("yes" | "no") [!?]'}, "(yes|no)[!?]"),
    ],
)
def test_answers_follow_a_regex_or_grammar_in_ordinary_tokens(grammars, tokenizer, device, form, pattern):
    for text in answers(grammars, tokenizer, device, **form):
        assert re.fullmatch(pattern, text)


def test_a_complete_value_allows_only_the_end(grammars, tokenizer):
    texts = '{"a": [1, 2]}', '{"a":[1,2]}', '{"a": [1, 2]'
    masks = masks_of([after(grammars.compile(json_schema=True), tokenizer, text) for text in texts])
    assert allowed(masks[0]) == allowed(masks[1]) == ENDS and not allowed(masks[2]) & ENDS
    assert masks_of([]) == []


@pytest.mark.parametrize("text", ["{\n", '{"a":  ', '{"a": 1,  '])
def test_whitespace_is_bounded(grammars, tokenizer, text):
    schema = {"type": "object", "x-guidance": {"whitespace_pattern": r"\s+"}}
    with pytest.raises(InputError, match="cannot go on under its json_schema"):
        after(grammars.compile(json_schema=schema), tokenizer, text)


def test_a_failure_harms_only_its_own_constraint(grammars, tokenizer):
    with ThreadPoolExecutor(3) as pool:
        first, broken, last = pool.map(lambda regex: grammars.compile(regex=regex), ["a+", "b+", "c+"])
    before = masks_of([first, last])
    with pytest.raises(InputError, match="regex"):
        after(broken, tokenizer, "x")
    masks = masks_of([first, broken, last])
    assert list(map(allowed, masks)) == [allowed(before[0]), ENDS, allowed(before[1])]
    with pytest.raises(InputError, match="regex"):
        broken.accept(2)


def chain_of_rules(count):
    return "start: r0\n" + "".join(f'r{n}: "(" r{n + 1}\n' for n in range(count)) + f'r{count}: "a"'


def chain_of_references(count, depth):
    links = {str(n): nested(depth, {"$ref": f"#/$defs/{n + 1}"}) for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {}}}


def nested(depth, schema):
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def test_the_longest_chains_compile(grammars):
    grammars.compile(grammar=chain_of_rules(LONGEST_CHAIN - 2))
    grammars.compile(json_schema=chain_of_references(14, 60))


REFUSED = [
    ("json_schema", "{", "Expecting"),
    ("json_schema", "[]", "must be an object"),
    ("json_schema", False, "no value"),
    ("json_schema", {"type": "colour"}, "colour"),
    ("json_schema", {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
    ("json_schema", {"$ref": "#/missing"}, "missing"),
    ("json_schema", {"$ref": "#"}, ""),
    ("json_schema", {"const": float("nan")}, ""),
    ("json_schema", {"const": {1}}, "serializable"),
    ("json_schema", {"const": "a" * 2**18}, "limit is 262144"),
    ("json_schema", nested(64, {}), "more than 64 deep"),
    ("json_schema", "[" * 100_000, "too deeply"),
    ("json_schema", chain_of_references(100, 20), "limit is 1000"),
    ("json_schema", {"maxItems": 10**9}, "limit is 10000"),
    ("json_schema", {"properties": dict.fromkeys(map(str, range(2001)), True)}, "limit is 2000"),
    ("regex", "(", "invalid regex"),
    ("regex", "a(?=b)", "look"),
    ("regex", r"[^\s\S]", ""),
    ("regex", "\ud800", "surrogates"),
    ("regex", "a?" * 5000, "limit is 8192"),
    ("regex", 5, "must be a string"),
    ("grammar", "", "start:"),
    ("grammar", "start: missing", "missing"),
    ("grammar", chain_of_rules(5000), "limit is 1000"),
    ("grammar", 'start: %json {"minItems": 100000000}', "limit is 10000"),
    ("grammar", "root ::= " + "(" * 9999 + '"a"' + ")" * 9999, "too deeply"),
]


@pytest.mark.parametrize(("option", "source", "reason"), REFUSED, ids=range(len(REFUSED)))
def test_a_bad_one_is_refused_by_name(grammars, option, source, reason):
    with pytest.raises(InputError, match=f"^{option} cannot be used: .*{reason}.*$"):
        grammars.compile(**{option: source})


def test_one_form_and_an_end_token_are_needed(grammars, tokenizer):
    for forms in {}, {"regex": "a", "json_schema": True}:
        with pytest.raises(InputError, match="give one of"):
            grammars.compile(**forms)
    with pytest.raises(InputError, match="end token"):
        Grammars(tokenizer, VOCABULARY, ())
