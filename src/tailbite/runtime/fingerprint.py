"""A fingerprint of all that a numba kernel can be built from. numba's cache watches only the kernel's own file."""

import hashlib
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[2]
# The linter allows no relative import.
_IMPORT = re.compile(r"^ *(?:from|import) (tailbite[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


@cache
def fingerprint(file: Path) -> str:
    """Of `file` and of the package's modules that it imports, directly or not."""
    sources: dict[Path, str] = {}
    waiting = [file]
    while waiting:
        if (path := waiting.pop()) not in sources:
            sources[path] = path.read_text(encoding="utf-8")
            waiting += _imports(sources[path])
    return hashlib.sha256("\0".join(sources.values()).encode()).hexdigest()[:12]


def _imports(source: str) -> Iterator[Path]:
    for module, names in _IMPORT.findall(source):
        path = _ROOT.joinpath(*module.split("."))
        # What is imported from a package may be a module.
        for stem in [path, *(path / name for name in re.findall(r"\w+", names) if path.is_dir())]:
            yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))
