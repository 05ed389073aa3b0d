"""The files beside a model's weights and configuration that loaders read, and its licence. No other is passed on."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from tailbite.checkpoint import foreign
from tailbite.errors import InputError

TEMPLATE, NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
GENERATION = "generation_config.json"

# Each file is in one of these groups.
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_MORE_TOKENS = (
    "merges.txt", "vocab.txt", "added_tokens.json", "emoji.json", "tekken.json", "tokenizer.model.v[0-9]*",
    "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "tiktoken.model", "*.tiktoken",
)  # fmt: skip
_TEMPLATES = (TEMPLATE, "chat_template.json", f"{NAMED_TEMPLATES}/*.jinja")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_NOTICES = ("LICEN[SC]E*", "NOTICE*", "USE_POLICY*")

TOKENIZER = (*VOCABULARIES, *_MORE_TOKENS, *_TEMPLATES, *_TOKENIZER_SETTINGS)
SETTINGS = (*_TOKENIZER_SETTINGS, *_PROCESSORS, GENERATION)
LOADED = (*TOKENIZER, *_PROCESSORS, GENERATION)
ALL = (*LOADED, *_NOTICES)


def names_in(folder: Path, patterns: Iterable[str]) -> list[str]:
    """The entries that fit, by their paths relative to `folder`. Links count, whether or not they lead anywhere."""
    entries = [*folder.glob("*"), *(folder / NAMED_TEMPLATES).glob("*")]
    names = [entry.relative_to(folder).as_posix() for entry in entries if not entry.is_dir()]
    fitting = {n for p in patterns for n in names if fnmatchcase(n, p) and ("/" in n) == ("/" in p)}
    return sorted(name for name in fitting if not name.rpartition("/")[2].startswith("."))


def files_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The same as files. A loader would pass over a broken link or an empty template without a word."""
    files = [folder / name for name in names_in(folder, patterns)]
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is a link that leads to no file; restore the file, or remove the link")
        if file.suffix == ".jinja":
            _check_template(file)
    return files


def _check_template(file: Path) -> None:
    foreign.refuse_stand_in(file)
    try:
        text = file.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{file} cannot be read as UTF-8 text; restore it") from error
    if not text.strip():
        raise InputError(f"{file} is empty; restore the template, or remove the file if the model has none")
