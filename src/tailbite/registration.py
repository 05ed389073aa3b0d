"""Teaches transformers the EXL3 format as soon as it loads its quantizers, so that importing tailbite need not."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_QUANTIZERS = "transformers.quantizers"
_OURS = "tailbite.checkpoint.quantizer"  # registers itself when it is imported


class _Registering(Loader):
    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._usual
        self._usual.exec_module(module)
        import_module(_OURS)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _QUANTIZERS else None
        if spec is not None:
            spec.loader = _Registering(spec.loader)
        return spec


def register() -> None:
    if _QUANTIZERS in sys.modules:
        import_module(_OURS)
    else:
        sys.meta_path.insert(0, _Finder())
