"""What GPU kernels need beside torch: cuda-bindings, Triton, and the C compiler that builds Triton's launcher."""

import functools
import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tailbite.errors import UnsupportedError


def _bindings_mend() -> str:
    """They load the NVRTC of their own major version, and only torch brings one."""
    major = (torch.version.cuda or "").partition(".")[0]
    return f'pip install "cuda-bindings=={major}.*"' if major else "pip install cuda-bindings"


def _imported(module: str, what: str, mend: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        cause = str(error).partition("\n")[0]
        raise UnsupportedError(f"GPU kernels need {what} ({cause}): {mend}, or use --device cpu") from None


@functools.cache
def driver() -> Any:
    return _imported("cuda.bindings.driver", "CUDA's bindings", _bindings_mend())


@functools.cache
def nvrtc() -> Any:
    module = _imported("cuda.bindings.nvrtc", "CUDA's bindings", _bindings_mend())
    try:
        module.nvrtcVersion()  # the first call loads the library
    except (RuntimeError, OSError):
        raise UnsupportedError(
            f"cuda-bindings finds no NVRTC library of its version: {_bindings_mend()} beside a CUDA build of torch"
        ) from None
    return module


@functools.cache
def check_imports() -> None:
    """Comes before a GPU's first kernel, and so before the modules that import Triton at their top."""
    driver()
    _imported("triton", "Triton", f"pip install {'triton-windows' if sys.platform == 'win32' else 'triton'}")


def missing_compiler() -> str | None:
    """Why Triton could not build its launcher, with the mend. It looks where Triton does."""
    if sys.platform == "win32":
        return None  # triton-windows brings a compiler
    need = "Triton, which runs attention on a GPU, needs"
    if (named := os.environ.get("CC")) is not None and not shutil.which(named):
        return f"{need} a C compiler, but CC={named!r} is not a program: correct it or unset it"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
    lacking = {}
    if not (named or shutil.which("gcc") or shutil.which("clang")):
        lacking["a C compiler"] = "gcc"
    if not Path(sysconfig.get_paths(scheme)["include"], "Python.h").exists():
        lacking["Python.h"] = f"python3-dev (or {headers})"
    if not lacking:
        return None
    return f"{need} {' and '.join(lacking)}: install {' and '.join(lacking.values())}"


@contextmanager
def building_launcher() -> Iterator[None]:
    """Names what a failed build lacked. It is tried first, since Triton's cache may hold the launcher already."""
    try:
        yield
    except (RuntimeError, OSError, subprocess.CalledProcessError):
        if missing := missing_compiler():
            raise UnsupportedError(missing) from None
        raise
