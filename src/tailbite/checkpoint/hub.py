"""Fetching files from the Hugging Face hub, and saying why it refused."""

import re
from pathlib import Path
from typing import Any

from tailbite.errors import InputError

_LISTED_BRANCHES = 12
_LONGEST_REASON = 300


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
    import huggingface_hub

    repo, _, revision = name.partition("@")
    try:
        branches = sorted(ref.name for ref in huggingface_hub.list_repo_refs(repo, repo_type=repo_type).branches)
    except Exception:  # the list only improves a refusal, which stands without it
        return None
    others = sorted((branch for branch in branches if branch != (revision or "main")), key="main".__eq__)
    if not others:
        return None
    listed = ", ".join(others[:_LISTED_BRANCHES]) + (" and more" if len(others) > _LISTED_BRANCHES else "")
    usual = next((branch for branch in others if branch.startswith("4")), others[0])  # 4 bits a weight
    return f"pick one of its branches ({listed}) with owner/name@revision, as in {repo}@{usual}"
