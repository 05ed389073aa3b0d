"""The docs' examples run, on tiny models in place of the ones that they name, and give what the text says they do."""

import io
import json
import re
import runpy
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from exl3_checkpoints import write_exl3
from tiny_models import tiny_tokenizer, write_tiny_model

import tailbite
from tailbite.bench import SUITES
from tailbite.engine.intake import Options
from tailbite.engine.sampling import Sampling

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


def examples(name):
    return re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL)


def links(name):
    """Each relative link's file and anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[name])
    return [(((ROOT / name).parent / file).resolve() if file else ROOT / name, anchor) for file, anchor in found]


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def one_query(q, keys, values):
    """The output and the LSE of q [heads, size] over keys and values [tokens, key heads, size]."""
    keys, values = (each.float().repeat_interleave(len(q) // each.shape[1], 1) for each in (keys, values))
    scores = torch.einsum("hd,thd->ht", q.float(), keys) * q.shape[1] ** -0.5
    return torch.einsum("ht,thd->hd", scores.softmax(1), values), scores.logsumexp(1)


def check_engine(answers, texts, stream, reply, record, short, asked, **_):
    assert texts == [answer.text for answer in answers] and all(0 < len(answer.tokens) <= 16 for answer in answers)
    assert stream.answer.finish_reason in ("stop", "length") and "\n\n" not in stream.answer.text
    assert 0 < reply.cached_tokens < reply.prompt_tokens
    assert record.keys() == {"colour", "sure"} and record["colour"] in ("blue", "grey")
    assert [call.name for call in asked.tool_calls] == ["weather"] and asked.finish_reason == "stop"
    assert (len(short.tokens), short.finish_reason) == (4, "length")


def check_generate(tokens, cache, inputs, **_):
    assert tokens and cache.get_seq_length() == inputs["input_ids"].shape[1] + len(tokens) - 1


def check_kv_cache(cache, input_ids, **_):
    assert cache.batch_size == 2 and input_ids.shape[1] <= cache.get_seq_length() < input_ids.shape[1] + 8


def check_attention(q, k, v, out, lse, **_):
    for row, tokens in enumerate([slice(32), slice(32, 40)]):
        expected, expected_lse = one_query(q[row], k[tokens], v[tokens])
        assert error(out[row], expected) < 0.2 and error(lse[row], expected_lse) < 0.05  # the pages have 4 bits


def check_flashinfer(q, cache, out, lse, **_):
    for row, (pages, length) in enumerate([([5, 0], 17), ([3], 16)]):
        expected, expected_lse = one_query(q[row], *(cache[pages, side].flatten(0, 1)[:length] for side in (0, 1)))
        assert error(out[row], expected) < 0.01 and error(lse[row].exp2(), expected_lse.exp()) < 0.01


def check_linear(y, **_):
    assert y.shape == (3, 128) and 0.5 < y.std() < 2


def check_models(model, **_):
    tokens = torch.tensor([[1, 2, 3]])
    assert isinstance(model.lm_head, tailbite.TrellisLinear)
    assert error(model(tokens).logits, tailbite.load("smol", device="cpu")(tokens).logits) < 0.05


def check_quantize(report, **_):
    assert report.bits == 4 and report.layers and all(0 < layer.error < 0.05 for layer in report.layers)
    assert isinstance(tailbite.load("smol").lm_head, tailbite.TrellisLinear)


def check_deepseek_v4(out, cache, rows, gathered, **_):
    assert out.shape == (2, 1, 64) and list(cache.lengths) == [151, 0]
    assert error(gathered[0], rows) < 0.05


def check_sparse_attention(chosen, out, **_):
    assert (chosen >= 0).sum(1).tolist() == [512, 300] and out.shape == (2, 64, 512) and out.any()


# Each is given the names that its page's examples leave behind. A new page with examples needs one too.
CHECKS = {
    "docs/guides/python.md": check_engine,
    "docs/reference/attention.md": check_attention,
    "docs/reference/deepseek-v4-kernels.md": check_sparse_attention,
    "docs/reference/deepseek-v4.md": check_deepseek_v4,
    "docs/reference/flashinfer.md": check_flashinfer,
    "docs/reference/kv-cache.md": check_kv_cache,
    "docs/reference/linear.md": check_linear,
    "docs/reference/models.md": check_models,
    "docs/reference/python.md": check_generate,
    "docs/reference/quantize.md": check_quantize,
}


@pytest.mark.parametrize("name", list(filter(examples, PAGES)))
def test_the_examples_of_a_page_run_in_order(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "tailbite.quantize(" in "".join(examples(name)):
        write_tiny_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", "llama", num_hidden_layers=1)
    else:
        write_exl3(tmp_path / "smol")
    torch.manual_seed(0)
    names = {}
    for example in examples(name):
        exec(example, names)
    assert all(value.float().isfinite().all() for value in names.values() if isinstance(value, torch.Tensor))
    with torch.no_grad():
        CHECKS[name](**names)


@pytest.mark.parametrize("name", PAGES)
def test_links_name_a_file_and_a_heading(name):
    for target, anchor in links(name):
        assert target.exists(), target
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_links_to_every_page():
    assert {(ROOT / name).resolve() for name in PAGES} <= {target.resolve() for target, _ in links("README.md")}


def test_the_reference_has_every_public_name_option_and_suite():
    options = {field.name for kind in (Options, Sampling) for field in fields(kind)} - {"dry_breakers"}
    for page, names in ("python", {*tailbite.__all__, *options}), ("benchmarks", SUITES.keys()):
        assert not names - set(re.findall(r"`(?:tailbite bench )?([\w-]+)", PAGES[f"docs/reference/{page}.md"]))


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_the_reference_has_every_option_of_a_command(name, command):
    options = set(re.findall(r"^  (--[\w-]+)", command(name, "--help")[1], re.MULTILINE)) - {"--history"}
    assert "--seed" in options and not options - set(re.findall(r"`(--[\w-]+)", PAGES["docs/reference/commands.md"]))


def test_the_commands_of_the_guide_to_running_work(command, tmp_path, monkeypatch):
    page = PAGES["docs/guides/run.md"]
    monkeypatch.chdir(tmp_path)
    write_exl3(tmp_path / "smol")
    Path("report.txt").write_text("All is well.")
    for file in "schema.json", "prompts.jsonl":
        Path(file).write_text(re.findall(rf"```{file.partition('.')[2]}\n(.*?)```", page, re.DOTALL)[0])
    outputs = {}
    for line in re.findall(r"^tailbite ([^<>\n]*)", page, re.MULTILINE):
        monkeypatch.setattr("sys.stdin", io.StringIO("Why?"))
        # A random model would never close a string unless it is pushed to.
        quote = f"{tiny_tokenizer().convert_tokens_to_ids(chr(34))}=100"
        status, outputs[line.split()[-1]], err = command(
            *shlex.split(line), "--max-new-tokens", 16, "--logit-bias", quote
        )
        assert status == 0, err
    assert json.loads(outputs["schema.json"]).keys() == {"city"}
    assert [json.loads(line)["id"] for line in outputs["prompts.jsonl"].splitlines()] == ["sky", "poem"]


@pytest.mark.parametrize("script", ["peer_cache", "plot_cache", "plot_speed", "search_cost"])
def test_the_scripts_of_the_figures_import(script):
    runpy.run_path(str(ROOT / f"docs/figures/{script}.py"))
