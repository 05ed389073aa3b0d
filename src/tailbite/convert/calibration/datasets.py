"""Finding the file behind `--calibration`: a local one, or one file of a dataset on the hub."""

import os
import re
from pathlib import Path

from tailbite.checkpoint.files import user_path
from tailbite.checkpoint.hub import hub_refusal
from tailbite.errors import InputError

MAX_BYTES = 2**30
# 40 MB of English web pages: C4 (Raffel et al., prepared by AllenAI; ODC-BY).
DEFAULT_DATASET = "allenai/c4:en/c4-validation.00000-of-00008.json.gz"
JSON_LINES = (".jsonl", ".ndjson", ".json")
_DATA = (".parquet", *JSON_LINES, *(f"{suffix}.gz" for suffix in JSON_LINES), ".txt")
_NAME = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[^:]+))?(?::(?P<path>.+))?")


def find_file(calibration: str | os.PathLike[str]) -> Path:
    """A local file, or `owner/name[@revision][:start of a file's path]`, downloaded into the hub's cache."""
    path = user_path(calibration)
    if os.path.isfile(path):  # noqa: PTH113, since pathlib's raises on a name that is too long
        return path
    name = _NAME.fullmatch(calibration) if isinstance(calibration, str) else None
    if not name or name["repo"].lower().endswith(_DATA) or Path(name["repo"]).parent.is_dir():
        raise InputError(
            f"there is no calibration file at {path}; give a text, JSON Lines or Parquet file, or a dataset's name"
        )
    return _download(name["repo"], name["revision"], name["path"] or "")


def _download(repo: str, revision: str | None, start: str) -> Path:
    import huggingface_hub

    try:
        file = start if start.lower().endswith(_DATA) else _choose_file(repo, revision, start)
        if file:
            return Path(huggingface_hub.hf_hub_download(repo, file, repo_type="dataset", revision=revision))
    except Exception as error:  # the hub's errors, its HTTP client's and the disk's share no base class
        refusal = hub_refusal(f"{repo}@{revision}" if revision else repo, error, repo_type="dataset")
        raise InputError(f"{refusal}; or give --calibration a file") from error
    raise InputError(
        f"the dataset {repo} has no Parquet, JSON Lines or text file of at most 1 GiB{start and f' under {start}'}; "
        "give --calibration another one"
    )


def _choose_file(repo: str, revision: str | None, start: str) -> str | None:
    """The first data file of the training split, or of any split if there is none of that name."""
    import huggingface_hub

    entries = huggingface_hub.dataset_info(repo, revision=revision, files_metadata=True).siblings or ()
    ranked = [
        ("train" not in entry.rfilename, kind, entry.rfilename)
        for entry in entries
        for kind, suffix in enumerate(_DATA)
        if entry.rfilename.startswith(start) and entry.rfilename.lower().endswith(suffix)
        if (entry.size or 0) <= MAX_BYTES
    ]
    return min(ranked)[-1] if ranked else None
