"""Large language models in few bits. Importing this teaches transformers' `from_pretrained` the EXL3 format."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tailbite.errors import CapacityError, InputError, TailbiteError, TooLongError, UnsupportedError
from tailbite.registration import register as _register

if TYPE_CHECKING:
    from tailbite.attention import PagedKV, RaggedKV, attend
    from tailbite.checkpoint.loading import load
    from tailbite.convert import quantize
    from tailbite.engine.answer import Answer, Piece
    from tailbite.engine.api import Engine
    from tailbite.engine.generate import generate
    from tailbite.engine.stream import Stream
    from tailbite.hosted.kv_cache import KVCache
    from tailbite.trellis.linear.module import TrellisLinear

__version__ = "0.2.0"
__all__ = [
    "Answer",
    "CapacityError",
    "Engine",
    "InputError",
    "KVCache",
    "PagedKV",
    "Piece",
    "RaggedKV",
    "Stream",
    "TailbiteError",
    "TooLongError",
    "TrellisLinear",
    "UnsupportedError",
    "attend",
    "generate",
    "load",
    "quantize",
]

# Imported at first use, so that `import tailbite` loads no torch.
_MODULES = {
    "Answer": "tailbite.engine.answer",
    "Engine": "tailbite.engine.api",
    "KVCache": "tailbite.hosted.kv_cache",
    "PagedKV": "tailbite.attention",
    "Piece": "tailbite.engine.answer",
    "RaggedKV": "tailbite.attention",
    "Stream": "tailbite.engine.stream",
    "TrellisLinear": "tailbite.trellis.linear.module",
    "attend": "tailbite.attention",
    "generate": "tailbite.engine.generate",
    "load": "tailbite.checkpoint.loading",
    "quantize": "tailbite.convert",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tailbite' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_MODULES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_register()
