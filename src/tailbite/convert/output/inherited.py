"""What the output takes over from the source besides tensors, less all that is untrue there or private."""

import json
import re
from typing import Any

from tailbite.checkpoint.folder import Checkpoint

_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json", "tekken.json")  # a token may look like anything
_CODE = ("auto_map", "custom_pipelines")  # they name Python files, which are never copied
_TEXT = re.compile(r"content|chat_template|.*tokens?|stop_strings")  # fields that hold what a model reads or writes
_LOCAL_PATH = re.compile(r"/[\w.][^/\n]*/|~\w*[/\\]|[A-Za-z]:[/\\]|\\\\\w|file://")


def inherited_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """The side files' contents by their names in the output. They are read at once, since the source may be moved."""
    return {
        file.relative_to(checkpoint.folder).as_posix(): _publishable(file.name, file.read_bytes())
        for file in checkpoint.side_files()
    }


def public(settings: Any) -> Any:
    """JSON settings without the fields, at any depth, that name the source's code or places on its machine."""
    if isinstance(settings, list):
        return [public(item) for item in settings]
    if isinstance(settings, dict):
        return {key: public(value) for key, value in settings.items() if not _is_private(key, value)}
    return settings


def _is_private(key: str, value: Any) -> bool:
    if key in _CODE or key.endswith("name_or_path"):
        return True
    values = value if isinstance(value, list) else [value]
    return not _TEXT.fullmatch(key) and any(isinstance(each, str) and _LOCAL_PATH.match(each) for each in values)


def _publishable(name: str, content: bytes) -> bytes:
    if not name.endswith(".json") or name in _VOCABULARIES:
        return content
    try:
        kept = public(settings := json.loads(content))
    except (ValueError, RecursionError):  # no loader reads it either
        return content
    return content if kept == settings else (json.dumps(kept, indent=2) + "\n").encode()
