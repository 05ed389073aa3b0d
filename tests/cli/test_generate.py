"""The inputs and options of `generate`."""

import io
import json

import pytest
from scripted_models import ID, fallback_tokenizer, write_scripted

from tailbite.cli.output import printable

SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
SCHEMA["additionalProperties"] = False
SWITCHED = "{% for m in messages %}{{ m.content }}</s>{% endfor %}{{ 'n' if enable_thinking is false else 'y' }}"


def test_files_follow_the_prompt(command, original, prompts, tmp_path, monkeypatch):
    (tmp_path / "one").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("piped"))
    usual = "generate", original, "--raw", "--max-new-tokens", 1
    command(*usual, "--file", tmp_path / "one")
    command(*usual, "--prompt", "Compare:", "--file", tmp_path / "one", "--file", "-")
    assert prompts == ["a\nb\n", "Compare:\n\na\nb\n\npiped"]


def test_a_files_outer_blank_lines_do_not_change_the_message(command, original, prompts, tmp_path):
    for content in b" a\n b", b"\r\n a\r\n b\r\n \r\n":
        (tmp_path / "text").write_bytes(content)
        command("generate", original, "--file", tmp_path / "text", "--max-new-tokens", 1)
    assert prompts[0] == prompts[1] and " a\n b" in prompts[0]


def test_standard_input_is_read_only_where_a_dash_asks(command, original, monkeypatch):
    monkeypatch.setattr("sys.stdin", piped := io.StringIO("not for this command"))
    assert command("generate", original, "--prompt", "Hi", "--max-new-tokens", 1)[0] == 0
    assert command("generate", original)[0] == 2
    assert command("generate", original, "--prompt", "-", "--file", "-")[0] == 2
    assert piped.tell() == 0


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("--file", None, "No such file"),
        ("--file", b" \n", "is empty"),
        ("--file", "é".encode("latin-1"), "UTF-8"),
        ("--file", "text".encode("utf-16-le"), "UTF-8"),
        ("--file", b"a" * (2**23 + 1), "more than 8388608 characters"),
        ("--image", None, "No such file"),
        ("--image", b"%PDF-1.7", "given[2J: the image is none of PNG"),
        ("--json-schema", b'{\n"type": }', "line 2, column 9"),
        ("--json-schema", b"[" * 100_000, "nested too deeply"),
        ("--json-schema", b"null", "must hold a JSON schema"),
        ("--json-schema", b'{"type": "colour"}', "json_schema cannot be used"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_file_is_named_before_loading(refusal, tmp_path, option, content, message):
    if content is not None:
        (tmp_path / "given\x1b[2J").write_bytes(content)
    assert message in refusal("--prompt", "Hi", option, tmp_path / "given\x1b[2J")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--logit-bias", "cat=1"], "13=-2.5"),
        (["--logit-bias", "99999=1"], "outside the model's"),
        (["--min-p", 2], "min_p"),
        (["--stop", ""], "stop must be"),
        (["--min-new-tokens", 300], "min_new_tokens"),
        (["--raw", "--no-thinking"], "leave out --raw"),
        (["--raw", "--system", "Be brief."], "leave out --raw"),
    ],
)
def test_a_bad_option_is_named_before_loading(refusal, options, message):
    assert message in refusal("--prompt", "Hi", *options)


def test_images_reach_the_model_in_their_order(command, seeing, asked, tmp_path):
    red, blue = files = [seeing / name for name in ("red.png", "blue.png")]
    usual = "generate", seeing, "--max-new-tokens", 4
    status, out, _ = command(*usual, "--prompt", "Which?", "--image", red, "--image", blue)
    assert status == 0 and asked == [[[file.read_bytes() for file in files]]]
    (tmp_path / "batch").write_text(json.dumps({"prompt": "Which?", "images": list(map(str, files))}))
    assert printable(json.loads(command(*usual, "--batch", tmp_path / "batch")[1])["text"]) + "\n" == out
    assert asked[1] == asked[0]


def test_an_image_for_a_text_model_is_refused_before_loading(refusal, seeing):
    assert "no tower for images" in refusal("--prompt", "Hi", "--image", seeing / "red.png")


def test_a_schema_gives_json_or_a_failure(command, original, tmp_path):
    (tmp_path / "schema").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    arguments = "generate", original, "--prompt", "Sure?", "--json-schema", tmp_path / "schema"
    status, out, _ = command(*arguments)
    assert status == 0 and json.loads(out) in ({"sure": True}, {"sure": False})
    status, _, err = command(*arguments, "--max-new-tokens", 3)
    assert status == 1 and "raise --max-new-tokens" in err


def test_thinking_stays_out_of_the_json(command, tmp_path):
    write_scripted(tmp_path, "!", "[THINK]", "t", "[/THINK]")
    (tmp_path / "schema").write_text('{"const": "sure"}')
    status, out, err = command("generate", tmp_path, "--prompt", "a", "--json-schema", tmp_path / "schema")
    assert (status, out) == (0, '"sure"\n') and err.startswith("Thinking:\nt\n")


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ([], "ABCD"),
        (["--stop", "x", "--stop", "CD"], "AB"),
        (["--logit-bias", f"{ID['C']}=100", "--max-new-tokens", 2], "CC"),
        (["--logit-bias", f"{ID['C']}=50", "--presence-penalty", 100], "CD"),
        (["--logit-bias", f"{ID['D']}=1", "--min-new-tokens", 5], "ABCDD"),
        (["--temperature", 50, "--min-p", 1], "ABCD"),
    ],
)
def test_stops_and_samplers_shape_the_answer(command, tmp_path, options, answer):
    write_scripted(tmp_path, "!", "A", "B", "C", "D", "</s>")
    assert command("generate", tmp_path, "--prompt", "a", *options)[1] == answer + "\n"


def test_the_switch_for_thinking_reaches_the_template(command, original, tmp_path):
    write_scripted(tmp_path, "y", "Y", "</s>", "n", "N", "</s>", tokenizer=fallback_tokenizer(SWITCHED))
    results = [
        command("generate", tmp_path, "--prompt", "a", *flag) for flag in ([], ["--thinking"], ["--no-thinking"])
    ]
    assert [(out, "no switch" in err) for _, out, err in results] == [("Y\n", False), ("Y\n", False), ("N\n", False)]
    assert "no switch" in command("generate", original, "--prompt", "a", "--no-thinking", "--max-new-tokens", 1)[2]
