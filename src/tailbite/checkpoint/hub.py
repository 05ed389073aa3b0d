"""Fetching files, or only their headers, from the Hugging Face hub, and saying why it refused."""

import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from tailbite.checkpoint.files import MAX_HEADER_BYTES, SHARDS, WEIGHTS
from tailbite.errors import InputError

MAX_FILES, MAX_BRANCHES = 1024, 64  # whose headers are read, and whose sizes are asked for
_USUAL_HEADER, _ALL_HEADERS = 2**17, 2**28  # bytes
_AT_ONCE = 8  # requests
_LISTED_BRANCHES = 12
_LONGEST_REASON = 300

Answer = TypeVar("Answer")


def fetch(name: str, patterns: list[str], ignored: list[str], *, quiet: bool = False) -> Path:
    """The cached folder of `owner/name[@revision]`, with the files that fit `patterns` and none of `ignored`."""
    import huggingface_hub.utils

    class Silent(huggingface_hub.utils.tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})

    repo, _, revision = name.partition("@")
    bar: Any = Silent if quiet else None
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repo, revision=revision or None, allow_patterns=patterns, ignore_patterns=ignored, tqdm_class=bar
            )
        )
    except Exception as error:  # the hub's errors, its HTTP client's and the disk's share no base class
        raise hub_refusal(name, error) from error


def headers(name: str, files: list[str]) -> list[bytes]:
    """The JSON that each of these safetensors files of `owner/name@revision` starts with. No weights are fetched."""

    def header(file: str) -> bytes:
        start = _first_bytes(name, file, _USUAL_HEADER)
        if (length := int.from_bytes(start[:8], "little")) > MAX_HEADER_BYTES:
            raise InputError(f"{file} of {name} is damaged, or has a header past {MAX_HEADER_BYTES >> 20} MiB")
        return (start if 8 + length <= len(start) else _first_bytes(name, file, 8 + length))[8 : 8 + length]

    if len(files) > MAX_FILES:
        raise InputError(f"{name} has {len(files)} files of weights, which is past the limit of {MAX_FILES}")
    found, total = [], 0
    for each in _side_by_side(header, files):
        if (total := total + len(each)) > _ALL_HEADERS:
            raise InputError(f"the headers of {name} are past the limit of {_ALL_HEADERS >> 20} MiB")
        found.append(each)
    return found


def _first_bytes(name: str, file: str, count: int) -> bytes:
    """The answer is read as a stream, since a mirror may ignore the range and send the whole file."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

    repo, _, revision = name.partition("@")
    start, asked = bytearray(), build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    try:
        url, patience = hf_hub_url(repo, file, revision=revision or None), constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", url, headers=asked, max_retries=1, timeout=patience) as response:
            hf_raise_for_status(response)
            for chunk in response.iter_raw():
                start += chunk
                if len(start) >= count:
                    break
    except Exception as error:
        raise hub_refusal(name, error) from error
    return bytes(start)


def _side_by_side(ask: Callable[[str], Answer], items: list[str]) -> Iterator[Answer]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for first in range(0, len(items), _AT_ONCE):
            yield from pool.map(ask, items[first : first + _AT_ONCE])


def weight_sizes(name: str) -> dict[str, int]:
    """The bytes of each file of weights in `owner/name[@revision]`. A single file wins over shards."""
    import huggingface_hub

    repo, _, revision = name.partition("@")
    try:
        entries = islice(huggingface_hub.list_repo_tree(repo, revision=revision or None), 2 * MAX_FILES)
        sizes = {each.path: int(each.size) for each in entries if isinstance(each, huggingface_hub.RepoFile)}
    except Exception as error:
        raise hub_refusal(name, error) from error
    names = [WEIGHTS] if WEIGHTS in sizes else sorted(file for file in sizes if fnmatchcase(file, SHARDS))
    return {file: sizes[file] for file in names}


def branches(name: str, *, repo_type: str = "model") -> list[str]:
    """The main one last, and none if the hub does not list them: they only ever add to an answer."""
    import huggingface_hub

    try:
        refs = huggingface_hub.list_repo_refs(name.partition("@")[0], repo_type=repo_type).branches
    except Exception:
        return []
    return sorted((str(ref.name) for ref in refs), key=lambda branch: (branch == "main", branch))


def rate_branches(name: str) -> dict[str, int]:
    """The bytes of weights on each branch that has any, from the smallest. Empty if there is only the main one."""
    repo, found = name.partition("@")[0], branches(name)[:MAX_BRANCHES]
    found = [] if found == ["main"] else found
    sizes = _side_by_side(lambda branch: sum(weight_sizes(f"{repo}@{branch}").values()), found)
    return {branch: size for size, branch in sorted(zip(sizes, found, strict=True)) if size}


def usual_branch(found: Collection[str]) -> str:
    """One at 4 bits a weight, if there is one."""
    return min(found, key=lambda branch: not branch.startswith("4"))


def hub_refusal(name: str, error: BaseException, *, repo_type: str = "model") -> InputError:
    """Why the hub did not give `owner/name[@revision]`, a "model" or a "dataset", and the mend.

    The first line of the hub's own message holds only the HTTP status.
    """
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    repo, _, revision = name.partition("@")
    if isinstance(error, GatedRepoError):  # a kind of RepositoryNotFoundError
        page = f"https://huggingface.co/{'datasets/' if repo_type == 'dataset' else ''}{repo}"
        return InputError(f"the {repo_type} {repo} is gated; accept its terms at {page}, and run `hf auth login`")
    if isinstance(error, RevisionNotFoundError):
        mend = branch_advice(name, repo_type=repo_type) or "check the name after the @"
        return InputError(f"the {repo_type} {repo} has no branch or revision '{revision or 'main'}'; {mend}")
    if isinstance(error, RepositoryNotFoundError):
        return InputError(
            f"'{repo}' was not found, on this machine or as a {repo_type} on the hub; check its spelling, or run "
            "`hf auth login` if it is private"
        )
    reason = " ".join(re.sub(r"\(Request ID: [^)]*\)", "", str(error)).split()) or type(error).__name__
    local = "folder" if repo_type == "model" else "file"
    return InputError(f"'{name}' is not a {local}, and the hub did not give it: {reason[:_LONGEST_REASON]}")


def branch_advice(name: str, *, repo_type: str = "model") -> str | None:
    """Advice to take another branch than that of `owner/name[@revision]`, if the hub lists any."""
    repo, _, revision = name.partition("@")
    others = [branch for branch in branches(name, repo_type=repo_type) if branch != (revision or "main")]
    if not others:
        return None
    listed = ", ".join(others[:_LISTED_BRANCHES]) + (" and more" if len(others) > _LISTED_BRANCHES else "")
    return f"pick one of its branches ({listed}) with owner/name@revision, as in {repo}@{usual_branch(others)}"
