"""Whatever happens around a conversion, it replaces nothing but the model that it was told to."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from tiny_models import write_tiny_model

import tailbite
from tailbite import InputError
from tailbite.convert.output.inherited import public

pytestmark = pytest.mark.filterwarnings("ignore:tailbite will run")
WORK, RECORD = ".tailbite-partial", "quantization_config.json"


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and WORK not in file.parts)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def convert(source, folder, *, meanwhile=None, **options):
    """`meanwhile` is called once, when all blocks are done."""

    def progress(stage, done, total):
        if meanwhile and stage == "Quantizing" and done == total:
            meanwhile()

    return tailbite.quantize(source, folder, device="cpu", progress=progress, **{"bits": 2, "head_bits": 16} | options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("source"), num_hidden_layers=1)
    (folder / "LICENSE").write_text("The model's licence.")
    (folder / "processor_config.json").write_text("{}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    return folder


@pytest.fixture(scope="module")
def converted(original, tmp_path_factory):
    return convert(original, tmp_path_factory.mktemp("converted")).folder


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("path", ["results/../m", "m/new/..", "results/../link", "link/new/../../m"])
def test_the_source_is_refused_as_the_output_by_any_path(original, tmp_path, monkeypatch, path, overwrite):
    source = shutil.copytree(original, tmp_path / "m")
    (tmp_path / "link").symlink_to(source)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"not empty|no whole EXL3 model"):
        convert("m", path, overwrite=overwrite)
    assert contents(source) == contents(original)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["link", "m"]


def test_a_link_that_is_turned_meanwhile_leads_nowhere_else(original, converted, tmp_path):
    source, link = shutil.copytree(original, tmp_path / original.name), tmp_path / "link"
    (tmp_path / "out").mkdir()
    link.symlink_to(tmp_path / "out")
    convert(source, link, meanwhile=lambda: (link.unlink(), link.symlink_to(source)))
    assert (contents(source), contents(tmp_path / "out")) == (contents(original), contents(converted))


def test_a_model_that_is_finished_during_the_download_stays(original, converted, tmp_path, monkeypatch):
    def download(*_, **__):
        shutil.copytree(converted, tmp_path / "out", dirs_exist_ok=True)
        return original

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(InputError, match="not empty"):
        convert("owner/name", tmp_path / "out", bits=3)
    assert contents(tmp_path / "out") == contents(converted)


@pytest.mark.parametrize(
    ("name", "overwrite"),
    [("README.md", False), ("LICENSE", False), ("additional_chat_templates", False), ("README.md", True)],
)
def test_a_file_that_is_written_meanwhile_stays(original, converted, tmp_path, name, overwrite):
    folder = shutil.copytree(converted, tmp_path / "out") if overwrite else tmp_path / "out"
    before = contents(folder)
    with pytest.raises(InputError, match=f"holds {name}.*move it away"):
        convert(original, folder, overwrite=overwrite, meanwhile=lambda: (folder / name).write_bytes(b"mine"))
    assert contents(folder) == before | {name: b"mine"}
    with pytest.raises(InputError, match=f"holds {name}"):
        convert(original, folder, overwrite=overwrite)
    (folder / name).rename(folder / "notes.md")
    assert convert(original, folder, overwrite=overwrite).resumed_blocks == 1
    assert contents(folder) == contents(converted) | {"notes.md": b"mine"}


def test_overwrite_goes_by_exact_names(original, converted, tmp_path):
    folder, source = shutil.copytree(converted, tmp_path / "out"), shutil.copytree(original, tmp_path / "source")
    names = "chat_template_mine.jinja", "generation_config.backup.json", "tokenizer_notes.json", "vocab.old.json"
    for name in (*names, "LICENSE"):
        (folder / name).write_bytes(b"mine")
    with pytest.raises(InputError, match="holds LICENSE"):
        convert(source, folder, overwrite=True)
    (source / "LICENSE").unlink()
    shutil.rmtree(source / "additional_chat_templates")
    convert(source, folder, overwrite=True)
    assert {name for name, content in contents(folder).items() if content == b"mine"} == {*names, "LICENSE"}
    assert not (folder / "additional_chat_templates").exists()


def test_a_file_that_is_edited_after_an_interrupted_move_stays(original, converted, tmp_path, monkeypatch):
    def move(file, target, move=Path.replace):
        if file.name == "config.json":
            raise KeyboardInterrupt
        return move(file, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", move)
        convert(original, tmp_path)
    (tmp_path / "README.md").write_bytes(b"mine")
    with pytest.raises(InputError, match=r"holds README\.md"):
        convert(original, tmp_path)
    (tmp_path / "README.md").rename(tmp_path / "notes.md")
    convert(original, tmp_path)
    assert contents(tmp_path) == contents(converted) | {"notes.md": b"mine"}


@pytest.mark.parametrize("left", ["", '{\n  "format": 1,\n  "bi', '{"format": 1}', None])
def test_a_damaged_record_of_the_job_gets_advice_that_works(original, converted, tmp_path, left):
    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(original, tmp_path, meanwhile=stop)
    job = tmp_path / WORK / "job.json"
    job.unlink() if left is None else job.write_text(left)
    with pytest.raises(InputError, match=r"job\.json is damaged.*--overwrite") as caught:
        convert(original, tmp_path)
    assert "repeat" not in str(caught.value)
    convert(original, tmp_path, overwrite=True)
    assert contents(tmp_path) == contents(converted)


def test_a_source_that_is_renamed_meanwhile_gives_a_whole_model(original, converted, tmp_path):
    source = shutil.copytree(original, tmp_path / original.name)
    convert(source, tmp_path / "out", meanwhile=lambda: source.rename(tmp_path / "moved"))
    assert contents(tmp_path / "out") == contents(converted)


def test_named_templates_are_copied(original, converted):
    side = {name: content for name, content in contents(original).items() if not name.startswith(("model", "config"))}
    assert "additional_chat_templates/tool_use.jinja" in side
    assert side.items() <= contents(converted).items()


def test_no_local_path_and_no_name_of_absent_code_is_copied(original, tmp_path):
    source, code = shutil.copytree(original, tmp_path / "source"), {"AutoConfig": "configuration_own.Own"}
    additions = {
        "config.json": {"_name_or_path": "/home/alice/m", "auto_map": code, "teacher": {"at": "C:\\Users\\alice"}},
        "tokenizer_config.json": {"name_or_path": "alice/../m", "tokenizer_file": "/home/alice/t", "sep_token": "/a/"},
        "generation_config.json": {"_name_or_path": "~/alice"},
        "processor_config.json": {"auto_map": code, "data": ["/mnt/alice/a.txt"], "rate": 1},
    }
    for name, fields in additions.items():
        (source / name).write_text(json.dumps(json.loads((source / name).read_text()) | fields))
    (tmp_path / "text.txt").write_text("Some text. " * 60)
    files = contents(convert(source, tmp_path / "out", calibration=tmp_path / "text.txt").folder)
    for trace in b"alice", b"auto_map", str(tmp_path).encode():
        assert not [name for name, content in files.items() if trace in content]
    assert json.loads(files["tokenizer_config.json"])["sep_token"] == "/a/"
    assert json.loads(files["processor_config.json"]) == {"rate": 1}


@pytest.mark.parametrize(
    "name", ["additional_chat_templates/mine.jinja", "vocab.txt", "chat_template.json", "README.md", "config.json"]
)
def test_overwrite_keeps_what_the_user_added_or_changed(original, converted, tmp_path, name):
    folder = shutil.copytree(converted, tmp_path / "out")
    with (folder / name).open("a") as stream:
        stream.write("\n ")
    before = contents(folder)
    with pytest.raises(InputError, match=f"holds {name}"):
        convert(original, folder, overwrite=True)
    assert contents(folder) == before
    (folder / name).unlink()
    assert contents(convert(original, folder, overwrite=True).folder) == contents(converted)


def test_overwrite_replaces_all_that_was_written_and_nothing_that_the_record_invents(converted, tmp_path):
    folder, source = shutil.copytree(converted, tmp_path / "out"), write_tiny_model(tmp_path / "m", num_hidden_layers=1)
    (source / "processor_config.json").write_text('{"rate": 2}')
    outside, record = shutil.copy(folder / "LICENSE", tmp_path), json.loads((folder / RECORD).read_text())
    record["written_files"]["../LICENSE"] = record["written_files"]["LICENSE"]
    (folder / RECORD).write_text(json.dumps(record))
    convert(source, folder, overwrite=True)
    assert contents(folder) == contents(convert(source, tmp_path / "fresh").folder) and Path(outside).is_file()


def test_overwrite_knows_a_released_output_by_its_names(original, converted, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "released/f5f485b/gemma3", tmp_path / "out")
    card = (folder / "README.md").read_text()
    (folder / "README.md").write_text(card + "My notes.")
    with pytest.raises(InputError, match=r"holds README\.md"):
        convert(original, folder, overwrite=True)
    (folder / "README.md").write_text(card)
    assert contents(convert(original, folder, overwrite=True).folder) == contents(converted)


@pytest.mark.parametrize("link", [WORK, f"{WORK}/model"])
def test_a_linked_work_folder_is_refused(original, tmp_path, link):
    target = shutil.copytree(original, tmp_path / "scratch/model").parent
    before = contents(target)
    (tmp_path / "out" / link).parent.mkdir(parents=True)
    (tmp_path / "out" / link).symlink_to(target)
    with pytest.raises(InputError, match="is a link"):
        convert(original, tmp_path / "out")
    assert contents(target) == before


def test_no_input_may_lie_in_the_work_folder(original, tmp_path):
    inside, linked = shutil.copytree(original, tmp_path / "out" / WORK / "model"), tmp_path / "linked"
    shutil.copytree(inside, linked, copy_function=lambda file, link: Path(link).symlink_to(file))
    for source, text in (inside, None), (linked, None), (original, inside / "LICENSE"):
        with pytest.raises(InputError, match="lies in the work folder"):
            convert(source, tmp_path / "out", calibration=text)
    assert (inside / "model.safetensors").is_file()


def test_only_what_loaders_read_is_copied(original, converted, tmp_path):
    source = shutil.copytree(original, tmp_path / original.name)
    for name in ".secrets.json", "train_data.json", "training_args.json", "adapter_config.json", "my.model", "a.jinja":
        (source / name).write_text('{"private": 1}')
    (source / "mtp.safetensors").touch()
    with pytest.warns(UserWarning, match="adapter_config.json"), pytest.warns(UserWarning, match="mtp.safetensors"):
        assert contents(convert(source, tmp_path / "out").folder) == contents(converted)


def test_paths_and_secrets_are_found_anywhere_and_text_is_left_alone():
    private = ["trained from /home/alice/base", [["/srv9/p", 1]], "../../home/alice/x", "/workspace", "--out=/a/b"]
    private += ["at D:\\alice", "\\\\host\\share", "~/x", "/My Files/alice"]
    assert public({"merged": {"/home/alice/a": 0.5}, "hub_token": "hf_x", "token": "hf_x"}) == {"merged": {}}
    assert [value for value in private if public({"note": value})] == []
    kept = {
        "response_schema": {"x-regex": "/think/(.*)", "properties": {"content": {"const": "/a/b"}}},
        "chat_template": [{"name": "default", "template": "cd /home/user"}],
        "extra_special_tokens": {"root": "/tmp/"},
        "added_tokens_decoder": {"7": {"content": "../a"}},
        "notes": ["https://example.org/data/x", "owner/name", "</tool/call>", "/think/(.*)", "/no_think", "a / b / c"],
    }
    assert public(kept) == kept
