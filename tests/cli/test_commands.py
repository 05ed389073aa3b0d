import io
import itertools
import json
import re
import shutil
import signal

import pytest
import torch
from exl3_checkpoints import edit_config, edit_tensors, write_exl3
from scripted_models import write_scripted
from tiny_models import tiny_tokenizer

import tailbite
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.loading import weight_bytes
from tailbite.cli import session
from tailbite.cli.output import printable
from tailbite.evaluate import fit


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def test_generate_prints_the_answer_and_reports_apart(command, original, device):
    options = ["--cache-bits", 4, "--max-new-tokens", 12, "--device", device]
    status, out, err = command("generate", original, "--prompt", "Why?", *options)
    model, tokenizer = tailbite.load(original, device=device), tiny_tokenizer()
    ids = tokenizer("<s>user\nWhy?</s>\n<s>assistant\n", return_tensors="pt")["input_ids"]
    steps = tailbite.generate(model, ids, cache=tailbite.KVCache(model, bits=4), max_new_tokens=12, temperature=0)
    assert (status, out) == (0, printable(tokenizer.decode(torch.cat(list(steps))).removesuffix("</s>")) + "\n")
    assert "tokens/s" in err and "memory" in err


def test_raw_prompts_and_models_without_a_template(command, folder, prompts):
    command("generate", folder, "--prompt", "one", "--raw", "--max-new-tokens", 1)
    (folder / "chat_template.jinja").unlink()
    command("generate", folder, "--prompt", "two", "--max-new-tokens", 1)
    assert prompts == ["one", "two"]
    assert "no chat template" in command("chat", folder)[2]


def test_chat_keeps_the_conversation_until_reset(command, original, prompts, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffone\r\n\ntwo\n/reset\nthree\n/exit\nfour\n"))
    status, _, _ = command("chat", original, "--cache-bits", "8,4", "--max-new-tokens", 2, "--system", "Be brief.")
    opening = "<s>system\nBe brief.</s>\n<s>user\n"
    assert status == 0
    assert prompts[0] == f"{opening}one</s>\n<s>assistant\n"
    assert prompts[1].startswith(prompts[0]) and prompts[1].endswith("two</s>\n<s>assistant\n")
    assert prompts[2:] == [f"{opening}three</s>\n<s>assistant\n"]


def test_ctrl_c_ends_an_answer_and_not_the_chat(command, tmp_path, monkeypatch, device):
    endless = write_scripted(tmp_path)
    calls, real, handler = itertools.count(), session.say, signal.getsignal(signal.SIGINT)

    def say(*arguments, **options):
        real(*arguments, **options)
        if next(calls) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(session, "say", say)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n"))
    status, _, err = command("chat", endless, "--temperature", 0, "--max-new-tokens", 500, "--device", device)
    (_, first), (computed, second) = re.findall(r"(\d+) prompt tokens .*?; (\d+) new", err)
    assert (status, second) == (0, "500") and 3 <= int(first) < 500
    assert int(computed) <= len("assistant:zzz.user:two.\n!")  # three tokens were shown, and the first turn is cached
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_long_prompt_is_refused_before_any_weight_is_read(command, original, monkeypatch):
    monkeypatch.setattr("tailbite.checkpoint.loading.load", None)
    status, _, err = command("generate", original, "--raw", "--prompt", "a" * 5000)
    assert status == 1 and "5000 tokens" in err and "4096" in err


@pytest.mark.parametrize("text", ['{"eos_token_id": "2"}', '{"eos_token_id": [[2]]}', "[" * 100_000], ids=len)
def test_bad_generation_settings_give_one_line(command, folder, text):
    (folder / "generation_config.json").write_text(text)
    status, _, err = command("generate", folder, "--prompt", "Hi")
    assert (status, err.count("\n")) == (1, 1) and "generation_config.json" in err


def test_an_unknown_home_and_a_full_memory_give_one_line(command, original, monkeypatch):
    assert "no model at" in command("inspect", "~no-such-user/a/b")[2]
    monkeypatch.setattr("tailbite.checkpoint.summary.summarize", lambda _: torch.empty(1 << 60, dtype=torch.uint8))
    assert "out of main memory" in command("inspect", original)[2]


def test_eval(command, original, tmp_path):
    (tmp_path / "text").write_text("Some text. " * 10)
    arguments = ["eval", original, "--reference", original, "--text", tmp_path / "text", "--rows", 2, "--length", 50]
    same = json.loads(command(*arguments, "--json")[1])
    assert (same["kl"], same["top1_agreement"], same["perplexity"]) == (0, 1, same["reference_perplexity"])
    assert json.loads(command(*arguments, "--json", "--cache-bits", 4)[1])["kl"] > 0
    assert "100.00%" in command(*arguments)[1]


def test_inspect(command, original):
    summary = json.loads(command("inspect", original, "--json")[1])
    assert (summary["bits"], summary["head_bits"], summary["codebooks"]) == (4, 4, ["mul1"])
    assert len(summary["layers"]) == 2 * 7 + 1
    assert summary["stored_bits"] > 4 * 7 / 6  # keys and values are padded from 64 to 128
    assert ["self_attn.k_proj", "128", "x", "64", "4", "(2)"] in [
        line.split()[:6] for line in command("inspect", original)[1].splitlines()
    ]


def test_inspect_says_when_nothing_fits(command, original):
    assert "None of these fits 1.0 GB" in command("inspect", original, "--memory", "1GB")[1]
    assert "The longest context that fits 2.0 GB" in command("inspect", original, "--memory", "2GB")[1]


@pytest.mark.parametrize(("work", "runs"), [(10**9, False), (0, True)])
def test_inspect_offers_the_host_only_with_room_for_a_context(command, tmp_path, monkeypatch, work, runs):
    write_exl3(tmp_path, "qwen3_moe", num_hidden_layers=4)
    memory = 10**6 + weight_bytes(Checkpoint(tmp_path), torch.bfloat16) - 1
    monkeypatch.setattr(fit, "_LIBRARY_BYTES", 10**6)
    monkeypatch.setattr(fit, "WORK_BYTES", work)
    monkeypatch.setattr(fit.Hollow, "cache_bytes", lambda _, bits, tokens: tokens)  # in scale with so small a model
    out = command("inspect", tmp_path, "--memory", f"{memory}B")[1]
    assert ("These run" in out, "not even with their experts on the host" in out) == (runs, not runs)


def test_eval_tells_a_log_how_far_it_is(command, original, tmp_path, monkeypatch):
    monkeypatch.setattr("tailbite.cli.meter.monotonic", itertools.count(step=10).__next__)
    (tmp_path / "text").write_text("Some text. " * 20)
    err = command("eval", original, "--reference", original, "--text", tmp_path / "text", "--rows", 2, "--length", 8)[2]
    assert err == "Evaluating: 50%, 0:10 left\nEvaluating: done in 0:20\n"


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])


@pytest.mark.parametrize("name", ["generate", "chat", "eval", "inspect"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no model at"),
        (truncate, "truncated"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "JSON"),
        (lambda folder: edit_config(folder, model_type="vit"), "not a causal language model"),
        (lambda folder: edit_config(folder, hidden_size="wide"), "config.json"),
        (lambda folder: edit_config(folder, hidden_act="unheard"), "config.json"),
        (lambda folder: edit_config(folder, hidden_size=256), "shape"),
        (lambda folder: edit_tensors(folder, lambda tensors: tensors.pop("lm_head.svh")), "lm_head.svh"),
    ],
)
def test_a_bad_model_gives_one_line(command, folder, tmp_path, name, damage, message):
    damage(folder)
    (tmp_path / "text").write_text("Some text.")
    extra = {
        "generate": ["--prompt", "Hi"],
        "eval": ["--reference", folder, "--text", tmp_path / "text", "--rows", 1, "--length", 4],
    }
    status, out, err = command(name, folder, *extra.get(name, []))
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cache-bits", "9"], "cache bits"),
        (["--cache-bits", "4", "--cache-tokens", "8"], "cache holds 8 tokens"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--temperature", "-1"], "temperature"),
        (["--max-new-tokens", "many"], "--max-new-tokens"),
        (["--prompt", " "], "empty"),
        (["--prompt", "\udcff"], "not valid text"),
        (["--colour\x1b[2J"], "--colour"),
    ],
)
def test_a_bad_option_gives_one_line(command, original, options, message):
    status, out, err = command("generate", original, "--prompt", "Hi", *options)
    assert status and (out, err.count("\n")) == ("", 1)
    assert message in err and "\x1b" not in err


def test_text_stays_text():
    assert printable("[bold]a\x1b]0;title\x07\x9b2J\r\n\té") == "[bold]a]0;title2J\n\té"


def test_help_and_version(command):
    assert all(name in command()[1] for name in ("quantize", "generate", "chat", "eval", "inspect"))
    assert "...\n" not in command()[1].partition("Commands:")[2]  # no summary is cut short
    assert command("--version")[:2] == (0, f"tailbite {tailbite.__version__}\n")
