"""Hub ids, against a mock of huggingface_hub's two calls."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects
from tiny_models import write_tiny_model

import tailbite


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository whose files lie in `remote`, and which fails with `error` if that is set."""
    hub = SimpleNamespace(remote=tmp_path / "remote", cache=tmp_path / "cache", error=None)
    hub.remote.mkdir()

    def download(repo, *, allow_patterns, ignore_patterns, **options):
        if hub.error:
            raise hub.error
        names = [file.relative_to(hub.remote).as_posix() for file in hub.remote.rglob("*") if file.is_file()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (hub.cache / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(hub.remote / name, hub.cache / name)
        return str(hub.cache)

    refs = SimpleNamespace(branches=[SimpleNamespace(name=name) for name in ("main", "3.00bpw", "4.00bpw")])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_refs", lambda repo, **options: refs)
    return hub


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        (errors.GatedRepoError, "401 Client Error.\n\nCannot access gated repo", "gated; accept .*hf auth login"),
        (errors.RepositoryNotFoundError, "401 Client Error.\n\nRepository Not Found", "check its spelling"),
        (errors.RevisionNotFoundError, "404 Client Error.\n\nRevision Not Found", "'4bpw'.*3.00bpw, 4.00bpw"),
        (errors.HfHubHTTPError, "\n\n429 Too Many Requests.\nRetry after 55 seconds.", "Retry after 55 seconds"),
    ],
)
def test_the_hubs_reason_is_given(hub, kind, text, message):
    hub.error = kind(text, response=SimpleNamespace(headers={}, request=None))
    with pytest.raises(tailbite.InputError, match=message) as caught:
        tailbite.load("owner/name@4bpw")
    assert "\n" not in str(caught.value)


def test_a_main_branch_with_only_a_readme_lists_the_others(hub):
    (hub.remote / "README.md").touch()
    with pytest.raises(tailbite.InputError, match=r"\(3.00bpw, 4.00bpw\).*owner/name@4.00bpw"):
        tailbite.load("owner/name")


def test_named_templates_are_fetched_and_other_folders_are_not(hub):
    write_tiny_model(hub.remote)
    for name in ("additional_chat_templates/tool_use.jinja", "original/params.json"):
        (hub.remote / name).parent.mkdir()
        (hub.remote / name).write_text("{}")
    tailbite.load("owner/name", device="cpu")
    assert [file.name for file in hub.cache.glob("*/*")] == ["tool_use.jinja"]


def test_weights_that_cannot_be_read_are_not_fetched(hub):
    (hub.remote / "config.json").write_text('{"quantization_config": {"quant_method": "awq"}}')
    (hub.remote / "model.safetensors").touch()
    with pytest.raises(tailbite.UnsupportedError, match="AWQ"):
        tailbite.load("owner/name")
    assert not (hub.cache / "model.safetensors").exists()
