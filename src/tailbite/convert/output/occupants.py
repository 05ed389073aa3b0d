"""What an output folder holds already: the files that stand in the way, and those that --overwrite may replace."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tailbite.checkpoint.files import INDEX, WEIGHTS
from tailbite.checkpoint.folder import Checkpoint
from tailbite.convert.output import card
from tailbite.errors import InputError, TailbiteError

_TEMPLATES = "additional_chat_templates"
# What loaders look for by name, and so would take for a part of the new model. The configuration comes first, so that
# an old model stops being one before any of its weights are gone.
_LOADED = (
    "config.json", "quantization_config.json", INDEX, WEIGHTS, "generation_config.json", "tokenizer.json",
    "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "vocab.txt", "merges.txt", "tekken.json", "chat_template.jinja", "chat_template.json", "preprocessor_config.json",
    "processor_config.json", "video_preprocessor_config.json",
)  # fmt: skip
_NOTICES = tuple(stem + suffix for stem in ("LICENSE", "NOTICE") for suffix in ("", ".txt", ".md"))


def loaded_files(folder: Path) -> list[str]:
    """The names of the files in `folder` that a loader would read."""
    templates = sorted(f"{_TEMPLATES}/{file.name}" for file in (folder / _TEMPLATES).glob("*.jinja"))
    return [name for name in _LOADED if os.path.lexists(folder / name)] + templates


def taken_names(folder: Path, names: Collection[str]) -> list[str]:
    """Those of the output's `names` that are in use, and whatever is not a folder of its own where they need one."""
    parents = {name.rpartition("/")[0] for name in names} - {""}
    blocked = [name for name in parents if (folder / name).is_symlink() or (folder / name).is_file()]
    return sorted([*blocked, *(name for name in names if os.path.lexists(folder / name))])


def old_model(folder: Path, names: Collection[str]) -> list[str]:
    """The files of the EXL3 model in `folder` that have to make way for an output of these `names`."""
    with suppress(TailbiteError):
        if (old := Checkpoint(folder)).is_exl3:
            papers = [name for name in (card.TABLE, card.PLOT, *_NOTICES) if name in names]
            papers += [card.CARD] if card.is_card(folder / card.CARD) else []
            found = dict.fromkeys([*loaded_files(folder), *(file.name for file in old.tensors.files), *papers])
            linked = (folder / _TEMPLATES).is_symlink()  # its files lie elsewhere, and are not this model's alone
            return [name for name in found if (folder / name).is_file() and not (linked and "/" in name)]
    raise InputError(f"{folder} holds no whole EXL3 model, and --overwrite replaces nothing else; give a new folder")
