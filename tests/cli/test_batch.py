"""`generate --batch`."""

import io
import json

import pytest
from scripted_models import ID, write_scripted

import tailbite
from tailbite.cli import batch
from tailbite.cli.output import printable


@pytest.fixture
def lines(tmp_path):
    def write(*rows):
        texts = (row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows)
        (tmp_path / "prompts.jsonl").write_bytes(b"\n".join(texts))
        return "--batch", tmp_path / "prompts.jsonl"

    return write


def results(out):
    return [json.loads(line) for line in out.splitlines()]


def test_each_line_gets_the_answer_that_it_would_get_alone(command, original, lines):
    rows = [{"prompt": "Why?"}, {"prompt": "How?", "system": "Be brief."}, {"prompt": "Once", "raw": True}]
    alone = [["--prompt", "Why?"], ["--prompt", "How?", "--system", "Be brief."], ["--prompt", "Once", "--raw"]]
    rows.append({"messages": [{"role": "user", "content": "Why?"}], "temperature": 1, "seed": 5})
    alone.append(["--prompt", "Why?", "--temperature", 1, "--seed", 5])
    usual = "generate", original, "--max-new-tokens", 8
    status, out, err = command(*usual, *lines(*rows))
    assert status == 0 and "4 prompts" in err and out.isascii()
    for result, options in zip(results(out), alone, strict=True):
        assert printable(result["text"]) + "\n" == command(*usual, *options)[1]


def test_results_name_their_lines_as_people_save_them(command, tmp_path, monkeypatch):
    write_scripted(tmp_path, "!", "[THINK]", "t", "[/THINK]", "A", "B", "</s>")
    rows = {"id": "x", "prompt": "a", "stop": None}, {"prompt": "a", "logit_bias": {ID["C"]: 100}, "max_new_tokens": 2}
    saved = "\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig") + b"\r\n \r\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(saved)))
    status, out, err = command("generate", tmp_path, "--batch", "-", "--stop", "B")
    first = {"line": 1, "id": "x", "text": "A", "reasoning": "t", "finish_reason": "stop", "new_tokens": 5}
    second = {"line": 3, "text": "CC", "finish_reason": "length", "new_tokens": 2}
    assert (status, results(out)) == (0, [each | {"prompt_tokens": 9} for each in (first, second)])
    assert "2 prompts (1 cut short)" in err


@pytest.mark.parametrize("to_file", [True, False])
def test_a_bar_is_drawn_only_where_results_cannot_run_into_it(command, tmp_path, lines, monkeypatch, to_file):
    write_scripted(tmp_path, "!", "A", "</s>")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", screen := type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    with (tmp_path / "out").open("w") as file:
        monkeypatch.setattr("sys.stdout", file if to_file else io.StringIO())
        assert command("generate", tmp_path, *lines(*[{"prompt": "a"}] * 3))[0] == 0
    assert ("\x1b[" in screen.getvalue()) == to_file
    assert len(results((tmp_path / "out").read_text())) == 3 * to_file


def test_one_seed_repeats_the_batch_but_not_a_line(command, original, lines):
    arguments = "generate", original, *lines(*[{"prompt": "Hi"}] * 3), "--temperature", 1, "--seed", 0
    first, second = (command(*arguments, "--max-new-tokens", 6)[1] for _ in range(2))
    assert first == second and len({result["text"] for result in results(first)}) == 3


def test_lines_pass_a_slow_one_up_to_a_limit_and_come_out_in_order(command, tmp_path, lines, monkeypatch):
    write_scripted(tmp_path)
    streams, unfinished, passing, written, real = [], [], [], [], tailbite.Engine.stream

    def stream(engine, prompt, **options):
        streams.append(real(engine, prompt, **options))
        unfinished.append(sum(each.answer.finish_reason is None for each in streams))
        passing.append(streams[0].answer.finish_reason is None)
        written.append(out.getvalue().count("\n"))
        return streams[-1]

    monkeypatch.setattr(tailbite.Engine, "stream", stream)
    monkeypatch.setattr(batch, "_MOST_HELD", 10)
    monkeypatch.setattr("sys.stdout", out := io.StringIO())
    rows = [{"prompt": "a", "max_new_tokens": 400}, *[{"prompt": "b", "max_new_tokens": 2}] * 29]
    assert command("generate", tmp_path, *lines(*rows), "--max-batch", 2)[0] == 0
    assert [result["line"] for result in results(out.getvalue())] == list(range(1, 31))
    assert 1 < max(unfinished) <= 4 and 4 < sum(passing) <= 10
    assert all(started - count < 10 for started, count in enumerate(written))


def test_a_line_that_fails_while_running_spares_the_others(command, tmp_path, lines, monkeypatch):
    write_scripted(tmp_path, "!", "A", "</s>")
    real = tailbite.Engine.stream

    def stream(engine, prompt, **options):
        if prompt[-1]["content"] == "b":
            options |= {"stop_tokens": list(ID.values()), "min_new_tokens": 1}  # no token is left
        return real(engine, prompt, **options)

    monkeypatch.setattr(tailbite.Engine, "stream", stream)
    status, out, err = command("generate", tmp_path, *lines(*({"prompt": text} for text in "abc")))
    first, second, third = results(out)
    assert first["text"] == third["text"] == "A" and "text" not in second and "no token" in second["error"]
    assert status == 1 and "1 of 3 prompts failed" in err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b'{"prompt": "a",}', "not valid JSON"),
        (b"[", "one whole object on each line"),
        (b'{"prompt": "\xe9"}', "UTF-8"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * 2**23 + b"{}", "more than 8388608 characters"),
        ("a", "must be an object"),
        ({"prompt": "a", "max_tokens": 5}, "no key 'max_tokens'"),
        ({"prompt": 5}, "prompt must be a string"),
        ({"prompt": " "}, "empty"),
        ({"prompt": "\ud800"}, "not valid text"),
        ({"prompt": "a" * 5000}, "4096"),
        ({"id": 1}, 'either "prompt" or "messages"'),
        ({"prompt": "a", "id": [1]}, "id must be"),
        ({"messages": []}, "empty"),
        ({"messages": ["a"]}, "messages must be"),
        ({"messages": [{"content": "a"}]}, "role"),
        ({"prompt": "a", "raw": "no"}, "true or false"),
        ({"prompt": "a", "top_p": 0}, "top_p"),
        ({"prompt": "a", "logit_bias": {"cat": 1}}, "logit_bias"),
        ({"prompt": "a", "json_schema": {"type": "colour"}}, "json_schema"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_line_is_named_before_loading(refusal, lines, row, message):
    err = refusal(*lines({"prompt": "a"}, b"", row))
    assert "line 3 of" in err and message in err


def test_several_bad_lines_are_listed_and_a_bad_option_blames_none(refusal, lines):
    assert refusal(*lines({}, {"prompt": "a"}, {}, {})).endswith("Other bad lines: 3, 4\n")
    assert refusal(*lines(*[{}] * 50)).endswith("10, 11 and perhaps more\n")
    assert "line" not in refusal(*lines({"prompt": "a"}), "--stop", "")
    assert "is empty" in refusal(*lines(b"", b" "))
