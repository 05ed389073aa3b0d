"""Calibration files that are large, out of reach or made to do harm."""

import gzip
import json
import tracemalloc
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import errors
from tiny_models import write_tiny_model

from tailbite import InputError, quantize


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("source"), num_hidden_layers=1)


def peak_until_the_work_starts(source, file):
    def stop(*_):
        raise KeyboardInterrupt

    tracemalloc.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            quantize(source, file.with_name("out"), calibration=file, device="cpu", progress=stop)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz"])
def test_a_large_file_is_never_held(source, tmp_path, name):
    file, line = tmp_path / name, json.dumps("Some words. " * 1000).encode() + b"\n"
    file.write_bytes(gzip.compress(line) if name.endswith(".gz") else line)
    peak_until_the_work_starts(source, file)  # imports what it needs
    content = '"🙂"\n'.encode() + line * (50_000_000 // len(line))
    file.write_bytes(gzip.compress(content, 1) if name.endswith(".gz") else content)
    assert peak_until_the_work_starts(source, file) < 30_000_000


def test_an_endless_record_is_refused_before_it_is_parsed(source, tmp_path):
    (file := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'"a"\n{"text": "a", "b": [' + b"[]," * 3_000_000, 1))
    with pytest.raises(InputError, match=r"line 2 .* has over .* characters"):
        quantize(source, tmp_path / "out", calibration=file, device="cpu")


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (errors.GatedRepoError, "gated.*datasets/owner/set.*hf auth login"),
        (errors.RepositoryNotFoundError, "not found.*spelling"),
        (errors.RevisionNotFoundError, "no branch or revision 'v9'.*v2"),
        (errors.HfHubHTTPError, "Retry after 9"),
    ],
)
def test_the_hubs_reason_for_refusing_a_dataset_is_given(source, tmp_path, monkeypatch, error, advice):
    refusal = error("Client Error. (Request ID: 1)\n\nRetry after 9 seconds", response=Mock(headers={}))
    branches = SimpleNamespace(branches=[SimpleNamespace(name="v2")])
    monkeypatch.setattr(huggingface_hub, "dataset_info", Mock(side_effect=refusal))
    monkeypatch.setattr(huggingface_hub, "list_repo_refs", Mock(return_value=branches))
    with pytest.raises(InputError, match=advice):
        quantize(source, tmp_path / "out", calibration="owner/set@v9", device="cpu")
