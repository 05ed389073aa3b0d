import json
from dataclasses import astuple

import published_models
import pytest
import torch
import torch.nn.functional as F
from exl3_checkpoints import write_exl3
from tiny_models import VOCABULARY, tiny_model, tiny_tokenizer, write_tiny_model

import tailbite
from tailbite.evaluate import divergence, job
from tailbite.evaluate.divergence import compare
from tailbite.evaluate.job import Evaluation
from tailbite.evaluate.text import read_rows

TEXT = "Größe is size.\n\nA second paragraph.\n" * 20


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(divergence, "LOGITS_AT_ONCE", {"cpu": 1, "cuda": 1})


def test_figures_follow_their_definitions_across_pieces():
    model, reference, rows = tiny_model(seed=1), tiny_model(), torch.randint(VOCABULARY, (2, 257))
    result = compare(model, reference, rows)
    log_q, log_p = (each(rows).logits.double().log_softmax(-1) for each in (model, reference))
    assert result.kl == pytest.approx(F.kl_div(log_q, log_p, log_target=True, reduction="sum").item() / 514, rel=1e-5)
    assert result.top1_agreement == (log_q.argmax(-1) == log_p.argmax(-1)).sum().item() / 514
    assert result.perplexity == pytest.approx(model(rows, labels=rows).loss.exp().item(), rel=1e-5)
    assert result.reference_perplexity == pytest.approx(reference(rows, labels=rows).loss.exp().item(), rel=1e-5)


def test_only_the_last_positions_may_count():
    model, reference, rows = tiny_model(seed=1), tiny_model(), torch.randint(VOCABULARY, (2, 180))
    result = compare(model, reference, rows, last=30)
    log_q, log_p = (each(rows).logits[:, -30:].double().log_softmax(-1) for each in (model, reference))
    assert result.tokens == 60
    assert result.kl == pytest.approx(F.kl_div(log_q, log_p, log_target=True, reduction="sum").item() / 60, rel=1e-5)
    assert result.perplexity == pytest.approx(F.nll_loss(log_q[:, :-1].mT, rows[:, -29:]).exp().item(), rel=1e-5)


@pytest.mark.parametrize("bits", [2, 4])
def test_a_packed_cache_is_measured_as_decoding_would_meet_it(bits):
    model, rows = tiny_model(), torch.randint(VOCABULARY, (1, 150))
    cache = tailbite.KVCache(model, bits=bits)
    log_q = torch.cat([model(token, past_key_values=cache).logits for token in rows.split(1, 1)], 1).log_softmax(-1)
    expected = F.kl_div(log_q, model(rows).logits.log_softmax(-1), log_target=True, reduction="sum").item() / 150
    assert expected > 1e-4
    assert compare(model, model, rows, cache=cache).kl == pytest.approx(expected, rel=0.005)


def test_packed_weights_against_their_decoded_twin(tmp_path, device):
    write_exl3(tmp_path / "packed", "qwen2", hidden_size=96).save_pretrained(tmp_path / "plain")
    tiny_tokenizer().save_pretrained(tmp_path / "plain")
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    each = Evaluation([tmp_path / "packed"], tmp_path / "plain", tmp_path / "text", rows=2, length=150, device=device)
    assert abs(each.run(None)[0].kl) < 1e-6 < each.run(6)[0].kl < 1e-4 < each.run(3)[0].kl


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "deepseek_v4", "glm_moe_dsa"])
def test_a_reference_is_run_block_by_block_as_it_is_published(tmp_path, monkeypatch, family):
    def load(checkpoint, device, real=job._load_fp32):
        assert checkpoint.folder == model
        return real(checkpoint, device)

    reference, model = published_models.write(family, tmp_path / "one"), tmp_path / "other"
    folders = [
        published_models.write(family, tmp_path / name, seed, True) for seed, name in enumerate(("two", "other"))
    ]
    (text := tmp_path / "text").write_text(TEXT, encoding="utf-8")
    monkeypatch.setattr(job, "_load_fp32", load)
    evaluation = Evaluation([model], reference, text, rows=2, length=100, last=70, device=torch.device("cpu"))
    (found,) = evaluation.run(None)
    whole, tested = (tailbite.load(folder, device="cpu") for folder in folders)
    expected = compare(tested, whole, evaluation.rows, last=70)
    assert astuple(found)[:-1] == pytest.approx(astuple(expected)[:-1], rel=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])  # the converter cannot drive the second
def test_several_models_stand_in_one_table(command, tmp_path, architecture):
    folders = [write_tiny_model(tmp_path / str(seed), architecture, seed=seed) for seed in range(3)]
    (text := tmp_path / "text").write_text(TEXT, encoding="utf-8")
    options = "--reference", folders[1], "--text", text, "--rows", 2, "--length", 140
    records = json.loads(command("eval", *folders, *options, "--json")[1])
    assert records[2] == json.loads(command("eval", folders[2], *options, "--json")[1])
    rows, models = read_rows(text, tiny_tokenizer(), 2, 140), [tailbite.load(each, device="cpu") for each in folders]
    lines = command("eval", *folders, *options)[1].splitlines()
    for folder, model, record, line in zip(folders, models, records, lines[1:4], strict=True):
        assert record["kl"] == pytest.approx(compare(model, models[1], rows).kl, rel=1e-4, abs=1e-7)
        assert line.startswith(str(folder)) and line.endswith(f"{record['perplexity']:.3f}")


def test_models_that_cannot_be_compared(tmp_path):
    one, other = write_tiny_model(tmp_path / "one"), write_tiny_model(tmp_path / "other", vocab_size=300)
    (text := tmp_path / "text").write_text(TEXT, encoding="utf-8")
    with pytest.raises(tailbite.InputError, match="vocabularies differ"):
        Evaluation([one], other, text, rows=1, length=8, device=torch.device("cpu"))
    with pytest.raises(tailbite.InputError, match="--last"):
        Evaluation([one], one, text, rows=1, length=8, last=9, device=torch.device("cpu"))
    with pytest.raises(tailbite.CapacityError, match="context"):
        Evaluation([one], one, text, rows=1, length=5000, device=torch.device("cpu"))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_rows_are_the_start_of_the_whole_text(tmp_path, encoding, newline):
    tokenizer = tiny_tokenizer()
    (tmp_path / "text").write_text(TEXT * 200, encoding=encoding, newline=newline)
    rows = read_rows(tmp_path / "text", tokenizer, 70, 1000)
    assert rows.flatten().tolist() == tokenizer(TEXT * 100)["input_ids"][:70000]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "has 0 tokens"), (b"short", "has 5 tokens"), (TEXT.encode("utf-16"), "UTF-8"), (b"a\0" * 99, "UTF-8")],
    ids=["empty", "short", "utf-16", "unmarked utf-16"],
)
def test_unusable_text(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(tailbite.InputError, match=message):
        read_rows(tmp_path / "text", tiny_tokenizer(), 2, 8)
