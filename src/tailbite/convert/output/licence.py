"""The source's licence, as its own model card states it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tailbite.checkpoint.side_files import LOADED, names_in

_FRONT_CHARACTERS = 2**17  # of a card, in which its metadata must end
_NAME = re.compile(r"[\w.+-]{1,80}", re.ASCII)
_ADDRESS = re.compile(r"https://[\w.%~+/#-]{1,400}", re.ASCII)


@dataclass(frozen=True)
class Licence:
    fields: dict[str, str | list[str]] = field(default_factory=dict)  # of a card's metadata, under the hub's names
    files: list[str] = field(default_factory=list)  # that the output inherits


def licence_of(folder: Path, inherited: Collection[str]) -> Licence:
    """A card that cannot be read states none. Only plain names and addresses are passed on."""
    from huggingface_hub import RepoCard

    files = sorted(set(inherited) - set(names_in(folder, LOADED)))
    try:
        with (folder / "README.md").open(encoding="utf-8-sig") as stream:
            text = stream.read(_FRONT_CHARACTERS)
        stated = vars(RepoCard(text).data) if text.lstrip().startswith("---") else {}
    except Exception:  # YAML's parser has errors of many kinds
        stated = {}
    fields: dict[str, str | list[str]] = {}
    for key in ("license", "license_name"):
        names: list[Any] = value if isinstance(value := stated.get(key), list) else [value]
        if 0 < len(names) <= 8 and all(isinstance(name, str) and _NAME.fullmatch(name) for name in names):
            fields[key] = names if names[1:] else names[0]
    if isinstance(link := stated.get("license_link"), str) and (link in files or _ADDRESS.fullmatch(link)):
        fields["license_link"] = link
    return Licence(fields, files)
