from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_models import ID, SYMBOLS, fallback_tokenizer

from tailbite.engine.stop_strings import StopStrings
from tailbite.engine.stream import Writer
from tailbite.engine.text import Detokenizer

TOKENIZER = fallback_tokenizer()


def streamed(prompt, answer):
    detokenizer = Detokenizer(TOKENIZER, prompt)
    return "".join(map(detokenizer.push, answer)) + detokenizer.flush()


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*"ab é語🙂\n", "[THINK]"]), max_size=14).map("".join), st.integers(0, 60))
def test_streamed_text_is_the_whole_text_wherever_the_prompt_ends(text, cut):
    tokens = TOKENIZER(text)["input_ids"]
    cut = 1 + cut % len(tokens)
    shown = max((text[:n] for n in range(len(text) + 1) if _starts(tokens[:cut], text[:n])), key=len)
    assert streamed(tokens[:cut], tokens[cut:]) == text[len(shown) :] * (cut < len(tokens))


def _starts(tokens, text):
    own = TOKENIZER(text)["input_ids"]
    return tokens[: len(own)] == own


@settings(max_examples=500)
@given(st.lists(st.integers(0, len(SYMBOLS) - 1), max_size=6), st.lists(st.integers(0, len(SYMBOLS) - 1), max_size=12))
def test_stray_bytes_lose_no_other_token_and_repeat_none(prompt, answer):
    whole = [token for token in answer if not SYMBOLS[token].startswith("<0x")]
    prompt = [ID["Q"], *prompt]
    text = streamed(prompt, answer)
    rest = iter(text)
    assert all(character in rest for token in whole for character in SYMBOLS[token])
    assert text.count("Q") <= sum(SYMBOLS[token] in ("Q", "<0x51>") for token in answer)


def test_a_replacement_character_in_the_prompt_is_not_repeated():
    for text in ("ab\ufffd", "ab\ufffd\ufffd\ufffd"):
        assert streamed(TOKENIZER(text)["input_ids"], [ID["c"], ID["d"]]) == "cd"


@settings(max_examples=200)
@given(st.text("a é語", min_size=1, max_size=24), st.text("a é語", min_size=1, max_size=3))
def test_the_token_that_completes_a_stop_string_is_seen_to_come(text, stop):
    tokens = TOKENIZER("Q" + text)["input_ids"][1:]
    request = SimpleNamespace(cached_tokens=0, scores=[], stop_tokens=(), written=0, min_new_tokens=0)
    writer, foreseen = Writer(1, Detokenizer(TOKENIZER, [ID["Q"]]), StopStrings([stop]), None), {}
    for place, token in enumerate([*tokens, None]):
        foreseen[place] = writer.before_end(tokens[place:])
        if token is None or writer.take(request, token, None):
            break
    assert all(foreseen[cut] == tokens[cut:place] for cut in range(1, place + 1))
