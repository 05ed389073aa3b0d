"""What the output takes over from the source besides tensors, less all that is untrue there or private."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from tailbite.checkpoint.files import read_json
from tailbite.checkpoint.folder import Checkpoint
from tailbite.checkpoint.side_files import SETTINGS
from tailbite.errors import InputError

_CODE = ("auto_map", "custom_pipelines")  # they name Python files, which are never copied
_SECRET = re.compile(r"((push_to_)?hub_|hf_|(use_)?auth_|access_|api_)?token|(.*_)?(api_key|password|secret)")
# Fields that hold what a model reads or writes, or how that is parsed. Any text may be meant there.
_TEXT = re.compile(r"content|added_tokens_decoder|stop_strings|.*(tokens?|templates?|schema|regex|pattern)")
_ROOTS = "home|Users|Volumes|root|workspace|mnt|media|data|scratch|tmp|opt|srv|var|nfs|gpfs|lustre|fsx|content|kaggle"
_LOCAL_PATH = re.compile(
    rf"""(?<![\w/\\.<~)\]*-])(  # not the rest of an address, a tag or a pattern
        /({_ROOTS})\d*\b | /[\w.@+-][\w.@+ -]*(?<!\ )/[\w.@+-] | (\.\.?|~\w*)[/\\][\w.]
        | [A-Za-z]:(\\|/(?!/)) | \\\\[\w.-]+\\ | (file|s3|gs|hdfs)://
    )""",
    re.VERBOSE,
)


def inherited_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """The side files' contents by their names in the output. They are read at once, since the source may be moved."""
    return {file.relative_to(checkpoint.folder).as_posix(): _publishable(file) for file in checkpoint.side_files()}


def public(settings: Any) -> Any:
    """JSON settings without the fields, at any depth, that hold a secret or name the source's code or its places."""
    if isinstance(settings, list):
        return [public(item) for item in settings]
    if not isinstance(settings, dict):
        return settings
    kept = {key: value for key, value in settings.items() if not _is_private(key, value)}
    return {key: value if _TEXT.fullmatch(key) else public(value) for key, value in kept.items()}


def _is_private(key: str, value: Any) -> bool:
    if key in _CODE or key.endswith("name_or_path") or (isinstance(value, str) and _SECRET.fullmatch(key)):
        return True
    return _has_path(key) or (not _TEXT.fullmatch(key) and _has_path(value))


def _has_path(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_path, value))
    return isinstance(value, str) and bool(_LOCAL_PATH.search(value))


def _publishable(file: Path) -> bytes:
    content = file.read_bytes()
    if file.name not in SETTINGS:
        return content
    try:
        kept = public(settings := read_json(file))
    except RecursionError as error:
        raise InputError(f"{file} is nested too deeply; restore it") from error
    is_clean = kept == settings and not content.startswith(codecs.BOM_UTF8)
    return content if is_clean else (json.dumps(kept, indent=2) + "\n").encode()
