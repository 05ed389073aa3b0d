"""What the user gives reaches the model, and what the model writes reaches the user."""

import io
import json
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
from scripted_models import ID, bytes_of, fallback_tokenizer, scripted_model, write_scripted


def prompt_tokens(err):
    return [int(count) for count in re.findall(r"(\d+) prompt tokens", err)]


def test_special_tokens_that_do_not_end_the_answer_stay(command, tmp_path, monkeypatch):
    write_scripted(tmp_path, "!", "[THINK]", "t", "[/THINK]", "A", "</s>")
    assert command("generate", tmp_path, "--prompt", "a")[1] == "[THINK]t[/THINK]A\n"
    seen, usual = [], type(fallback_tokenizer()).apply_chat_template
    spy = lambda self, messages, **options: (seen.append(messages), usual(self, messages, **options))[1]  # noqa: E731
    monkeypatch.setattr(type(fallback_tokenizer()), "apply_chat_template", spy)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    assert command("chat", tmp_path, "--temperature", 0)[1] == "[THINK]t[/THINK]A\n" * 2
    assert any({"role": "assistant", "content": "[THINK]t[/THINK]A"} in messages for messages in seen)


def test_bytes_after_a_prompt_that_ends_in_bytes(command, tmp_path):
    write_scripted(tmp_path, *bytes_of("本")[-1:], *bytes_of("語🙂"), "!", "</s>")
    assert command("generate", tmp_path, "--raw", "--prompt", "日本")[1] == "語🙂!\n"


@pytest.mark.parametrize("place", ["config", "template"])
def test_the_answer_ends_wherever_its_end_is_named(command, tmp_path, place):
    template = "{% for m in messages %}{{ m.content }}<turn>{% endfor %}{% if add_generation_prompt %}!{% endif %}"
    options = {"eos_token_id": [2, ID["<turn>"]]} if place == "config" else {"tokenizer": fallback_tokenizer(template)}
    write_scripted(tmp_path, "!", "A", "<turn>", **options)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5}')
    assert command("generate", tmp_path, "--prompt", "a")[1] == "A\n"


@pytest.mark.parametrize("stale", [None, ID["B"]])
def test_an_end_token_that_is_ordinary_text_is_not_taken_from_the_configuration(command, tmp_path, stale):
    write_scripted(tmp_path, "!", "A", "B", "C", "<turn>", eos_token_id=stale)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ID["<turn>"]}))
    assert command("generate", tmp_path, "--prompt", "a")[1] == "ABC\n"


def test_the_models_stop_strings_end_the_answer(command, tmp_path):
    write_scripted(tmp_path, "!", "A", "B", "C")
    (tmp_path / "generation_config.json").write_text('{"stop_strings": ["BC"]}')
    assert command("generate", tmp_path, "--prompt", "a")[1] == "A\n"


@pytest.mark.parametrize("content", ["{% for c in m.content %}{{ c['text'] }}{% endfor %}", "{{ m.content | upper }}"])
def test_templates_that_take_parts_or_change_case(command, tmp_path, content):
    template = "{% for m in messages %}" + content + "{% endfor %}"
    write_scripted(tmp_path, "Q", "A", "</s>", tokenizer=fallback_tokenizer(template))
    assert command("generate", tmp_path, "--prompt", "Q")[1] == "A\n"


def test_a_message_that_the_template_leaves_out_is_named(command, tmp_path):
    template = "{% for m in messages %}{% if m.role in ('user', 'assistant') %}{{ m.content }}{% endif %}{% endfor %}!"
    write_scripted(tmp_path, tokenizer=fallback_tokenizer(template))
    for arguments in (["generate", tmp_path, "--prompt", "Answer"], ["chat", tmp_path]):
        status, out, err = command(*arguments, "--system", "Answer")
        assert (status, out, err.count("\n")) == (1, "", 1) and "the system message" in err


def test_a_prompt_from_standard_input(command, tmp_path, monkeypatch):
    write_scripted(tmp_path, "c", "A", "</s>")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfa\r\nb\r\nc"), "latin-1", newline=""))
    _, out, err = command("generate", tmp_path, "--raw", "--prompt", "-")
    assert (out, prompt_tokens(err)) == ("A\n", [6])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("ab".encode("utf-16"))))
    assert "send UTF-8" in command("generate", tmp_path, "--prompt", "-")[2]


@pytest.mark.parametrize(("prompt", "around"), [("<s>ab", "<s> $A"), ("ab", "<s> $A"), ("ab", "<s> $A </s>")])
def test_a_raw_prompt_has_one_bos_and_no_end(command, tmp_path, prompt, around):
    write_scripted(tmp_path, "b", "A", "</s>", tokenizer=fallback_tokenizer(around=around))
    _, out, err = command("generate", tmp_path, "--raw", "--prompt", prompt)
    assert (out, prompt_tokens(err)) == ("A\n", [3])


def test_every_row_of_an_evaluation_starts_with_bos(command, tmp_path):
    model = scripted_model()
    attention = model.model.layers[0].self_attn
    for layer in (attention.q_proj, attention.v_proj, attention.o_proj, model.lm_head):
        layer.weight.zero_()
    attention.v_proj.weight[0, ID["<s>"]], attention.o_proj.weight[-1, 0], model.lm_head.weight[ID["a"], -1] = 9, 9, 2
    model.save_pretrained(tmp_path)  # it predicts a only where it sees <s>
    fallback_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text").write_text("a" * 200)
    options = ["--text", tmp_path / "text", "--rows", 4, "--length", 32, "--json"]
    found = json.loads(command("eval", tmp_path, "--reference", tmp_path, *options)[1])
    assert found["perplexity"] == pytest.approx(1, abs=1e-3)


def test_help_and_a_wrong_option_need_no_torch():
    program = """
import contextlib, sys
from tailbite.cli import main
for arguments in (["--help"], ["--version"], ["generate", "--help"], ["quantize", "m", "--colour"], ["chat"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not {"torch", "transformers", "numpy"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="watches the libraries that the process has mapped")
def test_ctrl_c_while_torch_is_imported(tmp_path):
    arguments = [sys.executable, "-m", "tailbite", "generate", write_scripted(tmp_path), "--prompt", "a"]
    process = psutil.Popen(arguments, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    while not any("libtorch" in each.path for each in process.memory_maps()):
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert (process.stderr.read(), process.wait()) == (b"", 130)


def test_a_command_ends_with_no_report_of_leaks(tmp_path):
    """Triton 3.9 lists the objects that are still frozen when Python ends."""
    program = (
        "import atexit, gc, tailbite.cli; atexit.register(lambda: print(gc.get_freeze_count())); tailbite.cli.main()"
    )
    arguments = "generate", write_scripted(tmp_path), "--prompt", "a", "--max-new-tokens", "1"
    ended = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True)
    assert "leaked" not in ended.stderr
    assert ended.stdout.splitlines()[-1] == "0"
