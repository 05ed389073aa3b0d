import gzip
import json
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from tiny_models import VOCABULARY, tiny_model, tiny_tokenizer, write_tiny_model

from tailbite.checkpoint.folder import Checkpoint
from tailbite.convert import job, quantize
from tailbite.convert.calibration import sampling
from tailbite.convert.calibration import text as calibration
from tailbite.convert.calibration.openings import openings
from tailbite.convert.calibration.text import Passages, rows_from_passages
from tailbite.convert.source.model import Source
from tailbite.errors import CapacityError, InputError, UnsupportedError

TEXTS = ["Première ligne\nsecond line", "another\u2028text"]
LINES = [json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS]


def read_passages(name):
    return list(Passages(name))


@pytest.mark.parametrize(
    ("name", "content", "passages"),
    [
        ("a.txt", TEXTS[0], TEXTS[:1]),
        ("a.txt", "\ufeff\r\n" + TEXTS[0].replace("\n", "\r\n") + "\r\n\r\n", TEXTS[:1]),
        ("a.jsonl", "\n".join(LINES), TEXTS),
        ("A.JSONL", "\ufeff" + "\r\n\r\n".join(LINES).replace('"text"', '"Text"') + "\r\n", TEXTS),
        ("a.jsonl", '"bare"\n{"text": ""}\n{"id": 1, "text": "half \\ud83d"}', ["bare", "half ?"]),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, passages):
    (tmp_path / name).write_bytes(content.encode())
    assert read_passages(tmp_path / name) == passages


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "holds no text"),
        ("a.txt", b"\xef\xbb\xbf \r\n\t\n", "holds no text"),
        ("a.jsonl", b'{"text": " "}\n', "holds no text"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3 .* not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2 .* no text"),
        ("a.txt", b"x" * 101, "larger than"),
        ("a.txt.gz", gzip.compress(b"x" * 101, mtime=0), "larger than"),
        ("a.json.gz", gzip.compress(b'"a"', mtime=0)[:-9], "cannot be read"),
        ("a.jsonl", b'"a"\n{"messages": []}', "line 2 .* no text"),
        ("a.jsonl", b'"a"\n{"messages": [{"role": "user"}]}', "line 2 .* without a role or a content"),
        ("a.jsonl", b'{"messages": ["hello"]}', "line 1 .* without a role"),
    ],
)
def test_bad_files_are_named(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(calibration, "MAX_BYTES", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_passages(tmp_path / name)


CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]


def text_of(file, tokenizer):
    rows, _ = rows_from_passages(Passages(file), tokenizer, rows=1, length=999, vocabulary=VOCABULARY, seed=0)
    return tokenizer.decode(rows[0])


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "text": "a title"},
        CHAT,
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "GPT", "value": "Yes?"}]},
        {"Messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}, CHAT[1]]},
    ],
)
def test_conversations_take_the_models_template(tmp_path, record):
    file, tokenizer = tmp_path / "chat.jsonl.gz", tiny_tokenizer()
    file.write_bytes(gzip.compress(f"\ufeff\r\n{json.dumps(record)}\r\n".encode()))
    assert text_of(file, tokenizer) == "<s>user\nHi</s>\n<s>assistant\nYes?</s>\n"
    tokenizer.chat_template = None
    assert text_of(file, tokenizer) == "User: Hi\nAssistant: Yes?"
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(InputError, match=r"line 2 .*roles must alternate"):
        text_of(file, tokenizer)


def test_parquet(tmp_path, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    file = tmp_path / "a.Parquet"
    parquet.write_table(arrow.table({"id": [1, 2, 3], "Text": [TEXTS[0], None, TEXTS[1]]}), file)
    assert read_passages(file) == TEXTS
    parquet.write_table(arrow.table({"messages": [CHAT]}), file)
    assert read_passages(file)[0].messages == CHAT
    for table, message in ({"text": [1]}, "row 1 .* no text"), ({"body": ["a"]}, "no column named"):
        parquet.write_table(arrow.table(table), file)
        with pytest.raises(InputError, match=message):
            read_passages(file)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        read_passages(file)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UnsupportedError, match="needs pyarrow"):
        read_passages(file)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub. Each file holds its own address."""
    sizes = {"README.md": 9, "a/test.jsonl": 9, "a/train-0.jsonl": 2**31, "a/train-1.jsonl": 9, "b/valid.jsonl": 9}

    def download(repo, file, *, repo_type, revision):
        if repo == "owner/absent":
            raise OSError("404\nand more")
        line = json.dumps(f"{repo_type} {repo} {revision} {file}").encode()
        (copy := tmp_path / file.rpartition("/")[2]).write_bytes(gzip.compress(line) if file.endswith("gz") else line)
        return copy

    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name, size=size) for name, size in sizes.items()])
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


def test_datasets_by_name(hub):
    assert read_passages("owner/set") == ["dataset owner/set None a/train-1.jsonl"]
    assert read_passages("owner/set@v2:b/") == ["dataset owner/set v2 b/valid.jsonl"]
    for name, message in (
        ("owner/set:c", "has no Parquet"),
        ("owner/absent", "404 and more"),
        ("data/a.txt", "no calib"),
    ):
        with pytest.raises(InputError, match=message):
            read_passages(name)


@pytest.mark.filterwarnings("ignore:tailbite will run")
def test_a_large_model_takes_a_public_dataset(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "LARGEST_WRITER", 1000)
    report = quantize(write_tiny_model(tmp_path / "source", num_hidden_layers=1), tmp_path / "out", device="cpu")
    assert report.calibration_tokens == len("dataset allenai/c4 None en/c4-validation.00000-of-00008.json.gz")
    assert "allenai/c4" in (report.folder / "README.md").read_text()


def test_a_long_file_is_cut_without_loss_and_sampled_throughout(tmp_path):
    text = " ".join(letter * 7 for letter in "abcdefgh" for _ in range(4000))
    (tmp_path / "a.txt").write_text(text)
    passages, tokenizer = Passages(tmp_path / "a.txt"), tiny_tokenizer()
    assert "".join(passages) == text
    rows, _ = rows_from_passages(passages, tokenizer, rows=32, length=2048, vocabulary=VOCABULARY, seed=0)
    assert rows.shape == (32, 2048)
    assert len(set(tokenizer.decode(rows.flatten())) - {" "}) > 4


@pytest.mark.parametrize(("tokens", "shape"), [(1, (1, 1)), (64, (1, 64)), (121, (2, 60)), (999, (4, 64))])
def test_short_text_is_nearly_all_used(tmp_path, tokens, shape):
    (file := tmp_path / "a.txt").write_text("x" * tokens)
    rows, _ = rows_from_passages(Passages(file), tiny_tokenizer(), rows=4, length=64, vocabulary=VOCABULARY, seed=0)
    assert rows.shape == shape


def test_openings_are_varied_with_or_without_a_chat_template():
    tokenizer = tiny_tokenizer()
    texts = tokenizer.batch_decode(openings(tokenizer, 96, VOCABULARY, 0))
    assert len(set(texts)) > 70
    assert sum(text.startswith("<s>user\n") and text.endswith("<s>assistant\n") for text in texts) == 24
    tokenizer.chat_template = None
    assert all(openings(tokenizer, 1024, VOCABULARY, 0))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("model"), initializer_range=0.3)
    return Source(Checkpoint(folder), torch.device("cpu"))


def write(source, seed=0):
    shape = {"rows": 32, "length": 32, "piece": 32}
    return sampling.write_rows(source, tiny_tokenizer(), **shape, seed=seed, advance=lambda *_: 0).calibration


def test_written_text_is_seeded_and_follows_the_model(source):
    rows = write(source)
    assert torch.equal(rows, write(source))
    assert not torch.equal(rows, write(source, 1))
    assert all(parameter.is_meta for parameter in source.model.parameters())
    logs = tiny_model(initializer_range=0.3)(rows).logits[:, 15:29].log_softmax(-1)
    surprise, entropy = -logs.gather(-1, rows[:, 16:30, None]).mean(), -(logs.exp() * logs).sum(-1).mean()
    assert abs(surprise - entropy) < 0.3 < entropy < 3


def test_less_memory_gives_smaller_batches_and_then_asks_for_a_file(source, monkeypatch):
    whole, model = write(source), 4 * source.count(source.names())
    monkeypatch.setattr(sampling, "free_bytes", lambda _: model + 1_500_000)
    assert sampling.pieces_at_once(source, 32, 32) == 16
    assert (write(source) == whole).float().mean() > 0.95
    monkeypatch.setattr(sampling, "free_bytes", lambda _: model)
    with pytest.raises(CapacityError, match="--calibration"):
        write(source)


@pytest.mark.parametrize("on_system", ["", "{{ raise_exception('no system role') }}"])
def test_a_system_message_that_the_template_has_no_place_for_opens_the_request(tmp_path, on_system):
    file, tokenizer = tmp_path / "chat.jsonl", tiny_tokenizer()
    file.write_text(json.dumps([{"role": "system", "content": "Be brief."}, *CHAT]))
    turn = "{% if m.role == 'system' %}" + on_system + "{% else %}[{{ m.content }}]{% endif %}"
    tokenizer.chat_template = "\n{{ strftime_now('%d %b %Y') }}{% for m in messages %}" + turn + "{% endfor %}"
    assert text_of(file, tokenizer) == "\n01 Jan 2025[Be brief.\n\nHi][Yes?]"
